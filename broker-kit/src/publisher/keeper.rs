//! Keeping a publish log on a live channel.

use amqp_engine::codec::method::BasicPublish;
use amqp_engine::{Channel, Connection, PublishLog};
use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::link::Link;
use crate::{Error, Topology};

/// Declares `topology` and attaches `log` to a new channel whenever the last one ends, which
/// sends the unconfirmed again. Returns once the link is closed.
pub(crate) async fn keep_attached(
    link: &Link,
    log: &PublishLog,
    topology: &Topology,
    attached: impl Fn(),
) {
    let mut backoff = Backoff::default();
    let attach = |connection| attach(connection, log, topology);
    while let Ok(channel) = link.recover("a publisher", &mut backoff, attach).await {
        attached();
        let since = Instant::now();
        let cause = channel.closed().await;
        backoff.held_for(since.elapsed());
        if let amqp_engine::Error::ChannelClosed(reason) = &cause {
            tracing::warn!(%cause, "a publisher lost its channel");
            // Each such close finds or fails a bad message, and its neighbours are waiting.
            if reason.cause == BasicPublish::ID {
                backoff = Backoff::default();
            }
        }
    }
}

async fn attach(
    connection: Connection,
    log: &PublishLog,
    topology: &Topology,
) -> Result<Channel, Error> {
    topology.apply(&connection).await?;
    let channel = connection.open_channel().await?;
    channel.attach(log)?;
    Ok(channel)
}
