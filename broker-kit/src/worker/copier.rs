//! Moving a failed message to a delay queue or the DLQ: the original is acked only once its copy
//! is confirmed and routed.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use amqp_engine::{
    Confirm, Message, Publish, PublishLimits, PublishLog, Refusal, ReplyCode, Settlement,
};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::history::{Failed, copy_properties};
use super::layout::Step;
use super::ticket::Ticket;
use super::{Shared, count};
use crate::backoff::Backoff;
use crate::publisher::keep_attached;
use crate::{Event, Problem, PublishError, Topology, lock, millis};

/// When copies stand still for this long, or one is refused, their originals count as parked.
pub(super) const PARKED_AFTER: Duration = millis(100);

/// What a parked message costs besides its bytes: its task, and its copy in the log.
const PARKING_OVERHEAD: usize = 4096;

pub(super) struct Copier {
    /// Has no deadlines: a copy that timed out and was sent again would multiply.
    log: PublishLog,
    channel_opened: Once,
    tasks: Mutex<JoinSet<()>>,
    waiting: watch::Sender<usize>,
    /// What the waiting originals weigh, parked yet or not.
    bytes: AtomicUsize,
    /// How many of them are parked.
    parked: watch::Sender<usize>,
    /// After a refusal, one copy at a time tries again, for the ladder and for the DLQ.
    gates: [tokio::sync::Mutex<()>; 2],
    stopped: Notify,
}

impl Copier {
    pub(super) fn new() -> Self {
        // Whatever the broker delivered, it can take back.
        let mut limits = PublishLimits::default();
        limits.body_size = usize::MAX;
        Self {
            log: PublishLog::new(limits),
            channel_opened: Once::new(),
            tasks: Mutex::default(),
            waiting: watch::Sender::new(0),
            bytes: AtomicUsize::new(0),
            parked: watch::Sender::new(0),
            gates: Default::default(),
            stopped: Notify::new(),
        }
    }

    /// How many originals wait for their copies.
    pub(super) fn waiting(&self) -> usize {
        *self.waiting.borrow()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn parked(&self) -> watch::Receiver<usize> {
        self.parked.subscribe()
    }

    /// Whether any original is parked.
    pub(super) fn is_held_up(&self) -> bool {
        *self.parked.borrow() > 0
    }

    pub(super) async fn drained(&self) {
        let _ = self.waiting.subscribe().wait_for(|waiting| *waiting == 0).await;
    }

    async fn send(&self, copy: &Publish<'_>) -> Result<(), PublishError> {
        let mut appended = Withdrawing(None);
        appended.0.insert(self.log.append(copy).await?).await
    }

    /// Waits until the oldest copy has had no answer for a while. Copies that only queue behind a
    /// busy broker must keep their prefetch, or the worker would take in ever more to fail.
    async fn standstill(&self) {
        let oldest = || {
            let stats = self.log.stats();
            stats.accepted - stats.in_flight as u64
        };
        loop {
            let before = oldest();
            sleep(PARKED_AFTER).await;
            if oldest() == before {
                return;
            }
        }
    }

    /// Gives up on the copies that are left. The broker redelivers their originals.
    pub(super) fn stop(&self) {
        drop(std::mem::take(&mut *lock(&self.tasks)));
        self.log.abort(&amqp_engine::Error::Closed);
        self.stopped.notify_one();
    }
}

impl Shared {
    /// Copies `message` to `step` in the background, and then settles `ticket`.
    pub(super) fn copy(
        self: &Arc<Self>,
        message: Message,
        ticket: Ticket,
        step: Step,
        failed: Option<Failed>,
    ) {
        if self.origin.layout.exchange().is_none() {
            count(&self.counters.dead_lettered);
            return ticket.settle(Settlement::Discard);
        }
        self.copier.channel_opened.call_once(|| {
            let worker = self.clone();
            tokio::spawn(async move {
                let nothing = Topology::new();
                tokio::select! {
                    () = keep_attached(&worker.core.retrying, &worker.copier.log, &nothing, None, || ()) => {}
                    () = worker.copier.stopped.notified() => {}
                }
            });
        });

        let copy = Copy::new(self.clone(), &message, &ticket);
        let mut tasks = lock(&self.copier.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(copy.run(message, ticket, step, failed));
    }

    /// Whether more copies wait than may be parked. Prefetch alone does not keep them from that
    /// when they come from packs.
    pub(super) fn has_too_many_copies(&self) -> bool {
        self.copier.waiting() > self.max_copies()
    }

    pub(super) async fn room_for_copies(&self) {
        let mut waiting = self.copier.waiting.subscribe();
        let _ = waiting.wait_for(|waiting| *waiting <= self.max_copies()).await;
    }

    fn max_copies(&self) -> usize {
        self.settings.max_parked_bytes / PARKING_OVERHEAD + 2 * usize::from(self.settings.prefetch)
    }

    /// Declares again whatever of the topology was deleted.
    async fn repair(&self) {
        let repaired =
            async { self.topology.apply(&self.core.consuming.connection().await?).await };
        if let Err(cause) = repaired.await {
            let what = format!("the retry queues of {:?}", self.origin.layout.queue());
            self.core.reporter.emit(Event::RecoveryFailed { what, cause });
        }
    }
}

/// One copy under way, which counts as waiting, and perhaps parked, until it is dropped.
struct Copy {
    worker: Arc<Shared>,
    bytes: usize,
    /// A pack is held once, however many of its items wait.
    pack: Option<(usize, Arc<AtomicUsize>)>,
    parked: bool,
}

impl Copy {
    fn new(worker: Arc<Shared>, message: &Message, ticket: &Ticket) -> Self {
        worker.copier.waiting.send_modify(|waiting| *waiting += 1);
        let (bytes, pack) = (message.size() + PARKING_OVERHEAD, ticket.pack());
        worker.copier.bytes.fetch_add(bytes, Ordering::Relaxed);
        if let Some((size, copies)) = &pack
            && copies.fetch_add(1, Ordering::AcqRel) == 0
        {
            worker.copier.bytes.fetch_add(*size, Ordering::Relaxed);
        }
        Self { worker, bytes, pack, parked: false }
    }

