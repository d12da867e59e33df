//! Requests that a server in the same process echoes.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use tokio::task::JoinSet;

use super::Job;
use super::meter::Meter;
use crate::message;

/// Makes calls over direct reply-to.
pub trait Caller: Send + Sync + 'static {
    /// Sends a confirmed request, and gives the reply's body.
    fn call(&self, key: &str, body: Bytes) -> impl Future<Output = Result<Bytes>> + Send;
}

/// As many tasks as the window is wide each make one call after another.
pub async fn run(
    job: &'static Job,
    meter: &'static Meter,
    caller: &'static impl Caller,
) -> Result<()> {
    let (shape, key) = (&job.shape, job.names.key(0));
    let body = message::body(shape.body_size);
    // The first reply may have to open a channel.
    caller.call(key, Bytes::from_static(body)).await?;

    meter.start();
    let mut tasks = JoinSet::new();
    for task in 0..shape.window as u64 {
        tasks.spawn(async move {
            for _ in (task..job.count).step_by(shape.window) {
                let start = Instant::now();
                let reply = caller.call(key, Bytes::from_static(body)).await?;
                message::check_body(&reply, shape.body_size)?;
                if shape.window == 1 {
                    meter.record_latency(start);
                }
            }
            anyhow::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    meter.stop(job.count);
    Ok(())
}
