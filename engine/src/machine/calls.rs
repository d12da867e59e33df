//! Requests that wait for a reply. AMQP has no request ids, so one goes at a time.

use std::collections::VecDeque;

use amqp_codec::Method;
use amqp_codec::method::{
    BasicGet, BasicGetEmpty, ExchangeUnbind, ExchangeUnbindOk, MethodId, TxCommit, TxRollback,
};
use bytes::{Bytes, BytesMut};
use tokio::sync::oneshot;

use super::Received;
use crate::Error;
use crate::publish::Framing;

/// Where the reply to a call arrives. Dropping it abandons the call: one that is unsent is
/// never sent, and the reply to one that is sent is discarded.
pub type PendingReply = oneshot::Receiver<Result<Reply, Error>>;

/// The broker's reply to a call.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reply {
    /// It succeeded, and there is no more to say.
    Done,
    /// A queue was declared.
    Queue(QueueInfo),
    /// This many messages were purged or deleted.
    Removed(u32),
    /// `basic.get` found a message.
    Message(Box<Received>),
}

/// A queue, as the broker saw it when it was declared.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The name, which the broker may have chosen.
    pub name: String,
    /// Messages ready for delivery, without the unacked ones.
    pub messages: u32,
    /// Consumers.
    pub consumers: u32,
}

#[derive(Debug)]
pub(super) struct Call {
    pub(super) frame: Bytes,
    request: MethodId,
    /// Publishes with lower ids go before this call, and the others after it.
    pub(super) position: u64,
    /// The consumer that a `basic.cancel` ends.
    pub(super) cancels: Option<Bytes>,
    caller: Option<oneshot::Sender<Result<Reply, Error>>>,
    /// Whether the channel's own state needs the call, with or without a caller.
    essential: bool,
}

impl Call {
    /// A call that is sent even if nobody waits for it.
    pub(super) fn essential(
        method: Method<'_>,
        framing: Framing,
        position: u64,
    ) -> Result<Self, Error> {
        let mut frame = BytesMut::new();
        method.encode(framing.channel, framing.max, &mut frame)?;
        let cancels = match method {
            Method::BasicCancel(cancel) => {
                Some(Bytes::copy_from_slice(cancel.consumer_tag.as_bytes()))
            }
            _ => None,
        };
        let request = method.id();
        Ok(Self {
            frame: frame.freeze(),
            request,
            position,
            cancels,
            caller: None,
            essential: true,
        })
    }

    /// Leaves the call unsent if its caller gives up first.
    pub(super) fn optional(self) -> Self {
        // Without its commit, a transaction's publishes would slip into the next one.
        Self { essential: self.ends_transaction(), ..self }
    }

    pub(super) fn with_caller(mut self) -> (Self, PendingReply) {
        let (caller, reply) = oneshot::channel();
        self.caller = Some(caller);
        (self, reply)
    }

    /// Hands over the reply, or gives it back if nobody waits.
    pub(super) fn resolve(self, reply: Result<Reply, Error>) -> Option<Reply> {
        match self.caller {
            Some(caller) => caller.send(reply).err()?.ok(),
            None => reply.ok(),
        }
    }

    fn is_answered_by(&self, reply: MethodId) -> bool {
        match self.request {
            ExchangeUnbind::ID => reply == ExchangeUnbindOk::ID,
            BasicGet::ID if reply == BasicGetEmpty::ID => true,
            MethodId { class, method } => reply == MethodId { class, method: method + 1 },
        }
    }

    fn ends_transaction(&self) -> bool {
        matches!(self.request, TxCommit::ID | TxRollback::ID)
    }

    fn is_abandoned(&self) -> bool {
        !self.essential && self.caller.as_ref().is_none_or(oneshot::Sender::is_closed)
    }
}

#[derive(Debug, Default)]
pub(super) struct Calls {
    outstanding: Option<Call>,
    unsent: VecDeque<Call>,
    /// Whether the first call, which opens the channel, has left.
    pub(super) has_sent: bool,
}

impl Calls {
    pub(super) fn push(&mut self, call: Call) {
        // Sweeping before each growth keeps callers that time out from piling up.
        if self.unsent.len() == self.unsent.capacity() {
            self.unsent.retain(|call| !call.is_abandoned());
            self.unsent.reserve(self.unsent.len());
        }
        self.unsent.push_back(call);
    }

    /// The position of the first unsent call: the publishes that may go before it.
    pub(super) fn next_position(&mut self) -> u64 {
        while self.unsent.front().is_some_and(Call::is_abandoned) {
            self.unsent.pop_front();
        }
        self.unsent.front().map_or(u64::MAX, |call| call.position)
    }

    /// The call to send now, given that all publishes below `cursor` have gone.
    pub(super) fn send_next(&mut self, cursor: u64) -> Option<&Call> {
        if self.outstanding.is_some() || self.next_position() > cursor {
            return None;
        }
        self.outstanding = self.unsent.pop_front();
        self.has_sent |= self.outstanding.is_some();
        self.outstanding.as_ref()
    }

    /// The call that `reply` answers.
    pub(super) fn answered_by(&mut self, reply: MethodId) -> Result<Call, Error> {
        let call = self.outstanding.take_if(|call| call.is_answered_by(reply));
        call.ok_or_else(|| Error::protocol(format_args!("{reply}, which nothing asked for")))
    }

    /// RabbitMQ takes nothing on a channel while it commits.
    pub(super) fn is_ending_transaction(&self) -> bool {
        self.outstanding.as_ref().is_some_and(Call::ends_transaction)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outstanding.is_none() && self.unsent.is_empty()
    }

    /// Fails every caller. The outstanding call keeps its place, since its reply may yet come.
    pub(super) fn fail(&mut self, cause: &Error) {
        let callers = self.outstanding.iter_mut().chain(&mut self.unsent);
        for caller in callers.filter_map(|call| call.caller.take()) {
            let _ = caller.send(Err(cause.clone()));
        }
        self.unsent.clear();
    }
}
