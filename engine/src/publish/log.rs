//! The callers' side of a publish log.

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::ring::{OnChannelLoss, Ring};
use super::store::COPY_LIMIT;
use super::{Confirm, Publish, PublishError};
use crate::wakes::Wakes;
use crate::{Error, lock};

/// A publisher spends one unit of tokio's budget (128 a turn) for this many messages, so that a
/// loop that never waits still lets the driver write, in batches worth a system call.
const MESSAGES_PER_BUDGET_UNIT: u64 = 4;

/// Messages on their way to the broker, each kept until it is confirmed.
///
/// Every [`Channel`](crate::Channel) has a log of its own, which dies with it. A log made with
/// [`PublishLog::new`] outlives channels: [attach](crate::Channel::attach) it to a new one, and
/// whatever was unconfirmed is sent again, in order. Clones share the log.
#[derive(Clone)]
pub struct PublishLog(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) ring: Mutex<Ring>,
    /// Receipts below this id are confirmed, and need no lock to find out.
    pub(super) confirmed_below: AtomicU64,
    body_limit: usize,
    progress: Arc<Notify>,
    /// Those who wait for room queue here, first come first served.
    turnstile: tokio::sync::Mutex<()>,
    queueing: AtomicUsize,
    deadline_moved: Notify,
}

impl PublishLog {
    /// An empty log that outlives its channels.
    pub fn new(limits: PublishLimits) -> Self {
        Self::with(limits, OnChannelLoss::Resend)
    }

    pub(crate) fn for_one_channel(limits: PublishLimits) -> Self {
        Self::with(limits, OnChannelLoss::Fail)
    }

    fn with(limits: PublishLimits, on_channel_loss: OnChannelLoss) -> Self {
        let ring = Ring::new(limits, on_channel_loss);
        Self(Arc::new(Shared {
            confirmed_below: AtomicU64::new(0),
            body_limit: limits.body_size,
            progress: ring.progress.clone(),
            turnstile: tokio::sync::Mutex::new(()),
            queueing: AtomicUsize::new(0),
            deadline_moved: Notify::new(),
            ring: Mutex::new(ring),
        }))
    }

    /// Waits for room, then takes the message. If this future is dropped, nothing was taken.
    ///
    /// The only error is [`PublishError::NotSent`]; the other outcomes come from the [`Confirm`].
    #[inline]
    pub async fn append(&self, publish: &Publish<'_>) -> Result<Confirm, PublishError> {
        if budget_is_due() {
            tokio::task::coop::consume_budget().await;
        }
        match self.try_append(publish) {
            Err(PublishError::NotSent(Error::Full)) => match publish.deadline {
                Some(deadline) => timeout_at(deadline.into(), self.queue_for_room(publish))
                    .await
                    .unwrap_or(Err(Error::Timeout("waiting for room to publish"))),
                None => self.queue_for_room(publish).await,
            }
            .map_err(PublishError::NotSent),
            taken => taken,
        }
    }

    /// Takes the message if there is room now, and otherwise fails with [`Error::Full`].
    #[inline]
    pub fn try_append(&self, publish: &Publish<'_>) -> Result<Confirm, PublishError> {
        let taken =
            self.check_size(publish).and_then(|()| match self.0.queueing.load(Ordering::Relaxed) {
                0 => self.take(publish),
                _ => Err(Error::Full),
            });
        taken.map_err(PublishError::NotSent)
    }

    /// Waits until at most `messages` are in flight.
    pub async fn drained_to(&self, messages: usize) {
        self.wait_until(|ring| ring.entries.len() <= messages).await;
    }

    /// Ends each message at its [deadline](Publish::deadline), also while there is no channel.
    /// Run this beside the log for as long as it is used; it never returns.
    pub async fn keep_deadlines(&self) -> std::convert::Infallible {
        loop {
            let moved = self.0.deadline_moved.notified();
            match self.expire(crate::now()) {
                Some(next) => drop(timeout_at(next.into(), moved).await),
                None => moved.await,
            }
        }
    }

    /// Ends the messages whose deadline is not after `now`, and says when to call again.
    #[doc(hidden)]
    pub fn expire(&self, now: Instant) -> Option<Instant> {
        self.give_up(|ring, wakes| {
            if ring.earliest_deadline.is_some_and(|earliest| earliest <= now) {
                ring.expire(now, wakes);
            }
            ring.earliest_deadline
        })
    }

    /// Takes no more messages. Those that it holds go on.
    pub fn close(&self) {
        self.update_and_wake(Ring::close);
    }

    /// Takes no more messages, and ends those that it holds as not sent or unknown.
    pub fn abort(&self, cause: &Error) {
        self.give_up(|ring, wakes| ring.fail_all(cause, wakes));
    }

    /// What the log holds and has done.
    pub fn stats(&self) -> PublishStats {
        let ring = lock(&self.0.ring);
        PublishStats {
            accepted: ring.next_id(),
            in_flight: ring.entries.len(),
            bytes_in_flight: ring.bytes,
            ..ring.stats
        }
    }

