//! One relay with default settings, on a table that is full when it starts.

use anyhow::{Context, Result, ensure};
use broker_kit::outbox::Outbox;
use broker_kit::sqlx::{self, AssertSqlSafe, PgPool};
use broker_kit::{Broker, millis};

use crate::message;
use crate::workload::Job;
use crate::workload::meter::{Meter, Sample};

#[tokio::main(flavor = "current_thread")]
pub async fn run(job: &'static Job) -> Result<Sample> {
    let pool = PgPool::connect(job.store_url.as_deref().context("there is no database")?).await?;
    let outbox = Outbox::builder(pool.clone()).await?;
    fill(&outbox, &pool, job).await?;
    let broker = Broker::builder().node(crate::clients::engine::options(job)?).connect().await?;

    let meter = Meter::default();
    meter.start();
    let relay = outbox.relay(&broker).start().await?;
    while relay.stats().relayed < job.count {
        ensure!(relay.stats().failed == 0, "rows failed");
        tokio::time::sleep(millis(2)).await;
    }
    meter.stop(job.count);

    ensure!(broker.shutdown().await.is_clean(), "the shutdown was not clean");
    ensure!(outbox.backlog().await?.waiting == 0, "rows are left");
    meter.sample()
}

/// Enqueues one row and copies it, which is quicker than enqueueing them all.
async fn fill(outbox: &Outbox, pool: &PgPool, job: &Job) -> Result<()> {
    const COLUMNS: &str = "exchange, routing_key, properties, body";
    let (mut transaction, body) = (pool.begin().await?, message::body(job.shape.body_size));
    outbox.enqueue(&mut transaction, &job.names.exchange, job.names.key(0), body).await?;
    let copy = format!(
        "INSERT INTO broker_kit_outbox ({COLUMNS})
        SELECT {COLUMNS} FROM broker_kit_outbox, generate_series(2, $1)"
    );
    sqlx::query(AssertSqlSafe(copy)).bind(job.count as i64).execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}
