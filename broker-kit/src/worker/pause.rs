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
        let unstarted = self.pool.take_unstarted();
        self.put_back(unstarted).await;
        self.cancel_and_put_back(consumer).await?;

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
        self.cancel_and_put_back(&mut consumer).await?;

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
    ) -> Result<(), AmqpError> {
        consumer.cancel().await?;
        let mut on_their_way = VecDeque::new();
        while let Some(delivery) = consumer.recv().await.transpose()? {
            on_their_way.extend(self.open_delivery(delivery));
        }
        self.put_back(on_their_way).await;
        Ok(())
    }

    async fn put_back(self: &Arc<Self>, unstarted: VecDeque<Work>) {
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
    }
}
