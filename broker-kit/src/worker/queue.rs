//! The queue that a worker consumes.

use amqp_engine::{Lifetime, Overflow, Queue, QueueKind, Value};

use crate::Error;

/// A worker's queue. A name alone makes a quorum queue; a [`Queue`] gives another kind, or options.
///
/// ```no_run
/// # use broker_kit::{Broker, Queue, secs};
/// # fn run(broker: Broker) {
/// broker.worker("orders.store");
/// broker.worker(Queue::quorum("quotes.send").message_ttl(secs(60)).max_length(100_000));
/// broker.worker(Queue::classic("mail.send").max_priority(5));
/// # }
/// ```
///
/// A durable queue gets its dead-letter arguments added, and a ladder and a DLQ beside it. An
/// exclusive or auto-delete one has neither: its failures are retried in place, and then logged
/// and dropped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkQueue(pub(super) Queue, pub(super) Scheme);

/// Whose names, arguments and headers surround the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    Own,
    Rabbitkit(super::rabbitkit::Kinds),
}

impl WorkQueue {
    /// A queue that the broker names, and deletes when the worker stops or loses its connection.
    /// See [`Broker::subscribe`](crate::Broker::subscribe).
    pub fn temporary() -> Self {
        Queue::server_named().auto_delete().into()
    }

    /// With one active consumer, which may hold a delivery through all of its delays. Otherwise
    /// the broker would take it away after 30 minutes.
    pub(super) fn for_strict_order(self) -> Self {
        const TIMEOUT: &str = "x-consumer-timeout";
        let queue = self.0.single_active_consumer();
        // RabbitMQ 4.3 refuses this argument on a classic queue, where it has no such time-out.
        match queue.is(QueueKind::Quorum) && queue.arguments.get(TIMEOUT).is_none() {
            true => Self(queue.argument(TIMEOUT, i32::MAX), self.1),
            false => Self(queue, self.1),
        }
    }

    pub(super) fn is_durable(&self) -> bool {
        self.0.lifetime == Lifetime::Durable && !self.0.auto_delete && !self.0.name.is_empty()
    }

    pub(super) fn is(&self, kind: QueueKind) -> bool {
        self.0.is(kind)
    }

    /// Whether cancelling the consumer would hand the queue to another, or delete it.
    pub(super) fn needs_steady_consumer(&self) -> bool {
        self.0.auto_delete
            || self.0.arguments.get("x-single-active-consumer") == Some(Value::Bool(true))
    }

    /// Refuses the options that the worker's own arguments would silently replace.
    pub(super) fn check_options(&self) -> Result<(), Error> {
        let argument = |key| self.0.arguments.get(key).and_then(Value::as_str);
        let drops =
            argument("x-overflow").is_some_and(|mode| mode != Overflow::RejectPublish.as_str());
        if drops && self.is(QueueKind::Quorum) {
            let problem = "a worker's quorum queue must reject publishes when it is full, \
                           or the broker may lose what it dead-letters";
            return Err(Error::setting("overflow", problem));
        }
        if self.is_durable() && argument("x-dead-letter-exchange").is_some() {
            return Err(Error::setting("queue", "the worker sets x-dead-letter-exchange itself"));
        }
        Ok(())
    }
}

impl From<Queue> for WorkQueue {
    fn from(queue: Queue) -> Self {
        Self(queue, Scheme::Own)
    }
}

impl From<String> for WorkQueue {
    fn from(name: String) -> Self {
        Queue::quorum(name).into()
    }
}

impl From<&str> for WorkQueue {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl From<&String> for WorkQueue {
    fn from(name: &String) -> Self {
        name.clone().into()
    }
}
