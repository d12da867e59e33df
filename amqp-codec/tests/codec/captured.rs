//! Both sides of a conversation between pika and RabbitMQ, as `scripts/capture` recorded it.

use amqp_codec::method::*;
use amqp_codec::{
    Array, ContentHeader, Decimal, DeliveryMode, Frame, FrameMax, Method, PROTOCOL_HEADER, Payload,
    Properties, ReplyCode, Table, Value, encode_body,
};
use bytes::BytesMut;

const RABBITMQ: &[u8] = include_bytes!("captured/rabbitmq.bin");
const FRAME_MAX: FrameMax = FrameMax::new(8192).unwrap();

fn pika() -> &'static [u8] {
    include_bytes!("captured/pika.bin").strip_prefix(PROTOCOL_HEADER).unwrap()
}

/// Each frame with its bytes.
fn frames(mut wire: &[u8]) -> Vec<(Frame<'_>, &[u8])> {
    let mut frames = Vec::new();
    while !wire.is_empty() {
        let (frame, len) = Frame::decode(wire, FRAME_MAX.get()).unwrap().unwrap();
        frames.push((frame, wire.split_off(..len).unwrap()));
    }
    frames
}

fn pick<'a, T>(wire: &'a [u8], pick: impl Fn(Payload<'a>) -> Option<T>) -> Vec<T> {
    frames(wire).into_iter().filter_map(|(frame, _)| pick(frame.payload)).collect()
}

fn methods(wire: &[u8]) -> Vec<Method<'_>> {
    pick(wire, |payload| if let Payload::Method(method) = payload { Some(method) } else { None })
}

fn headers(wire: &[u8]) -> Vec<ContentHeader<'_>> {
    pick(wire, |payload| if let Payload::Header(header) = payload { Some(header) } else { None })
}

fn assert_in_order(wire: &[u8], expected: &[Method<'_>]) {
    let mut sent = methods(wire).into_iter();
    for method in expected {
        assert!(sent.any(|sent| sent == *method), "{method:?} is missing");
    }
}

#[test]
fn every_frame_encodes_to_the_bytes_that_it_came_from() {
    for (frame, bytes) in [frames(pika()), frames(RABBITMQ)].concat() {
        let mut expected = bytes.to_vec();
        if let Payload::Method(Method::ConnectionOpen(_)) = frame.payload {
            // pika sets the reserved bit that was once `insist`.
            expected[bytes.len() - 2] = 0;
        }
        let mut out = BytesMut::new();
        frame.encode(FRAME_MAX, &mut out).unwrap();
        assert_eq!(out, expected, "{frame:?}");
    }
}

#[test]
#[rustfmt::skip]
fn pikas_methods_hold_what_the_script_asked_for() {
    let [front, back, work, any, pattern] = ["front", "back", "work", "any", "order.*"].map(Into::into);
    let dead_letters = Table::new().with("x-dead-letter-exchange", "").with("x-dead-letter-routing-key", "dead");
    let bounded = Table::new().with("x-max-length", 0).with("x-overflow", "reject-publish");
    assert_in_order(pika(), &[
        ConnectionTuneOk { channel_max: 2047, frame_max: 8192, heartbeat: 60 }.into(),
        ConnectionOpen { virtual_host: "/".into() }.into(),
        ConnectionUpdateSecret { new_secret: amqp_codec::Secret::new(b"guest"), reason: "renewal".into() }.into(),
        ChannelFlow { active: true }.into(),
        ExchangeDeclare { exchange: front, kind: "topic".into(), durable: true, ..<_>::default() }.into(),
        ExchangeDeclare { exchange: back, kind: "fanout".into(), auto_delete: true, internal: true, ..<_>::default() }.into(),
        ExchangeBind { destination: back, source: front, routing_key: pattern, ..<_>::default() }.into(),
        QueueDeclare { queue: work, durable: true, arguments: dead_letters.view(), ..<_>::default() }.into(),
        QueueDeclare { queue: "full".into(), exclusive: true, arguments: bounded.view(), ..<_>::default() }.into(),
        QueueBind { queue: work, exchange: back, routing_key: any, ..<_>::default() }.into(),
        ConfirmSelect { nowait: false }.into(),
        BasicPublish { exchange: front, routing_key: "order.new".into(), mandatory: true, immediate: false }.into(),
        BasicGet { queue: work, no_ack: false }.into(),
        BasicReject { delivery_tag: 1, requeue: false }.into(),
        BasicQos { prefetch_count: 10, ..<_>::default() }.into(),
        BasicAck { delivery_tag: 2, multiple: true }.into(),
        BasicNack { delivery_tag: 3, multiple: false, requeue: true }.into(),
        BasicRecover { requeue: true }.into(),
        QueuePurge { queue: "dead".into(), nowait: false }.into(),
        ExchangeUnbind { destination: back, source: front, routing_key: pattern, ..<_>::default() }.into(),
        QueueUnbind { queue: work, exchange: back, routing_key: any, ..<_>::default() }.into(),
        QueueDelete { queue: work, if_empty: true, ..<_>::default() }.into(),
        ExchangeDelete { exchange: front, if_unused: true, nowait: false }.into(),
        TxSelect {}.into(),
        TxCommit {}.into(),
        TxRollback {}.into(),
        QueueDeclare { queue: "missing".into(), passive: true, ..<_>::default() }.into(),
    ]);
}

#[test]
#[rustfmt::skip]
fn rabbitmqs_methods_answer_them() {
    let Method::ConnectionStart(start) = methods(RABBITMQ)[0] else { panic!("no greeting") };
    assert_eq!((start.version_major, start.version_minor, start.locales), (0, 9, "en_US".into()));
    assert_eq!(start.server_properties.get("product"), Some("RabbitMQ".into()));
    let capabilities = start.server_properties.get("capabilities").and_then(Value::as_table).unwrap();
    assert_eq!(capabilities.get("publisher_confirms"), Some(true.into()));

    let consume = methods(pika()).into_iter().find(|method| method.id() == BasicConsume::ID);
    let Some(Method::BasicConsume(BasicConsume { consumer_tag, .. })) = consume else { panic!("no consumer") };
    assert_in_order(RABBITMQ, &[
        ConnectionTune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 }.into(),
        ConnectionUpdateSecretOk {}.into(),
        QueueDeclareOk { queue: "work".into(), message_count: 0, consumer_count: 0 }.into(),
        BasicAck { delivery_tag: 1, multiple: false }.into(),
        BasicReturn { code: ReplyCode::NO_ROUTE, text: "NO_ROUTE".into(), exchange: "front".into(), routing_key: "nowhere".into() }.into(),
        BasicNack { delivery_tag: 4, multiple: true, requeue: true }.into(),
        BasicGetOk { delivery_tag: 1, redelivered: false, exchange: "front".into(), routing_key: "order.new".into(), message_count: 1 }.into(),
        BasicGetEmpty {}.into(),
        BasicConsumeOk { consumer_tag }.into(),
        BasicDeliver { consumer_tag, delivery_tag: 2, routing_key: "work".into(), ..<_>::default() }.into(),
        BasicCancelOk { consumer_tag }.into(),
        QueuePurgeOk { message_count: 1 }.into(),
        ExchangeUnbindOk {}.into(),
        ChannelClose { code: ReplyCode::NOT_FOUND, text: "NOT_FOUND - no queue 'missing' in vhost '/'".into(), cause: QueueDeclare::ID }.into(),
        ConnectionCloseOk {}.into(),
    ]);
}

