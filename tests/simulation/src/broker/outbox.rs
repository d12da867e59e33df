//! The broker's frames, which channels interleave at random.

use std::collections::{BTreeMap, VecDeque};

use amqp_codec::{Frame, FrameMax, Method, Payload, Properties};
use bytes::BytesMut;

use crate::Dice;

pub struct Outbox {
    pub frame_max: FrameMax,
    queues: BTreeMap<u16, VecDeque<BytesMut>>,
}

impl Outbox {
    pub fn new() -> Self {
        Self { frame_max: FrameMax::MIN, queues: BTreeMap::new() }
    }

    pub fn method<'a>(&mut self, channel: u16, method: impl Into<Method<'a>>) {
        self.frame(channel, Payload::Method(method.into()));
    }

    pub fn content(&mut self, channel: u16, properties: Properties<'_>, body: &[u8]) {
        let header = amqp_codec::ContentHeader { body_size: body.len() as u64, properties };
        self.frame(channel, Payload::Header(header));
        for piece in body.chunks(self.frame_max.payload()) {
            self.frame(channel, Payload::Body(piece));
        }
    }

    pub fn heartbeat(&mut self) {
        self.frame(0, Payload::Heartbeat);
    }

    /// A method of the connection that follows all that the channels have queued.
    pub fn last<'a>(&mut self, method: impl Into<Method<'a>>) {
        let all = std::mem::take(&mut self.queues).into_values().flatten();
        self.queues.insert(0, all.collect());
        self.method(0, method);
    }

    /// RabbitMQ does not hold methods and headers to the agreed size.
    pub fn frame(&mut self, channel: u16, payload: Payload<'_>) {
        let (mut bytes, unlimited) = (BytesMut::new(), FrameMax::new(u32::MAX).expect("is large"));
        Frame { channel, payload }.encode(unlimited, &mut bytes).expect("a sendable frame");
        self.raw(channel, bytes);
    }

    pub fn raw(&mut self, channel: u16, bytes: BytesMut) {
        self.queues.entry(channel).or_default().push_back(bytes);
    }

    /// Says whether there was anything to write.
    pub fn write_some(&mut self, out: &mut BytesMut, dice: &mut Dice) -> bool {
        let frames = dice.part_of(self.queues.values().map(VecDeque::len).sum());
        for _ in 0..frames {
            let index = dice.below(self.queues.len());
            let (&channel, queue) = self.queues.iter_mut().nth(index).expect("in range");
            out.extend_from_slice(&queue.pop_front().expect("empty queues are removed"));
            if queue.is_empty() {
                self.queues.remove(&channel);
            }
        }
        frames > 0
    }
}
