//! Keeping a worker subscribed, and feeding its pool.
//!
//! # Poison
//!
//! A message that kills the process raises the delivery count of all that were prefetched with
//! it. So a message that has come back twice is a *suspect*: the worker takes no more, lets the
//! others finish, runs each suspect alone, and goes on at prefetch 1 until an unsuspicious
//! message arrives. A process that starts on a backlog starts at prefetch 1 too, since it may be
//! the one that crashed. From then on only the poison's own count rises, until it is dead-lettered
//! unopened.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use amqp_engine::{
    ChannelMode, Connection, ConsumeOptions, Consumer, Delivery, Error as AmqpError, Prefetch,
    QueueKind, Value,
};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::copier::PARKED_AFTER;
use super::history::Failed;
use super::layout::Step;
use super::lookout::Lookout;
use super::pool::{Job, Pack, Work};
use super::ticket::{PackTicket, Ticket};
use super::{Shared, Worker};
use crate::backoff::Backoff;
use crate::body::Bodies;
use crate::broker::Deadlines;
use crate::{Error, Event, ShutdownReport, Unpacker, lock, millis, unix_time};

/// One return is any reconnect's doing.
const SUSPECT_AFTER: i64 = 2;

/// Leaves an innocent suspect room for a few more outages.
const POISON_AFTER: i64 = 8;

