//! The four ways in which a publish ends other than confirmed.

use std::sync::Arc;

use crate::{CloseReason, Error, Message};

/// Why a publish was not confirmed, and so what may have become of the message.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PublishError {
    /// The broker returned it: no queue is bound for it.
    #[error("no queue is bound to exchange \"{exchange}\" for routing key \"{routing_key}\"")]
    Unroutable {
        /// The exchange, with control characters escaped.
        exchange: Arc<str>,
        /// The routing key, with control characters escaped.
        routing_key: Arc<str>,
    },
    /// The broker would not take it. With several queues bound, some may have.
    #[error("the broker refused the message: {0}")]
    Refused(#[source] Refusal),
    /// It certainly never left this process.
    #[error("the message was not sent: {0}")]
    NotSent(#[source] Error),
    /// It was written and never confirmed, so it may or may not arrive.
    #[error("the message was sent but not confirmed: {0}")]
    Unknown(#[source] Error),
}

impl PublishError {
    pub(crate) fn unroutable(returned: &Message) -> Self {
        Self::Unroutable {
            exchange: returned.exchange().to_string().into(),
            routing_key: returned.routing_key().to_string().into(),
        }
    }
}

/// How the broker refused a message.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// With a nack.
    #[error("a queue is full or unavailable")]
    Nacked,
    /// By closing the channel: a missing exchange or permission, or an invalid property.
    #[error("{0}")]
    ChannelClosed(Arc<CloseReason>),
}