#[test]
fn properties_built_here_are_byte_for_byte_those_of_both_sides() {
    let table = Table::new()
        .with("array", &Array::from_iter([1.into(), "two".into(), Value::Void]))
        .with("bool", true)
        .with("bytes", Value::Bytes(b"\0\xff"))
        .with("decimal", Decimal { scale: 2, value: -314 })
        .with("int", -7)
        .with("long", -(1_i64 << 40))
        .with("string", "žluť")
        .with("table", &Table::new().with("inner", 1))
        .with("time", Value::Timestamp(1_700_000_000))
        .with("void", Value::Void);
    let properties = Properties {
        content_type: Some("text/plain".into()),
        content_encoding: Some("identity".into()),
        headers: Some(table.view()),
        delivery_mode: Some(DeliveryMode::PERSISTENT),
        priority: Some(5),
        correlation_id: Some("correlation".into()),
        reply_to: Some("reply".into()),
        expiration: Some("60000".into()),
        message_id: Some("id".into()),
        timestamp: Some(1_700_000_001),
        kind: Some("kind".into()),
        user_id: Some("guest".into()),
        app_id: Some("app".into()),
        cluster_id: Some("cluster".into()),
    };
    let expected = ContentHeader { body_size: 5, properties };
    assert_eq!([headers(pika())[0], headers(RABBITMQ)[1]], [expected; 2]);
}

#[test]
fn the_brokers_death_record_can_be_read() {
    let dead = headers(RABBITMQ)[3].properties;
    let deaths = dead.header("x-death").and_then(Value::as_array).unwrap();
    let death = deaths.iter().next().unwrap().unwrap().as_table().unwrap();
    assert_eq!(death.get("count"), Some(Value::I64(1)));
    assert_eq!(death.get("reason").and_then(Value::as_str), Some("rejected"));
    assert_eq!(death.get("routing-keys"), Some((&Array::from_iter(["order.new"])).into()));
    assert!(matches!(death.get("time"), Some(Value::Timestamp(_))));
}

#[test]
fn a_large_body_is_split_as_both_sides_split_it() {
    let body: Vec<u8> = (0..FRAME_MAX.get()).map(|n| (n % 251) as u8).collect();
    let mut out = BytesMut::new();
    encode_body(&body, 1, FRAME_MAX, &mut out);
    for wire in [pika(), RABBITMQ] {
        assert!(wire.windows(out.len()).any(|window| *window == out));
    }
}
