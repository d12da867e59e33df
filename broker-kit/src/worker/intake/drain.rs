//! A worker's end: finishing what has begun, and giving back the rest.

use std::sync::Arc;

use amqp_engine::{Error as AmqpError, QueueKind, Settlement};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::Intake;
use crate::ShutdownReport;
use crate::broker::Deadlines;
use crate::worker::layout::Step;
use crate::worker::pool::Work;
use crate::worker::{Shared, Worker};

impl Intake {
    pub(super) async fn drain(
        mut self,
        deadlines: Deadlines,
        mut slots: JoinSet<()>,
    ) -> ShutdownReport {
        let worker = self.worker.clone();
        let (began, before) = (Instant::now(), Worker(worker.clone()).stats());
        let mut report = ShutdownReport::default();
        let mut unstarted = worker.pool.take_unstarted();

        // Other replicas get the waiting messages at once, unless they must not overtake ours.
        if !worker.needs_steady_consumer() {
            let _ = timeout_at(deadlines.work, async {
                let consumer = &mut self.subscription.as_mut()?.consumer;
                consumer.cancel().await.ok()?;
                while let Some(Ok(delivery)) = consumer.recv().await {
                    self.suspects.push_back((delivery, 0));
                }
                Some(())
            })
            .await;
            let held = self.suspects.drain(..).map(|(delivery, _)| delivery);
            unstarted.extend(held.filter_map(|delivery| worker.open_delivery(delivery)));
            report.released = unstarted.len() as u64;
            unstarted.drain(..).for_each(|work| worker.hand_back(work));
        }
        let _ = timeout_at(deadlines.work, async {
            worker.pool.drained().await;
            worker.control().run_last_tasks().await;
            worker.copier.drained().await;
        })
        .await;

        let after = Worker(worker.clone()).stats();
        report.finished = after.handled - before.handled;
        report.cut_off = (after.running + after.parked) as u64;

        // The close comes first, so that it returns all that is left once, and in order.
        let close = async {
            let Some(subscription) = &self.subscription else {
                // What finished meanwhile could not be acked, and will be handled again.
                return self.last_loss.clone().filter(|_| before.running + before.parked > 0);
            };
            let channel = subscription.consumer.channel();
            let closed = timeout_at(deadlines.close, worker.leave(channel)).await;
            closed.unwrap_or(Err(AmqpError::Timeout("shutting down"))).err()
        };
        let cut_off = async {
            slots.abort_all();
            worker.copier.stop();
        };
        (report.close_error, ()) = futures_util::future::join(close, cut_off).await;
        unstarted.append(&mut worker.pool.take_all());
        report.released += self.release(unstarted);
        report.elapsed = began.elapsed();
        report
    }
}

impl Shared {
    /// Gives back what a stopping worker has not begun. In a rolling restart one replica after
    /// another would do so, and make suspects of healthy messages. So a message that has come back
    /// before returns as a copy, whose count starts anew.
    fn hand_back(self: &Arc<Self>, work: Work) {
        let can_copy = || {
            !self.retries_in_place()
                && self.origin.layout.work_queue().is(QueueKind::Quorum)
                && [&self.core.publishing, &self.core.retrying]
                    .iter()
                    .all(|link| link.problem().is_none())
        };
        let Some(job) = work.into_whole() else { return };
        // A copy could not have the `user_id` that the broker has vouched for.
        match job.redelivered && job.message.properties().user_id.is_none() && can_copy() {
            true => self.copy(job.message, job.ticket, Step::Return, None),
            false => job.ticket.settle(Settlement::Release),
        }
    }
}
