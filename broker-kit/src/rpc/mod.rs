//! Request and reply, over RabbitMQ's direct reply-to.
//!
//! ```no_run
//! # use broker_kit::{Broker, Exchange, Json};
//! # async fn run(broker: Broker) -> Result<(), broker_kit::BoxError> {
//! broker.worker("prices.quote").serve(|Json(units): Json<u64>| async move { Ok(Json(units * 3)) }).await?;
//!
//! let prices = broker.rpc(Exchange::default_exchange()).await?;
//! let Json(price): Json<u64> = prices.call("prices.quote", Json(14)).await?;
//! # Ok(()) }
//! ```

mod client;
mod server;
mod switchboard;

use std::time::Duration;

pub use self::client::{Client, ClientBuilder};
pub use self::server::Replying;
pub(crate) use self::server::report_failure;
pub(crate) use self::switchboard::{Line, Switchboard};
use crate::PublishError;

/// The pseudo-queue whose consumer gets the replies to its own channel's requests.
const REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Marks a reply as a failure, and holds its text.
const FAILURE_HEADER: &str = "x-broker-kit-reply-error";

/// Why a call gave no reply. As a handler's error, [`TimedOut`](Self::TimedOut) and
/// [`Interrupted`](Self::Interrupted) are transient.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The request was not confirmed. [`Unroutable`](PublishError::Unroutable) means that no
    /// queue is there for it.
    #[error("the request failed: {0}")]
    Request(#[from] PublishError),
    /// The handler failed, panicked or timed out. This is its error, with control characters escaped.
    #[error("the handler failed: {0}")]
    Handler(String),
    /// The request reached its queue, and no reply came in time. It may have been handled.
    #[error("no reply within {0:?}")]
    TimedOut(Duration),
    /// The request reached its queue, and then the channel for its reply was lost. It may be
    /// handled all the same.
    #[error("the reply cannot arrive: {0}")]
    Interrupted(#[source] amqp_engine::Error),
    /// The reply is not of the type that was asked for.
    #[error("unreadable reply: {0}")]
    Unreadable(String),
}