    async fn run(mut self, message: Message, ticket: Ticket, step: Step, failed: Option<Failed>) {
        // Once the channel is gone, the broker redelivers the original, and a copy would only
        // repeat it.
        let settlement = tokio::select! {
            biased;
            () = ticket.lost() => Settlement::Release,
            settlement = self.send_until_taken(&message, &ticket, step, failed) => settlement,
        };
        let counters = &self.worker.counters;
        match (settlement, step) {
            (Settlement::Ack, Step::Retry(_)) => count(&counters.retried),
            (Settlement::Ack, Step::Dead) | (Settlement::Discard, _) => {
                count(&counters.dead_lettered)
            }
            _ => {}
        }
        ticket.settle(settlement);
    }

    /// Says how to settle the original.
    async fn send_until_taken(
        &mut self,
        message: &Message,
        ticket: &Ticket,
        step: Step,
        failed: Option<Failed>,
    ) -> Settlement {
        let worker = self.worker.clone();
        let (layout, copier) = (&worker.origin.layout, &worker.copier);
        let (routing_key, headers) = layout.copy_of(message, step, failed.as_ref());
        let exchange = layout.exchange().unwrap_or_default();
        let mut properties = copy_properties(message.properties(), &headers);
        if step == Step::Return {
            // It meets no delay that this could cut short.
            properties.expiration = message.properties().expiration;
        }
        let copy = Publish::new(exchange, &routing_key, message.body()).properties(properties);
        // Such a copy only spares the message a redelivery, which is not worth a stop's deadline.
        let is_optional = step == Step::Return && matches!(ticket, Ticket::Whole(_));

        let mut gate = None;
        let mut backoff = Backoff::default();
        loop {
            let park_at_standstill = async {
                if !matches!(worker.core.retrying.problem(), Some(Problem::Blocked(_))) {
                    copier.standstill().await;
                }
                self.park();
                std::future::pending().await
            };
            let sent = tokio::select! {
                biased;
                sent = copier.send(&copy) => sent,
                sent = park_at_standstill => sent,
            };
            let Err(error) = sent else { return Settlement::Ack };
            if is_optional && worker.stop.borrow().is_some() {
                return Settlement::Release;
            }
            let (queue, id) = (layout.queue(), copy.properties.message_id);
            if is_hopeless(&error) {
                tracing::warn!(queue, ?id, %error, "cannot copy a failed message, so it is rejected into the DLQ");
                return Settlement::Discard;
            }
            self.park();
            if gate.is_none() {
                // Whoever held the gate before may have mended what was wrong.
                gate = Some(copier.gates[usize::from(step == Step::Dead)].lock().await);
                continue;
            }
            tracing::warn!(queue, ?id, %error, "cannot copy a failed message yet, and keeps the original");
            // Boxed, since every parked message would carry the room for it.
            Box::pin(async {
                backoff.wait().await;
                if !matches!(error, PublishError::Refused(Refusal::Nacked)) {
                    worker.repair().await;
                }
            })
            .await;
        }
    }

    fn park(&mut self) {
        if !std::mem::replace(&mut self.parked, true) {
            self.worker.copier.parked.send_modify(|parked| *parked += 1);
        }
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        let copier = &self.worker.copier;
        if self.parked {
            copier.parked.send_modify(|parked| *parked -= 1);
        }
        copier.bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        if let Some((size, copies)) = &self.pack
            && copies.fetch_sub(1, Ordering::AcqRel) == 1
        {
            copier.bytes.fetch_sub(*size, Ordering::Relaxed);
        }
        copier.waiting.send_modify(|waiting| *waiting -= 1);
    }
}

/// A copy in the log, which is not sent once nobody waits for it.
struct Withdrawing(Option<Confirm>);

impl Drop for Withdrawing {
    fn drop(&mut self) {
        let _ = self.0.take().map(Confirm::withdraw);
    }
}

/// Whether it is the message itself that cannot be sent: its headers or its body are too large.
fn is_hopeless(error: &PublishError) -> bool {
    match error {
        PublishError::NotSent(amqp_engine::Error::Encode(_)) => true,
        PublishError::Refused(Refusal::ChannelClosed(reason)) => {
            reason.code == ReplyCode::PRECONDITION_FAILED
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parked_message_is_charged_for_its_task() {
        fn size_of_task<F>(_: fn(Copy, Message, Ticket, Step, Option<Failed>) -> F) -> usize {
            size_of::<F>()
        }
        let task = size_of_task(Copy::run);
        // The rest is for tokio's bookkeeping, the copy's headers and its entry in the log.
        assert!(task + 1024 <= PARKING_OVERHEAD, "a task takes {task} bytes");
    }
}
