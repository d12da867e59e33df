//! One channel's state.
//!
//! ```text
//!  Open ──close──▶ Draining ──confirms in, acks safe──▶ CloseSent ──close-ok──▶ Closed
//!    └───────────────┴──── the broker's close ──▶ Answering ◀──┘ (crossed: back to CloseSent)
//! ```

mod consumers;
mod incoming;
mod outgoing;

use std::collections::BTreeMap;
use std::time::Instant;

use amqp_codec::Method;
use amqp_codec::method::{ChannelOpen, ConfirmSelect, TxSelect};
use bytes::Bytes;
use tokio::sync::{mpsc, watch};

pub(super) use self::outgoing::{Turn, TurnEnd};
use super::acks::Acks;
use super::barrier::{Barriers, Source};
use super::calls::{Call, Calls, PendingReply};
use super::inbox::Inbox;
use super::{Prefetch, Settlement};
use crate::publish::{Attachment, Confirms, Framing};
use crate::wakes::Wakes;
use crate::{Error, Message, PublishLog};

/// What the broker promises for a channel's publishes. It is fixed when the channel opens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChannelMode {
    /// Each publish is confirmed or refused.
    #[default]
    Confirmed,
    /// Publishes and acks take effect at [`commit`](crate::Channel::commit).
    Transactional,
    /// Nothing is confirmed, so a publish can be lost without a sign.
    Unconfirmed,
}

impl ChannelMode {
    pub(super) fn confirms(self) -> Confirms {
        if self == Self::Confirmed { Confirms::On } else { Confirms::Off }
    }
}

/// `Some` once a channel is over: `Ok` if we closed it, cleanly.
pub type ChannelEnd = watch::Receiver<Option<Result<(), Error>>>;

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) framing: Framing,
    pub(super) mode: ChannelMode,
    stage: Stage,
    /// What callers are told once the channel is of no more use, which may be before its
    /// number is free.
    end: watch::Sender<Option<Result<(), Error>>>,
    /// Why new work is refused.
    refusal: Option<Error>,
    /// Whether a handle still refers to this channel.
    pub(super) attended: bool,
    /// Whether it stands in the machine's queue of channels with something to send.
    pub(super) active: bool,

    calls: Calls,
    log: Option<PublishLog>,
    /// The rest of a large body. Nothing else may go on the channel until it has.
    unsent_body: Bytes,
    /// The broker's `channel.flow`, and whether it waits for its answer.
    flow: bool,
    flow_ok_due: bool,
    returns: Option<mpsc::Sender<Message>>,

    consumers: BTreeMap<Bytes, Inbox>,
    next_consumer: u64,
    pub(super) prefetch: Prefetch,
    /// Whether a delivery for an unknown consumer might be one that must not be settled.
    ever_no_ack: bool,
    acks: Acks,
    barriers: Barriers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    Draining {
        deadline: Instant,
    },
    CloseSent {
        deadline: Instant,
    },
    /// The broker closed the channel, and `close-ok` is due. If our own close crossed it, the
    /// answer to that is still to come.
    Answering {
        crossed: Option<Instant>,
    },
    Closed,
}

impl Channel {
    /// Queues the calls that open the channel; the reply is that of the last.
    pub(super) fn open(
        framing: Framing,
        mode: ChannelMode,
        log: PublishLog,
    ) -> Result<(Self, PendingReply), Error> {
        let mut channel = Self {
            framing,
            mode,
            stage: Stage::Open,
            end: watch::Sender::new(None),
            refusal: None,
            attended: true,
            active: false,
            calls: Calls::default(),
            log: Some(log),
            unsent_body: Bytes::new(),
            flow: true,
            flow_ok_due: false,
            returns: None,
            consumers: BTreeMap::new(),
            next_consumer: 0,
            prefetch: Prefetch::default(),
            ever_no_ack: false,
            acks: Acks::new(),
            barriers: Barriers::default(),
        };
        let last = match mode {
            ChannelMode::Unconfirmed => ChannelOpen {}.into(),
            ChannelMode::Confirmed => {
                channel.send(ChannelOpen {}.into())?;
                ConfirmSelect { nowait: false }.into()
            }
            ChannelMode::Transactional => {
                channel.acks.never_merge();
                channel.send(ChannelOpen {}.into())?;
                TxSelect {}.into()
            }
        };
        let (call, reply) = channel.prepare(last)?.with_caller();
        channel.calls.push(call);
        Ok((channel, reply))
    }

