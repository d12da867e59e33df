//! Keeping healthy messages flowing while failed ones wait for their copies.

use std::sync::atomic::Ordering;
use std::time::Duration;

use amqp_engine::Error as AmqpError;

use super::{Intake, Width};
use crate::{Event, lock, millis};

/// How often to look whether credit should be won back, while messages are parked.
pub(super) const PARKING_CHECK: Duration = millis(20);

impl Intake {
    /// Parked messages stay unacked, and use up their consumer's prefetch. A new consumer has all
    /// of its own, so healthy messages keep flowing until the parked ones reach their byte cap.
    pub(super) async fn win_back_credit(&mut self) -> Result<(), AmqpError> {
        let worker = self.worker.clone();
        let subscription = self.subscription.as_mut().ok_or(AmqpError::Closed)?;
        let parked = *worker.copier.parked().borrow();
        subscription.parked_before = subscription.parked_before.min(parked);
        let (held, width) = (parked - subscription.parked_before, subscription.width);
        let prefetch =
            if width == Width::Narrow { 1 } else { usize::from(worker.settings.prefetch) };

        let may_renew = worker.copier.bytes() < worker.settings.max_parked_bytes
            && !worker.needs_steady_consumer();
        let is_stalled =
            (!may_renew && held >= prefetch) || (parked > 0 && worker.has_too_many_copies());
        if worker.stalled.swap(is_stalled, Ordering::Relaxed) != is_stalled {
            let queue = lock(&worker.queue_name).clone();
            worker.core.reporter.emit(if is_stalled {
                Event::WorkerStalled { queue }
            } else {
                Event::WorkerResumed { queue }
            });
        }
        // With work queued here, the handlers are not short of credit.
        if may_renew && held >= prefetch.div_ceil(4) && worker.pool.load().queued <= prefetch / 4 {
            self.renew(width).await?;
        }
        Ok(())
    }
}
