//! The queue that a worker consumes.

use amqp_engine::{Lifetime, Queue, QueueKind, Value};

/// A worker's queue. A name alone makes a quorum queue.
///
/// A durable queue gets its dead-letter arguments added, and a ladder and a DLQ beside it. An
/// exclusive one goes with its connection and has neither: its failures are retried in place,
/// and then logged and dropped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkQueue(pub(super) Queue);

impl WorkQueue {
    pub(super) fn is_durable(&self) -> bool {
        self.0.lifetime == Lifetime::Durable && !self.0.auto_delete && !self.0.name.is_empty()
    }

    pub(super) fn is(&self, kind: QueueKind) -> bool {
        self.0.arguments.get("x-queue-type").and_then(Value::as_str) == Some(kind.as_str())
    }

    /// Whether cancelling the consumer would hand the queue to another, or delete it.
    pub(super) fn needs_steady_consumer(&self) -> bool {
        self.0.auto_delete
            || self.0.arguments.get("x-single-active-consumer") == Some(Value::Bool(true))
    }
}

impl From<Queue> for WorkQueue {
    fn from(queue: Queue) -> Self {
        Self(queue)
    }
}

impl From<String> for WorkQueue {
    fn from(name: String) -> Self {
        Self(Queue::quorum(name))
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
