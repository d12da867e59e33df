//! Consumers at the broker, and what becomes of their deliveries.

use std::collections::{BTreeMap, BTreeSet};

use amqp_codec::method::{
    BasicCancel, BasicConsume, BasicConsumeOk, BasicDeliver, BasicGet, BasicGetEmpty, BasicGetOk,
};
use amqp_codec::{Method, Properties, ShortStr};
use amqp_engine::{ChannelMode, Settlement};
use bytes::Bytes;

use super::channel::{Channel, Context};
use crate::ledger::{Delivered, MISSING, body, body_size, check};

/// A quorum queue keeps this many settlements before a close, unless a cancel or two gets follow.
const SAFE_FRAMES: usize = 33;

#[derive(Default)]
pub struct Deliveries {
    pub prefetch: u16,
    consumers: BTreeMap<Bytes, Consumer>,
    /// Tags, and the queues that they came from.
    outstanding: BTreeMap<u64, Bytes>,
    uncommitted: Vec<(u64, Bytes)>,
    /// For each queue: the frames since its last cancel, and whether an ack is among the unsafe.
    bursts: BTreeMap<Bytes, (usize, bool)>,
    /// Queues that have had a get since their last settlement.
    fetched: BTreeSet<Bytes>,
    /// Queues that went down, and have no acks to lose.
    gone: BTreeSet<Bytes>,
}

#[derive(Clone)]
struct Consumer {
    queue: Bytes,
    no_ack: bool,
    prefetch: u16,
    unsettled: usize,
}

impl Deliveries {
    pub fn exists(&self, queue: ShortStr<'_>) -> bool {
        queue != MISSING && !self.gone.contains(queue.as_bytes())
    }

    pub fn has_acks_at_risk(&self) -> bool {
        self.bursts.iter().any(|(queue, &(_, at_risk))| at_risk && !self.gone.contains(queue))
    }
}

impl Channel {
    pub(super) fn consume(&mut self, method: BasicConsume<'_>, cx: &mut Context<'_>) {
        let BasicConsume { consumer_tag, no_ack, .. } = method;
        let (tag, prefetch) = (owned(consumer_tag), self.deliveries.prefetch);
        let consumer = Consumer { queue: owned(method.queue), no_ack, prefetch, unsettled: 0 };
        let earlier = self.deliveries.consumers.insert(tag.clone(), consumer);
        check!(cx.ledger, earlier.is_none(), "consumer tag {consumer_tag} is in use");
        cx.ledger.lives[self.life].consumers.insert(tag);
        cx.outbox.method(self.number, BasicConsumeOk { consumer_tag });
        if cx.dice.one_in(2) {
            self.deliver_some(cx);
        }
    }

    pub(super) fn cancel(&mut self, tag: &[u8], cx: &mut Context<'_>) {
        cx.ledger.lives[self.life].consumers.remove(tag);
        if let Some(consumer) = self.deliveries.consumers.remove(tag)
            && let Some((_, true)) = self.deliveries.bursts.remove(&consumer.queue)
        {
            cx.ledger.count("acks saved by a cancel");
        }
    }

    /// Deletes a queue, and cancels a consumer of it if the channel has one.
    pub(super) fn delete_queue(&mut self, cx: &mut Context<'_>) {
        let Some((tag, consumer)) = self.deliveries.consumers.pop_first() else {
            self.deliveries.gone.insert(cx.dice.pick(&["a", "b"]).into());
            return;
        };
        self.deliveries.gone.insert(consumer.queue);
        cx.outbox.method(self.number, BasicCancel { consumer_tag: (&tag).into(), nowait: true });
        let life = &mut cx.ledger.lives[self.life];
        life.consumers.remove(&tag);
        life.cancelled.insert(tag);
    }

    pub(super) fn get(&mut self, method: BasicGet<'_>, cx: &mut Context<'_>) {
        if !self.deliveries.fetched.insert(owned(method.queue)) {
            self.deliveries.bursts.remove(method.queue.as_bytes());
        }
        if cx.dice.one_in(4) {
            return cx.outbox.method(self.number, BasicGetEmpty {});
        }
        let delivery_tag = self.next_tag(cx);
        self.deliveries.outstanding.insert(delivery_tag, owned(method.queue));
        cx.outbox.method(self.number, BasicGetOk { delivery_tag, ..BasicGetOk::default() });
        self.send_content(Bytes::new(), body_size(cx.dice), cx);
    }

