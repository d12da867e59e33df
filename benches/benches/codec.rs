//! Encoding and decoding one 256-byte message, with and without ten headers.

use std::hint::black_box;

use amqp_codec::method::BasicDeliver;
use amqp_codec::{
    DeliveryMode, Frame, FrameMax, Payload, Properties, Table, TableRef, encode_body,
};
use broker_kit_benches::message::{self, CONTENT_TYPE, HEADERS, Id, READ_HEADER};
use bytes::BytesMut;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const MAX: FrameMax = FrameMax::DEFAULT;

fn encode(properties: &Properties<'_>, body: &[u8], out: &mut BytesMut) {
    let deliver = BasicDeliver {
        consumer_tag: "bench".into(),
        delivery_tag: 1,
        redelivered: false,
        exchange: "orders.events".into(),
        routing_key: "orders.order.created".into(),
    };
    deliver.encode(1, MAX, out).unwrap();
    properties.encode_header(body.len() as u64, 1, MAX, out).unwrap();
    encode_body(body, 1, MAX, out);
}

fn decode(mut input: &[u8]) {
    while let Some((frame, size)) = Frame::decode(input, MAX.get()).unwrap() {
        if let Payload::Header(header) = &frame.payload {
            black_box(header.properties.header(READ_HEADER.0));
        }
        black_box(frame);
        input = &input[size..];
    }
    assert!(input.is_empty());
}

fn messages(criterion: &mut Criterion) {
    let (id, body) = (Id::new(0), message::body(256));
    let ten: Table = HEADERS.into_iter().collect();
    for (name, headers) in [("message", None), ("message-with-headers", Some(ten.view()))] {
        let properties = Properties {
            content_type: Some(CONTENT_TYPE.into()),
            headers,
            delivery_mode: Some(DeliveryMode::PERSISTENT),
            message_id: Some(id.as_bytes().into()),
            timestamp: Some(message::timestamp()),
            ..Properties::default()
        };
        let mut wire = BytesMut::new();
        encode(&properties, body, &mut wire);

        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(1));
        group.bench_function("decode", |bencher| bencher.iter(|| decode(black_box(&wire))));
        group.bench_function("encode", |bencher| {
            bencher.iter(|| {
                wire.clear();
                encode(black_box(&properties), black_box(body), &mut wire);
            });
        });
    }
}

fn tables(criterion: &mut Criterion) {
    let ten: Table = HEADERS.into_iter().collect();
    let mut group = criterion.benchmark_group("ten-headers");
    group.bench_function("build", |bencher| {
        bencher.iter(|| black_box(HEADERS).into_iter().collect::<Table>());
    });
    group.bench_function("validate", |bencher| {
        bencher.iter(|| TableRef::validate(black_box(ten.view().as_bytes())).unwrap());
    });
}

criterion_group!(benches, messages, tables);
criterion_main!(benches);
