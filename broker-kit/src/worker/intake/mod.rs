//! Keeping a worker subscribed, and feeding its pool.

mod drain;
mod parking;
mod poison;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use amqp_engine::{
    ChannelMode, Connection, ConsumeOptions, Consumer, Delivery, Error as AmqpError, QueueKind,
};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::parking::PARKING_CHECK;
use self::poison::{Inquiry, SUSPECT_AFTER};
use super::lookout::Lookout;
use super::pool::Work;
use super::{Shared, Worker};
use crate::backoff::Backoff;
use crate::broker::Deadlines;
use crate::{Error, Event, lock};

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
    inquiry: Inquiry,
}

impl Intake {
    pub(super) fn new(worker: Arc<Shared>, subscription: Subscription) -> Self {
        Self {
            worker,
            subscription: Some(subscription),
            last_loss: None,
            arrived: VecDeque::new(),
            suspects: VecDeque::new(),
            inquiry: Inquiry::default(),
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
            self.inquiry.lost_consumers += 1;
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
        let mut was_parking = true;
        loop {
            let is_parking = *parked.borrow_and_update() > 0;
            // The end of a spell of parking needs one more look.
            if std::mem::replace(&mut was_parking, is_parking) || is_parking {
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
                continue;
            }
            self.inquiry = Inquiry::default();
            if width == Width::Narrow && self.worker.settings.prefetch > 1 {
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
}
