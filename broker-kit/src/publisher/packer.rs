//! When messages gather into a pack, and when a pack leaves. The format is in [`crate::pack`].

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use amqp_engine::{Confirm, Error, Publish, PublishLimits, PublishLog, Table};
use bytes::BytesMut;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Notify, Semaphore, TryAcquireError};
use tokio::time::{Instant, timeout_at};

use super::builder::RoutedHeaders;
use super::receipt::PackOutcome;
use super::{Packing, Receipt, WhenFull};
use crate::pack::{Buffers, Item, PackWriter};
use crate::{PublishError, PublishStats, lock, millis};

/// Items gather only while this many messages await their confirms. Fewer would idle the
/// broker between packs; more would make the packs smaller for no gain.
const WINDOW: usize = 4;

/// A pack has its earliest item's deadline, so the others give up at most this much early.
const DEADLINE_SPREAD: Duration = millis(50);

/// No item waits longer for company, though the window be held by messages to a queue that is down.
const MAX_GATHERING: Duration = millis(50);

pub(super) struct Packer {
    packing: Packing,
    /// Has no limits of its own, so that a full pack can always leave: `room` keeps them.
    log: PublishLog,
    /// In bytes. An item takes at least `min_cost`, which also bounds their number.
    room: Semaphore,
    total_room: usize,
    min_cost: usize,
    /// Lone messages hand their room straight back, so this many places are set aside for them.
    max_alone: usize,
    state: Mutex<State>,
    /// Tells `run` of a new open or sealed pack.
    changed: Notify,
    idle: Notify,
    failed_unobserved: Arc<AtomicU64>,
}

#[derive(Default)]
struct State {
    /// Oldest first, one for each routing key.
    open: Vec<OpenPack>,
    /// In the log, and not yet taken up by `run`.
    sealed: Vec<(Confirm, Share)>,
    scratch: BytesMut,
    buffers: Buffers,
    /// Items in open or unconfirmed packs.
    items: usize,
    /// The room taken by open packs, and by those that the log holds.
    cost: usize,
    /// The counts of packs as the log sees them, and of their items.
    packs: Counts,
    packed: Counts,
}

#[derive(Default)]
struct Counts {
    accepted: u64,
    confirmed: u64,
    failed: u64,
}

struct OpenPack {
    writer: PackWriter,
    /// The earliest and the latest of its items' deadlines.
    deadline: Instant,
    latest: Instant,
    opened: Instant,
    share: Share,
}

/// What the items of one pack have in common.
struct Share {
    outcome: Arc<PackOutcome>,
    items: usize,
    cost: usize,
}

impl Packer {
    pub(super) fn new(packing: Packing, limits: PublishLimits) -> Self {
        let bytes = limits.bytes.min(u32::MAX as usize >> 3);
        let min_cost = (bytes / limits.messages).max(1);
        let places = limits.messages.min(bytes);
        let max_alone = WINDOW.min(places / 4);
        let total_room = (places - max_alone) * min_cost;
        let mut unlimited = limits;
        (unlimited.messages, unlimited.bytes) = (usize::MAX, usize::MAX);
        // A pack must pass the limit on bodies, so that an item fails only for its own size.
        let packing = Packing { max_bytes: packing.max_bytes.min(limits.body_size), ..packing };
        Self {
            packing,
            log: PublishLog::new(unlimited),
            room: Semaphore::new(total_room),
            total_room,
            min_cost,
            max_alone,
            state: Mutex::default(),
            changed: Notify::new(),
            idle: Notify::new(),
            failed_unobserved: Arc::default(),
        }
    }

    pub(super) fn log(&self) -> &PublishLog {
        &self.log
    }

