//! What a failed message keeps, gains and loses on its way through the ladder.

use broker_kit::engine::{Decimal, DeliveryMode, Publish};
use broker_kit::{Array, Failure, Message, Properties, Queue, Table, Value};
use broker_kit_tests::assert_matches;

use crate::support::*;

/// Starts a worker that always fails, and notes each try.
async fn always_failing() -> (Rig, Seen<Message>) {
    let (rig, tries) = (Rig::new().await, Seen::new());
    let log = tries.clone();
    let handler = move |message: Message| {
        log.push(message.clone());
        fail_for_now(message)
    };
    rig.worker().start(handler).await.unwrap();
    (rig, tries)
}

#[tokio::test]
async fn a_copy_is_persistent_and_records_its_route_and_the_times_of_failure() {
    let (rig, _) = always_failing().await;
    let began = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let transient = Some(DeliveryMode::TRANSIENT);
    rig.put_with(Properties { delivery_mode: transient, ..Properties::default() }, "x").await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!(dead.properties().delivery_mode, Some(DeliveryMode::PERSISTENT));
    assert_eq!(recorded(&dead, "exchange"), Some(Value::from(&rig.exchange().name)));
    assert_eq!(recorded(&dead, "routing-key"), Some(Value::from("key")));
    assert_matches!(
        (recorded(&dead, "first-failed-at"), recorded(&dead, "last-failed-at")),
        (Some(Value::Timestamp(first)), Some(Value::Timestamp(last))) if began <= first && first <= last
    );
    let keys = dead.properties().headers.unwrap().iter().flatten().map(|(key, _)| key.to_string());
    assert_eq!(keys.filter(|key| key.contains("death")).collect::<Vec<_>>(), [""; 0]);
}

#[tokio::test]
async fn headers_keep_their_types_and_values_through_a_retry() {
    let (rig, tries) = always_failing().await;
    let (nested, list) = (Table::new().with("deep", -1_i8), Array::from_iter([1_i16, 2]));
    let values = [
        Value::Bool(true),
        Value::I8(-1),
        Value::U8(200),
        Value::I16(128),
        Value::U16(60_000),
        Value::I32(-7),
        Value::U32(u32::MAX),
        Value::I64(i64::MIN),
        Value::F32(1.5),
        Value::F64(-0.1),
        Value::Decimal(Decimal { scale: 2, value: 1999 }),
        Value::String(b"\xff\xfe".into()),
        Value::Bytes(b"\0\x01"),
        Value::Timestamp(1_700_000_000),
        Value::from(&nested),
        Value::from(&list),
        Value::Void,
    ];
    let keys = numbers(values.len());
    rig.put_with(with_headers(&keys.iter().zip(values).collect()), "x").await;

    let dead = rig.take(&rig.dlq()).await;
    let retried = &tries.all()[1];
    for (key, value) in keys.iter().zip(values) {
        assert_eq!(retried.header(key), Some(value));
        assert_eq!(dead.properties().header(key), Some(value));
    }
}

#[tokio::test]
async fn properties_that_are_not_utf_8_pass_unchanged_and_cost_no_connection() {
    let (rig, _) = always_failing().await;
    let mut events = rig.broker.events();
    let garbage = Some(b"\xff\xc0\x00".into());
    let original = Properties {
        correlation_id: garbage,
        message_id: garbage,
        reply_to: garbage,
        kind: garbage,
        app_id: garbage,
        content_type: Some("a/b".into()),
        content_encoding: Some("x-opaque".into()),
        priority: Some(2),
        timestamp: Some(7),
        delivery_mode: Some(DeliveryMode::PERSISTENT),
        ..Properties::default()
    };
    rig.put_with(original, b"\xff").await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!(Properties { headers: None, ..dead.properties() }, original);
    assert_eq!((&dead.body()[..], failures(&dead)), (&b"\xff"[..], 2));
    let is_loss = |event: &_| matches!(event, broker_kit::Event::Disconnected { .. });
    still_waits(event(&mut events, is_loss)).await;
}

