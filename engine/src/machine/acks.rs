//! Which deliveries are settled, and the fewest frames that say so.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use amqp_codec::method::{BasicAck, BasicNack, BasicReject};

use super::{Prefetch, Transmit};
use crate::Error;

/// How long acks wait for company in a burst: one tick of tokio's timer.
const HOLD: Duration = Duration::from_millis(1);

/// Below this prefetch, holding any ack would starve the consumer.
const MIN_PREFETCH_TO_HOLD: u16 = 8;

/// Without a prefetch to go by: a quorum queue gains nothing from larger batches.
const UNLIMITED_BATCH: usize = 100;

/// The span of tags tracked one by one. Older unsettled deliveries become stragglers.
const WINDOW: usize = 1 << 17;

/// What to tell the broker about a delivery.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settlement {
    /// Done: remove it from the queue.
    Ack,
    /// Failed for good: dead-letter it, or drop it if the queue has no dead-letter exchange.
    Discard,
    /// Failed: deliver it again. This counts toward a quorum queue's delivery limit.
    Requeue,
    /// Not attempted: deliver it again. From RabbitMQ 4.3 this does not count toward the limit.
    Release,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Unsettled,
    /// Acked here, and not yet on the wire.
    Acked,
    /// Nothing for a `multiple` ack to cover: settled otherwise, or never ours to settle.
    Gone,
}

/// Which of the waiting settlements to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Flush {
    /// Those that the policy will not hold.
    Due,
    All,
}

/// The frames that one flush wrote.
#[derive(Debug, Default)]
pub(super) struct Flushed {
    pub(super) frames: usize,
    /// Whether any of them removes a message from its queue.
    pub(super) removes: bool,
}

#[derive(Debug)]
pub(super) struct Acks {
    /// One slot for each tag from `first_tag` on.
    window: VecDeque<Slot>,
    first_tag: u64,
    /// Unsettled tags below the window. While there is one, nothing can be merged.
    stragglers: BTreeSet<u64>,
    unsettled: usize,
    waiting: Vec<(u64, Settlement)>,
    /// When the oldest of them has waited long enough.
    due_at: Option<Instant>,
    /// Send once this many wait.
    batch: usize,
    /// Off in a transaction, where a rollback makes acked tags outstanding again.
    merging: bool,
    last_arrival: Option<Instant>,
    back_to_back: bool,
}

impl Acks {
    pub(super) fn new() -> Self {
        Self {
            window: VecDeque::new(),
            first_tag: 1,
            stragglers: BTreeSet::new(),
            unsettled: 0,
            waiting: Vec::new(),
            due_at: None,
            batch: 1,
            merging: true,
            last_arrival: None,
            back_to_back: false,
        }
    }

    pub(super) fn never_merge(&mut self) {
        self.merging = false;
    }

    /// Sizes batches for the tightest of the channel's consumers.
    pub(super) fn fit_to(&mut self, prefetches: impl Iterator<Item = Prefetch>) {
        let batch = |prefetch| match prefetch {
            Prefetch::UNLIMITED => UNLIMITED_BATCH,
            Prefetch(count) if count < MIN_PREFETCH_TO_HOLD => 1,
            Prefetch(count) => usize::from(count / 4),
        };
        self.batch = prefetches.map(batch).min().unwrap_or(1);
    }

    /// Records a delivery that has to be settled.
    #[inline]
    pub(super) fn deliver(&mut self, tag: u64, now: Instant) -> Result<(), Error> {
        let next_tag = self.first_tag + self.window.len() as u64;
        if tag < next_tag || tag == u64::MAX {
            return Err(Error::protocol(format_args!("delivery tag {tag} out of order")));
        }
        // Deliveries that need no ack leave gaps.
        if tag - self.first_tag >= WINDOW as u64 {
            self.slide_to(if tag - next_tag > WINDOW as u64 / 2 {
                tag
            } else {
                tag - WINDOW as u64 / 2
            });
        }
        if self.window.is_empty() {
            self.first_tag = tag;
        }
        self.window.resize((tag - self.first_tag) as usize, Slot::Gone);
        self.window.push_back(Slot::Unsettled);
        self.unsettled += 1;

        if self.last_arrival != Some(now) {
            self.back_to_back = self.last_arrival.is_some_and(|last| now < last + HOLD);
            self.last_arrival = Some(now);
        }
        Ok(())
    }

