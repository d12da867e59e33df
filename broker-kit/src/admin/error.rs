//! Why an operation could not begin, or had to end.

use std::io;

use crate::Error;

/// Why an operation could not begin, or had to end. No message is lost by it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// The broker could not be reached or refused, or a setting cannot be used.
    #[error("{0}")]
    Broker(#[from] Error),
    /// The queue of this name is missing.
    #[error("there is no queue {0:?} in this virtual host")]
    NoQueue(String),
    /// The exchange of this name is missing.
    #[error("there is no exchange {0:?} in this virtual host")]
    NoExchange(String),
    /// The queue lacks the exchange that replays and imports go through.
    #[error(
        "{queue:?} is not in broker-kit's layout: there is no exchange {exchange:?} as a worker declares it"
    )]
    OtherLayout {
        /// The work queue.
        queue: String,
        /// Its exchange, which is missing, or has another type or other settings.
        exchange: String,
    },
    /// Looking at the DLQ's messages would bring them closer to being dropped.
    #[error(
        "{queue:?} drops a message that was read and put back more than {limit} times, so it was not read"
    )]
    DeliveryLimit {
        /// The DLQ.
        queue: String,
        /// Its `x-delivery-limit`, or the broker's default.
        limit: i64,
    },
    /// The broker would not say whether looking at the DLQ's messages is safe.
    #[error(
        "{queue:?} may drop a message that is read and put back too often, so it was not read ({cause})"
    )]
    UnknownDeliveryLimit {
        /// The DLQ.
        queue: String,
        /// What the broker answered instead.
        cause: amqp_engine::Error,
    },
    /// Publishes failed for a reason that the next ones would meet too.
    #[error("the broker is taking no messages")]
    GaveUp,
    /// The input cannot be used from this line on.
    #[error("line {number}: {problem}")]
    Line {
        /// Counted from 1.
        number: u64,
        /// What is wrong with it.
        problem: String,
    },
    /// Reading the input or writing the output failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<amqp_engine::Error> for AdminError {
    fn from(cause: amqp_engine::Error) -> Self {
        Self::Broker(cause.into())
    }
}
