//! One task's means of running handlers: the guard around a run, and what follows from its result.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use amqp_engine::Settlement;
use futures_util::future::join_all;
use tokio::task::coop;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use super::history::Failed;
use super::layout::Step;
use super::pool::{Job, Weight};
use super::ticket::Ticket;
use super::{History, Shared, count};
use crate::telemetry::RunWatch;
use crate::{Failure, FailureKind, Message, after, rpc, unix_time};

/// A handler that keeps its thread this long is worth waking another core for.
const HEAVY: Duration = Duration::from_micros(10);

pub(super) struct Slot {
    worker: Arc<Shared>,
    index: usize,
    /// When the running handler began.
    started: Instant,
    /// That of the last run, until the pool has been told.
    weight: Option<Weight>,
    /// Never later than the running handler's deadline, and moved on only when it fires, so that
    /// a time-out costs a message no timer of its own.
    timer: Option<Pin<Box<Sleep>>>,
}

/// A failed message that its slot tries again after a delay.
pub(super) struct InPlace {
    delay: Duration,
    message: Message,
    ticket: Ticket,
}

impl Slot {
    pub(super) fn new(worker: Arc<Shared>, index: usize) -> Self {
        Self { worker, index, started: Instant::now(), weight: None, timer: None }
    }

    /// Gives `take` from one to `max` jobs.
    #[inline]
    pub(super) fn poll_jobs(
        &mut self,
        max: usize,
        take: impl FnMut(Job),
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let budget = std::task::ready!(coop::poll_proceed(cx));
        self.started = std::task::ready!(self.worker.pool.poll_take(
            self.index,
            self.weight.take(),
            max,
            take,
            cx.waker()
        ));
        budget.made_progress();
        Poll::Ready(())
    }

    /// After a handler that computed, lets the acks leave and other tasks run.
    #[inline]
    pub(super) async fn be_fair(&self) {
        if self.was_heavy() {
            tokio::task::yield_now().await;
        }
    }

    #[inline]
    pub(super) fn was_heavy(&self) -> bool {
        self.weight == Some(Weight::Heavy)
    }

    /// The job's message as a handler sees it, in `spare`'s allocation if nobody else holds that.
    #[inline]
    pub(super) fn open(&self, job: Job, spare: Option<Message>) -> (Message, Ticket) {
        let Job { message, redelivered, ticket } = job;
        if let Some(mut spare) = spare
            && let Some(scope) = Arc::get_mut(&mut spare.0)
        {
            scope.reset(message, redelivered);
            return (spare, ticket);
        }
        (Message::new(message, redelivered, 0, self.worker.origin.clone()), ticket)
    }

    /// See [`Shared::inflate_pack`].
    pub(super) async fn inflate_pack(&mut self, pack: Job, behind: Vec<Job>) {
        self.stop_clock();
        Box::pin(self.worker.inflate_pack(pack, behind)).await;
        self.restart_clock();
    }

