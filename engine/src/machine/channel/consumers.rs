//! A channel's consumers: starting, feeding and ending them.

use std::collections::VecDeque;
use std::task::{Poll, Waker};
use std::time::Instant;

use amqp_codec::method::{BasicCancel, BasicConsume, BasicQos};
use bytes::Bytes;

use super::Channel;
use crate::Error;
use crate::machine::calls::PendingReply;
use crate::machine::inbox::{Inbox, Stage};
use crate::machine::intake::Backlog;
use crate::machine::{ConsumeOptions, Received, Settlement};
use crate::wakes::{Wakes, remember};

/// Settlements pile up this high only if the broker sends without reading.
const MAX_WAITING_SETTLEMENTS: usize = 1 << 20;

/// A dropped consumer gets more than the largest prefetch only if the broker ignores its cancel.
const MAX_UNSEEN: usize = 1 << 16;

impl Channel {
    /// Queues `qos` and `consume` together, since a consumer takes the prefetch set last.
    pub(in crate::machine) fn consume(
        &mut self,
        queue: &str,
        options: &ConsumeOptions,
    ) -> Result<(Bytes, PendingReply), Error> {
        self.check_open()?;
        let tag = match options.tag.clone().filter(|tag| !tag.is_empty()) {
            Some(tag) => Bytes::from(tag),
            None => self.generate_tag(),
        };
        // The broker would close the whole connection for this.
        if self.consumers.contains_key(&tag) {
            return Err(Error::Misuse("the consumer tag is in use on this channel"));
        }
        let consume = BasicConsume {
            queue: queue.into(),
            consumer_tag: (&tag).into(),
            no_ack: options.no_ack,
            exclusive: options.exclusive,
            arguments: options.arguments.view(),
            ..BasicConsume::default()
        };
        let (call, reply) = self.prepare(consume.into())?.with_caller();
        let prefetch = options.prefetch.unwrap_or(self.prefetch);
        if !options.no_ack {
            self.send(BasicQos { prefetch_count: prefetch.0, ..BasicQos::default() }.into())?;
        }
        self.calls.push(call);

        self.ever_no_ack |= options.no_ack;
        self.consumers.insert(tag.clone(), Inbox::new(queue, prefetch, options));
        let live = self.consumers.values().filter(|inbox| inbox.stage == Stage::Live);
        self.acks.fit_to(live.map(|inbox| inbox.prefetch));
        Ok((tag, reply))
    }

    /// Stops new deliveries. Those that arrive until the broker agrees are still handed over.
    pub(in crate::machine) fn cancel(&mut self, tag: &[u8]) {
        if let Some(inbox) = self.consumers.get_mut(tag).filter(|inbox| inbox.stage == Stage::Live)
        {
            inbox.stage = Stage::Cancelling;
            // The tag was encoded once already, so this cannot fail.
            let _ = self.send(BasicCancel { consumer_tag: tag.into(), nowait: false }.into());
        }
    }

    /// From here on no cancel is sent for the live consumers.
    pub(in crate::machine) fn leave_consumers_to_the_close(&mut self) {
        for inbox in self.consumers.values_mut().filter(|inbox| inbox.stage == Stage::Live) {
            inbox.stage = Stage::Cancelling;
        }
    }

    /// The consumer's handle is gone: cancels it, and gives back `unseen` and what waits for it.
    pub(in crate::machine) fn abandon(&mut self, tag: &[u8], unseen: VecDeque<Received>) {
        self.cancel(tag);
        let Some(inbox) = self.consumers.get_mut(tag) else { return };
        inbox.attended = false;
        let mut waiting = VecDeque::new();
        inbox.take(&mut waiting);
        if inbox.when_dropped.is_some() {
            inbox.unseen.extend(unseen.iter().chain(&waiting).map(|received| received.tag));
        }
        self.retire_if_done(tag);
    }

    /// Fills the empty `batch`. `Ready` with nothing in it means that the consumer has ended.
    #[inline]
    pub(in crate::machine) fn poll_deliveries(
        &mut self,
        tag: &[u8],
        batch: &mut VecDeque<Received>,
        waker: &Waker,
    ) -> Poll<Result<(), Error>> {
        let Some(inbox) = self.consumers.get_mut(tag) else {
            return Poll::Ready(Ok(()));
        };
        inbox.take(batch);
        if !batch.is_empty() {
            return Poll::Ready(Ok(()));
        }
        // The error is the last item, so it waits while deliveries may follow.
        match inbox.failure.take_if(|_| inbox.lost || inbox.stage == Stage::Ended) {
            Some(cause) => Poll::Ready(Err(cause)),
            None if inbox.stage == Stage::Ended => Poll::Ready(Ok(())),
            None => {
                remember(&mut inbox.waker, waker);
                Poll::Pending
            }
        }
    }

    /// Whether the broker has agreed to stop.
    pub(in crate::machine) fn poll_cancelled(
        &mut self,
        tag: &[u8],
        waker: &Waker,
    ) -> Poll<Result<(), Error>> {
        match self.consumers.get_mut(tag).filter(|inbox| inbox.stage != Stage::Ended) {
            Some(inbox) => {
                remember(&mut inbox.waker, waker);
                Poll::Pending
            }
            None => Poll::Ready(self.check_open()),
        }
    }

