//! Asking the broker how deep the workers' queues are.

use std::sync::Weak;
use std::time::Duration;

use amqp_engine::{Channel, ChannelMode};
use tokio::time::{sleep, timeout};

use super::catalog::{DLQ_DEPTH, QUEUE_DEPTH};
use crate::broker::Core;
use crate::link::Link;
use crate::{Error, Worker, secs};

const INTERVAL: Duration = secs(5);

/// A depth that cannot be learnt. The last known one would pass for current.
const UNKNOWN: f64 = f64::NAN;

pub(super) async fn keep_reporting(core: Weak<Core>) {
    while let Some(core) = core.upgrade().filter(|core| !core.is_closed()) {
        // A missing queue closes its channel, so this is none that a consumer uses.
        let mut channel = None;
        for worker in core.workers() {
            for (metric, queue) in queues_of(&worker) {
                let depth = match core.consuming.problem() {
                    None => {
                        timeout(INTERVAL, ask(&core.consuming, &mut channel, &queue)).await.ok()
                    }
                    Some(_) => None,
                };
                worker.meter().set(metric, depth.and_then(Result::ok).map_or(UNKNOWN, f64::from));
            }
        }
        drop((channel, core));
        sleep(INTERVAL).await;
    }
}

pub(super) fn forget(worker: &Worker) {
    queues_of(worker).for_each(|(metric, _)| worker.meter().set(metric, UNKNOWN));
}

fn queues_of(worker: &Worker) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let dlq = worker.dead_letter_queue().map(|name| (DLQ_DEPTH, name));
    [(QUEUE_DEPTH, worker.queue())].into_iter().chain(dlq)
}

async fn ask(link: &Link, kept: &mut Option<Channel>, queue: &str) -> Result<u32, Error> {
    let channel = match kept.take() {
        Some(channel) => channel,
        None => link.connection().await?.open_channel_with(ChannelMode::Unconfirmed).await?,
    };
    let depth = channel.inspect_queue(queue).await?.messages;
    *kept = Some(channel);
    Ok(depth)
}