    /// Records a settlement, and says whether the driver should hear of it now: because it is
    /// the first to wait, or because the wait is over.
    #[inline]
    pub(super) fn settle(&mut self, tag: u64, settlement: Settlement) -> Result<bool, Error> {
        let was_straggler = tag < self.first_tag && self.stragglers.remove(&tag);
        match self.slot(tag) {
            Some(slot @ Slot::Unsettled) if settlement == Settlement::Ack => *slot = Slot::Acked,
            Some(slot @ Slot::Unsettled) => *slot = Slot::Gone,
            None if was_straggler => {}
            _ => return Err(Error::Misuse("no such delivery is waiting to be settled")),
        }
        self.unsettled -= 1;
        self.waiting.push((tag, settlement));
        Ok(self.waiting.len() == 1 || !self.may_hold())
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// When to [`flush`](Self::flush) again, if anything is held.
    pub(super) fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    pub(super) fn flush(
        &mut self,
        flush: Flush,
        now: Instant,
        channel: u16,
        out: &mut Transmit,
    ) -> Flushed {
        let mut flushed = Flushed::default();
        if self.waiting.is_empty() {
            return flushed;
        }
        let is_early = now < *self.due_at.get_or_insert(now + HOLD);
        let holds = |acks: &Self| flush == Flush::Due && is_early && acks.may_hold();
        if holds(self) {
            return flushed;
        }
        let mut send = |tag: u64, settlement: Settlement, multiple: bool| {
            flushed.frames += 1;
            flushed.removes |= matches!(settlement, Settlement::Ack | Settlement::Discard);
            write(tag, settlement, multiple, channel, out);
        };

        // Whatever a `multiple` ack must not cover goes first.
        let merges = self.merging && self.stragglers.is_empty();
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&(tag, settlement)| {
            let mergeable = merges && settlement == Settlement::Ack && tag >= self.first_tag;
            if !mergeable {
                send(tag, settlement, false);
                self.mark_sent(tag);
            }
            mergeable
        });

        let (mut last_acked, mut covered) = (0, 0);
        while let Some(&slot) = self.window.front().filter(|slot| **slot != Slot::Unsettled) {
            if slot == Slot::Acked {
                (last_acked, covered) = (self.first_tag, covered + 1);
            }
            self.window.pop_front();
            self.first_tag += 1;
        }
        if covered > 0 {
            send(last_acked, Settlement::Ack, covered > 1);
            waiting.retain(|&(tag, _)| tag > last_acked);
        }

        // Acks behind a slow message leave singly, unless they are few enough to wait for it.
        self.waiting = waiting;
        if !holds(self) {
            for index in 0..self.waiting.len() {
                let (tag, settlement) = self.waiting[index];
                send(tag, settlement, false);
                self.mark_sent(tag);
            }
            self.waiting.clear();
        }
        // The next batch gets a whole tick to fill.
        self.due_at = self.due_at.filter(|_| !self.waiting.is_empty());
        flushed
    }

    /// In a burst, more acks are about to join these.
    #[inline]
    fn may_hold(&self) -> bool {
        self.waiting.len() < self.batch && (self.unsettled > 0 || self.back_to_back)
    }

    #[inline]
    fn slot(&mut self, tag: u64) -> Option<&mut Slot> {
        self.window.get_mut(usize::try_from(tag.checked_sub(self.first_tag)?).ok()?)
    }

    fn mark_sent(&mut self, tag: u64) {
        if let Some(slot) = self.slot(tag) {
            *slot = Slot::Gone;
        }
    }

    #[cold]
    fn slide_to(&mut self, first_tag: u64) {
        while self.first_tag < first_tag {
            let Some(slot) = self.window.pop_front() else { break };
            if slot == Slot::Unsettled {
                self.stragglers.insert(self.first_tag);
            }
            self.first_tag += 1;
        }
    }
}

fn write(
    delivery_tag: u64,
    settlement: Settlement,
    multiple: bool,
    channel: u16,
    out: &mut Transmit,
) {
    match settlement {
        Settlement::Ack => out.method(channel, BasicAck { delivery_tag, multiple }),
        Settlement::Discard => out.method(channel, BasicReject { delivery_tag, requeue: false }),
        Settlement::Requeue => out.method(channel, BasicReject { delivery_tag, requeue: true }),
        Settlement::Release => {
            out.method(channel, BasicNack { delivery_tag, multiple, requeue: true })
        }
    }
}
