//! The queue and binding arguments that RabbitMQ knows, with their types.
//!
//! The broker refuses an option that the queue's kind lacks, and names it.

use std::time::Duration;

use crate::{Binding, Queue, QueueKind, Table, Value};

impl Queue {
    /// Dead-letters or drops a message that has waited this long. Not for streams.
    #[must_use]
    pub fn message_ttl(self, ttl: Duration) -> Self {
        self.argument("x-message-ttl", whole(ttl, Duration::from_millis(1)))
    }

    /// Holds at most this many waiting messages, and then [refuses](Self::overflow) publishes.
    /// Not for streams.
    #[must_use]
    pub fn max_length(self, messages: u64) -> Self {
        self.limit("x-max-length", messages)
    }

    /// Holds at most this many bytes of waiting bodies, and then [refuses](Self::overflow)
    /// publishes. A stream drops its oldest segments instead.
    #[must_use]
    pub fn max_bytes(self, bytes: u64) -> Self {
        self.limit("x-max-length-bytes", bytes)
    }

    /// What happens at a length limit. Default: [`Overflow::RejectPublish`].
    #[must_use]
    pub fn overflow(self, overflow: Overflow) -> Self {
        self.argument("x-overflow", overflow.as_str())
    }

    /// Has a classic queue deliver higher priorities first, from 0 to `highest`. A quorum queue
    /// needs no option for this, from RabbitMQ 4.0.
    #[must_use]
    pub fn max_priority(self, highest: u8) -> Self {
        self.argument("x-max-priority", i32::from(highest))
    }

    /// Delivers to one consumer at a time, while the others stand by. Not for streams.
    #[must_use]
    pub fn single_active_consumer(self) -> Self {
        self.argument("x-single-active-consumer", true)
    }

    /// Has a quorum queue dead-letter a message that came back unsettled more often than this.
    #[must_use]
    pub fn delivery_limit(self, returns: u32) -> Self {
        self.argument("x-delivery-limit", i64::from(returns))
    }

    /// Has a stream drop the segments that are older than this, in whole seconds.
    #[must_use]
    pub fn max_age(self, age: Duration) -> Self {
        self.argument("x-max-age", &format!("{}s", whole(age, Duration::from_secs(1))))
    }

    /// Deletes the queue when its last consumer goes. Only for classic queues.
    #[must_use]
    pub fn auto_delete(self) -> Self {
        Self { auto_delete: true, ..self }
    }

    /// Whether it is declared as this kind.
    pub fn is(&self, kind: QueueKind) -> bool {
        self.arguments.get("x-queue-type").and_then(Value::as_str) == Some(kind.as_str())
    }

    /// Left to itself, the broker would confirm a publish and drop the oldest message for it.
    fn limit(self, key: &str, limit: u64) -> Self {
        let queue = self.argument(key, i64::try_from(limit).unwrap_or(i64::MAX));
        match queue.is(QueueKind::Stream) || queue.arguments.get("x-overflow").is_some() {
            true => queue,
            false => queue.overflow(Overflow::RejectPublish),
        }
    }
}

/// What a queue does at its length limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// Refuses new messages, so that their publishers know.
    RejectPublish,
    /// Dead-letters or drops the oldest message.
    DropHead,
}

impl Overflow {
    /// The value of `x-overflow`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::RejectPublish => "reject-publish",
            Self::DropHead => "drop-head",
        }
    }
}

/// Which messages a headers exchange routes along a binding.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderMatch {
    /// Those that have every one of these headers, with the same value.
    All(Table),
    /// Those that have at least one.
    Any(Table),
}

impl Binding {
    /// Says what a headers exchange routes along this binding. Its key plays no part there.
    #[must_use]
    pub fn matching(mut self, headers: HeaderMatch) -> Self {
        let (mode, headers) = match &headers {
            HeaderMatch::All(headers) => ("all", headers.view()),
            HeaderMatch::Any(headers) => ("any", headers.view()),
        };
        self.arguments = headers.into();
        // Otherwise the broker skips names that begin with `x-`, and routes more than was asked for.
        match headers.iter().flatten().any(|(name, _)| name.as_bytes().starts_with(b"x-")) {
            true => self.argument("x-match", &format!("{mode}-with-x")),
            false => self.argument("x-match", mode),
        }
    }
}

/// Rounds up, since zero means "at once" to the broker.
fn whole(span: Duration, unit: Duration) -> i64 {
    i64::try_from(span.as_nanos().div_ceil(unit.as_nanos())).unwrap_or(i64::MAX)
}
