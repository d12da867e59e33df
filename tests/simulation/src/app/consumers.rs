//! Consuming and settling.

use std::collections::VecDeque;
use std::task::Poll;

use amqp_engine::machine::Received;
use amqp_engine::{ConsumeOptions, Error, Settlement};
use bytes::Bytes;

use super::calls::{Call, Expected};
use super::{Channel, Context};
use crate::ledger::{Ledger, MISSING, body, check};
use crate::signal::Signal;

pub struct Consumer {
    tag: Bytes,
    no_ack: bool,
    cancelling: bool,
    failed: bool,
    last_tag: u64,
    signal: Signal,
}

impl Channel {
    pub(super) fn consume(&mut self, cx: &mut Context<'_>) {
        let queue = if cx.dice.one_in(24) { MISSING } else { cx.dice.pick(&["a", "b"]) };
        let mut options = ConsumeOptions::new().prefetch(cx.dice.pick(&[200, 0, 1, 8, 20]));
        options.no_ack = cx.dice.one_in(6);
        match cx.driver.request().consume(self.key, queue, &options) {
            Ok((tag, reply)) => {
                let expected = if queue == MISSING { Expected::Refusal } else { Expected::Done };
                self.calls.push(Call::new(reply, expected));
                self.consumers.push(Consumer {
                    tag,
                    no_ack: options.no_ack,
                    cancelling: false,
                    failed: false,
                    last_tag: 0,
                    signal: Signal::new(),
                });
            }
            Err(error) => assert!(self.is_ending(), "an open channel refused to consume: {error}"),
        }
    }

    pub(super) fn cancel(&mut self, cx: &mut Context<'_>) {
        let Some(index) = cx.dice.index(self.consumers.len()) else { return };
        let consumer = &mut self.consumers[index];
        consumer.cancelling = true;
        let _ = cx.driver.request().poll_cancel(self.key, &consumer.tag, &consumer.signal.waker);
    }

    /// Sometimes with a batch that it has taken and not looked at.
    pub(super) fn drop_consumer(&mut self, index: usize, cx: &mut Context<'_>) {
        let Consumer { tag, signal, .. } = self.consumers.remove(index);
        let (machine, mut unseen) = (cx.driver.request(), VecDeque::new());
        if cx.dice.one_in(2) {
            let _ = machine.poll_deliveries(self.key, &tag, &mut unseen, &signal.waker);
        }
        machine.release_consumer(self.key, &tag, unseen);
    }

    pub(super) fn poll_consumers(&mut self, cx: &mut Context<'_>) {
        let mut consumers = std::mem::take(&mut self.consumers);
        consumers.retain_mut(|consumer| !consumer.signal.take() || self.drain(consumer, cx));
        self.consumers = consumers;
    }

    /// Takes all that waits, and says whether the consumer lives on.
    fn drain(&mut self, consumer: &mut Consumer, cx: &mut Context<'_>) -> bool {
        loop {
            let (mut batch, waker) = (VecDeque::new(), &consumer.signal.waker);
            match cx.driver.deliveries().poll_deliveries(self.key, &consumer.tag, &mut batch, waker)
            {
                Poll::Pending => return true,
                Poll::Ready(Ok(())) if batch.is_empty() => break,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(error)) => {
                    assert!(!consumer.failed, "a consumer failed twice");
                    consumer.failed = true;
                    let is_true = match error {
                        Error::ConsumerCancelled => {
                            cx.ledger.count("consumer cancelled by the broker");
                            cx.ledger.lives[self.life].cancelled.contains(&consumer.tag)
                        }
                        _ => self.has_ended(),
                    };
                    check!(cx.ledger, is_true, "a consumer failed for no reason: {error}");
                }
            }
            for received in batch {
                check!(cx.ledger, received.tag > consumer.last_tag, "deliveries out of order");
                consumer.last_tag = received.tag;
                self.receive(&received, &consumer.tag, cx.ledger);
                self.held.extend((!consumer.no_ack).then_some(received.tag));
            }
        }

        let is_expected = consumer.cancelling || consumer.failed || self.is_ending();
        check!(cx.ledger, is_expected, "a consumer ended without a word");
        cx.driver.request().release_consumer(self.key, &consumer.tag, VecDeque::new());
        false
    }

    pub(super) fn receive(&self, received: &Received, consumer: &[u8], ledger: &mut Ledger) {
        let message = &received.message;
        let is_intact = ledger.lives[self.life].delivery(received.tag).is_some_and(|sent| {
            !std::mem::replace(&mut sent.seen, true)
                && sent.consumer == consumer
                && *message.body() == body(sent.size)
                && message.properties().timestamp == Some(received.tag)
        });
        check!(ledger, is_intact, "{received:?} is repeated, misrouted or altered");
    }

    /// One, some or all of the held deliveries, in order or not.
    pub(super) fn settle_some(&mut self, cx: &mut Context<'_>) {
        use Settlement::{Ack, Discard, Release, Requeue};
        let (is_shuffled, is_mixed) = (cx.dice.one_in(2), cx.dice.one_in(2));
        for _ in 0..cx.dice.part_of(self.held.len()) {
            let index = if is_shuffled { cx.dice.below(self.held.len()) } else { 0 };
            let settlement =
                if is_mixed { cx.dice.pick(&[Ack, Ack, Discard, Requeue, Release]) } else { Ack };
            let tag = self.held.remove(index);
            self.settle(tag, settlement, cx);
            if cx.dice.one_in(16) {
                let again = cx.driver.request().settle(self.key, tag, Ack);
                check!(cx.ledger, again.is_err(), "delivery {tag} was settled twice");
            }
        }
    }

    pub(super) fn settle(&self, tag: u64, settlement: Settlement, cx: &mut Context<'_>) {
        match cx.driver.request().settle(self.key, tag, settlement) {
            Ok(()) => {
                if let Some(sent) = cx.ledger.lives[self.life].delivery(tag) {
                    sent.intended = Some(settlement);
                }
            }
            Err(error) => check!(cx.ledger, self.is_ending(), "cannot settle {tag}: {error}"),
        }
    }

    pub(super) fn check_consumers_at_rest(&self, ledger: &Ledger) {
        let life = &ledger.lives[self.life];
        let is_ours = |tag: &Bytes| self.consumers.iter().any(|consumer| consumer.tag == tag);
        check!(ledger, life.consumers.iter().all(is_ours), "a dropped consumer is still served");
        for consumer in &self.consumers {
            let is_live = !consumer.cancelling && life.consumers.contains(&consumer.tag);
            check!(ledger, is_live, "a cancelled consumer does not end");
        }
        for sent in life.deliveries.iter().filter(|sent| !sent.seen && sent.settled.is_none()) {
            check!(ledger, sent.no_ack && !is_ours(&sent.consumer), "nobody got {sent:?}");
        }
    }
}