/// How often to look whether credit should be won back, while messages are parked.
const PARKING_CHECK: Duration = millis(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Width {
    /// Prefetch 1.
    Narrow,
    Full,
}

pub(super) struct Subscription {
    consumer: Consumer,
    width: Width,
    /// Whether nothing has been delivered yet.
    fresh: bool,
    /// How many messages were parked when the consumer began, and so take none of its credit.
    parked_before: usize,
}

impl Subscription {
    /// Declares the topology and consumes. Without a `width`, a backlog makes it narrow.
    pub(super) async fn open(
        worker: &Shared,
        connection: Connection,
        width: Option<Width>,
    ) -> Result<Self, Error> {
        let declared = match worker.is_server_named() {
            true => worker.declare_server_named(&connection).await?,
            false => worker.topology.apply(&connection).await?,
        };
        let queue = declared.first().filter(|_| worker.settings.declares);
        let counts_deliveries = worker.origin.layout.work_queue().is(QueueKind::Quorum);
        let may_hold_poison = counts_deliveries && queue.is_none_or(|queue| queue.messages > 0);
        let width = match width {
            _ if worker.needs_steady_consumer() => Width::Full,
            None if may_hold_poison => Width::Narrow,
            width => width.unwrap_or(Width::Full),
        };
        let channel = connection.open_channel_with(ChannelMode::Unconfirmed).await?;
        Ok(Self::start(worker, &channel, width).await?)
    }

    async fn start(
        worker: &Shared,
        channel: &amqp_engine::Channel,
        width: Width,
    ) -> Result<Self, AmqpError> {
        let prefetch = if width == Width::Narrow { 1 } else { worker.settings.prefetch };
        let queue = lock(&worker.queue_name).clone();
        let parked_before = *worker.copier.parked().borrow();
        let consumer = channel.consume(&queue, &ConsumeOptions::new().prefetch(prefetch)).await?;
        Ok(Self { consumer, width, fresh: true, parked_before })
    }
}

pub(super) struct Intake {
    worker: Arc<Shared>,
    subscription: Option<Subscription>,
    last_loss: Option<AmqpError>,
    /// Deliveries on their way to the pool.
    arrived: VecDeque<Work>,
    /// Deliveries to run alone, with their delivery counts.
    suspects: VecDeque<(Delivery, i64)>,
}

impl Intake {
    pub(super) fn new(worker: Arc<Shared>, subscription: Subscription) -> Self {
        Self {
            worker,
            subscription: Some(subscription),
            last_loss: None,
            arrived: VecDeque::new(),
            suspects: VecDeque::new(),
        }
    }

    /// The worker's life: consumes until it is told to stop, which may be at any point, and drains.
    pub(super) async fn run(mut self, slots: JoinSet<()>) {
        let worker = self.worker.clone();
        let mut stop = worker.stop.subscribe();
        tokio::select! {
            biased;
            _ = stop.wait_for(Option::is_some) => {}
            () = self.stay_subscribed() => {}
        }
        worker.consuming.store(false, Ordering::Relaxed);
        worker.control().begin_stop();
        let deadlines = stop.borrow().unwrap_or_else(|| Deadlines::within(Duration::ZERO));
        let report = self.drain(deadlines, slots).await;
        worker.core.remove_worker(&Worker(worker.clone()));
        worker.report.send_replace(Some(report));
    }

    async fn stay_subscribed(&mut self) {
        let worker = self.worker.clone();
        let mut backoff = Backoff::default();
        loop {
            let (queue, since) = (lock(&worker.queue_name).clone(), Instant::now());
            worker.consuming.store(true, Ordering::Relaxed);
            worker.core.reporter.emit(Event::ConsumerStarted { queue: queue.clone() });
            let Err(cause) = self.consume().await;
            worker.consuming.store(false, Ordering::Relaxed);
            self.last_loss = Some(cause.clone());
            worker.core.reporter.emit(Event::ConsumerLost { queue: queue.clone(), cause });
            backoff.held_for(since.elapsed());

            if let Some(lost) = self.subscription.as_ref().filter(|_| worker.is_ordered()) {
                let _ = worker.close_in_order(lost.consumer.channel()).await;
            }
            // What has not begun is the broker's again. Running handlers keep their channel.
            let was_narrow = self
                .subscription
                .take()
                .is_some_and(|lost| lost.width == Width::Narrow && !lost.fresh);
            let width =
                if was_narrow || !self.suspects.is_empty() { Width::Narrow } else { Width::Full };
            self.release(worker.pool.take_all());

            let reopen = |connection| Subscription::open(&worker, connection, Some(width));
            match worker
                .core
                .consuming
                .recover(&format!("the consumer of {queue:?}"), &mut backoff, reopen)
                .await
            {
                Ok(subscription) => self.subscription = Some(subscription),
                Err(_shut_down) => return,
            }
        }
    }

    async fn consume(&mut self) -> Result<std::convert::Infallible, AmqpError> {
        let mut parked = self.worker.copier.parked();
        let (control, can_pause) = (self.worker.control().clone(), !self.worker.pauses_in_place());
        let mut paused = Box::pin(control.paused());
        let mut lookout = Lookout::new(self.worker.clone());
        loop {
            let is_parking = *parked.borrow_and_update() > 0;
            if is_parking || self.worker.stalled.load(Ordering::Relaxed) {
                self.win_back_credit().await?;
            }
            let subscription = self.subscription.as_mut().ok_or(AmqpError::Closed)?;
            let first = tokio::select! {
                biased;
                () = &mut paused, if can_pause => {
                    self.worker.sit_out_pause(&mut subscription.consumer).await?;
                    self.resubscribe(Width::Full).await?;
                    paused.set(control.paused());
                    continue;
                }
                next = subscription.consumer.recv() => next.unwrap_or(Err(AmqpError::Closed))?,
                _ = parked.changed(), if !is_parking => continue,
                () = async { sleep(PARKING_CHECK).await }, if is_parking => continue,
                never = lookout.watch(), if lookout.is_needed() => match never {},
            };

            let (was_fresh, width) = (std::mem::take(&mut subscription.fresh), subscription.width);
            self.admit(Some(first));
            if !self.suspects.is_empty() {
                self.isolate(was_fresh, width).await?;
            } else if width == Width::Narrow && self.worker.settings.prefetch > 1 {
                self.renew(Width::Full).await?;
            }
        }
    }

    /// Sorts `first` and all that came with it into the pool and the suspects.
    #[inline]
    fn admit(&mut self, first: Option<Delivery>) {
        let Some(subscription) = &mut self.subscription else { return };
        for delivery in first.into_iter().chain(subscription.consumer.ready()) {
            match self.worker.delivery_count(&delivery) {
                count if count >= SUSPECT_AFTER => self.suspects.push_back((delivery, count)),
                // Under strict order, nothing may overtake a suspect.
                count if !self.suspects.is_empty() && self.worker.needs_steady_consumer() => {
                    self.suspects.push_back((delivery, count));
                }
                _ => self.arrived.extend(self.worker.open_delivery(delivery)),
            }
        }
        self.worker.pool.push(&mut self.arrived);
    }

    /// Runs each suspect with nothing beside it, so that a crash is its own.
    async fn isolate(&mut self, is_first_delivery: bool, width: Width) -> Result<(), AmqpError> {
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
            let is_poison = std::mem::take(&mut may_blame) && count >= POISON_AFTER;
            // Splitting publishes, and under an alarm it is handling that has to go on.
            let can_wait = is_poison || !worker.copier.is_held_up();
            let splits = count >= SUSPECT_AFTER && !worker.retries_in_place() && can_wait;
            match worker.open_delivery(delivery) {
                Some(Work::Pack(pack)) if splits => worker.split(*pack),
                Some(work) if is_poison => worker.dead_letter_poison(work, count),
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

    /// Parked messages stay unacked, and use up their consumer's prefetch. A new consumer has all
    /// of its own, so healthy messages keep flowing until the parked ones reach their byte cap.
    async fn win_back_credit(&mut self) -> Result<(), AmqpError> {
        let worker = self.worker.clone();
        let subscription = self.subscription.as_mut().ok_or(AmqpError::Closed)?;
        let parked = *worker.copier.parked().borrow();
        subscription.parked_before = subscription.parked_before.min(parked);
        let (held, width) = (parked - subscription.parked_before, subscription.width);
        let prefetch =
            if width == Width::Narrow { 1 } else { usize::from(worker.settings.prefetch) };

        let may_renew = worker.copier.bytes() < worker.settings.max_parked_bytes
            && !worker.needs_steady_consumer();
        let is_stalled = !may_renew && held >= prefetch;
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

    /// Replaces the consumer with one of `width`, unless suspects arrive meanwhile.
    async fn renew(&mut self, width: Width) -> Result<(), AmqpError> {
        self.cancel().await?;
        match self.suspects.is_empty() {
            true => self.resubscribe(width).await,
            false => self.isolate(false, Width::Full).await,
        }
    }

    /// Cancels the consumer, and admits what was on its way.
    async fn cancel(&mut self) -> Result<(), AmqpError> {
        let consumer = &mut self.subscription.as_mut().ok_or(AmqpError::Closed)?.consumer;
        self.worker.core.consuming.watching(consumer.cancel()).await?;
        while let Some(subscription) = &mut self.subscription
            && let Some(delivery) = subscription.consumer.recv().await.transpose()?
        {
            self.admit(Some(delivery));
        }
        Ok(())
    }

    /// Replaces the cancelled consumer, on the same channel.
    async fn resubscribe(&mut self, width: Width) -> Result<(), AmqpError> {
        let channel = self.subscription.as_ref().ok_or(AmqpError::Closed)?.consumer.channel();
        let start = Subscription::start(&self.worker, channel, width);
        let renewed = self.worker.core.consuming.watching(start).await?;
        self.subscription = Some(Subscription { fresh: false, ..renewed });
        Ok(())
    }

    /// Gives back `unstarted` and the suspects, and says how many they were.
    fn release(&mut self, unstarted: VecDeque<Work>) -> u64 {
        let count = unstarted.len() + self.suspects.len();
        unstarted.into_iter().for_each(Work::release);
        for (delivery, _) in self.suspects.drain(..) {
            let _ = delivery.settle(amqp_engine::Settlement::Release);
        }
        count as u64
    }

    async fn drain(mut self, deadlines: Deadlines, mut slots: JoinSet<()>) -> ShutdownReport {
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
            report.released = unstarted.len() as u64 + self.release(VecDeque::new());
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
    /// `None` for a malformed pack, which goes whole to the DLQ.
    #[inline]
    pub(super) fn open_delivery(self: &Arc<Self>, delivery: Delivery) -> Option<Work> {
        let redelivered = delivery.redelivered();
        let (message, acker) = delivery.into_parts();
        if !Unpacker::is_pack(&message) || Bodies::is_compressed_pack(&message) {
            return Some(Work::Single(Job { message, redelivered, ticket: Ticket::Whole(acker) }));
        }
        self.open_pack(&message.clone(), message, redelivered, acker)
    }

    /// `readable` is `message`, inflated if it was compressed.
    pub(super) fn open_pack(
        self: &Arc<Self>,
        readable: &amqp_engine::Message,
        message: amqp_engine::Message,
        redelivered: bool,
        acker: amqp_engine::Acker,
    ) -> Option<Work> {
        match Unpacker::new(readable) {
            Ok(items) => {
                let ticket = PackTicket::new(acker, items.len(), readable.size());
                Some(Work::Pack(Box::new(Pack { items, redelivered, ticket, begun: false })))
            }
            Err(malformed) => {
                self.dead_letter(message, Ticket::Whole(acker), &malformed);
                None
            }
        }
    }

    /// Puts a pack's items back into the queue one by one, so that a poisonous one stands alone.
    pub(super) fn split(self: &Arc<Self>, mut pack: Pack) {
        while let Some(job) = pack.next_job() {
            self.copy(job.message, job.ticket, Step::Return, None);
        }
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

    pub(super) fn dead_letter(
        self: &Arc<Self>,
        message: amqp_engine::Message,
        ticket: Ticket,
        reason: &dyn std::fmt::Display,
    ) {
        let failed = Failed::new(reason, 1, unix_time());
        let (queue, id) = (self.origin.layout.queue(), message.properties().message_id);
        tracing::warn!(queue, ?id, error = ?failed.reason, "giving up on a message");
        self.copy(message, ticket, Step::Dead, Some(failed));
    }

    /// How often a quorum queue has had the message back. On a first delivery, or from another
    /// kind of queue, the header can only be a stale or forged one.
    #[inline]
    fn delivery_count(&self, delivery: &Delivery) -> i64 {
        if !delivery.redelivered() || !self.origin.layout.work_queue().is(QueueKind::Quorum) {
            return 0;
        }
        delivery.properties().header("x-delivery-count").and_then(Value::as_i64).unwrap_or(0)
    }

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
        match work {
            Work::Single(job) if job.redelivered && can_copy() => {
                self.copy(job.message, job.ticket, Step::Return, None);
            }
            work => work.release(),
        }
    }
}