    pub(in crate::machine) fn backlog(&self) -> Backlog {
        if self.refusal.is_some() {
            Backlog::None
        } else if self.acks.waiting() > MAX_WAITING_SETTLEMENTS {
            Backlog::Full
        } else {
            self.consumers.values().map(Inbox::backlog).max().unwrap_or(Backlog::None)
        }
    }

    /// Cancels a consumer that is too far behind, and says whether there was one.
    #[cold]
    pub(in crate::machine) fn cancel_overrun(&mut self) -> bool {
        let mut live = self.consumers.iter_mut().filter(|(_, inbox)| inbox.stage == Stage::Live);
        let Some((tag, inbox)) = live.find(|(_, inbox)| inbox.backlog() >= Backlog::Overrun) else {
            return false;
        };
        inbox.failure = Some(Error::ConsumerOverrun);
        let tag = tag.clone();
        self.cancel(&tag);
        true
    }

    /// Routes a delivery, and says whether that may have made the channel backlogged.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        received: Received,
        now: Instant,
        wakes: &mut Wakes,
    ) -> Result<bool, Error> {
        let inbox = self.consumers.get_mut(received.message.consumer_tag());
        if inbox.as_ref().is_none_or(|inbox| inbox.when_dropped.is_some()) {
            match self.acks.deliver(received.tag, now) {
                // A direct reply that outlived its consumer repeats an old tag.
                Err(_) if inbox.is_none() && self.ever_no_ack => return Ok(false),
                recorded => recorded?,
            }
        }
        let give_back = match inbox {
            // Once we are closing, it could not be settled, and the close requeues it.
            Some(inbox) if self.refusal.is_some() && inbox.when_dropped.is_some() => None,
            Some(inbox) if inbox.attended && inbox.stage != Stage::Ended => {
                inbox.push(received, wakes);
                return Ok(inbox.backlog() > Backlog::None
                    || self.acks.waiting() > MAX_WAITING_SETTLEMENTS);
            }
            Some(inbox)
                if inbox.stage == Stage::Cancelling
                    && inbox.when_dropped.is_some()
                    && inbox.unseen.len() < MAX_UNSEEN =>
            {
                inbox.unseen.push(received.tag);
                None
            }
            Some(inbox) => inbox.when_unseen(),
            None => Some(Settlement::Release).filter(|_| !self.ever_no_ack),
        };
        if let Some(settlement) = give_back {
            self.give_back(received.tag, settlement);
        }
        Ok(self.acks.waiting() > MAX_WAITING_SETTLEMENTS)
    }

    /// The broker has cancelled a consumer. It must get no `cancel-ok`, which older versions
    /// close the connection for, but 4.3 keeps the tag until we send a cancel of our own.
    pub(super) fn cancelled_by_broker(&mut self, tag: &[u8], wakes: &mut Wakes) {
        if let Some(inbox) = self.consumers.get_mut(tag).filter(|inbox| inbox.stage == Stage::Live)
        {
            inbox.lost = true;
            inbox.failure = Some(Error::ConsumerCancelled);
            wakes.tasks.extend(inbox.waker.take());
            self.cancel(tag);
        }
    }

    pub(super) fn cancel_confirmed(&mut self, tag: &[u8], wakes: &mut Wakes) {
        let Some(inbox) = self.consumers.get_mut(tag) else { return };
        inbox.end(wakes);
        self.retire_if_done(tag);
    }

    /// Forgets a consumer that has neither a handle nor more to come, and gives back what it left.
    fn retire_if_done(&mut self, tag: &[u8]) {
        if self
            .consumers
            .get(tag)
            .is_some_and(|inbox| !inbox.attended && inbox.stage == Stage::Ended)
            && let Some(inbox) = self.consumers.remove(tag)
            && let Some(settlement) = inbox.when_unseen()
        {
            inbox.unseen.iter().for_each(|&tag| self.give_back(tag, settlement));
        }
    }

    pub(super) fn end_consumers(&mut self, cause: &Error, wakes: &mut Wakes) {
        self.consumers.retain(|_, inbox| inbox.attended);
        for inbox in self.consumers.values_mut() {
            // The broker has requeued what needs an ack; the rest exists only here.
            if inbox.when_dropped.is_some() {
                inbox.take(&mut VecDeque::new());
            }
            if inbox.stage != Stage::Ended && !inbox.lost && !matches!(cause, Error::Closed) {
                inbox.failure.get_or_insert_with(|| cause.clone());
            }
            inbox.end(wakes);
        }
    }

    /// If this fails, the channel is closing, which requeues the delivery anyway.
    pub(super) fn give_back(&mut self, tag: u64, settlement: Settlement) {
        let _ = self.settle(tag, settlement);
    }

    pub(super) fn generate_tag(&mut self) -> Bytes {
        loop {
            self.next_consumer += 1;
            let tag = Bytes::from(format!("bk.{}", self.next_consumer));
            if !self.consumers.contains_key(&tag) {
                return tag;
            }
        }
    }
}