    #[inline]
    pub(super) async fn add(
        &self,
        publish: &Publish<'_>,
        deadline: Instant,
        when_full: WhenFull,
    ) -> Result<Receipt, PublishError> {
        tokio::task::coop::consume_budget().await;
        let headers = publish.properties.headers.map_or(0, |table| table.as_bytes().len());
        let cost = (publish.body.len() + headers).clamp(self.min_cost, self.total_room);
        let room = match self.room.try_acquire_many(cost as u32) {
            Err(TryAcquireError::NoPermits) if when_full == WhenFull::Wait => {
                let waited = timeout_at(deadline, self.room.acquire_many(cost as u32)).await;
                waited.map_or(Err(Error::Timeout("waiting for room to publish")), |room| {
                    room.or(Err(Error::Closed))
                })
            }
            Err(TryAcquireError::NoPermits) => Err(Error::Full),
            room => room.or(Err(Error::Closed)),
        };
        let room = room.map_err(PublishError::NotSent)?;

        let state = &mut *lock(&self.state);
        if self.room.is_closed() {
            return Err(PublishError::NotSent(Error::Closed));
        }
        let is_small = publish.body.len() <= self.packing.max_bytes / 2;
        if is_small && state.open.is_empty() && self.goes_alone(state) {
            return self.log.try_append(publish).map(Receipt::whole);
        }
        let outcome = self.gather(state, publish, is_small, deadline, cost)?;
        state.items += 1;
        state.cost += cost;
        state.packed.accepted += 1;
        room.forget();
        Ok(Receipt::item(outcome))
    }

    /// Seals packs as the window opens, and hands out their outcomes.
    pub(super) async fn run(&self) -> Infallible {
        let (mut unconfirmed, mut held) = (FuturesUnordered::new(), VecDeque::new());
        loop {
            let seal_by = {
                let mut state = lock(&self.state);
                for (confirm, share) in state.sealed.drain(..) {
                    held.push_back((confirm.settled().boxed(), share.cost));
                    unconfirmed.push(async move { (confirm.await, share) });
                }
                state.open.iter().map(|pack| pack.deadline.min(pack.opened + MAX_GATHERING)).min()
            };
            tokio::select! {
                biased;
                Some((result, share)) = unconfirmed.next() => {
                    // Whoever hears of the outcome must find the room free.
                    self.free_held(&mut held).now_or_never();
                    let mut state = lock(&self.state);
                    state.packs.count(&result, 1);
                    self.resolve(&mut state, share, result);
                }
                never = self.free_held(&mut held) => match never {},
                _ = timeout_at(seal_by.unwrap_or_else(Instant::now), self.log.drained_to(WINDOW - 1)), if seal_by.is_some() => {
                    self.seal_all(&mut lock(&self.state));
                }
                () = self.changed.notified() => {}
            }
        }
    }

    /// Gives back the room of each pack as the log lets go of it, which is only once all before it
    /// have their outcomes too.
    async fn free_held(&self, held: &mut VecDeque<(BoxFuture<'static, ()>, usize)>) -> Infallible {
        while let Some((settled, cost)) = held.front_mut() {
            settled.await;
            self.free(&mut lock(&self.state), *cost);
            held.pop_front();
        }
        std::future::pending().await
    }

    /// Waits until every item has its outcome.
    pub(super) async fn flush(&self) {
        loop {
            let idle = self.idle.notified();
            if lock(&self.state).items == 0 {
                return;
            }
            idle.await;
        }
    }

    /// Takes no more, and puts what has gathered into the log.
    pub(super) fn close(&self) {
        let mut state = lock(&self.state);
        self.room.close();
        self.seal_all(&mut state);
    }

    pub(super) fn stats(&self) -> PublishStats {
        let state = lock(&self.state);
        let (packs, packed) = (&state.packs, &state.packed);
        let mut stats = self.log.stats();
        // The log counts a pack a moment before `run` does; until then it stands as one item.
        stats.accepted = stats.accepted - packs.accepted + packed.accepted;
        stats.confirmed = stats.confirmed - packs.confirmed + packed.confirmed;
        stats.failed = stats.failed - packs.failed + packed.failed;
        stats.failed_unobserved += self.failed_unobserved.load(Ordering::Relaxed);
        stats.in_flight = (stats.accepted - stats.confirmed - stats.failed) as usize;
        stats
    }

    fn goes_alone(&self, state: &State) -> bool {
        let log = self.log.stats();
        log.in_flight < self.max_alone && state.cost + log.bytes_in_flight < self.total_room
    }

    /// Puts the message into its key's open pack, a new one or, if it cannot be packed, the log.
    #[inline]
    fn gather(
        &self,
        state: &mut State,
        publish: &Publish<'_>,
        is_small: bool,
        deadline: Instant,
        cost: usize,
    ) -> Result<Arc<PackOutcome>, PublishError> {
        let mut routed = None;
        let mut scratch = std::mem::take(&mut state.scratch);
        let (routed_headers, own_headers) = self.split_headers(publish, &mut routed);
        let item = is_small
            .then(|| Item::new(publish, routed_headers, own_headers, &mut scratch))
            .flatten();

        let index = match self.packing.open_packs {
            1 => state.open.len().checked_sub(1),
            _ => {
                state.open.iter().position(|pack| pack.writer.routing_key() == publish.routing_key)
            }
        };
        let result = 'placed: {
            if let Some(index) = index {
                let pack = &mut state.open[index];
                let (earliest, latest) = (pack.deadline.min(deadline), pack.latest.max(deadline));
                if latest <= earliest + DEADLINE_SPREAD
                    && item
                        .as_ref()
                        .is_some_and(|item| pack.writer.push(item, self.packing.max_bytes))
                {
                    (pack.deadline, pack.latest) = (earliest, latest);
                    pack.share.items += 1;
                    pack.share.cost += cost;
                    let outcome = pack.share.outcome.clone();
                    if pack.share.items >= self.packing.max_items {
                        self.seal(state, index);
                    }
                    break 'placed Ok(outcome);
                }
                self.seal(state, index);
            }

            let outcome = PackOutcome::new(self.failed_unobserved.clone());
            let share = Share { outcome: outcome.clone(), items: 1, cost };
            match item.filter(|_| self.packing.max_items > 1) {
                Some(item) => {
                    if state.open.len() == self.packing.open_packs {
                        self.seal(state, 0);
                    }
                    let writer = PackWriter::new(&item, &mut state.buffers);
                    let opened = Instant::now();
                    state.open.push(OpenPack { writer, deadline, latest: deadline, opened, share });
                }
                None => match self.log.try_append(publish) {
                    Ok(confirm) => state.track(confirm, share),
                    Err(error) => break 'placed Err(error),
                },
            }
            self.changed.notify_one();
            Ok(outcome)
        };
        state.scratch = scratch;
        result
    }

