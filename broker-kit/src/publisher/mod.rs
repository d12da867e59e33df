//! Publishing that survives reconnects.

mod builder;
mod id;
mod keeper;
mod outflow;
mod outgoing;
mod packer;
mod receipt;
mod timestamp;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::builder::Settings;
pub use self::builder::{Packing, PublisherBuilder, WhenFull};
pub(crate) use self::id::Ids;
pub(crate) use self::keeper::keep_attached;
pub(crate) use self::outflow::{Lease, Outflow};
pub use self::outgoing::Outgoing;
pub(crate) use self::outgoing::expiration;
pub use self::receipt::Receipt;
use crate::{PublishError, PublishStats};

/// Publishes to one exchange. Clones share its channel, its order and its limits.
///
/// Messages are persistent, mandatory and confirmed, and get a `message_id` and a timestamp.
/// One deadline (30 s) covers waiting for room, reconnecting and the confirm. Until then an
/// unconfirmed message is sent again after a reconnect, in order and under the same id, so a
/// consumer may see it twice. Any end other than confirmed is a [`PublishError`].
///
/// ```no_run
/// # async fn run(events: broker_kit::Publisher, lines: Vec<String>) -> Result<(), broker_kit::PublishError> {
/// events.publish("greeting", "hello").await?;
///
/// // `send` waits for room only, so this loop pipelines.
/// let mut receipts = Vec::new();
/// for line in &lines {
///     receipts.push(events.send("line", line).await?);
/// }
/// for receipt in receipts {
///     receipt.await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Publisher(Arc<Shared>);

struct Shared {
    exchange: String,
    outflow: Lease,
}

impl Publisher {
    /// Publishes bytes, text, [`Json`](crate::Json) or an [`Outgoing`], and waits for the confirm.
    ///
    /// Dropping this future does not withdraw a message that has found room.
    #[inline]
    pub async fn publish<'a>(
        &self,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<(), PublishError> {
        self.send(routing_key, message).await?.await
    }

    /// Waits only for room. The [`Receipt`] then gives the outcome.
    ///
    /// If this future is dropped, nothing was taken.
    #[inline]
    pub fn send<'a>(
        &self,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> impl Future<Output = Result<Receipt, PublishError>> {
        self.0.outflow.send(&self.0.exchange, routing_key, message.into())
    }

    /// Waits until nothing is in flight. The outcomes are in the receipts and the [`stats`](Self::stats).
    pub async fn flush(&self) {
        self.0.outflow.flush().await;
    }

    /// What this publisher holds and has done. With packing, the counts are of items.
    pub fn stats(&self) -> PublishStats {
        self.0.outflow.stats()
    }

    /// The exchange's name.
    pub fn exchange(&self) -> &str {
        &self.0.exchange
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("exchange", &self.0.exchange).finish_non_exhaustive()
    }
}
