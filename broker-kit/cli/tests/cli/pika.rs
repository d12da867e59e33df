//! Messages to and from pika, with every header type.

use broker_kit::engine::{Decimal, DeliveryMode};
use broker_kit::{Array, Broker, Exchange, Outgoing, Properties, Table, Value};

use crate::support::*;

/// What `peers.py` writes, in the broker's order.
fn pikas_headers() -> Table {
    let inner = Array::from_iter([false]);
    Table::new()
        .with("array", &Array::from_iter([Value::from(1), "two".into(), (&inner).into()]))
        .with("bool", true)
        .with("bytes", &b"\x00\xff"[..])
        .with("decimal", Decimal { scale: 2, value: -1234 })
        .with("i32", -70_000)
        .with("i64", 1i64 << 40)
        .with("string", "grüße")
        .with("table", &Table::new().with("inner", &Table::new().with("n", 1)))
        .with("timestamp", Value::Timestamp(1_704_164_645))
        .with("void", Value::Void)
}

/// Every type that AMQP has.
pub fn all_headers() -> Table {
    let signed =
        pikas_headers().with("i8", 8i8).with("i16", -300i16).with("f32", 2f32).with("f64", -3f64);
    signed.with("u8", 100u8).with("u16", 60_000u16).with("u32", 4_000_000_000u32)
}

pub fn properties(headers: &Table) -> Properties<'_> {
    Properties {
        app_id: Some("app".into()),
        content_encoding: Some("identity".into()),
        content_type: Some("application/x-test".into()),
        correlation_id: Some("cause".into()),
        delivery_mode: Some(DeliveryMode::PERSISTENT),
        headers: Some(headers.view()),
        message_id: Some("every-type".into()),
        priority: Some(3),
        reply_to: Some("replies".into()),
        timestamp: Some(1_700_000_000),
        kind: Some("kind".into()),
        ..Properties::default()
    }
}

#[tokio::test]
async fn what_pika_sends_is_read_and_comes_back_through_a_retry_an_export_and_a_replay() {
    let (queue, headers) = (work_queue().await, pikas_headers());
    python(&format!("send {queue}")).wait().ok();
    python(&format!("send {queue}")).wait().ok();

    let first = channel().await.get(&queue).await.unwrap().unwrap();
    for (name, value) in headers.view().iter().flatten() {
        assert_eq!(first.properties().headers.unwrap().get(name), Some(value), "{name}");
    }
    assert_eq!(
        Properties { headers: Some(headers.view()), ..first.properties() },
        properties(&headers)
    );
    first.ack().unwrap();

    let worker = Running::worker(&format!("{queue} --retry 10ms"), "exit 75");
    wait_for_depth(&format!("{queue}.dlq"), 1).await;
    worker.terminate().ok();
    let (export, other) = (run(&format!("dlq export {queue}")).ok().out, work_queue().await);
    run_with(&format!("dlq import {other}"), export).ok();
    run(&format!("dlq replay {other}")).ok();
    python(&format!("receive {other} pika")).wait().ok();
}

#[tokio::test]
async fn pika_reads_every_type_that_a_publisher_sends() {
    let (queue, headers) = (work_queue().await, all_headers());
    let broker = Broker::connect(node().url()).await.unwrap();
    let publisher = broker.publisher(Exchange::default_exchange()).await.unwrap();
    let message = Outgoing::new((0..=255).collect::<Vec<u8>>()).properties(properties(&headers));
    publisher.publish(&queue, message).await.unwrap();
    python(&format!("receive {queue} broker-kit")).wait().ok();
}
