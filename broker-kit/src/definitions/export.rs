//! Writing the definitions of a work queue.

use std::time::Duration;

use amqp_engine::{Binding, Destination, Exchange, Lifetime, Table};
use serde::Serialize;

use super::arguments::Arguments;
use super::file::{self, DestinationType};
use crate::worker::{DEFAULT_LADDER, Layout};
use crate::{Error, Topology, WorkQueue};

/// The `definitions.json` of what a [worker](crate::Broker::worker) with the same settings
/// declares, for brokers on which services may declare nothing.
///
/// ```
/// use broker_kit::definitions::{Definitions, Export};
/// use broker_kit::{Exchange, Queue, secs};
///
/// let json = Export::new(Queue::quorum("orders.store").max_length(100_000))
///     .retry([secs(5), secs(30)])
///     .bind(Exchange::topic("orders.events"), "orders.#")
///     .to_json()?;
/// assert_eq!(Definitions::parse(json.as_bytes())?.check(), []);
/// # Ok::<(), broker_kit::BoxError>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Export {
    queue: WorkQueue,
    ladder: Vec<Duration>,
    bindings: Vec<(Exchange, String)>,
    others: Topology,
    vhost: String,
}

#[derive(Default, Serialize)]
struct Sections {
    exchanges: Vec<file::Exchange>,
    queues: Vec<file::Queue>,
    bindings: Vec<file::Binding>,
}

impl Export {
    /// For `queue` with the default ladder, in the virtual host `/`.
    pub fn new(queue: impl Into<WorkQueue>) -> Self {
        Self {
            queue: queue.into(),
            ladder: DEFAULT_LADDER.into(),
            bindings: Vec::new(),
            others: Topology::new(),
            vhost: "/".into(),
        }
    }

    /// The worker's [ladder](crate::WorkerBuilder::retry).
    pub fn retry(self, delays: impl IntoIterator<Item = Duration>) -> Self {
        Self { ladder: delays.into_iter().collect(), ..self }
    }

    /// Adds `exchange`, and routes what matches `key` from it to the queue.
    pub fn bind(mut self, exchange: Exchange, key: impl Into<String>) -> Self {
        self.bindings.push((exchange, key.into()));
        self
    }

    /// Adds further exchanges, queues and bindings.
    pub fn declare(self, topology: Topology) -> Self {
        Self { others: self.others.and(topology), ..self }
    }

    /// The virtual host to import into. The file does not create it.
    pub fn vhost(self, name: impl Into<String>) -> Self {
        Self { vhost: name.into(), ..self }
    }

    /// The text of the file, indented.
    pub fn to_json(&self) -> Result<String, Error> {
        let layout = Layout::new(self.queue.clone(), &self.ladder)?;
        let topology = self.bindings.iter().cloned().fold(
            layout.topology().and(self.others.clone()),
            |topology, (exchange, key)| {
                let binding = Binding::queue(&exchange.name, layout.queue(), key);
                topology.bound(exchange, binding)
            },
        );
        let json = serde_json::to_string_pretty(&self.sections(topology)?);
        json.map_err(|error| Error::setting("topology", error.to_string()))
    }

    fn sections(&self, topology: Topology) -> Result<Sections, Error> {
        let mut sections = Sections::default();
        let vhost = || Some(self.vhost.clone());
        for exchange in topology.exchanges.into_iter().filter(|exchange| !exchange.is_built_in()) {
            sections.exchanges.push(file::Exchange {
                kind: exchange.kind.as_str().into(),
                arguments: arguments(&exchange.arguments)?,
                name: short(exchange.name)?,
                vhost: vhost(),
                durable: exchange.durable,
                auto_delete: exchange.auto_delete,
                internal: exchange.internal,
            });
        }
        for queue in topology.queues {
            let is_reserved = queue.name.is_empty() || queue.name.starts_with("amq.");
            if is_reserved || queue.lifetime == Lifetime::Exclusive {
                let problem = "RabbitMQ imports no exclusive, nameless or `amq.` queue";
                return Err(Error::setting("queue", problem));
            }
            sections.queues.push(file::Queue {
                arguments: arguments(&queue.arguments)?,
                name: short(queue.name)?,
                vhost: vhost(),
                exported_type: None,
                durable: queue.lifetime == Lifetime::Durable,
                auto_delete: queue.auto_delete,
            });
        }
        for binding in topology.bindings {
            let (destination_type, destination) = match binding.destination {
                Destination::Queue(name) => (DestinationType::Queue, name),
                Destination::Exchange(name) => (DestinationType::Exchange, name),
            };
            sections.bindings.push(file::Binding {
                source: binding.source,
                vhost: vhost(),
                destination,
                destination_type,
                routing_key: short(binding.key)?,
                arguments: arguments(&binding.arguments)?,
            });
        }
        Ok(sections)
    }
}

fn arguments(table: &Table) -> Result<Arguments, Error> {
    let problem = || Error::setting("arguments", format!("JSON cannot express {table:?}"));
    Arguments::of(table.view()).ok_or_else(problem)
}

/// RabbitMQ would import a longer one, which no client could then name.
fn short(name: String) -> Result<String, Error> {
    match name.len() > 255 {
        true => Err(Error::setting("name", format!("{name:?} is over 255 bytes"))),
        false => Ok(name),
    }
}