    /// The headers that the broker must see, and those that can travel with the item.
    #[inline]
    fn split_headers<'a>(
        &self,
        publish: &Publish<'a>,
        storage: &'a mut Option<(Table, Table)>,
    ) -> (amqp_engine::TableRef<'a>, amqp_engine::TableRef<'a>) {
        let headers = publish.properties.headers.unwrap_or_default();
        let RoutedHeaders::Named(names) = &self.packing.routed_headers else {
            return (headers, Default::default());
        };
        let is_routed = |key: amqp_engine::ShortStr<'_>| names.iter().any(|name| key == name);
        if !headers.iter().flatten().any(|(key, _)| is_routed(key)) {
            return (Default::default(), headers);
        }
        let (routed, own) = storage.insert((headers.into(), headers.into()));
        routed.retain(is_routed);
        own.retain(|key| !is_routed(key));
        (Table::view(routed), Table::view(own))
    }

    fn seal_all(&self, state: &mut State) {
        while !state.open.is_empty() {
            self.seal(state, 0);
        }
    }

    fn seal(&self, state: &mut State, index: usize) {
        let OpenPack { writer, deadline, share, .. } = state.open.remove(index);
        let appended = writer.finish(&mut state.buffers, |mut publish| {
            publish.deadline = Some(deadline.into_std());
            self.log.try_append(&publish)
        });
        match appended {
            Ok(confirm) => state.track(confirm, share),
            Err(error) => {
                self.free(state, share.cost);
                self.resolve(state, share, Err(error));
            }
        }
        self.changed.notify_one();
    }

    fn free(&self, state: &mut State, cost: usize) {
        state.cost -= cost;
        self.room.add_permits(cost);
    }

    fn resolve(&self, state: &mut State, share: Share, result: Result<(), PublishError>) {
        state.packed.count(&result, share.items as u64);
        state.items -= share.items;
        share.outcome.resolve(result);
        if state.items == 0 {
            self.idle.notify_waiters();
        }
    }
}

impl State {
    fn track(&mut self, confirm: Confirm, share: Share) {
        self.packs.accepted += 1;
        self.sealed.push((confirm, share));
    }
}

impl Counts {
    fn count(&mut self, result: &Result<(), PublishError>, messages: u64) {
        match result {
            Ok(()) => self.confirmed += messages,
            Err(_) => self.failed += messages,
        }
    }
}
