//! The channel's side of a publish log: committing messages to the socket, and taking answers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use amqp_codec::method::BasicPublish;
use bytes::Bytes;

use super::returns::{Likeness, likeness};
use super::ring::{DEADLINE_PASSED, OnChannelLoss, Ring, Stage};
use super::store::{Framing, reframe};
use super::{PublishError, PublishLog, Refusal};
use crate::machine::Transmit;
use crate::wakes::{Doorbell, Wakes};
use crate::{Error, Message, lock};

/// The small messages that one channel may commit in one turn.
const TURN_BYTES: usize = 128 << 10;

/// A log's tie to one channel's life.
#[derive(Debug)]
pub(crate) struct Attachment {
    doorbell: Arc<Doorbell>,
    channel: usize,
    confirms: Confirms,
    /// Whether the driver has run out of work here, and wants to hear of more.
    wants_bell: bool,
    /// The next id to commit.
    cursor: u64,
    /// The ids on the wire, indexed by sequence number.
    sent: VecDeque<u64>,
    first_sequence: u64,
    /// Returns come in publish order, so no id below this can come back any more.
    returned_below: u64,
    /// The last id that the broker may still react to although we no longer track it.
    pub(super) untracked: Option<u64>,
}

/// Whether the channel's broker answers publishes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Confirms {
    On,
    Off,
}

/// The broker's answer to one publish, or to all up to it.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) sequence: u64,
    pub(crate) multiple: bool,
    pub(crate) refusal: Option<Refusal>,
}

/// What a turn left behind.
#[derive(Debug, Default)]
pub(crate) struct Committed {
    /// A large body that must follow before anything else on the channel.
    pub(crate) body: Option<Bytes>,
    /// The bytes of the frames that the log holds itself.
    pub(crate) bytes: usize,
    /// Whether the turn ended with messages still ready.
    pub(crate) more: bool,
    /// Every id below this has had its turn.
    pub(crate) cursor: u64,
}

impl Attachment {
    pub(crate) fn new(doorbell: Arc<Doorbell>, channel: usize, confirms: Confirms) -> Self {
        Self {
            doorbell,
            channel,
            confirms,
            wants_bell: false,
            cursor: 0,
            sent: VecDeque::new(),
            first_sequence: 1,
            returned_below: 0,
            untracked: None,
        }
    }

    #[inline]
    pub(super) fn take_bell(&mut self) -> Option<(Arc<Doorbell>, usize)> {
        std::mem::take(&mut self.wants_bell).then(|| (self.doorbell.clone(), self.channel))
    }
}

impl PublishLog {
    pub(crate) fn attach(&self, attachment: Attachment, framing: Framing) -> Result<(), Error> {
        let mut ring = lock(&self.0.ring);
        if ring.attachment.is_some() {
            return Err(Error::Misuse("the log is attached to another channel"));
        }
        ring.attachment = Some(attachment);
        ring.framing = framing;
        Ok(())
    }

    /// The id that the next message will get.
    pub(crate) fn next_id(&self) -> u64 {
        lock(&self.0.ring).next_id()
    }

    /// The id of the oldest message that is unsettled, or of the next one.
    pub(crate) fn first_id(&self) -> u64 {
        lock(&self.0.ring).first_id
    }