    pub(super) fn deliver_some(&mut self, cx: &mut Context<'_>) {
        let consumers = &mut self.deliveries.consumers;
        let Some(index) = cx.dice.index(consumers.len()) else { return };
        let (tag, consumer) = consumers.iter_mut().nth(index).expect("in range");
        let mut count = cx.dice.pick(&[1, 1, 2, 3, 9, 45]);
        if consumer.prefetch > 0 && !consumer.no_ack {
            count = count.min(usize::from(consumer.prefetch) - consumer.unsettled);
        }
        consumer.unsettled += count;
        let (tag, consumer) = (tag.clone(), consumer.clone());
        for _ in 0..count {
            let (delivery_tag, consumer_tag) = (self.next_tag(cx), (&tag).into());
            if !consumer.no_ack {
                self.deliveries.outstanding.insert(delivery_tag, consumer.queue.clone());
            }
            let deliver = BasicDeliver { consumer_tag, delivery_tag, ..BasicDeliver::default() };
            cx.outbox.method(self.number, deliver);
            self.send_content(tag.clone(), if count > 9 { 0 } else { body_size(cx.dice) }, cx);
        }
    }

    fn next_tag(&self, cx: &Context<'_>) -> u64 {
        cx.ledger.lives[self.life].deliveries.len() as u64 + 1
    }

    fn send_content(&self, consumer: Bytes, size: usize, cx: &mut Context<'_>) {
        let tag = self.next_tag(cx);
        let properties = Properties { timestamp: Some(tag), ..Properties::default() };
        cx.outbox.content(self.number, properties, &body(size));
        let no_ack = !self.deliveries.outstanding.contains_key(&tag);
        let sent = Delivered { consumer, no_ack, size, seen: false, intended: None, settled: None };
        cx.ledger.lives[self.life].deliveries.push(sent);
    }

    pub(super) fn settle(&mut self, tag: u64, settlement: Settlement, cx: &mut Context<'_>) {
        let queue = self.settle_one(tag, settlement, cx);
        self.count_frame(queue, settlement);
    }

    pub(super) fn ack_up_to(&mut self, last: u64, cx: &mut Context<'_>) {
        let covered = self.deliveries.outstanding.range(..last).map(|(&tag, _)| tag);
        let tags: Vec<u64> = covered.chain([last]).collect();
        let settled = tags.into_iter().filter_map(|tag| self.settle_one(tag, Settlement::Ack, cx));
        let queues: BTreeSet<Bytes> = settled.collect();
        self.count_frame(queues, Settlement::Ack);
        cx.ledger.count("merged ack");
    }

    /// Gives the queue that the delivery came from.
    fn settle_one(&mut self, tag: u64, how: Settlement, cx: &mut Context<'_>) -> Option<Bytes> {
        let queue = self.deliveries.outstanding.remove(&tag);
        check!(cx.ledger, queue.is_some(), "{how:?} for {tag}, which is not outstanding");
        let sent = cx.ledger.lives[self.life].delivery(tag)?;
        // The engine itself gives back only what the application never saw.
        let wanted = sent.intended.or((!sent.seen).then_some(Settlement::Release));
        check!(cx.ledger, wanted == Some(how) && sent.settled.is_none(), "{how:?} for {sent:?}");
        sent.settled = Some(how);
        if let Some(consumer) = self.deliveries.consumers.get_mut(&sent.consumer) {
            consumer.unsettled = consumer.unsettled.saturating_sub(1);
        }
        if self.mode == ChannelMode::Transactional {
            self.deliveries.uncommitted.push((tag, queue?));
            return None;
        }
        queue
    }

    fn count_frame(&mut self, queues: impl IntoIterator<Item = Bytes>, how: Settlement) {
        for queue in queues {
            self.deliveries.fetched.remove(&queue);
            let (frames, at_risk) = self.deliveries.bursts.entry(queue).or_default();
            *frames += 1;
            *at_risk |=
                *frames > SAFE_FRAMES && matches!(how, Settlement::Ack | Settlement::Discard);
        }
    }

    pub(super) fn end_transaction(&mut self, method: Method<'_>, cx: &mut Context<'_>) {
        let life = &mut cx.ledger.lives[self.life];
        let Some((place, tags)) = life.transaction_ends.pop_front() else {
            return check!(cx.ledger, false, "{method:?}, which nobody asked for");
        };
        let is_whole = tags.iter().all(|&tag| life.deliveries[tag as usize - 1].settled.is_some());
        check!(cx.ledger, is_whole, "{method:?} overtook a settlement");
        self.pass(place, cx.ledger);
        let settled = std::mem::take(&mut self.deliveries.uncommitted);
        if matches!(method, Method::TxRollback(_)) {
            self.deliveries.outstanding.extend(settled);
        }
        cx.ledger.count("transaction ended");
    }
}

fn owned(name: ShortStr<'_>) -> Bytes {
    Bytes::copy_from_slice(name.as_bytes())
}
