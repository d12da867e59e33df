//! What the `broker-kit` command does, for programs. Needs the feature `admin`.
//!
//! - [`QueueAdmin`] counts a work queue's messages, and reads, replays, exports, imports and
//!   purges its dead letters.
//! - [`Feed`] publishes lines of text.
//! - [`Program`] handles messages by running another program.
//! - [`Load`] measures a broker, and checks that it loses nothing.
//!
//! ```no_run
//! use broker_kit::admin::{QueueAdmin, Selection};
//!
//! # async fn run(broker: broker_kit::Broker) -> Result<(), broker_kit::admin::AdminError> {
//! let orders = QueueAdmin::new(&broker, "orders")?;
//! let report = orders.replay(Selection::all().error_containing("timed out")).run(|_| ()).await?;
//! println!("{} replayed, {} left in the DLQ after a failure", report.replayed, report.failed);
//! # Ok(()) }
//! ```

mod browse;
mod delivery_limit;
mod error;
mod feed;
mod import;
mod json;
mod letter;
mod lines;
mod load;
mod pipeline;
mod program;
mod queue;
mod replay;
mod scan;

pub use self::browse::Browser;
pub use self::error::AdminError;
pub use self::feed::{Feed, FeedReport, Outcome};
pub use self::import::check_export;
pub use self::letter::{DeadLetter, ErrorSummary, Selection};
pub use self::load::{Latency, Load, LoadCounts, LoadReport};
pub use self::program::Program;
pub use self::queue::{QueueAdmin, QueueRole, QueueStatus};
pub use self::replay::{Replay, ReplayEvent, ReplayReport};

use amqp_engine::{Channel, ChannelMode, Connection, QueueInfo, ReplyCode};

use crate::{Broker, Error};

/// Whether the broker has an exchange of this name.
pub async fn exchange_exists(broker: &Broker, name: &str) -> Result<bool, AdminError> {
    if name.is_empty() {
        return Ok(true);
    }
    Ok(if_found(spare_channel(broker).await?.inspect_exchange(name).await)?.is_some())
}

async fn require_exchange(broker: &Broker, name: &str) -> Result<(), AdminError> {
    let exists = exchange_exists(broker, name).await?;
    exists.then_some(()).ok_or_else(|| AdminError::NoExchange(name.into()))
}

async fn inspect_queue(broker: &Broker, name: &str) -> Result<Option<QueueInfo>, AdminError> {
    if_found(spare_channel(broker).await?.inspect_queue(name).await)
}

async fn require_queue(broker: &Broker, name: &str) -> Result<QueueInfo, AdminError> {
    inspect_queue(broker, name).await?.ok_or_else(|| AdminError::NoQueue(name.into()))
}

/// A channel that a refusal may close, on the connection that an alarm cannot block.
async fn spare_channel(broker: &Broker) -> Result<Channel, Error> {
    let open = |connection: Connection| async move {
        Ok(connection.open_channel_with(ChannelMode::Unconfirmed).await?)
    };
    broker.0.consuming.establish(open).await
}

fn if_found<T>(result: Result<T, amqp_engine::Error>) -> Result<Option<T>, AdminError> {
    match result.map_err(Error::from) {
        Ok(found) => Ok(Some(found)),
        // The same code answers a queue whose node is down, which is not permanent.
        Err(ref error @ Error::Amqp(amqp_engine::Error::ChannelClosed(ref reason)))
            if reason.code == ReplyCode::NOT_FOUND && error.is_permanent() =>
        {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}