    pub(crate) fn outlives_channel(&self) -> bool {
        lock(&self.0.ring).on_channel_loss == OnChannelLoss::Resend
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0.ring).entries.is_empty()
    }

    /// Gives the socket one turn's worth of the messages with ids below `limit`.
    pub(crate) fn commit(
        &self,
        limit: u64,
        now: Instant,
        out: &mut Transmit,
        wakes: &mut Wakes,
    ) -> Committed {
        self.update(wakes, |ring, wakes| {
            ring.with_attachment(|ring, attachment| ring.commit(attachment, limit, now, out, wakes))
                .unwrap_or_default()
        })
    }

    /// Applies an ack or a nack, and says whether the channel now has more to send.
    pub(crate) fn answer(&self, answer: &Answer, wakes: &mut Wakes) -> Result<bool, Error> {
        self.update(wakes, |ring, wakes| {
            ring.with_attachment(|ring, attachment| {
                ring.answer(attachment, answer, wakes)?;
                Ok(attachment.cursor < ring.next_id())
            })
            .unwrap_or(Ok(false))
        })
    }

    /// Fails the publish that `message` is the return of.
    pub(crate) fn returned(&self, message: &Message, wakes: &mut Wakes) {
        self.update(wakes, |ring, wakes| {
            let found =
                ring.with_attachment(|ring, attachment| ring.find_returned(attachment, message));
            if let Some(id) = found.flatten() {
                ring.settle(id, Err(PublishError::unroutable(message)), wakes);
            }
        });
    }

    /// The channel has begun to close. A log that dies with it takes no more.
    pub(crate) fn channel_closing(&self, wakes: &mut Wakes) {
        self.update(wakes, |ring, wakes| {
            if ring.on_channel_loss == OnChannelLoss::Fail {
                ring.close(wakes);
            }
        });
    }

    /// The channel is gone.
    pub(crate) fn detach(&self, cause: &Error, wakes: &mut Wakes) {
        self.update(wakes, |ring, wakes| {
            let Some(attachment) = ring.attachment.take() else { return };
            ring.blame(&attachment, cause, wakes);
            match ring.on_channel_loss {
                OnChannelLoss::Fail => ring.fail_all(cause, wakes),
                OnChannelLoss::Resend => {
                    for entry in
                        ring.entries.iter_mut().filter(|entry| entry.stage == Stage::InFlight)
                    {
                        entry.stage = Stage::Queued;
                    }
                }
            }
        });
    }
}

