//! Field tables and names, as they reach a connection.

use amqp_codec::method::{BasicDeliver, BasicPublish};
use amqp_codec::{FrameKind, FrameMax};
use amqp_engine::{
    Binding, ConsumeOptions, DeliveryMode, Error, Exchange, Properties, Publish, PublishError,
    Queue, Table, TableRef, Value,
};
use broker_kit_tests::unique;
use bytes::BytesMut;

use super::support::*;

fn with_headers(headers: TableRef<'_>) -> Properties<'_> {
    Properties { headers: Some(headers), ..Properties::default() }
}

#[tokio::test]
async fn headers_of_other_clients_keep_their_meaning() {
    let wire = [
        &b"\x01ss\x00\x80"[..],
        b"\x01bb\xff",
        b"\x01ll\xff\xff\xff\xff\xff\xff\xff\xfe",
        b"\x01LL\xff\xff\xff\xff\xff\xff\xff\xfd",
        b"\x01BB\xc8",
        b"\x01xx\x00\x00\x00\x02\x00\xff",
    ]
    .concat();
    let real = Real::classic().await;
    let delivery = real.round_trip(with_headers(TableRef::validate(&wire).unwrap()), b"").await;

    let header = |key| delivery.properties().header(key).unwrap();
    assert_eq!(header("s"), Value::I16(128));
    assert_eq!(header("b"), Value::I8(-1));
    assert_eq!(header("l"), Value::I64(-2));
    assert_eq!(header("L"), Value::I64(-3));
    assert_eq!(header("B"), Value::U8(200));
    assert_eq!(header("x"), Value::Bytes(&[0, 255]));
}

#[tokio::test]
async fn every_property_makes_the_round_trip() {
    let headers = Table::new().with("region", "eu");
    let properties = Properties {
        content_type: Some("text/plain".into()),
        content_encoding: Some("identity".into()),
        headers: Some(headers.view()),
        delivery_mode: Some(DeliveryMode::TRANSIENT),
        priority: Some(3),
        correlation_id: Some("cause".into()),
        reply_to: Some("replies".into()),
        expiration: Some("600000".into()),
        message_id: Some("id".into()),
        timestamp: Some(1_700_000_000),
        kind: Some("order".into()),
        user_id: Some("guest".into()),
        app_id: Some("shop".into()),
        cluster_id: Some("east".into()),
    };
    let real = Real::classic().await;
    let delivery = real.round_trip(properties, b"body").await;
    assert_eq!(delivery.properties(), properties);
    assert_eq!(delivery.exchange(), "");
    assert_eq!(delivery.routing_key(), &real.queue);
}

#[tokio::test]
async fn a_string_argument_is_one_that_the_broker_can_parse() {
    let real = Real::classic().await;
    let (front, spare) = (unique("front"), unique("spare"));
    real.channel.declare_exchange(&Exchange::fanout(&spare)).await.unwrap();
    real.channel.bind(&Binding::queue(&spare, &real.queue, "")).await.unwrap();
    let exchange = Exchange::direct(&front).argument("alternate-exchange", &spare);
    real.channel.declare_exchange(&exchange).await.unwrap();

    confirmed(&real.channel, &Publish::new(&front, "unbound", "")).await.unwrap();
    real.until_ready(1).await;
}

#[tokio::test]
async fn a_header_that_is_not_utf8_arrives_unchanged() {
    let headers = Table::new().with("raw", Value::String(b"\xff\xfe\x00".into()));
    let real = Real::classic().await;
    let delivery = real.round_trip(with_headers(headers.view()), b"").await;
    let value = delivery.properties().header("raw").unwrap();
    assert_eq!((value.as_bytes(), value.as_str()), (Some(&b"\xff\xfe\x00"[..]), None));
}

#[tokio::test]
async fn what_cannot_be_encoded_fails_that_call_alone() {
    let real = Real::classic().await;
    let long = "é".repeat(130);
    let (long_key, nan) = (Table::new().with(&long, 1), Table::new().with("n", f64::NAN));
    let to_queue = || Publish::new("", &real.queue, "");
    for publish in [
        Publish::new("", &long, ""),
        Publish::new(&long, "", ""),
        to_queue()
            .properties(Properties { message_id: Some((&long).into()), ..Default::default() }),
        to_queue().properties(with_headers(long_key.view())),
        to_queue().properties(with_headers(nan.view())),
    ] {
        let outcome = real.channel.publish(&publish).await;
        assert_matches!(outcome, Err(PublishError::NotSent(Error::Encode(_))));
    }
    let declared = real.channel.declare_queue(&Queue::classic(&long)).await;
    assert_matches!(declared, Err(Error::Encode(_)));
    let consumer = real.channel.consume(&real.queue, &ConsumeOptions::new().tag(&long)).await;
    assert_matches!(consumer, Err(Error::Encode(_)));

    // None of them took a sequence number, or this would wait for the wrong confirm.
    real.fill(1).await;
    real.until_ready(1).await;
}

/// Starts a consumer, and begins a delivery whose header frame has this payload.
async fn deliver_header(script: &mut Script, payload: &[u8]) -> amqp_engine::Consumer {
    let consumer = script.consume(ConsumeOptions::new()).await;
    let deliver = BasicDeliver { consumer_tag: "c".into(), delivery_tag: 1, ..Default::default() };
    script.peer.send(1, deliver).await;
    script.peer.send_frame(FrameKind::Header, 1, payload).await;
    consumer
}

#[tokio::test(start_paused = true)]
async fn an_array_shorter_than_it_claims_costs_only_that_header() {
    let mut script = Script::start().await;
    let table = b"\x00\x00\x00\x0d\x01kt\x01\x01aA\x00\x00\x00\x0at\x01";
    let payload = [&[0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x20, 0][..], table].concat();
    let mut consumer = deliver_header(&mut script, &payload).await;

    let delivery = next(&mut consumer).await;
    assert_eq!(delivery.properties().header("k"), Some(Value::Bool(true)));
    assert_eq!(delivery.properties().header("a"), None);
    delivery.ack().unwrap();
    script.peer.expect(1, ack(1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_header_frame_under_twelve_bytes_is_a_protocol_error() {
    let mut script = Script::start().await;
    let mut consumer = deliver_header(&mut script, &[0, 60, 0, 0, 0]).await;
    assert_matches!(soon(consumer.recv()).await, Some(Err(Error::Protocol(_))));
    script.peer.expect_hang_up().await;
}

#[tokio::test(start_paused = true)]
async fn a_method_that_only_clients_send_is_a_protocol_error() {
    let mut script = Script::start().await;
    let mut frame = BytesMut::new();
    BasicPublish::default().encode(1, FrameMax::MIN, &mut frame).unwrap();
    script.peer.send_bytes(&frame).await;
    assert_matches!(soon(script.connection.closed()).await, Error::Protocol(_));
}