    /// The span and stopwatch for the next run, if it is to have either.
    #[inline]
    pub(super) fn watch<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = &'a Message> + Clone,
    ) -> Option<RunWatch> {
        RunWatch::begin(&self.worker.meter, messages, self.started)
    }

    /// Runs a handler to its result, its panic or its time-out, which middleware can put off
    /// through `message`.
    #[inline]
    pub(super) async fn guard<T>(
        &mut self,
        handling: impl Future<Output = Result<T, Failure>>,
        message: Option<&Message>,
        watch: Option<RunWatch>,
    ) -> Result<T, Failure> {
        let mut handling = pin!(handling);
        let result = poll_fn(|cx| {
            let _in_span = watch.as_ref().map(RunWatch::enter);
            let polled = catch_unwind(AssertUnwindSafe(|| handling.as_mut().poll(cx)));
            self.weight.get_or_insert_with(|| {
                if self.started.elapsed() < HEAVY { Weight::Light } else { Weight::Heavy }
            });
            match polled {
                Ok(Poll::Pending) => self.poll_timeout(message, cx).map(Err),
                Ok(ready) => ready,
                Err(panic) => Poll::Ready(Err(Failure::panicked(&*panic))),
            }
        })
        .await;
        if let Some(watch) = watch {
            watch.end(result.as_ref().err());
        }
        result
    }

    /// Gives the next run in this slot a time-out of its own.
    pub(super) fn restart_clock(&mut self) {
        self.started = Instant::now();
        self.worker.pool.restart_clock(self.index, Some(self.started));
    }

    /// Notes that the slot waits, and runs no handler.
    pub(super) fn stop_clock(&self) {
        self.worker.pool.restart_clock(self.index, None);
    }

    #[inline]
    pub(super) fn succeed(&self, ticket: Ticket) {
        count(&self.worker.counters.handled);
        ticket.settle(Settlement::Ack);
    }

    /// Applies the worker's rule. If that panics, the failure is permanent.
    pub(super) fn classify(&self, failure: Failure) -> (FailureKind, Failure) {
        let kind = catch_unwind(AssertUnwindSafe(|| (self.worker.settings.classify)(&failure)));
        (kind.unwrap_or(FailureKind::Permanent), failure)
    }

    /// Sends a failed message on its way. If it is to be tried again in place, waits out the
    /// delay and hands it back. An ordered worker is otherwise given its next message.
    pub(super) async fn fail(
        &mut self,
        message: &Message,
        ticket: Ticket,
        failure: (FailureKind, Failure),
    ) -> Option<(Message, Ticket)> {
        let retry = self.pass_on(message, ticket, failure);
        match self.wait_in_place(retry.into_iter().collect()).await.pop() {
            None if self.worker.is_ordered() => Some(self.worker.clone().next_in_order(self).await),
            again => again,
        }
    }

    /// Sends a failed message on its way, unless it is to be tried again in place.
    pub(super) fn pass_on(
        &self,
        message: &Message,
        ticket: Ticket,
        (kind, failure): (FailureKind, Failure),
    ) -> Option<InPlace> {
        let worker = &self.worker;
        if worker.excuses(kind, &failure) {
            return self.put_off(message, ticket, &failure);
        }
        let (scope, layout) = (&message.0, &worker.origin.layout);
        let tries = scope.tries_in_place + 1;
        let earlier = History::of(&scope.raw, layout).failures + scope.tries_in_place;
        let step = layout.after_failure(kind, earlier);
        let failed = Failed::new(&failure, tries, unix_time());
        drop(failure);

        let (queue, id, attempt) = (layout.queue(), message.id(), earlier + 1);
        match step {
            Step::Retry(delay) => {
                tracing::info!(queue, ?id, attempt, ?delay, error = ?failed.reason, "retrying a message")
            }
            _ => {
                tracing::warn!(queue, ?id, attempt, error = ?failed.reason, "giving up on a message")
            }
        }
        match step {
            Step::Retry(delay) if worker.retries_in_place() => {
                count(&worker.counters.retried);
                Some(InPlace { delay, message: message.next_try(1), ticket })
            }
            _ => {
                if step == Step::Dead && worker.settings.replies {
                    tokio::spawn(rpc::report_failure(message.clone(), failed.reason.clone()));
                }
                worker.copy(scope.raw.clone(), ticket, step, Some(failed));
                None
            }
        }
    }

    /// Like [`pass_on`](Self::pass_on), for a failure that is not held against the message.
    fn put_off(&self, message: &Message, ticket: Ticket, failure: &Failure) -> Option<InPlace> {
        let (queue, id) = (message.queue(), message.id());
        tracing::debug!(queue, ?id, error = ?failure.to_string(), "putting a message off");
        if self.worker.pauses_in_place() {
            let delay = self.worker.control().probe_interval().unwrap_or_default();
            return Some(InPlace { delay, message: message.next_try(0), ticket });
        }
        self.worker.copy(message.0.raw.clone(), ticket, Step::Return, None);
        None
    }

    /// Waits until copies have room and the longest of the delays is over, and gives back the
    /// messages that are still ours.
    ///
    /// If the worker stops meanwhile, the slot keeps them and does no more. The channel's close
    /// then returns them in their order, which giving them back now would upset.
    pub(super) async fn wait_in_place(&mut self, retries: Vec<InPlace>) -> Vec<(Message, Ticket)> {
        if self.worker.has_too_many_copies() {
            self.stop_clock();
            self.worker.room_for_copies().await;
        }
        let Some(delay) = retries.iter().map(|retry| retry.delay).max() else { return Vec::new() };
        self.stop_clock();
        let mut stop = self.worker.stop.subscribe();
        let stopped = async { stop.wait_for(Option::is_some).await.is_ok() };
        let lost = join_all(retries.iter().map(|retry| retry.ticket.lost()));
        let is_stopped = tokio::select! {
            biased;
            stopped = timeout(delay, stopped) => stopped.is_ok(),
            _ = lost => false,
        };
        if is_stopped {
            self.worker.pool.retire();
            return std::future::pending().await;
        }
        self.restart_clock();
        let live = retries.into_iter().filter(|retry| retry.ticket.is_live());
        let again: Vec<_> = live.map(|retry| (retry.message, retry.ticket)).collect();
        self.worker.pool.take_again(again.len());
        again
    }

    fn poll_timeout(&mut self, message: Option<&Message>, cx: &mut Context<'_>) -> Poll<Failure> {
        if let Some(message) = message.filter(|it| it.has_leftovers() && it.clock_start().is_some())
        {
            self.worker.pool.follow_clock(self.index, message.clone());
        }
        let timeout = self.worker.settings.timeout;
        let mut deadline = after(self.started, timeout);
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        // Outside the budget, which a handler that never stops working would otherwise use up.
        while pin!(coop::unconstrained(timer.as_mut())).poll(cx).is_ready() {
            if let Some(start) = message.and_then(Message::clock_start) {
                (self.started, deadline) = (start, after(start, timeout));
            }
            if timer.deadline() >= deadline {
                return Poll::Ready(Failure::transient(format!(
                    "the handler timed out after {timeout:?}"
                )));
            }
            timer.as_mut().reset(deadline);
        }
        Poll::Pending
    }
}