    /// Changes the ring, then frees what that settled.
    pub(super) fn update<T>(
        &self,
        wakes: &mut Wakes,
        change: impl FnOnce(&mut Ring, &mut Wakes) -> T,
    ) -> T {
        let mut ring = lock(&self.0.ring);
        let result = change(&mut ring, wakes);
        ring.free_settled(&self.0.confirmed_below, wakes);
        result
    }

    pub(super) fn update_and_wake<T>(&self, change: impl FnOnce(&mut Ring, &mut Wakes) -> T) -> T {
        let mut wakes = Wakes::default();
        let result = self.update(&mut wakes, change);
        wakes.run();
        result
    }

    /// Ends messages behind the channel's back, and then gives it a turn: its close, a call or
    /// the next suspect may have been waiting for them.
    pub(super) fn give_up<T>(&self, change: impl FnOnce(&mut Ring, &mut Wakes) -> T) -> T {
        let (result, bell) = self.update_and_wake(|ring, wakes| {
            let failed = ring.stats.failed;
            let result = change(ring, wakes);
            let attachment = ring.attachment.as_mut().filter(|_| ring.stats.failed > failed);
            (result, attachment.and_then(|attachment| attachment.take_bell()))
        });
        if let Some((doorbell, channel)) = bell {
            doorbell.ring(Some(channel));
        }
        result
    }

    #[inline]
    fn check_size(&self, publish: &Publish<'_>) -> Result<(), Error> {
        let (size, limit) = (publish.body.len(), self.0.body_limit);
        if size > limit { Err(Error::BodyTooLarge { size, limit }) } else { Ok(()) }
    }

    #[inline]
    fn take(&self, publish: &Publish<'_>) -> Result<Confirm, Error> {
        let chained = self.chained_body(publish)?;
        let mut ring = lock(&self.0.ring);
        if let Some(cause) = &ring.closed {
            return Err(cause.clone());
        }
        if !ring.has_room() {
            return Err(Error::Full);
        }
        let id = ring.push(publish, chained)?;
        let is_earliest = publish.deadline.is_some_and(|deadline| ring.note_deadline(deadline));
        let bell = ring.attachment.as_mut().and_then(|attachment| attachment.take_bell());
        drop(ring);

        if let Some((doorbell, channel)) = bell {
            doorbell.ring(Some(channel));
        }
        if is_earliest {
            self.0.deadline_moved.notify_one();
        }
        Ok(Confirm::new(self.clone(), id))
    }

    /// A large borrowed body is copied here, outside the lock, and only if there is room for it.
    #[inline]
    fn chained_body(&self, publish: &Publish<'_>) -> Result<Option<Bytes>, Error> {
        if publish.body.len() <= COPY_LIMIT {
            Ok(None)
        } else if can_proceed(&lock(&self.0.ring)) {
            Ok(Some(publish.body.to_bytes()))
        } else {
            Err(Error::Full)
        }
    }

    async fn queue_for_room(&self, publish: &Publish<'_>) -> Result<Confirm, Error> {
        struct Queueing<'a>(&'a AtomicUsize);
        impl Drop for Queueing<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }

        self.0.queueing.fetch_add(1, Ordering::Relaxed);
        let _queueing = Queueing(&self.0.queueing);
        let _turn = self.0.turnstile.lock().await;
        loop {
            self.wait_until(can_proceed).await;
            match self.take(publish) {
                Err(Error::Full) => {}
                taken => return taken,
            }
        }
    }

    pub(super) async fn wait_until(&self, ready: impl Fn(&Ring) -> bool) {
        loop {
            let progress = self.0.progress.notified();
            {
                let mut ring = lock(&self.0.ring);
                if ready(&ring) {
                    return;
                }
                ring.watched = true;
            }
            progress.await;
        }
    }
}

impl fmt::Debug for PublishLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublishLog").finish_non_exhaustive()
    }
}

#[inline]
fn budget_is_due() -> bool {
    thread_local!(static APPENDS: Cell<u64> = const { Cell::new(0) });
    APPENDS.replace(APPENDS.get().wrapping_add(1)).is_multiple_of(MESSAGES_PER_BUDGET_UNIT)
}

fn can_proceed(ring: &Ring) -> bool {
    ring.has_room() || ring.closed.is_some()
}

/// What a [`PublishLog`] may hold. At either limit, publishers wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublishLimits {
    /// Messages in flight. Default: 10,000.
    pub messages: usize,
    /// Bytes in flight; the last message taken may go past it. Default: 32 MiB.
    pub bytes: usize,
    /// The largest body. Default: 16 MiB, which is RabbitMQ 4's own limit.
    pub body_size: usize,
}

impl Default for PublishLimits {
    fn default() -> Self {
        Self { messages: 10_000, bytes: 32 << 20, body_size: 16 << 20 }
    }
}

/// Counts of what a [`PublishLog`] holds and has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublishStats {
    /// Messages taken.
    pub accepted: u64,
    /// Of those, confirmed.
    pub confirmed: u64,
    /// Of those, ended in any other way.
    pub failed: u64,
    /// Failures whose receipts were dropped, so that only the log output tells of them.
    pub failed_unobserved: u64,
    /// Messages that count against the limit now: the oldest unsettled one and all after it.
    pub in_flight: usize,
    /// Their bytes.
    pub bytes_in_flight: usize,
}
