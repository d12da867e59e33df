//! One channel at the broker: its calls and its close.

use std::ops::ControlFlow;

use amqp_codec::method::{
    BasicCancelOk, BasicQosOk, ChannelClose, ChannelCloseOk, ChannelOpenOk, ConfirmSelectOk,
    ExchangeUnbindOk, MethodId, QueueDeclareOk, QueuePurgeOk, TxCommitOk, TxRollbackOk, TxSelectOk,
};
use amqp_codec::{Method, ReplyCode, ShortStr};
use amqp_engine::{ChannelMode, Settlement};

use super::Event;
use super::deliveries::Deliveries;
use super::inbound::Command;
use super::outbox::Outbox;
use super::publishes::{Publishes, note_unread};
use crate::Dice;
use crate::ledger::{Ledger, check};

pub struct Context<'a> {
    pub outbox: &'a mut Outbox,
    pub ledger: &'a mut Ledger,
    pub dice: &'a mut Dice,
}

pub struct Channel {
    pub(super) number: u16,
    pub(super) life: usize,
    pub(super) mode: ChannelMode,
    pub(super) publishes: Publishes,
    pub(super) deliveries: Deliveries,
    /// Whether our close is out.
    closing: bool,
    /// The request that waits for its reply.
    request: Option<Command>,
}

impl Channel {
    pub fn open(number: u16, cx: &mut Context<'_>) -> Self {
        let life = cx.ledger.numbers[&number];
        cx.ledger.lives[life].open_at_broker = true;
        cx.outbox.method(number, ChannelOpenOk {});
        Self {
            number,
            life,
            mode: ChannelMode::Unconfirmed,
            publishes: Publishes::default(),
            deliveries: Deliveries::default(),
            closing: false,
            request: None,
        }
    }

    /// Breaks once the channel is closed.
    pub fn handle(&mut self, command: &Command, cx: &mut Context<'_>) -> ControlFlow<()> {
        let method = command.method();
        let outstanding = self.request.as_ref().map(Command::method);
        let is_committing = matches!(outstanding, Some(Method::TxCommit(_)));
        check!(cx.ledger, !is_committing, "{method:?} during a commit");
        match method {
            Method::ChannelCloseOk(_) if self.closing => return self.closed(cx),
            Method::ChannelClose(_) if self.closing => {
                cx.outbox.method(self.number, ChannelCloseOk {});
                cx.ledger.count("channel closes crossed");
            }
            _ if self.closing => note_unread(command, cx.ledger),
            Method::ChannelClose(_) => {
                // The request is served first, and may close the channel from this side.
                self.reply(cx);
                cx.outbox.method(self.number, ChannelCloseOk {});
                if !self.closing {
                    cx.ledger.lives[self.life].lost_acks = self.deliveries.has_acks_at_risk();
                    return self.closed(cx);
                }
            }
            Method::BasicPublish(publish) => self.publish(publish, command, cx),
            Method::BasicAck(ack) if ack.multiple => self.ack_up_to(ack.delivery_tag, cx),
            Method::BasicAck(ack) => self.settle(ack.delivery_tag, Settlement::Ack, cx),
            Method::BasicReject(reject) => {
                let how = if reject.requeue { Settlement::Requeue } else { Settlement::Discard };
                self.settle(reject.delivery_tag, how, cx);
            }
            Method::BasicNack(nack) if nack.requeue && !nack.multiple => {
                self.settle(nack.delivery_tag, Settlement::Release, cx);
            }
            _ => {
                check!(cx.ledger, outstanding.is_none(), "{method:?} overtakes {outstanding:?}");
                self.accept(method, cx);
                self.request = Some(command.clone());
                if cx.dice.one_in(2) {
                    self.reply(cx);
                }
            }
        }
        ControlFlow::Continue(())
    }

    pub fn act(&mut self, event: Event, cx: &mut Context<'_>) {
        match event {
            _ if self.closing => {}
            Event::Reply => self.reply(cx),
            Event::Confirm => _ = self.confirm(cx),
            Event::Deliver => self.deliver_some(cx),
            Event::DeleteQueue => self.delete_queue(cx),
            _ => self.close(ReplyCode::PRECONDITION_FAILED, MethodId::default(), cx),
        }
    }

    pub fn catch_up(&mut self, cx: &mut Context<'_>) {
        self.reply(cx);
        while !self.closing && self.confirm(cx) {}
    }

    pub(super) fn close(&mut self, code: ReplyCode, cause: MethodId, cx: &mut Context<'_>) {
        cx.outbox.method(self.number, ChannelClose { code, text: "refused".into(), cause });
        let life = &mut cx.ledger.lives[self.life];
        life.closed_by_broker = Some(cause);
        life.lost_acks = self.deliveries.has_acks_at_risk();
        (self.closing, self.request) = (true, None);
    }

    fn closed(&self, cx: &mut Context<'_>) -> ControlFlow<()> {
        cx.ledger.lives[self.life].open_at_broker = false;
        ControlFlow::Break(())
    }

    /// What a request does as it arrives, before its reply.
    fn accept(&mut self, method: Method<'_>, cx: &mut Context<'_>) {
        let name = match method {
            Method::QueueDeclare(declare) => declare.queue,
            Method::QueuePurge(purge) => purge.queue,
            Method::ExchangeUnbind(unbind) => unbind.source,
            Method::ConfirmSelect(_) => return self.mode = ChannelMode::Confirmed,
            Method::TxSelect(_) => return self.mode = ChannelMode::Transactional,
            Method::TxCommit(_) | Method::TxRollback(_) => return self.end_transaction(method, cx),
            _ => return,
        };
        if let Some(index) = call_index(name) {
            self.pass(cx.ledger.calls[index as usize], cx.ledger);
        }
    }

    fn reply(&mut self, cx: &mut Context<'_>) {
        let Some(request) = self.request.take() else { return };
        let reply: Method<'_> = match request.method() {
            Method::QueueDeclare(declare) => {
                let Some(message_count) = call_index(declare.queue) else {
                    return self.close(ReplyCode::NOT_FOUND, request.method().id(), cx);
                };
                QueueDeclareOk { queue: declare.queue, message_count, consumer_count: 0 }.into()
            }
            Method::QueuePurge(purge) => {
                QueuePurgeOk { message_count: call_index(purge.queue).expect("an index") }.into()
            }
            Method::BasicConsume(consume) if !self.deliveries.exists(consume.queue) => {
                return self.close(ReplyCode::NOT_FOUND, request.method().id(), cx);
            }
            Method::BasicConsume(consume) => return self.consume(consume, cx),
            Method::BasicGet(get) => return self.get(get, cx),
            Method::BasicCancel(cancel) => {
                self.cancel(cancel.consumer_tag.as_bytes(), cx);
                BasicCancelOk { consumer_tag: cancel.consumer_tag }.into()
            }
            Method::BasicQos(qos) => {
                self.deliveries.prefetch = qos.prefetch_count;
                BasicQosOk {}.into()
            }
            Method::ExchangeUnbind(_) => ExchangeUnbindOk {}.into(),
            Method::ConfirmSelect(_) => ConfirmSelectOk {}.into(),
            Method::TxSelect(_) => TxSelectOk {}.into(),
            Method::TxCommit(_) => TxCommitOk {}.into(),
            Method::TxRollback(_) => TxRollbackOk {}.into(),
            method => return check!(cx.ledger, false, "{method:?}, which nobody asked for"),
        };
        cx.outbox.method(self.number, reply);
    }
}

fn call_index(name: ShortStr<'_>) -> Option<u32> {
    name.to_str()?.parse().ok()
}
