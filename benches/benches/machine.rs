//! The engine's state machine with no socket or runtime: what a message costs apart from I/O.

use std::collections::VecDeque;
use std::hint::black_box;
use std::task::{Poll, Waker};
use std::time::Instant;

use amqp_codec::method::{
    BasicAck, BasicConsumeOk, BasicDeliver, BasicQosOk, ChannelOpenOk, ConfirmSelectOk,
    ConnectionOpenOk, ConnectionStart, ConnectionTune,
};
use amqp_codec::{FrameMax, Method, encode_body};
use amqp_engine::machine::{Command, Machine, OpeningChannel, Reader, Transmit, Wakes};
use amqp_engine::{ChannelMode, ConnectOptions, ConsumeOptions, Properties, Publish, Settlement};
use broker_kit_benches::message::{self, CONTENT_TYPE, Id};
use bytes::{Buf, BytesMut};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use futures_util::FutureExt;

const BATCH: u16 = 200;
const MAX: FrameMax = FrameMax::DEFAULT;

/// A machine whose broker is played by the caller.
struct Rig {
    machine: Machine,
    reader: Reader,
    commands: Vec<Command>,
    out: Transmit,
    wakes: Wakes,
    now: Instant,
}

impl Rig {
    fn open() -> (Self, OpeningChannel) {
        let mut rig = Self {
            machine: Machine::new(&ConnectOptions::new("localhost", 5672)),
            reader: Reader::new(),
            commands: Vec::new(),
            out: Transmit::default(),
            wakes: Wakes::default(),
            now: Instant::now(),
        };
        let (mechanisms, locales) = ("PLAIN".into(), "en_US".into());
        rig.answer(
            0,
            ConnectionStart { version_minor: 9, mechanisms, locales, ..Default::default() },
        );
        rig.answer(0, ConnectionTune { channel_max: 1, frame_max: MAX.get(), heartbeat: 0 });
        rig.answer(0, ConnectionOpenOk {});
        let channel = rig.machine.open_channel(ChannelMode::Confirmed).unwrap();
        rig.answer(1, ChannelOpenOk {});
        rig.answer(1, ConfirmSelectOk {});
        (rig, channel)
    }

    /// Takes what the machine has to send, and answers it.
    fn answer<'a>(&mut self, channel: u16, method: impl Into<Method<'a>>) {
        self.transmit();
        method.into().encode(channel, MAX, self.reader.buffer()).unwrap();
        self.read();
    }

    fn transmit(&mut self) -> usize {
        while self.machine.poll_transmit(self.now, &mut self.out) {}
        let size = self.out.remaining();
        self.out.advance(size);
        size
    }

    fn read(&mut self) {
        self.reader.read(&mut self.commands).unwrap();
        self.machine.handle_input(self.commands.drain(..), self.now);
        self.machine.poll_wakes(&mut self.wakes);
        self.wakes.run();
        assert!(self.machine.cause().is_none(), "{:?}", self.machine.cause());
    }
}

fn properties(id: &Id) -> Properties<'_> {
    Properties {
        content_type: Some(CONTENT_TYPE.into()),
        message_id: Some(id.as_bytes().into()),
        timestamp: Some(message::timestamp()),
        ..Properties::default()
    }
}

fn publish_and_confirm(criterion: &mut Criterion) {
    let (mut rig, channel) = Rig::open();
    let id = Id::new(0);
    let publish = Publish::new("bench", "key", message::body(256)).properties(properties(&id));
    let (mut confirms, mut delivery_tag) = (Vec::new(), 0);

    let mut group = criterion.benchmark_group("machine");
    group.throughput(Throughput::Elements(BATCH.into()));
    group.bench_function("publish-and-confirm-200", |bencher| {
        bencher.iter(|| {
            confirms
                .extend((0..BATCH).map(|_| channel.log.try_append(black_box(&publish)).unwrap()));
            delivery_tag += u64::from(BATCH);
            rig.answer(1, BasicAck { delivery_tag, multiple: true });
            for confirm in confirms.drain(..) {
                confirm.now_or_never().expect("confirmed by now").unwrap();
            }
        });
    });
}

fn deliver_and_ack(criterion: &mut Criterion) {
    let (mut rig, channel) = Rig::open();
    let options = ConsumeOptions::new().prefetch(BATCH).tag("bench");
    let (tag, _started) = rig.machine.consume(channel.key, "queue", &options).unwrap();
    rig.answer(1, BasicQosOk {});
    rig.answer(1, BasicConsumeOk { consumer_tag: (&tag).into() });

    let mut content = BytesMut::new();
    properties(&Id::new(0)).encode_header(256, 1, MAX, &mut content).unwrap();
    encode_body(message::body(256), 1, MAX, &mut content);
    let mut deliver = BasicDeliver { consumer_tag: (&tag).into(), ..Default::default() };
    let mut batch = VecDeque::new();

    let mut group = criterion.benchmark_group("machine");
    group.throughput(Throughput::Elements(BATCH.into()));
    group.bench_function("deliver-and-ack-200", |bencher| {
        bencher.iter(|| {
            // Filling the buffer stands in for the read from the socket.
            let buffer = rig.reader.buffer();
            for _ in 0..BATCH {
                deliver.delivery_tag += 1;
                deliver.encode(1, MAX, buffer).unwrap();
                buffer.extend_from_slice(&content);
            }
            rig.read();
            let polled = rig.machine.poll_deliveries(channel.key, &tag, &mut batch, Waker::noop());
            assert!(matches!(polled, Poll::Ready(Ok(()))) && batch.len() == usize::from(BATCH));
            for received in batch.drain(..) {
                rig.machine.settle(channel.key, received.tag, Settlement::Ack).unwrap();
            }
            assert!(rig.transmit() > 0, "the acks leave");
        });
    });
}

criterion_group!(benches, publish_and_confirm, deliver_and_ack);
criterion_main!(benches);
