//! Keeping a publish log on a live channel.

use amqp_engine::codec::method::BasicPublish;
use amqp_engine::{Channel, Connection, PublishLog};
use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::link::Link;
use crate::rpc::{Line, Switchboard};
use crate::{Error, Topology};

/// Declares `topology` and attaches `log` to a new channel whenever the last one ends, which
/// sends the unconfirmed again. Returns once the link is closed.
pub(crate) async fn keep_attached(
    link: &Link,
    log: &PublishLog,
    topology: &Topology,
    replies: Option<&Switchboard>,
    attached: impl Fn(),
) {
    let mut backoff = Backoff::default();
    let attach = |connection| attach(connection, log, topology, replies);
    while let Ok((channel, line)) = link.recover("a publisher", &mut backoff, attach).await {
        attached();
        let since = Instant::now();
        let serve = async {
            if let Some(line) = line {
                line.run().await;
            }
            channel.closed().await
        };
        let cause = tokio::select! {
            cause = serve => cause,
            never = link.watch_confirms(log) => match never {},
        };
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

async fn attach<'a>(
    connection: Connection,
    log: &PublishLog,
    topology: &Topology,
    replies: Option<&'a Switchboard>,
) -> Result<(Channel, Option<Line<'a>>), Error> {
    topology.apply(&connection).await?;
    let channel = connection.open_channel().await?;
    let line = match replies {
        Some(switchboard) => Some(switchboard.listen(&channel).await?),
        None => None,
    };
    channel.attach(log)?;
    Ok((channel, line))
}
