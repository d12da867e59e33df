//! Hearing of commits. A notification that is missed costs only the wait for the next poll.

use std::convert::Infallible;

use sqlx::PgPool;
use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::backoff::Backoff;

/// The payload is the table's name.
pub(super) const CHANNEL: &str = "broker_kit_outbox";

/// Rings `bell` for each commit that notifies with `signal`.
pub(super) async fn ring_on_commit(pool: &PgPool, signal: &str, bell: &Notify) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        let since = Instant::now();
        if let Err(cause) = listen(pool, signal, bell).await {
            tracing::warn!(%cause, "the outbox relay cannot listen for commits, and polls meanwhile");
        }
        backoff.held_for(since.elapsed());
        backoff.wait().await;
    }
}

/// Until the connection is lost. It is not one of the user's pool, which it would take for good.
async fn listen(pool: &PgPool, signal: &str, bell: &Notify) -> Result<(), sqlx::Error> {
    let options = (*pool.connect_options()).clone();
    let own = PgPoolOptions::new().max_connections(1).connect_lazy_with(options);
    let mut listener = PgListener::connect_with(&own).await?;
    listener.eager_reconnect(false);
    listener.listen(CHANNEL).await?;
    // For what was committed while nobody listened.
    bell.notify_one();
    while let Some(notification) = listener.try_recv().await? {
        if notification.payload() == signal {
            bell.notify_one();
        }
    }
    Ok(())
}
