//! Returning dead letters to their work queue.

use std::pin::pin;

use amqp_engine::{Acker, Confirm, Publish, ShortStr};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::pipeline::{UnderWay, Verbatim, pipeline};
use super::scan::Scan;
use super::{AdminError, DeadLetter, QueueAdmin, Selection, require_queue};
use crate::error::require_positive;
use crate::rate::Rate;
use crate::worker::{Step, copy_properties};
use crate::{PublishError, after};

/// A replay's settings, from [`QueueAdmin::replay`].
///
/// A message leaves the DLQ only once its copy is confirmed and routed, so a replay that is killed
/// repeats some and loses none. Handlers see the original id, exchange and routing key. It ends
/// with the messages that were there when it began, even if they fail again meanwhile.
///
/// From a DLQ that has a delivery limit, or may have one, it takes one message at a time and stops
/// at the first whose copy fails. That message alone has then used one delivery.
#[derive(Debug)]
#[must_use = "it does nothing until it is run"]
pub struct Replay {
    admin: QueueAdmin,
    selection: Selection,
    rate: Option<u32>,
    keeps_attempts: bool,
}

/// What became of one message.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ReplayEvent<'a> {
    /// Its `message_id`.
    pub id: Option<ShortStr<'a>>,
    /// Which of the [selection's ids](Selection::id) it has, itself or in the items of a pack.
    pub selected_ids: &'a [String],
    /// Why it stays in the DLQ, if it does.
    pub error: Option<&'a PublishError>,
    /// Its place in the DLQ, from 1.
    pub position: u64,
}

/// What a replay did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplayReport {
    /// Messages that moved to the work queue.
    pub replayed: u64,
    /// Messages whose copies were not confirmed, and that stay in the DLQ.
    pub failed: u64,
    /// Whether it came to its end. It does not if it is stopped, the broker takes nothing, or a
    /// copy fails and the DLQ may have a delivery limit.
    pub finished: bool,
}

/// A message whose copy is under way.
struct Original {
    acker: Acker,
    id: Option<Vec<u8>>,
    selected_ids: Vec<String>,
    position: u64,
}

impl Replay {
    pub(super) fn new(admin: QueueAdmin, selection: Selection) -> Self {
        Self { admin, selection, rate: None, keeps_attempts: false }
    }

    /// Replays at most this many messages a second. Default: no limit.
    pub fn rate(self, per_second: u32) -> Self {
        Self { rate: Some(per_second), ..self }
    }

    /// Keeps each message's count of failures, in place of giving it the whole ladder again.
    pub fn keep_attempts(self) -> Self {
        Self { keeps_attempts: true, ..self }
    }

    /// Replays, and tells `observe` of each message. It goes on past those that fail, unless the
    /// DLQ may have a delivery limit.
    pub async fn run(
        self,
        observe: impl FnMut(ReplayEvent<'_>),
    ) -> Result<ReplayReport, AdminError> {
        self.run_until(std::future::pending(), observe).await
    }

    /// Like [`run`](Self::run), but ends early once `stop` resolves, with nothing repeated.
    pub async fn run_until(
        self,
        stop: impl Future<Output = ()>,
        mut observe: impl FnMut(ReplayEvent<'_>),
    ) -> Result<ReplayReport, AdminError> {
        self.rate.map_or(Ok(()), |rate| require_positive("rate", rate))?;
        require_queue(&self.admin.broker, self.admin.layout.queue()).await?;
        let exchange = self.admin.exchange().await?;
        let mut scan = Scan::taking(&self.admin, self.selection.clone()).await?;
        let copies = Verbatim::new(&self.admin.broker);

        let ((tally, progress), mut kept) = (watch::channel(ReplayReport::default()), Vec::new());
        let settle = |Original { acker, id, selected_ids, position },
                      outcome: Result<(), PublishError>| {
            observe(ReplayEvent {
                id: id.as_ref().map(Into::into),
                selected_ids: &selected_ids,
                error: outcome.as_ref().err(),
                position,
            });
            if outcome.is_ok() {
                tally.send_modify(|report| report.replayed += 1);
                // If the channel is gone, closing the scan says so.
                let _ = acker.ack();
            } else {
                tally.send_modify(|report| report.failed += 1);
                kept.push(acker);
            }
        };
        let finished = pipeline(
            |under_way| self.send(&mut scan, &copies, exchange, stop, progress, under_way),
            settle,
        )
        .await;

        kept.into_iter().for_each(|acker| scan.hold(acker));
        let closed = scan.close().await;
        let report = ReplayReport { finished: finished?, ..*tally.borrow() };
        closed.map(|()| report)
    }

    /// Says whether it came to the end of the scan.
    async fn send(
        &self,
        scan: &mut Scan,
        copies: &Verbatim,
        exchange: &str,
        stop: impl Future<Output = ()>,
        mut progress: watch::Receiver<ReplayReport>,
        under_way: UnderWay<Original, Confirm>,
    ) -> Result<bool, AdminError> {
        let routing_key = self.admin.layout.routing_key(Step::Return, 0);
        let rate = self.rate.map(Rate::per_second);
        if let Some(rate) = self.rate {
            scan.limit_rounds(rate.into());
        }

        let mut stop = pin!(stop);
        while let Some(room) = under_way.room().await {
            tokio::select! {
                biased;
                () = &mut stop => break,
                () = wait_for_turn(rate.as_ref()) => {}
            }
            // A filter may search for long. Without one, to stop here would cost a delivery.
            let next = tokio::select! {
                biased;
                () = &mut stop, if self.selection.filters() => break,
                next = scan.next() => next?,
            };
            let Some((letter, acker)) = next else { return Ok(true) };
            if !acker.is_live() {
                return Ok(false);
            }
            let headers = self.headers(&letter);
            let copy = Publish::new(exchange, &routing_key, letter.body());
            let sent =
                copies.send(copy.properties(copy_properties(letter.properties(), &headers))).await;
            let id = letter.id().map(|id| id.as_bytes().to_vec());
            let selected_ids = self.selection.ids_of(&letter);
            room.send((Original { acker, id, selected_ids, position: scan.examined }, sent));
            if scan.is_fragile {
                let settled = progress.wait_for(|now| now.replayed + now.failed == scan.examined);
                if !settled.await.is_ok_and(|now| now.failed == 0) {
                    break;
                }
            }
        }
        Ok(false)
    }

    fn headers(&self, letter: &DeadLetter) -> crate::Table {
        let record = letter.record();
        let failures = if self.keeps_attempts { record.history.failures } else { 0 };
        record.replay_headers(&self.admin.layout, failures)
    }
}

async fn wait_for_turn(rate: Option<&Rate>) {
    let Some(rate) = rate else { return };
    let now = Instant::now();
    if let Some(turn) =
        rate.book(now, after(now, std::time::Duration::MAX)).filter(|turn| *turn > now)
    {
        sleep_until(turn).await;
    }
}
