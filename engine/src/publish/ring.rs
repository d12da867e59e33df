//! A log's state: one entry for each message, in a ring indexed by the message's id.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Instant;

use amqp_codec::FrameMax;
use bytes::Bytes;
use tokio::sync::Notify;

use super::outflow::Attachment;
use super::store::{Framing, Store};
use super::{Publish, PublishError, PublishLimits, PublishStats};
use crate::Error;
use crate::wakes::Wakes;

pub(super) const DEADLINE_PASSED: Error = Error::Timeout("publishing");

#[derive(Debug)]
pub(super) struct Ring {
    pub(super) limits: PublishLimits,
    /// Entries leave from the front only, and count against the limits until then.
    pub(super) entries: VecDeque<Entry>,
    pub(super) first_id: u64,
    pub(super) bytes: usize,
    pub(super) store: Store,
    /// What new entries are encoded for: the current channel, or the last one.
    pub(super) framing: Framing,
    /// Failures that their receipts have yet to collect. Any other settled id was confirmed.
    pub(super) failures: BTreeMap<u64, PublishError>,
    pub(super) attachment: Option<Attachment>,
    pub(super) on_channel_loss: OnChannelLoss,
    /// Ids below this go one at a time, to find the one that made the broker close the channel.
    pub(super) singly_below: u64,
    /// Set once no more messages are taken.
    pub(super) closed: Option<Error>,
    /// No entry's deadline is earlier.
    pub(super) earliest_deadline: Option<Instant>,
    /// Whether anyone waits on `progress`.
    pub(super) watched: bool,
    pub(super) progress: Arc<Notify>,
    pub(super) stats: PublishStats,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum OnChannelLoss {
    Fail,
    Resend,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) position: u64,
    pub(super) len: u32,
    pub(super) framing: Framing,
    /// A body too large to copy, which follows the stored frames.
    pub(super) chained: Option<Bytes>,
    pub(super) deadline: Option<Instant>,
    pub(super) stage: Stage,
    /// Whether it ever went to a socket; if so, it can never end as not sent.
    pub(super) written: bool,
    pub(super) receipt_dropped: bool,
    pub(super) waker: Option<Waker>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    InFlight,
    Settled,
}

impl Entry {
    #[inline]
    fn size(&self) -> usize {
        self.len as usize + self.chained.as_ref().map_or(0, Bytes::len)
    }
}

impl Ring {
    pub(super) fn new(limits: PublishLimits, on_channel_loss: OnChannelLoss) -> Self {
        Self {
            limits,
            entries: VecDeque::new(),
            first_id: 0,
            bytes: 0,
            store: Store::new(),
            framing: Framing { channel: 1, max: FrameMax::DEFAULT },
            failures: BTreeMap::new(),
            attachment: None,
            on_channel_loss,
            singly_below: 0,
            closed: None,
            earliest_deadline: None,
            watched: false,
            progress: Arc::default(),
            stats: PublishStats::default(),
        }
    }

    #[inline]
    pub(super) fn next_id(&self) -> u64 {
        self.first_id + self.entries.len() as u64
    }