    pub(super) fn end(&self) -> ChannelEnd {
        self.end.subscribe()
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        self.refusal.as_ref().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Whether no publish with an id below `cursor` waits for its answer here.
    pub(super) fn has_settled(&self, cursor: u64) -> bool {
        self.log.as_ref().is_none_or(|log| log.first_id() >= cursor)
    }

    /// Whether the closing handshake is over, so that the number can be used again.
    pub(super) fn is_closed(&self) -> bool {
        self.stage == Stage::Closed
    }

    /// Whether the broker owes it a reply or a confirm.
    pub(super) fn awaits_broker(&self) -> bool {
        match self.stage {
            Stage::Open => self.has_unanswered(),
            Stage::Closed => false,
            _ => true,
        }
    }

    pub(super) fn call(&mut self, method: Method<'_>) -> Result<PendingReply, Error> {
        self.check_open()?;
        let (call, reply) = self.prepare(method)?.optional().with_caller();
        match method {
            Method::BasicGet(get) if get.no_ack => return Err(Error::Misuse("get needs acks")),
            Method::BasicGet(get) => self.barriers.watch(&get.queue.to_string_lossy(), Source::Get),
            Method::BasicQos(qos) => self.prefetch = Prefetch(qos.prefetch_count),
            Method::QueueDelete(delete) if !delete.if_empty && !delete.if_unused => {
                self.barriers.forget(&delete.queue.to_string_lossy());
            }
            Method::TxCommit(_) | Method::TxRollback(_)
                if self.mode != ChannelMode::Transactional =>
            {
                return Err(Error::Misuse("the channel is not transactional"));
            }
            _ => {}
        }
        self.calls.push(call);
        Ok(reply)
    }

    /// Says whether the driver should hear of it now.
    #[inline]
    pub(super) fn settle(&mut self, tag: u64, settlement: Settlement) -> Result<bool, Error> {
        self.check_open()?;
        self.acks.settle(tag, settlement)
    }

    /// Publishes through `log` in place of the channel's own.
    pub(super) fn attach(
        &mut self,
        log: &PublishLog,
        attachment: Attachment,
        wakes: &mut Wakes,
    ) -> Result<(), Error> {
        self.check_open()?;
        // Sequence numbers start with the channel, and the new log counts from one.
        if self.log.as_ref().is_none_or(|own| own.outlives_channel() || own.next_id() > 0) {
            return Err(Error::Misuse("the channel has a log in use already"));
        }
        log.attach(attachment, self.framing)?;
        if let Some(own) = self.log.replace(log.clone()) {
            own.detach(&Error::Misuse("the channel publishes through an attached log"), wakes);
        }
        Ok(())
    }

    pub(super) fn returns(&mut self) -> mpsc::Receiver<Message> {
        /// Room for a burst, without letting an idle listener hold memory without end.
        const CAPACITY: usize = 256;
        let (sender, receiver) = mpsc::channel(CAPACITY);
        self.returns = self.refusal.is_none().then_some(sender);
        receiver
    }

    /// Refuses new work, and closes once the old is safe.
    pub(super) fn close(&mut self, deadline: Instant, wakes: &mut Wakes) {
        if self.stage != Stage::Open {
            return;
        }
        if let Some(log) = &self.log {
            log.channel_closing(wakes);
        }
        let tags: Vec<Bytes> = self.consumers.keys().cloned().collect();
        for tag in tags {
            self.cancel(&tag);
        }
        self.stage = Stage::Draining { deadline };
        self.refusal = Some(Error::Closed);
    }

    /// When a close under way gives up waiting.
    pub(super) fn close_deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Draining { deadline } | Stage::CloseSent { deadline } if !self.is_over() => {
                Some(deadline)
            }
            _ => None,
        }
    }

    /// The connection is gone, so there is nothing left to exchange.
    pub(super) fn abort(&mut self, cause: &Error, wakes: &mut Wakes) {
        self.finish(Err(cause.clone()), wakes);
        self.stage = Stage::Closed;
        self.unsent_body = Bytes::new();
    }

    /// Gives every waiter the one cause. Only the first call counts.
    pub(super) fn finish(&mut self, result: Result<(), Error>, wakes: &mut Wakes) {
        if self.is_over() {
            return;
        }
        let cause = result.clone().err().unwrap_or(Error::Closed);
        if let Some(log) = self.log.take() {
            log.detach(&cause, wakes);
        }
        // Other threads act on each of these at once. Whoever sees the end may attach the log
        // elsewhere, and whoever sees a call fail may ask whether the channel is open.
        self.end.send_replace(Some(result));
        self.calls.fail(&cause);
        self.end_consumers(&cause, wakes);
        self.returns = None;
        self.refusal = Some(cause);
    }

    fn has_unanswered(&self) -> bool {
        !self.calls.is_empty() || self.log.as_ref().is_some_and(|log| !log.is_empty())
    }

    fn is_over(&self) -> bool {
        self.end.borrow().is_some()
    }

    fn prepare(&self, method: Method<'_>) -> Result<Call, Error> {
        Call::essential(method, self.framing, self.log.as_ref().map_or(0, PublishLog::next_id))
    }

    /// Queues a call whose reply nobody waits for.
    fn send(&mut self, method: Method<'_>) -> Result<(), Error> {
        self.calls.push(self.prepare(method)?);
        Ok(())
    }
}
