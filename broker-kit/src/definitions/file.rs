//! The entries of a `definitions.json`. A missing field has the value that RabbitMQ gives it.

use serde::{Deserialize, Serialize};

use super::arguments::Arguments;

/// Fields that are not named here are skipped, since each version adds some.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct File {
    pub(super) rabbit_version: Option<String>,
    pub(super) rabbitmq_version: Option<String>,
    pub(super) vhosts: Vec<Host>,
    /// Stands here in an export of a single virtual host.
    pub(super) metadata: Option<Metadata>,
    pub(super) users: Vec<Named>,
    pub(super) permissions: Vec<Permission>,
    pub(super) topic_permissions: Vec<TopicPermission>,
    pub(super) parameters: Vec<Parameter>,
    pub(super) global_parameters: Vec<Named>,
    pub(super) policies: Vec<Policy>,
    pub(super) exchanges: Vec<Exchange>,
    pub(super) queues: Vec<Queue>,
    pub(super) bindings: Vec<Binding>,
}

/// The sections of a file, each with the fields whose misspelling would change its meaning.
pub(super) const SECTIONS: [(&str, &[&str]); 10] = [
    ("vhosts", &["metadata", "default_queue_type"]),
    ("users", &[]),
    ("permissions", &[]),
    ("topic_permissions", &[]),
    ("parameters", &["vhost", "value"]),
    ("global_parameters", &[]),
    ("policies", &["vhost", "apply-to", "priority"]),
    ("exchanges", &["vhost", "durable", "auto_delete", "internal", "arguments"]),
    ("queues", &["vhost", "type", "durable", "auto_delete", "arguments"]),
    ("bindings", &["vhost", "routing_key", "arguments"]),
];

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Named {
    pub(super) name: String,
}

#[derive(Deserialize)]
pub(super) struct Host {
    pub(super) name: String,
    pub(super) default_queue_type: Option<String>,
    pub(super) metadata: Option<Metadata>,
}

#[derive(Deserialize)]
pub(super) struct Metadata {
    pub(super) default_queue_type: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Permission {
    pub(super) user: String,
    pub(super) vhost: Option<String>,
    pub(super) configure: String,
    pub(super) write: String,
    pub(super) read: String,
}

#[derive(Deserialize)]
pub(super) struct TopicPermission {
    pub(super) user: String,
}

/// Has no `Debug`: the value of a shovel or an upstream holds a password.
#[derive(Deserialize)]
pub(super) struct Parameter {
    pub(super) vhost: Option<String>,
    pub(super) component: String,
    pub(super) name: String,
    #[serde(default)]
    pub(super) value: serde_json::Value,
}

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Policy {
    pub(super) vhost: Option<String>,
    #[serde(default)]
    pub(super) name: String,
    pub(super) pattern: String,
    #[serde(default, rename = "apply-to")]
    pub(super) apply_to: ApplyTo,
    #[serde(default)]
    pub(super) priority: i64,
    pub(super) definition: Arguments,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ApplyTo {
    #[default]
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Exchange {
    pub(super) name: String,
    pub(super) vhost: Option<String>,
    #[serde(rename = "type")]
    pub(super) kind: String,
    #[serde(default = "yes")]
    pub(super) durable: bool,
    #[serde(default)]
    pub(super) auto_delete: bool,
    #[serde(default)]
    pub(super) internal: bool,
    #[serde(default)]
    pub(super) arguments: Arguments,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Queue {
    pub(super) name: String,
    pub(super) vhost: Option<String>,
    /// What it was when it was exported. RabbitMQ's import goes by the arguments alone.
    #[serde(rename = "type", skip_serializing)]
    pub(super) exported_type: Option<String>,
    #[serde(default = "yes")]
    pub(super) durable: bool,
    #[serde(default)]
    pub(super) auto_delete: bool,
    #[serde(default)]
    pub(super) arguments: Arguments,
}

impl Queue {
    pub(super) fn type_argument(&self) -> Option<&str> {
        self.arguments.text("x-queue-type").filter(|name| is_set(name))
    }

    /// The type that the file gives it, in either place.
    pub(super) fn stated_type(&self) -> Option<&str> {
        self.type_argument().or(self.exported_type.as_deref())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Binding {
    pub(super) source: String,
    pub(super) vhost: Option<String>,
    pub(super) destination: String,
    pub(super) destination_type: DestinationType,
    #[serde(default)]
    pub(super) routing_key: String,
    #[serde(default)]
    pub(super) arguments: Arguments,
}

impl Binding {
    pub(super) fn name(&self) -> String {
        format!("{} -> {} ({})", self.source, self.destination, self.routing_key)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum DestinationType {
    Queue,
    Exchange,
}

/// RabbitMQ 3.13 and 4.0 export a queue type that is not set as the text `undefined`.
pub(super) fn is_set(queue_type: &str) -> bool {
    queue_type != "undefined"
}

fn yes() -> bool {
    true
}