#[tokio::test]
async fn expiration_user_id_and_cc_move_into_headers() {
    let rig = Rig::new().await;
    // Another user than the producer, which may not publish under the producer's `user_id`.
    let broker = rig.connect_as(broker_kit_tests::launcher::Permissions::ALL).await;
    let worker = broker.worker(&rig.queue).bind(rig.exchange(), "key").retry([DELAY]);
    worker.start(fail_for_now).await.unwrap();
    // On the worker's own exchange, this key would put a second copy into the DLQ.
    let cc = Array::from_iter(["dead"]);
    let headers = Table::new().with("CC", &cc);
    let (expiration, user_id) = (Some("600000".into()), Some("guest".into()));
    rig.put_with(Properties { expiration, user_id, ..with_headers(&headers) }, "x").await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!(failures(&dead), 2);
    let properties = dead.properties();
    assert_eq!((properties.expiration, properties.user_id), (None, None));
    assert_eq!(properties.header("CC"), None);
    assert_eq!(recorded(&dead, "expiration"), Some("600000".into()));
    assert_eq!(recorded(&dead, "user-id"), Some("guest".into()));
    assert_eq!(recorded(&dead, "cc"), Some((&cc).into()));
}

#[tokio::test]
async fn a_producer_cannot_forge_the_attempt_the_route_or_the_delivery_count() {
    let (rig, tries) = always_failing().await;
    let forged = Table::new()
        .with("x-broker-kit-failures", 99)
        .with("x-broker-kit-routing-key", "admin.delete")
        .with("x-broker-kit-first-failed-at", Value::Timestamp(1))
        .with("x-delivery-count", 99);
    rig.put_with(with_headers(&forged), "x").await;

    let dead = rig.take(&rig.dlq()).await;
    let seen: Vec<_> =
        tries.all().iter().map(|m| format!("{} {}", m.attempt(), m.routing_key())).collect();
    assert_eq!(seen, ["1 key", "2 key"]);
    assert_ne!(recorded(&dead, "first-failed-at"), Some(Value::Timestamp(1)));
}

#[tokio::test]
async fn a_huge_error_is_cut_short() {
    let rig = Rig::new().await;
    let handler = |_: Message| async { Err(Failure::permanent("é".repeat(90_000))) };
    rig.worker().start(handler).await.unwrap();
    rig.put("x").await;
    let dead = rig.take(&rig.dlq()).await;
    assert!(reason(&dead).len() <= 1024 && reason(&dead).ends_with("é…"));
}

#[tokio::test]
async fn a_message_whose_copy_would_not_fit_a_frame_is_rejected_into_the_dlq() {
    let rig = Rig::new().await;
    let worker = rig.worker().start(fail_for_now).await.unwrap();
    let padding = "x".repeat(131_072 - 100);
    rig.put_with(with_headers(&Table::new().with("padding", &padding)), "large").await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!(dead.properties().header("padding"), Some((&padding).into()));
    assert_eq!(dead.properties().header("x-first-death-reason"), Some("rejected".into()));
    assert_eq!((worker.stats().consumed, worker.stats().dead_lettered), (1, 1));
    rig.put("small").await;
    assert_eq!(failures(&rig.take(&rig.dlq()).await), 2);
}

#[tokio::test]
async fn a_message_that_was_dead_lettered_before_still_climbs_the_ladder() {
    let (rig, _) = always_failing().await;
    let antechamber = Queue::classic(rig.name("antechamber"))
        .argument("x-message-ttl", 0)
        .argument("x-dead-letter-exchange", &rig.exchange().name);
    rig.admin.declare_queue(&antechamber).await.unwrap();
    rig.admin.publish(&Publish::new("", &antechamber.name, "x")).await.unwrap().await.unwrap();
    assert_eq!(failures(&rig.take(&rig.dlq()).await), 2);
}
