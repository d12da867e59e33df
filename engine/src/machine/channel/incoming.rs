//! What the broker's methods do to a channel.

use std::time::Instant;

use amqp_codec::Method;
use amqp_codec::method::{BasicConsume, BasicGet, ChannelClose};
use tokio::sync::mpsc::error::TrySendError;

use super::{Channel, Stage};
use crate::machine::{QueueInfo, Received, Reply, Settlement};
use crate::publish::Answer;
use crate::wakes::Wakes;
use crate::{ChannelMode, CloseReason, Error, Message, Refusal, ShortStr};

/// What the machine has to do after a channel took a method.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::machine) struct Handled {
    pub(in crate::machine) needs_turn: bool,
    pub(in crate::machine) maybe_backlogged: bool,
}

impl Channel {
    /// An error is the broker's violation of the protocol, and ends the connection.
    #[inline]
    pub(in crate::machine) fn handle(
        &mut self,
        message: Message,
        now: Instant,
        wakes: &mut Wakes,
    ) -> Result<Handled, Error> {
        let method = Method::decode(message.method())?;
        let mut handled = Handled { needs_turn: true, maybe_backlogged: false };
        match (method, self.stage) {
            (Method::ChannelClose(close), _) => self.closed_by_broker(&close, wakes),
            (Method::ChannelCloseOk(_), Stage::CloseSent { .. }) => {
                self.finish(Ok(()), wakes);
                self.stage = Stage::Closed;
            }
            (Method::ChannelCloseOk(_), Stage::Answering { .. }) => {
                self.stage = Stage::Answering { crossed: None }
            }
            // After a close from either side, all else is discarded.
            (_, Stage::CloseSent { .. } | Stage::Answering { .. } | Stage::Closed) => {}

            (Method::BasicDeliver(deliver), _) => {
                let waiting = self.acks.waiting();
                let (tag, redelivered) = (deliver.delivery_tag, deliver.redelivered);
                let received = Received { message, tag, redelivered };
                handled.maybe_backlogged = self.deliver(received, now, wakes)?;
                handled.needs_turn = self.acks.waiting() > waiting;
            }
            (Method::BasicAck(ack), _) => {
                let answer =
                    Answer { sequence: ack.delivery_tag, multiple: ack.multiple, refusal: None };
                handled.needs_turn = self.answer(&answer, wakes)?;
            }
            (Method::BasicNack(nack), _) => {
                let refusal = Some(Refusal::Nacked);
                let answer =
                    Answer { sequence: nack.delivery_tag, multiple: nack.multiple, refusal };
                handled.needs_turn = self.answer(&answer, wakes)?;
            }
            (Method::BasicReturn(_), _) => self.returned(message, wakes),
            (Method::BasicCancel(cancel), _) => {
                self.cancelled_by_broker(cancel.consumer_tag.as_bytes(), wakes)
            }
            (Method::ChannelFlow(flow), _) => (self.flow, self.flow_ok_due) = (flow.active, true),
            (reply, _) => self.replied(reply, message.clone(), now, wakes)?,
        }
        Ok(handled)
    }

    fn answer(&mut self, answer: &Answer, wakes: &mut Wakes) -> Result<bool, Error> {
        let has_more = self.log.as_ref().map_or(Ok(false), |log| log.answer(answer, wakes))?;
        Ok(has_more || self.stage != Stage::Open)
    }

    fn returned(&mut self, message: Message, wakes: &mut Wakes) {
        if self.mode == ChannelMode::Confirmed {
            if let Some(log) = &self.log {
                log.returned(&message, wakes);
            }
            return;
        }
        let unheard = match &self.returns {
            Some(listener) => listener.try_send(message).err().map(TrySendError::into_inner),
            None => Some(message),
        };
        if let Some(message) = unheard {
            wakes.report_unobserved(crate::PublishError::unroutable(&message));
        }
    }

    fn replied(
        &mut self,
        method: Method<'_>,
        message: Message,
        now: Instant,
        wakes: &mut Wakes,
    ) -> Result<(), Error> {
        let reply = match method {
            Method::QueueDeclareOk(ok) => Reply::Queue(QueueInfo {
                name: ShortStr::to_string_lossy(ok.queue).into_owned(),
                messages: ok.message_count,
                consumers: ok.consumer_count,
            }),
            Method::QueuePurgeOk(ok) => Reply::Removed(ok.message_count),
            Method::QueueDeleteOk(ok) => Reply::Removed(ok.message_count),
            Method::BasicGetOk(ok) => {
                self.acks.deliver(ok.delivery_tag, now)?;
                Reply::Message(Box::new(Received {
                    message,
                    tag: ok.delivery_tag,
                    redelivered: ok.redelivered,
                }))
            }
            _ => Reply::Done,
        };
        let call = self.calls.answered_by(method.id())?;
        if let Some(tag) = &call.cancels {
            self.cancel_confirmed(tag, wakes);
        }
        if let Some(Reply::Message(unclaimed)) = call.resolve(Ok(reply)) {
            self.give_back(unclaimed.tag, Settlement::Release);
        }
        Ok(())
    }

    fn closed_by_broker(&mut self, close: &ChannelClose<'_>, wakes: &mut Wakes) {
        // A queue that refuses our barrier is gone, and has no acks to lose. Those whose turn was
        // still to come may have.
        let refused_barrier =
            matches!(close.cause, BasicConsume::ID | BasicGet::ID) && self.barriers.is_at_last();
        let cause = Error::ChannelClosed(CloseReason::new(close.code, close.text, close.cause));
        self.finish(if refused_barrier { Ok(()) } else { Err(cause) }, wakes);
        self.stage = match self.stage {
            Stage::Open | Stage::Draining { .. } => Stage::Answering { crossed: None },
            Stage::CloseSent { deadline } => Stage::Answering { crossed: Some(deadline) },
            repeated @ (Stage::Answering { .. } | Stage::Closed) => repeated,
        };
    }
}
