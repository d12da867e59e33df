//! A relay in a process of its own, for the outbox drill to kill. It ends when its input does.
//!
//! Usage: `outbox-relay AMQP_URL DATABASE_URL TABLE`

use anyhow::{Result, anyhow};
use broker_kit::outbox::Outbox;
use broker_kit::sqlx::PgPool;
use broker_kit::{Broker, millis};

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [amqp_url, database_url, table] = arguments
        .try_into()
        .map_err(|_| anyhow!("usage: outbox-relay AMQP_URL DATABASE_URL TABLE"))?;

    let broker = Broker::connect(amqp_url).await?;
    let outbox = Outbox::builder(PgPool::connect(&database_url).await?).table(table).await?;
    outbox.relay(&broker).batch_size(100).poll_interval(millis(100)).start().await?;

    tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()))
        .await??;
    broker.shutdown().await;
    Ok(())
}
