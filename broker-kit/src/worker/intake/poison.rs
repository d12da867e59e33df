//! Finding the message that kills the process, and sparing its neighbours.
//!
//! A message that kills the process raises the delivery count of all that were prefetched with
//! it. So a message that has come back twice is a *suspect*: the worker takes no more, lets the
//! others finish, runs each suspect alone, and goes on at prefetch 1 until an unsuspicious
//! message arrives. A process that starts on a backlog starts at prefetch 1 too, since it may be
//! the one that crashed. From then on only the poison's own count rises, until it is dead-lettered
//! unopened.

use std::sync::Arc;

use amqp_engine::{Delivery, Error as AmqpError, Prefetch, QueueKind, Value};

use super::{Intake, Width};
use crate::worker::Shared;
use crate::worker::copier::PARKED_AFTER;
use crate::worker::pool::Work;

/// One return is any reconnect's doing.
pub(super) const SUSPECT_AFTER: i64 = 2;

/// Leaves an innocent suspect room for a few more outages.
const POISON_AFTER: i64 = 8;

/// What a worker has seen since its last unsuspicious delivery.
#[derive(Debug, Default)]
pub(super) struct Inquiry {
    /// Each raised the count of what the worker held, and was no crash.
    pub(super) lost_consumers: i64,
    /// The suspects after a culprit may have come back with it.
    has_blamed: bool,
}

impl Inquiry {
    fn finds_guilty(&self, count: i64) -> bool {
        !self.has_blamed && count - self.lost_consumers >= POISON_AFTER
    }
}

impl Intake {
    /// Runs each suspect with nothing beside it, so that a crash is its own.
    pub(super) async fn isolate(
        &mut self,
        is_first_delivery: bool,
        width: Width,
    ) -> Result<(), AmqpError> {
        let worker = self.worker.clone();
        let narrows = width == Width::Full && !worker.needs_steady_consumer();
        if narrows {
            self.cancel().await?;
        }
        // Suspects run in order, so of those that came back together, the first one crashed. A
        // consumer that cannot narrow has the others behind it, with counts as high.
        let mut may_blame = is_first_delivery || !worker.needs_steady_consumer();
        while !self.suspects.is_empty() {
            self.settle_down().await?;
            let Some((delivery, count)) = self.suspects.pop_front() else { break };
            let is_poison = std::mem::take(&mut may_blame) && self.inquiry.finds_guilty(count);
            // Splitting publishes, and under an alarm it is handling that has to go on.
            let can_wait = is_poison || !worker.copier.is_held_up();
            let splits = count >= SUSPECT_AFTER && !worker.retries_in_place() && can_wait;
            let work = match worker.open_delivery(delivery) {
                Some(Work::Single(job)) if splits && job.is_compressed_pack() => {
                    worker.open_compressed(job).await
                }
                work => work,
            };
            match work {
                Some(Work::Pack(pack)) if splits => worker.split(*pack),
                Some(work) if is_poison => {
                    self.inquiry.has_blamed = true;
                    worker.dead_letter_poison(work, count);
                }
                work => self.arrived.extend(work),
            }
            worker.pool.push(&mut self.arrived);
        }
        if narrows {
            self.settle_down().await?;
            self.resubscribe(Width::Narrow).await?;
        }
        Ok(())
    }

    /// Waits until no handler runs, and the broker has read the acks so far.
    async fn settle_down(&mut self) -> Result<(), AmqpError> {
        let channel = self.subscription.as_ref().ok_or(AmqpError::Closed)?.consumer.channel();
        let quiet = async {
            self.worker.pool.drained().await;
            self.worker.room_for_copies().await;
        };
        tokio::select! {
            () = quiet => {}
            cause = channel.closed() => return Err(cause),
        }
        if !self.worker.copier.is_held_up() {
            let _ = tokio::time::timeout(PARKED_AFTER, self.worker.copier.drained()).await;
        }
        channel.qos(Prefetch(1)).await
    }
}

impl Shared {
    /// How often a quorum queue has had the message back. On a first delivery, or from another
    /// kind of queue, the header can only be a stale or forged one.
    #[inline]
    pub(super) fn delivery_count(&self, delivery: &Delivery) -> i64 {
        if !delivery.redelivered() || !self.origin.layout.work_queue().is(QueueKind::Quorum) {
            return 0;
        }
        delivery.properties().header("x-delivery-count").and_then(Value::as_i64).unwrap_or(0)
    }

    fn dead_letter_poison(self: &Arc<Self>, work: Work, count: i64) {
        let reason =
            format!("delivered {count} times and never settled: it may crash its consumer");
        match work {
            Work::Single(job) => self.dead_letter(job.message, job.ticket, &reason),
            Work::Pack(mut pack) => {
                std::iter::from_fn(|| pack.next_job())
                    .for_each(|job| self.dead_letter(job.message, job.ticket, &reason));
            }
        }
    }
}
