//! Telling an empty queue from a node that is cut off from its cluster. To a consumer both are
//! silence, but only a working queue can add another consumer.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use amqp_engine::{ChannelMode, ConsumeOptions, QueueKind};
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep};

use super::Shared;
use crate::{Error, lock, millis, secs};

/// The limits on the time between two looks.
const SHORTEST: Duration = millis(250);
const LONGEST: Duration = secs(30);

/// Between them, it is the time that this many messages take, so a sparse queue is seldom asked.
const EXPECTED: f64 = 10.0;

pub(super) struct Lookout {
    worker: Arc<Shared>,
    is_needed: bool,
    span: Duration,
    taken: u64,
    timer: Pin<Box<Sleep>>,
    question: JoinSet<Result<(), Error>>,
}

impl Lookout {
    pub(super) fn new(worker: Arc<Shared>) -> Self {
        Self {
            is_needed: worker.core.consuming.has_other_nodes()
                && worker.origin.layout.work_queue().is(QueueKind::Quorum),
            span: SHORTEST,
            taken: worker.pool.load().taken,
            timer: Box::pin(sleep(SHORTEST)),
            question: JoinSet::new(),
            worker,
        }
    }

    pub(super) fn is_needed(&self) -> bool {
        self.is_needed
    }

    /// Run this while waiting on a live consumer. It is safe to drop and to run again.
    pub(super) async fn watch(&mut self) -> Infallible {
        loop {
            self.timer.as_mut().await;
            let load = self.worker.pool.load();
            let came = load.taken.saturating_sub(std::mem::replace(&mut self.taken, load.taken));
            // A worker without credit is silent for a reason of its own.
            let has_credit =
                load.queued + load.running == 0 && !self.worker.stalled.load(Ordering::Relaxed);
            while self.question.try_join_next().is_some() {}
            if came == 0 && has_credit && self.question.is_empty() {
                self.question.spawn(ask(self.worker.clone()));
            }
            if came > 0 || has_credit {
                self.span = next_span(self.span, came);
            }
            self.timer.as_mut().reset(Instant::now() + self.span);
        }
    }
}

fn next_span(span: Duration, came: u64) -> Duration {
    span.mul_f64((EXPECTED / came as f64).min(2.0)).clamp(SHORTEST, LONGEST)
}

/// Subscribes for a moment, behind every other consumer so as to get no message.
///
/// On a channel of its own: a cut-off node keeps the channel that waits for it, with all of its
/// deliveries, for a minute after the connection has gone.
async fn ask(worker: Arc<Shared>) -> Result<(), Error> {
    let (link, queue) = (&worker.core.consuming, lock(&worker.queue_name).clone());
    let channel = link.connection().await?.open_channel_with(ChannelMode::Unconfirmed).await?;
    let options = ConsumeOptions::new().prefetch(1).argument("x-priority", i32::MIN);
    link.watching(channel.consume(&queue, &options)).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_queue_is_watched_closely_and_an_idle_one_seldom() {
        assert_eq!(next_span(SHORTEST, 0), SHORTEST * 2);
        assert_eq!(next_span(LONGEST, 0), LONGEST);
        assert_eq!(next_span(secs(10), 10), secs(10));
        assert_eq!(next_span(LONGEST, 10_000), SHORTEST);
    }
}
