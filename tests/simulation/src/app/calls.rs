//! Requests with a reply. Each carries its own index, so a reply to the wrong caller shows.

use amqp_codec::Method;
use amqp_codec::method::{
    BasicGet, ExchangeUnbind, QueueDeclare, QueuePurge, TxCommit, TxRollback,
};
use amqp_engine::machine::{PendingReply, Reply};
use amqp_engine::{ChannelMode, Error, Settlement};

use super::{Channel, Context};
use crate::ledger::{MISSING, Place, check};
use crate::signal::Signal;

pub struct Call {
    reply: PendingReply,
    expected: Expected,
    signal: Signal,
}

#[derive(Debug, Clone, Copy)]
pub enum Expected {
    Done,
    Queue(u32),
    Removed(u32),
    MessageOrNone,
    Refusal,
}

impl Call {
    pub fn new(reply: PendingReply, expected: Expected) -> Self {
        Self { reply, expected, signal: Signal::new() }
    }

    pub fn poll(&mut self) -> Option<Result<Reply, Error>> {
        Some(self.signal.poll(&mut self.reply)?.expect("a call was dropped without an outcome"))
    }
}

impl Channel {
    pub(super) fn call(&mut self, place: Place, cx: &mut Context<'_>) {
        let index = cx.ledger.calls.len() as u32;
        cx.ledger.calls.push(place);
        let name = index.to_string();
        let declare = |queue| QueueDeclare { queue, ..QueueDeclare::default() }.into();
        let (method, expected) = match cx.dice.below(16) {
            0..7 => (declare((&name).into()), Expected::Queue(index)),
            7..11 => {
                let purge = QueuePurge { queue: (&name).into(), nowait: false };
                (purge.into(), Expected::Removed(index))
            }
            11..15 => {
                let unbind = ExchangeUnbind { source: (&name).into(), ..ExchangeUnbind::default() };
                (unbind.into(), Expected::Done)
            }
            _ => (declare(MISSING.into()), Expected::Refusal),
        };
        self.start(method, expected, cx);
    }

    pub(super) fn get(&mut self, cx: &mut Context<'_>) {
        let get = BasicGet { queue: cx.dice.pick(&["a", "b"]).into(), no_ack: false };
        self.start(get.into(), Expected::MessageOrNone, cx);
    }

    pub(super) fn end_transaction(&mut self, place: Place, cx: &mut Context<'_>) {
        if self.mode == ChannelMode::Transactional {
            let life = &mut cx.ledger.lives[self.life];
            let settled = (1..).zip(&life.deliveries).filter(|(_, sent)| sent.intended.is_some());
            life.transaction_ends.push_back((place, settled.map(|(tag, _)| tag).collect()));
            let method = cx.dice.pick(&[TxCommit {}.into(), TxRollback {}.into()]);
            self.start(method, Expected::Done, cx);
        }
    }

    fn start(&mut self, method: Method<'_>, expected: Expected, cx: &mut Context<'_>) {
        match cx.driver.request().call(self.key, method) {
            Ok(reply) => self.calls.push(Call::new(reply, expected)),
            Err(error) => assert!(self.is_ending(), "an open channel refused a call: {error}"),
        }
    }

    /// Like the engine's own handle, it gives back a message that arrived just now.
    pub(super) fn drop_call(&mut self, index: usize, cx: &mut Context<'_>) {
        let mut call = self.calls.remove(index);
        call.reply.close();
        if let Ok(Ok(Reply::Message(received))) = call.reply.try_recv() {
            self.settle(received.tag, Settlement::Release, cx);
        }
    }

    pub(super) fn poll_calls(&mut self, cx: &mut Context<'_>) {
        let mut calls = std::mem::take(&mut self.calls);
        calls.retain_mut(|call| {
            let Some(reply) = call.poll() else { return true };
            let fits = match (&reply, call.expected) {
                (Ok(Reply::Done), Expected::Done | Expected::MessageOrNone) => true,
                (Ok(Reply::Queue(queue)), Expected::Queue(index)) => {
                    queue.messages == index && queue.name == index.to_string()
                }
                (Ok(Reply::Removed(count)), Expected::Removed(index)) => *count == index,
                (Ok(Reply::Message(received)), Expected::MessageOrNone) => {
                    self.receive(received, b"", cx.ledger);
                    self.held.push(received.tag);
                    true
                }
                (Ok(_), _) => false,
                (Err(_), _) => self.has_ended(),
            };
            check!(cx.ledger, fits, "expected {:?}, got {reply:?}", call.expected);
            false
        });
        self.calls = calls;
    }
}
