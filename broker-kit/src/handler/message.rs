//! The message that a handler sees.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::Outlet;
use crate::body::{Bodies, BodyError};
use crate::broker::Core;
use crate::middleware::Control;
use crate::worker::{History, Layout};
use crate::{Bytes, Failure, FromMessage, Properties, Receipt, ShortStr, Value, lock};

/// A received message. Cloning copies nothing.
///
/// It looks the same on every attempt, and whether or not it came in a pack.
#[derive(Clone)]
pub struct Message(pub(crate) Arc<Scope>);

/// One run of a handler. A worker fills the same one again, unless the handler kept it.
pub(crate) struct Scope {
    /// As it was delivered, which is what a copy is made of.
    pub(crate) raw: amqp_engine::Message,
    /// With its body claimed and inflated, if it came sealed.
    opened: OnceLock<Box<amqp_engine::Message>>,
    pub(crate) redelivered: bool,
    /// Failed tries in this process, which the headers do not tell.
    pub(crate) tries_in_place: u32,
    pub(crate) origin: Arc<Origin>,
    /// What the handler left for the worker; the flag spares the lock when that is nothing.
    has_leftovers: AtomicBool,
    leftovers: Mutex<Leftovers>,
}

#[derive(Default)]
struct Leftovers {
    receipts: Vec<Receipt>,
    failure: Option<Failure>,
    clock: Option<Clock>,
}

/// What waiting middleware has done to the handler's time-out.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Clock {
    Stopped,
    Restarted(Instant),
}

/// What all messages of one worker share.
pub(crate) struct Origin {
    pub(crate) layout: Layout,
    pub(crate) outlet: Outlet,
    pub(crate) control: Control,
}

impl Origin {
    /// For messages that no worker handles: replies, and the records of a stream.
    pub(crate) fn without_worker(core: Arc<Core>, queue: &str) -> Arc<Self> {
        let (layout, control) = (Layout::bare(queue), Control::new(queue));
        Arc::new(Self { layout, outlet: Outlet::new(core), control })
    }
}

impl Message {
    #[inline]
    pub(crate) fn new(
        raw: amqp_engine::Message,
        redelivered: bool,
        tries_in_place: u32,
        origin: Arc<Origin>,
    ) -> Self {
        let (opened, has_leftovers, leftovers) = Default::default();
        Self(Arc::new(Scope {
            raw,
            opened,
            redelivered,
            tries_in_place,
            origin,
            has_leftovers,
            leftovers,
        }))
    }

    /// The body, inflated or claimed from the store if it came that way.
    #[inline]
    pub fn body(&self) -> &Bytes {
        self.0.content().body()
    }

    /// The properties and headers.
    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        self.0.content().properties()
    }

    /// The value of one header.
    #[inline]
    pub fn header(&self, key: &str) -> Option<Value<'_>> {
        self.properties().header(key)
    }

    /// The `message_id`.
    pub fn id(&self) -> Option<ShortStr<'_>> {
        self.properties().message_id
    }

    /// The exchange that it was first published to.
    pub fn exchange(&self) -> ShortStr<'_> {
        self.history().exchange
    }

    /// The routing key that it was first published with.
    pub fn routing_key(&self) -> ShortStr<'_> {
        self.history().routing_key
    }

    /// Which try this is, from 1. Only failures count, not redeliveries.
    pub fn attempt(&self) -> u32 {
        self.history().failures.saturating_add(self.0.tries_in_place).saturating_add(1)
    }

    /// Whether the broker delivered this copy before, so that it may have been handled in part.
    pub fn redelivered(&self) -> bool {
        self.0.redelivered
    }

    /// The worker's queue; empty if the broker named it.
    pub fn queue(&self) -> &str {
        self.0.origin.layout.queue()
    }

    /// Reads it as a handler's argument would be read: `let Json(order) = message.extract()?`.
    pub fn extract<T: FromMessage>(&self) -> Result<T, Failure> {
        T::from_message(self, &())
    }

    #[inline]
    pub(crate) fn is_sealed(&self) -> bool {
        Bodies::is_sealed(&self.0.raw)
    }

    /// Claims and inflates a [sealed](Self::is_sealed) body. Boxed, so that other messages do not
    /// pay for its size.
    pub(crate) fn open(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move {
            let opened = self.0.origin.outlet.bodies().open(&self.0.raw).await;
            let _ = self.0.opened.set(Box::new(opened.map_err(BodyError::into_failure)?));
            Ok(())
        })
    }

    /// The same message for another run, after `failures` more.
    pub(crate) fn next_try(&self, failures: u32) -> Self {
        let scope = &self.0;
        Self::new(
            scope.raw.clone(),
            scope.redelivered,
            scope.tries_in_place + failures,
            scope.origin.clone(),
        )
    }

    pub(super) fn leave_receipt(&self, receipt: Receipt) {
        self.leave(|leftovers| leftovers.receipts.push(receipt));
    }

    pub(crate) fn leave_failure(&self, failure: Failure) {
        let _earlier = self.leave(|leftovers| leftovers.failure.replace(failure));
    }

    pub(crate) fn set_clock(&self, clock: Clock) {
        self.leave(|leftovers| leftovers.clock = Some(clock));
    }

    /// From when the time-out counts, if middleware has moved that.
    pub(crate) fn clock_start(&self) -> Option<Instant> {
        lock(&self.0.leftovers).clock.map(|clock| match clock {
            Clock::Stopped => Instant::now(),
            Clock::Restarted(start) => start,
        })
    }

    #[inline]
    pub(crate) fn has_leftovers(&self) -> bool {
        self.0.has_leftovers.load(Ordering::Acquire)
    }

    /// The failure that a batch handler gave this message, if any.
    pub(crate) fn take_failure(&self) -> Option<Failure> {
        lock(&self.0.leftovers).failure.take()
    }

    /// Waits for all that the handler published through its context.
    pub(crate) async fn confirm_publishes(&self) -> Result<(), Failure> {
        while self.has_leftovers() {
            let receipts = std::mem::take(&mut lock(&self.0.leftovers).receipts);
            if receipts.is_empty() {
                break;
            }
            for receipt in receipts {
                receipt.await?;
            }
        }
        Ok(())
    }

    fn leave<T>(&self, change: impl FnOnce(&mut Leftovers) -> T) -> T {
        let result = change(&mut lock(&self.0.leftovers));
        self.0.has_leftovers.store(true, Ordering::Release);
        result
    }

    fn history(&self) -> History<'_> {
        History::of(&self.0.raw, &self.0.origin.layout)
    }
}

impl Scope {
    #[inline]
    fn content(&self) -> &amqp_engine::Message {
        self.opened.get().map_or(&self.raw, Box::as_ref)
    }

    /// Takes up the next message.
    #[inline]
    pub(crate) fn reset(&mut self, raw: amqp_engine::Message, redelivered: bool) {
        (self.raw, self.redelivered, self.tries_in_place) = (raw, redelivered, 0);
        self.opened.take();
        if std::mem::take(self.has_leftovers.get_mut()) {
            self.leftovers = Mutex::default();
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("queue", &self.queue())
            .field("routing_key", &self.routing_key())
            .field("id", &self.id())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
