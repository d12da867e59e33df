//! Topology as code, in RabbitMQ's own `definitions.json`. Needs the feature `definitions`.
//!
//! [`Definitions`] reads such a file, [checks](Definitions::check) it for what can lose messages
//! and [applies](Definitions::apply) it over AMQP. [`Export`] writes one for a work queue.
//!
//! ```
//! use broker_kit::definitions::{Definitions, Rule};
//!
//! let file = r#"{"queues": [{"name": "orders.store", "arguments": {"x-queue-type": "quorum"}}]}"#;
//! let findings = Definitions::parse(file.as_bytes())?.check();
//! assert_eq!(findings[0].rule, Rule::NoDeadLetterRoute);
//! # Ok::<(), broker_kit::definitions::ParseError>(())
//! ```

mod apply;
mod arguments;
mod export;
mod file;
mod finding;
mod lint;
mod parse;

use std::fmt;

pub use self::apply::{ApplyReport, Outcome, Scope, Step, Unsettable};
pub use self::export::Export;
pub use self::finding::{Finding, Rule, Severity};
pub use self::parse::ParseError;

/// The contents of a `definitions.json`. Passwords and their hashes are not kept.
#[derive(Debug, Clone)]
pub struct Definitions {
    /// The major version of the RabbitMQ that wrote the file, if it says.
    major_version: Option<u32>,
    hosts: Vec<VirtualHost>,
    users: Vec<file::Named>,
    permissions: Vec<file::Permission>,
    unsettable: Vec<Unsettable>,
}

/// What the file puts into one virtual host.
#[derive(Debug, Clone, Default)]
struct VirtualHost {
    /// `None` in an export of a single virtual host, which may be imported into any.
    name: Option<String>,
    default_queue_type: Option<String>,
    exchanges: Vec<file::Exchange>,
    queues: Vec<file::Queue>,
    bindings: Vec<file::Binding>,
    policies: Vec<file::Policy>,
    operator_policies: Vec<file::Policy>,
}

impl VirtualHost {
    fn subject(&self, kind: &'static str, name: &str) -> Subject {
        Subject { kind, name: name.into(), vhost: self.name.clone() }
    }

    /// The type that a queue gets here if it names none.
    fn default_type(&self) -> &str {
        self.default_queue_type.as_deref().unwrap_or("classic")
    }

    /// How many exchanges, queues and bindings it has.
    fn size(&self) -> usize {
        self.exchanges.len() + self.queues.len() + self.bindings.len()
    }
}

/// The entry of a file that a [`Finding`] or a [`Step`] is about.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subject {
    /// For people: `queue`, `exchange`, `binding`, `policy`, `user` or `virtual host`.
    pub kind: &'static str,
    /// Its name. A binding has `source -> destination (key)`.
    pub name: String,
    /// Its virtual host, if the file names one.
    pub vhost: Option<String>,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.kind, self.name)?;
        self.vhost.as_ref().map_or(Ok(()), |vhost| write!(f, " in {vhost:?}"))
    }
}
