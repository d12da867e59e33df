//! Exchanges, queues and bindings, as values.

use amqp_codec::{Table, Value};

/// An exchange to declare. Durable unless set otherwise.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exchange {
    /// The name.
    pub name: String,
    /// How it routes.
    pub kind: ExchangeKind,
    /// Whether it survives a broker restart.
    pub durable: bool,
    /// Whether it goes when its last binding does.
    pub auto_delete: bool,
    /// Whether only other exchanges may publish to it.
    pub internal: bool,
    /// Further arguments, such as `alternate-exchange`.
    pub arguments: Table,
}

impl Exchange {
    /// A durable exchange of any kind.
    pub fn new(name: impl Into<String>, kind: ExchangeKind) -> Self {
        Self {
            name: name.into(),
            kind,
            durable: true,
            auto_delete: false,
            internal: false,
            arguments: Table::new(),
        }
    }

    /// Routes to bindings whose key equals the routing key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Direct)
    }

    /// Routes to bindings whose pattern (`orders.*`, `orders.#`) matches the routing key.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Topic)
    }

    /// Routes to every binding.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Fanout)
    }

    /// Routes to bindings whose arguments match the message's headers.
    pub fn headers(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Headers)
    }

    /// The broker's nameless exchange, which routes to the queue that the routing key names.
    pub fn default_exchange() -> Self {
        Self::direct("")
    }

    /// Sets an argument.
    #[must_use]
    pub fn argument<'a>(mut self, key: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.arguments.insert(key, value);
        self
    }

    /// Whether the name is one that the broker keeps for its own exchanges.
    pub fn is_built_in(&self) -> bool {
        self.name.is_empty() || self.name.starts_with("amq.")
    }
}

/// How an exchange routes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExchangeKind {
    /// See [`Exchange::direct`].
    Direct,
    /// See [`Exchange::topic`].
    Topic,
    /// See [`Exchange::fanout`].
    Fanout,
    /// See [`Exchange::headers`].
    Headers,
    /// A type that a plugin provides, such as `x-consistent-hash`.
    Plugin(String),
}

impl ExchangeKind {
    /// The type's name on the wire.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Direct => "direct",
            Self::Topic => "topic",
            Self::Fanout => "fanout",
            Self::Headers => "headers",
            Self::Plugin(name) => name,
        }
    }
}

/// A queue to declare.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// The name; empty asks the broker for one.
    pub name: String,
    /// How long it lives. Only a classic queue can be other than durable.
    pub lifetime: Lifetime,
    /// Whether it goes when its last consumer does.
    pub auto_delete: bool,
    /// The arguments, `x-queue-type` among them.
    pub arguments: Table,
}

impl Queue {
    /// A durable queue of the given kind. The kind is always sent, since virtual hosts differ
    /// in their default.
    pub fn new(name: impl Into<String>, kind: QueueKind) -> Self {
        Self {
            name: name.into(),
            lifetime: Lifetime::Durable,
            auto_delete: false,
            arguments: Table::new().with("x-queue-type", kind.as_str()),
        }
    }

    /// A replicated queue that confirms only what is on disk.
    pub fn quorum(name: impl Into<String>) -> Self {
        Self::new(name, QueueKind::Quorum)
    }

    /// A durable queue on one node.
    pub fn classic(name: impl Into<String>) -> Self {
        Self::new(name, QueueKind::Classic)
    }

    /// An append-only log that consumers read without removing anything.
    pub fn stream(name: impl Into<String>) -> Self {
        Self::new(name, QueueKind::Stream)
    }

    /// A queue that only this connection can use, and that goes with it.
    pub fn exclusive(name: impl Into<String>) -> Self {
        Self { lifetime: Lifetime::Exclusive, ..Self::classic(name) }
    }

    /// An exclusive queue that the broker names.
    pub fn server_named() -> Self {
        Self::exclusive("")
    }

    /// Sets an argument.
    #[must_use]
    pub fn argument<'a>(mut self, key: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.arguments.insert(key, value);
        self
    }
}

/// A queue's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueKind {
    /// See [`Queue::quorum`].
    Quorum,
    /// See [`Queue::classic`].
    Classic,
    /// See [`Queue::stream`].
    Stream,
}

impl QueueKind {
    /// The value of `x-queue-type`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Quorum => "quorum",
            Self::Classic => "classic",
            Self::Stream => "stream",
        }
    }
}

/// How long a queue lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetime {
    /// Until it is deleted.
    Durable,
    /// Until the connection that declared it closes.
    Exclusive,
    /// Until the broker restarts. RabbitMQ 4.3 answers this by closing the connection.
    Transient,
}

/// A route from an exchange to a queue or another exchange.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// The exchange that messages come from.
    pub source: String,
    /// Where they go.
    pub destination: Destination,
    /// The key or pattern that they must match.
    pub key: String,
    /// What a headers exchange matches on.
    pub arguments: Table,
}

impl Binding {
    /// Routes what matches `key` from the exchange `source` to `destination`.
    pub fn new(
        source: impl Into<String>,
        destination: Destination,
        key: impl Into<String>,
    ) -> Self {
        Self { source: source.into(), destination, key: key.into(), arguments: Table::new() }
    }

    /// Routes what matches `key` from the exchange `source` to a queue.
    pub fn queue(
        source: impl Into<String>,
        queue: impl Into<String>,
        key: impl Into<String>,
    ) -> Self {
        Self::new(source, Destination::Queue(queue.into()), key)
    }

    /// Routes what matches `key` from the exchange `source` to another exchange.
    pub fn exchange(
        source: impl Into<String>,
        exchange: impl Into<String>,
        key: impl Into<String>,
    ) -> Self {
        Self::new(source, Destination::Exchange(exchange.into()), key)
    }

    /// Sets an argument.
    #[must_use]
    pub fn argument<'a>(mut self, key: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.arguments.insert(key, value);
        self
    }
}

/// Where a [`Binding`] leads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Destination {
    /// The queue of this name.
    Queue(String),
    /// The exchange of this name.
    Exchange(String),
}

/// When a delete may go ahead. On a quorum queue, RabbitMQ answers any but `Always` by closing
/// the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeleteCondition {
    /// Whatever it holds.
    Always,
    /// Only without consumers (a queue) or bindings (an exchange).
    IfUnused,
    /// Only a queue without messages.
    IfEmpty,
    /// Only a queue without consumers and messages.
    IfUnusedAndEmpty,
}

impl DeleteCondition {
    pub(crate) fn if_unused(self) -> bool {
        matches!(self, Self::IfUnused | Self::IfUnusedAndEmpty)
    }

    pub(crate) fn if_empty(self) -> bool {
        matches!(self, Self::IfEmpty | Self::IfUnusedAndEmpty)
    }
}