impl Ring {
    /// Lends out the attachment beside the rest of the ring.
    fn with_attachment<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Attachment) -> T,
    ) -> Option<T> {
        let mut attachment = self.attachment.take()?;
        let result = work(self, &mut attachment);
        self.attachment = Some(attachment);
        Some(result)
    }

    fn commit(
        &mut self,
        attachment: &mut Attachment,
        limit: u64,
        now: Instant,
        out: &mut Transmit,
        wakes: &mut Wakes,
    ) -> Committed {
        self.forget_settled(attachment);
        attachment.cursor = attachment.cursor.max(self.first_id);
        let (limit, framing) = (limit.min(self.next_id()), self.framing);
        let mut run = Run::default();
        let mut committed = Committed::default();

        while attachment.cursor < limit && !committed.more {
            let id = attachment.cursor;
            // A suspect goes out alone, and nothing follows it until it is answered.
            if attachment.sent.front().is_some_and(|&oldest| oldest < self.singly_below) {
                break;
            }
            attachment.cursor += 1;
            let entry = &mut self.entries[(id - self.first_id) as usize];
            if entry.stage == Stage::Settled {
                continue;
            }
            if entry.deadline.is_some_and(|deadline| deadline <= now) {
                self.give_up(id, DEADLINE_PASSED, wakes);
                continue;
            }

            let len = entry.len as usize;
            if entry.framing == framing {
                if !run.extend(entry.position, len) {
                    run.finish(out);
                    run = Run {
                        position: entry.position,
                        segment: self.store.segment_from(entry.position),
                        len,
                    };
                }
            } else {
                run.finish(out);
                let stored = self.store.segment_from(entry.position);
                if let Err(error) = reframe(&stored[..len], framing, out.buffer()) {
                    self.give_up(id, error.into(), wakes);
                    continue;
                }
            }
            entry.stage = Stage::InFlight;
            entry.written = true;
            committed.bytes += len;
            committed.body.clone_from(&entry.chained);
            committed.more = committed.bytes >= TURN_BYTES || committed.body.is_some();
            match attachment.confirms {
                Confirms::On => attachment.sent.push_back(id),
                Confirms::Off => self.settle(id, Ok(()), wakes),
            }
        }
        run.finish(out);
        attachment.wants_bell = !committed.more;
        Committed { cursor: attachment.cursor, ..committed }
    }

    fn answer(
        &mut self,
        attachment: &mut Attachment,
        answer: &Answer,
        wakes: &mut Wakes,
    ) -> Result<(), Error> {
        let next_sequence = attachment.first_sequence + attachment.sent.len() as u64;
        let last = match answer.sequence {
            0 if answer.multiple => next_sequence - 1,
            sequence if (1..next_sequence).contains(&sequence) => sequence,
            sequence => {
                return Err(Error::protocol(format_args!(
                    "a confirm for publish {sequence}, which was not sent"
                )));
            }
        };
        if let Some(last) = last.checked_sub(attachment.first_sequence).map(|index| index as usize)
        {
            // A return or a close for one message comes before the answer to any later one.
            attachment.untracked.take_if(|id| *id <= attachment.sent[last]);
            let first = if answer.multiple { 0 } else { last };
            for &id in attachment.sent.range(first..=last) {
                let outcome =
                    answer.refusal.clone().map_or(Ok(()), |why| Err(PublishError::Refused(why)));
                self.settle(id, outcome, wakes);
            }
            self.forget_settled(attachment);
        }
        Ok(())
    }

    fn forget_settled(&mut self, attachment: &mut Attachment) {
        while attachment.sent.front().is_some_and(|&id| !self.is_in_flight(id)) {
            attachment.sent.pop_front();
            attachment.first_sequence += 1;
        }
    }

    #[inline]
    fn is_in_flight(&mut self, id: u64) -> bool {
        self.entry(id).is_some_and(|entry| entry.stage == Stage::InFlight)
    }

    /// The first exact fit among what may still come back, or else the first of the closest.
    fn find_returned(&mut self, attachment: &mut Attachment, message: &Message) -> Option<u64> {
        let mut best = None;
        for id in attachment.returned_below.max(self.first_id)..attachment.cursor {
            let entry = &self.entries[(id - self.first_id) as usize];
            if entry.stage != Stage::InFlight {
                continue;
            }
            let stored = self.store.segment_from(entry.position);
            let chained = entry.chained.as_deref().unwrap_or_default();
            let fit = likeness(&stored[..entry.len as usize], chained, message);
            if fit > best.map(|(fit, _)| fit) {
                best = fit.map(|fit| (fit, id));
            }
            if fit == Some(Likeness::Same) {
                break;
            }
        }
        let (_, id) = best?;
        match &mut attachment.untracked {
            // This may be an untracked twin's return, with those up to `id` still to come.
            Some(untracked) => *untracked = id.max(*untracked),
            None => attachment.returned_below = id + 1,
        }
        Some(id)
    }

    /// If a publish made the broker close the channel, refuses it or sets out to find it.
    fn blame(&mut self, attachment: &Attachment, cause: &Error, wakes: &mut Wakes) {
        let Error::ChannelClosed(reason) = cause else { return };
        if reason.cause != BasicPublish::ID {
            return;
        }
        let suspects: Vec<u64> =
            attachment.sent.iter().copied().filter(|&id| self.is_in_flight(id)).collect();
        // With a next channel to come, even a lone suspect gets a second try, since declaring
        // the topology again may be all that it needs.
        let is_last_try =
            |id| self.on_channel_loss == OnChannelLoss::Fail || id < self.singly_below;
        match suspects[..] {
            [id] if is_last_try(id) && attachment.untracked.is_none() => {
                let refusal = Refusal::ChannelClosed(reason.clone());
                self.settle(id, Err(PublishError::Refused(refusal)), wakes);
            }
            _ => self.singly_below = self.singly_below.max(attachment.cursor),
        }
    }
}

/// Neighbouring messages of one segment, which reach the socket as one slice.
#[derive(Default)]
struct Run {
    position: u64,
    segment: Bytes,
    len: usize,
}

impl Run {
    #[inline]
    fn extend(&mut self, position: u64, len: usize) -> bool {
        let follows =
            position == self.position + self.len as u64 && self.len + len <= self.segment.len();
        if follows {
            self.len += len;
        }
        follows
    }

    fn finish(&mut self, out: &mut Transmit) {
        let Self { mut segment, len, .. } = std::mem::take(self);
        segment.truncate(len);
        out.chain(segment);
    }
}