    /// Room does not depend on the next message's size, so small ones cannot starve a large one.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.entries.is_empty()
            || (self.entries.len() < self.limits.messages && self.bytes < self.limits.bytes)
    }

    #[inline]
    pub(super) fn entry(&mut self, id: u64) -> Option<&mut Entry> {
        self.entries.get_mut(usize::try_from(id.checked_sub(self.first_id)?).ok()?)
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        publish: &Publish<'_>,
        chained: Option<Bytes>,
    ) -> Result<u64, Error> {
        let copied = if chained.is_some() { &[] } else { &*publish.body };
        let stored = self.store.append(publish, copied, self.framing)?;
        let entry = Entry {
            position: stored.start,
            len: (stored.end - stored.start) as u32,
            framing: self.framing,
            chained,
            deadline: publish.deadline,
            stage: Stage::Queued,
            written: false,
            receipt_dropped: false,
            waker: None,
        };
        let id = self.next_id();
        self.bytes += entry.size();
        self.entries.push_back(entry);
        Ok(id)
    }

    /// Gives `id` its one outcome, unless it has one. Follow with [`Self::free_settled`].
    #[inline]
    pub(super) fn settle(&mut self, id: u64, outcome: Result<(), PublishError>, wakes: &mut Wakes) {
        let Some(entry) = self.entry(id).filter(|entry| entry.stage != Stage::Settled) else {
            return;
        };
        entry.stage = Stage::Settled;
        wakes.tasks.extend(entry.waker.take());
        let receipt_dropped = entry.receipt_dropped;
        let Err(error) = outcome else {
            self.stats.confirmed += 1;
            return;
        };
        self.stats.failed += 1;
        if receipt_dropped {
            self.stats.failed_unobserved += 1;
            wakes.report_unobserved(error);
        } else {
            self.failures.insert(id, error);
        }
    }

    /// Ends `id` without an answer from the broker.
    pub(super) fn give_up(&mut self, id: u64, cause: Error, wakes: &mut Wakes) {
        let Some(entry) = self.entry(id) else { return };
        let was_in_flight = entry.stage == Stage::InFlight;
        let error = match entry.written {
            true => PublishError::Unknown(cause),
            false => PublishError::NotSent(cause),
        };
        if let Some(attachment) = self.attachment.as_mut().filter(|_| was_in_flight) {
            attachment.untracked = attachment.untracked.max(Some(id));
        }
        self.settle(id, Err(error), wakes);
    }

    /// Takes no more.
    pub(super) fn close(&mut self, wakes: &mut Wakes) {
        self.closed.get_or_insert(Error::Closed);
        self.notify(wakes);
    }

    /// Ends everything unsettled, and takes no more.
    pub(super) fn fail_all(&mut self, cause: &Error, wakes: &mut Wakes) {
        self.closed = Some(cause.clone());
        for id in self.first_id..self.next_id() {
            self.give_up(id, cause.clone(), wakes);
        }
        self.notify(wakes);
    }

    /// Ends what is past its deadline, and finds the next deadline.
    pub(super) fn expire(&mut self, now: Instant, wakes: &mut Wakes) {
        self.earliest_deadline = None;
        for index in 0..self.entries.len() {
            let entry = &self.entries[index];
            match entry.deadline.filter(|_| entry.stage != Stage::Settled) {
                Some(deadline) if deadline <= now => {
                    self.give_up(self.first_id + index as u64, DEADLINE_PASSED, wakes);
                }
                Some(deadline) => _ = self.note_deadline(deadline),
                None => {}
            }
        }
    }

    /// Whether `deadline` is the new earliest.
    #[inline]
    pub(super) fn note_deadline(&mut self, deadline: Instant) -> bool {
        let is_earliest = self.earliest_deadline.is_none_or(|earliest| deadline < earliest);
        if is_earliest {
            self.earliest_deadline = Some(deadline);
        }
        is_earliest
    }

    /// Frees the settled entries at the front, and raises the mark below which all is confirmed.
    pub(super) fn free_settled(&mut self, confirmed_below: &AtomicU64, wakes: &mut Wakes) {
        let before = self.first_id;
        while let Some(entry) = self.entries.front().filter(|entry| entry.stage == Stage::Settled) {
            self.bytes -= entry.size();
            self.first_id += 1;
            self.entries.pop_front();
        }
        if self.first_id != before {
            self.store.release(self.entries.front().map(|entry| entry.position));
            let first_failure = self.failures.keys().next().copied().unwrap_or(u64::MAX);
            confirmed_below.store(self.first_id.min(first_failure), Ordering::Release);
            self.notify(wakes);
        }
    }

    fn notify(&mut self, wakes: &mut Wakes) {
        if std::mem::take(&mut self.watched) {
            wakes.watchers.push(self.progress.clone());
        }
    }
}
