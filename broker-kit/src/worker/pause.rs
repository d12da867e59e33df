//! A worker while middleware has it [paused](crate::middleware::Control::pause).
//!
//! Deliveries that it held on to would run into the broker's consumer time-out, and those that it
//! requeued into the delivery limit. So it cancels its consumer, and copies them to the back of
//! the queue. Each probe is then another message, and one bad message cannot keep it paused.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{Channel, ConsumeOptions, Consumer, Delivery, Error as AmqpError};
use tokio::time::{sleep, timeout};

use super::Shared;
use super::layout::Step;
use super::pool::Work;
use crate::middleware::Deferred;
use crate::{Failure, FailureKind, lock, millis};

/// After this long without a delivery, another is unlikely to be on its way.
const LULL: Duration = millis(100);

impl Shared {
    /// Whether a pause leaves the consumer alone, and has messages wait in their slots.
    pub(super) fn pauses_in_place(&self) -> bool {
        self.retries_in_place() || self.needs_steady_consumer()
    }

    /// Whether a failure is not the message's doing, and so costs it no step of the ladder.
    pub(super) fn excuses(&self, kind: FailureKind, failure: &Failure) -> bool {
        Deferred::is(failure)
            || (kind == FailureKind::Transient && self.control().probe_interval().is_some())
    }

    /// Cancels `consumer`, and lets in one delivery at a time until the pause is over.
    pub(super) async fn sit_out_pause(
        self: &Arc<Self>,
        consumer: &mut Consumer,
    ) -> Result<(), AmqpError> {
        // A quorum queue counts what is on its way at a cancel as redelivered. So nothing is settled
        // until the deliveries have dried up, which they do at the prefetch limit at the latest.
        let mut unstarted = self.pool.take_unstarted();
        while let Some(Ok(Some(delivery))) = self.while_paused(timeout(LULL, consumer.recv())).await
        {
            unstarted.extend(self.open_delivery(delivery?));
        }
        if self.control().probe_interval().is_none() {
            self.pool.push(&mut unstarted);
        }
        self.cancel_and_put_back(consumer, unstarted).await?;

        let channel = consumer.channel();
        while let Some(interval) = self.control().probe_interval() {
            tokio::select! {
                cause = channel.closed() => return Err(cause),
                probed = self.probe_after(interval, channel) => probed?,
            }
        }
        Ok(())
    }

    async fn probe_after(
        self: &Arc<Self>,
        interval: Duration,
        channel: &Channel,
    ) -> Result<(), AmqpError> {
        if self.while_paused(sleep(interval)).await.is_none() {
            return Ok(());
        }
        let queue = lock(&self.queue_name).clone();
        let mut consumer = channel.consume(&queue, &ConsumeOptions::new().prefetch(1)).await?;
        let probe: Option<Delivery> =
            self.while_paused(consumer.recv()).await.flatten().transpose()?;
        // Before the probe is settled, which would let the next delivery in.
        self.cancel_and_put_back(&mut consumer, VecDeque::new()).await?;

        self.pool
            .push(&mut probe.and_then(|probe| self.open_delivery(probe)).into_iter().collect());
        self.while_paused(self.pool.drained()).await;
        Ok(())
    }

    async fn while_paused<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.control().unpaused() => None,
            output = future => Some(output),
        }
    }

    async fn cancel_and_put_back(
        self: &Arc<Self>,
        consumer: &mut Consumer,
        mut unstarted: VecDeque<Work>,
    ) -> Result<(), AmqpError> {
        consumer.cancel().await?;
        while let Some(delivery) = consumer.recv().await.transpose()? {
            unstarted.extend(self.open_delivery(delivery));
        }
        for work in unstarted {
            match work {
                Work::Single(job) => self.copy(job.message, job.ticket, Step::Return, None),
                Work::Pack(pack) => {
                    self.split(*pack);
                    // A pack at a time, since its copies take far more memory than it does.
                    let _ = timeout(millis(100), self.copier.drained()).await;
                }
            }
        }
        Ok(())
    }
}
