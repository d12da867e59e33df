//! A channel's turn on the socket.

use std::time::Instant;

use amqp_codec::method::{
    BasicCancel, BasicConsume, BasicGet, BasicQos, ChannelClose, ChannelCloseOk, ChannelFlowOk,
};
use amqp_codec::{FRAME_END, FrameHead, FrameKind, ReplyCode};
use bytes::BufMut;

use super::{Channel, Stage};
use crate::Error;
use crate::machine::acks::Flush;
use crate::machine::barrier::Source;
use crate::machine::pacing::Pacing;
use crate::machine::{ChannelKey, ChannelMode, Settlement, Transmit};
use crate::wakes::Wakes;

/// What a channel needs for its turn.
pub(in crate::machine) struct Turn<'a> {
    pub(in crate::machine) key: ChannelKey,
    pub(in crate::machine) now: Instant,
    /// A blocked broker reads nothing, so publishes stay where they can still be withdrawn.
    pub(in crate::machine) blocked: bool,
    pub(in crate::machine) out: &'a mut Transmit,
    pub(in crate::machine) pacing: &'a mut Pacing,
    pub(in crate::machine) wakes: &'a mut Wakes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::machine) enum TurnEnd {
    Idle,
    /// Only acks are left, held until then for more to join them.
    Holding(Instant),
    More,
}

impl Channel {
    /// Sends a bounded share: acks, a run of small messages or one frame of a large one, a call.
    pub(in crate::machine) fn take_turn(&mut self, turn: &mut Turn<'_>) -> TurnEnd {
        let number = self.framing.channel;
        if !self.unsent_body.is_empty() {
            return self.send_body_frame(turn);
        }
        match self.stage {
            Stage::Answering { crossed } => {
                turn.out.method(number, ChannelCloseOk {});
                self.stage =
                    crossed.map_or(Stage::Closed, |deadline| Stage::CloseSent { deadline });
                return TurnEnd::Idle;
            }
            Stage::CloseSent { .. } | Stage::Closed => return TurnEnd::Idle,
            Stage::Open | Stage::Draining { .. } if self.calls.is_ending_transaction() => {
                return TurnEnd::Idle;
            }
            Stage::Open | Stage::Draining { .. } => {}
        }
        if std::mem::take(&mut self.flow_ok_due) {
            turn.out.method(number, ChannelFlowOk { active: self.flow });
        }

        // A call may be a cancel or a commit, which every earlier ack has to precede.
        let position = self.calls.next_position();
        let hurry = position != u64::MAX || self.stage != Stage::Open;
        let flushed = self.acks.flush(
            if hurry { Flush::All } else { Flush::Due },
            turn.now,
            number,
            turn.out,
        );
        self.barriers.count(&flushed);

        let mut cursor = u64::MAX;
        if let Some(log) = &self.log {
            let limit = if turn.blocked || !self.flow { 0 } else { position };
            let committed = log.commit(limit, turn.now, turn.out, turn.wakes);
            if let Some(body) = committed.body {
                self.unsent_body = body;
                return self.send_body_frame(turn);
            }
            if committed.bytes > 0 && self.mode == ChannelMode::Confirmed {
                turn.pacing.small_sent(turn.key, committed.cursor, turn.now);
            }
            if committed.more {
                return TurnEnd::More;
            }
            cursor = committed.cursor;
        }

        self.send_call(cursor, turn.out);
        match self.stage {
            // Publishes may have waited behind the call that just left, or was dropped.
            _ if self.calls.next_position() != position => TurnEnd::More,
            Stage::Draining { deadline } => self.continue_closing(deadline, turn.out),
            _ => self.acks.due_at().map_or(TurnEnd::Idle, TurnEnd::Holding),
        }
    }

    fn send_body_frame(&mut self, turn: &mut Turn<'_>) -> TurnEnd {
        let size = self.unsent_body.len().min(self.framing.max.payload());
        if !turn.pacing.admit(turn.key, size, turn.now) {
            return TurnEnd::Idle;
        }
        let (piece, out) = (self.unsent_body.split_to(size), &mut *turn.out);
        let head = FrameHead {
            kind: FrameKind::Body,
            channel: self.framing.channel,
            size: piece.len() as u32,
        };
        out.buffer().put_slice(&head.to_bytes());
        out.chain(piece);
        out.buffer().put_u8(FRAME_END);
        TurnEnd::More
    }

    fn send_call(&mut self, cursor: u64, out: &mut Transmit) {
        let Some(call) = self.calls.send_next(cursor) else { return };
        out.buffer().put_slice(&call.frame);
        let Some(inbox) = call.cancels.as_ref().and_then(|tag| self.consumers.get(tag)) else {
            return;
        };
        if self.stage != Stage::Open {
            self.barriers.forget(&inbox.queue);
        } else if inbox.when_dropped == Some(Settlement::Requeue) && !inbox.lost {
            self.barriers.watch(&inbox.queue, Source::Consumer);
        }
    }

    fn continue_closing(&mut self, deadline: Instant, out: &mut Transmit) -> TurnEnd {
        if !self.is_over() {
            if self.has_unanswered() {
                return TurnEnd::Idle;
            }
            if let Some((queue, source)) = self.barriers.next() {
                // A name that cannot be encoded was never consumed from.
                let _ = self.queue_barrier(&queue, source);
                return TurnEnd::More;
            }
        }
        // To close a channel that the broker never heard of would cost the connection.
        if !self.calls.has_sent {
            self.stage = Stage::Closed;
            return TurnEnd::Idle;
        }
        let close = ChannelClose { code: ReplyCode::REPLY_SUCCESS, ..ChannelClose::default() };
        out.method(self.framing.channel, close);
        self.stage = Stage::CloseSent { deadline };
        TurnEnd::Idle
    }

    fn queue_barrier(&mut self, queue: &str, source: Source) -> Result<(), Error> {
        if source == Source::Get {
            // The first lets the broker send the acks that it kept back, and the second follows them.
            let get = BasicGet { queue: queue.into(), no_ack: false };
            return self.send(get.into()).and_then(|()| self.send(get.into()));
        }
        let tag = self.generate_tag();
        let consumer_tag = (&tag).into();
        self.send(BasicQos { prefetch_count: 1, ..BasicQos::default() }.into())?;
        self.send(
            BasicConsume { queue: queue.into(), consumer_tag, ..BasicConsume::default() }.into(),
        )?;
        self.send(BasicCancel { consumer_tag, nowait: false }.into())
    }
}
