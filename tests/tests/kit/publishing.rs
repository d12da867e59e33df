//! What a publish sends, and the five ways in which it ends.

use std::collections::{BTreeMap, BTreeSet};

use broker_kit::engine::{DeliveryMode, Error as Amqp, ReplyCode};
use broker_kit::{
    Bytes, Exchange, Json, Outgoing, Properties, PublishError, Publisher, Queue, Refusal, Value,
    millis, secs,
};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{assert_matches, eventually, soon};

use crate::support::*;

#[tokio::test]
async fn a_publish_is_persistent_and_gets_an_id_and_a_timestamp() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let began = now();
    for publisher in [rig.publisher().await, rig.publisher().await] {
        all_confirmed(send_all(&publisher, ["a", "b"]).await).await;
    }

    let messages = rig.take_all(&rig.queue).await;
    let ids: BTreeSet<_> = messages.iter().filter_map(|m| m.properties().message_id).collect();
    assert_eq!(ids.len(), 4);
    for properties in messages.iter().map(|message| message.properties()) {
        assert_eq!(properties.delivery_mode, Some(DeliveryMode::PERSISTENT));
        assert!((began..=now()).contains(&properties.timestamp.unwrap()));
        assert_eq!(properties.headers, None);
    }
}

#[tokio::test]
async fn the_content_type_follows_the_body() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let bodies: [Outgoing<'_>; 4] =
        [b"raw".into(), Bytes::from("shared").into(), "text".into(), Json([1, 2]).into()];
    all_confirmed(send_all(&rig.publisher().await, bodies).await).await;

    let messages = rig.take_all(&rig.queue).await;
    let describe = |m| format!("{} {}", text(m), m.properties().content_type.unwrap());
    assert_eq!(
        messages.iter().map(describe).collect::<Vec<_>>(),
        [
            "raw application/octet-stream",
            "shared application/octet-stream",
            "text text/plain",
            "[1,2] application/json"
        ]
    );
}

#[tokio::test]
async fn the_callers_properties_replace_the_defaults() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let message = Outgoing::new("x")
        .message_id("id")
        .correlation_id("saga")
        .content_type("text/csv")
        .priority(3)
        .expires_in(secs(600))
        .transient()
        .header("region", "eu");
    rig.publisher().await.publish("key", message).await.unwrap();

    let (message, headers) =
        (rig.take(&rig.queue).await, broker_kit::Table::new().with("region", "eu"));
    let expected = Properties {
        message_id: Some("id".into()),
        correlation_id: Some("saga".into()),
        content_type: Some("text/csv".into()),
        priority: Some(3),
        expiration: Some("600000".into()),
        delivery_mode: Some(DeliveryMode::TRANSIENT),
        timestamp: message.properties().timestamp,
        ..with_headers(&headers)
    };
    assert_eq!(message.properties(), expected);
}

#[tokio::test]
async fn an_unroutable_publish_fails_alone_unless_that_is_allowed() {
    let rig = Rig::new().await;
    rig.sink("bound").await;
    let publisher = rig.publisher().await;
    let mut receipts = Vec::new();
    for key in ["bound", "astray"].repeat(50) {
        receipts.push((key, publisher.send(key, "same").await.unwrap()));
    }
    for (key, receipt) in receipts {
        match soon(receipt).await {
            Ok(()) => assert_eq!(key, "bound"),
            Err(PublishError::Unroutable { routing_key, .. }) => {
                assert_eq!((key, &*routing_key), ("astray", "astray"));
            }
            Err(other) => panic!("{other}"),
        }
    }
    publisher.publish("astray", Outgoing::new("x").allow_unroutable()).await.unwrap();
}

#[tokio::test]
async fn a_full_queue_refuses_a_publish() {
    let rig = Rig::new().await;
    let queue = Queue::classic(&rig.queue).argument("x-max-length", 1);
    rig.bind(queue.argument("x-overflow", "reject-publish"), "#").await;
    let publisher = rig.publisher().await;
    publisher.publish("key", "fits").await.unwrap();
    let refused = publisher.publish("key", "does not").await;
    assert_matches!(refused, Err(PublishError::Refused(Refusal::Nacked)));
}

#[tokio::test]
async fn what_expires_during_an_outage_is_not_sent_and_never_arrives() {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("#").await;
    let publisher = rig.publisher().await;
    let mut events = rig.broker.events();
    begin_outage(&proxy);
    let is_down = |event: &_| {
        matches!(event, broker_kit::Event::Disconnected { role: broker_kit::Role::Publish, .. })
    };
    event(&mut events, is_down).await;

    let hasty = Outgoing::new("expires").timeout(millis(200));
    let result = ends_after(millis(200), publisher.publish("key", hasty)).await;
    assert_matches!(result, Err(PublishError::NotSent(Amqp::Timeout(_))));

    let patient = send_all(&publisher, ["waits"]).await;
    proxy.accept();
    all_confirmed(patient).await;
    assert_eq!(rig.take_bodies(&rig.queue).await, ["waits"]);
}

#[tokio::test]
async fn a_written_publish_without_a_confirm_ends_as_unknown_at_its_deadline() {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("#").await;
    let publisher = rig.broker.publisher(rig.exchange()).timeout(secs(1)).await.unwrap();
    proxy.stall(Direction::ToClient);
    let result = ends_after(secs(1), publisher.publish("key", "x")).await;
    assert_matches!(result, Err(PublishError::Unknown(Amqp::Timeout(_))));
    assert_eq!(text(&rig.take(&rig.queue).await), "x");
}

#[tokio::test]
async fn a_publish_that_was_written_once_never_ends_as_not_sent() {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("#").await;
    let publisher = rig.publisher().await;
    proxy.stall(Direction::ToClient);
    let receipt = publisher.send("key", Outgoing::new("x").timeout(secs(1))).await.unwrap();
    rig.until_holds(&rig.queue, 1, 0).await;
    begin_outage(&proxy);
    assert_matches!(soon(receipt).await, Err(PublishError::Unknown(_)));
}

#[tokio::test]
async fn what_cannot_be_sent_fails_at_once_and_alone() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let (publisher, long) = (rig.publisher().await, "é".repeat(128));
    let huge = "x".repeat(200_000);
    let unsendable = [
        Outgoing::new("x").message_id(&long),
        Outgoing::new("x").header("ratio", f64::NAN),
        Outgoing::new("x").header("huge", &huge),
        Outgoing::new(vec![0; (16 << 20) + 1]),
        Outgoing::new(Json(BTreeMap::from([((1, 2), "a key that JSON has no form for")]))),
    ];
    for message in unsendable {
        assert_matches!(publisher.send("key", message).await, Err(PublishError::NotSent(_)));
    }
    assert_matches!(publisher.send(&long, "x").await, Err(PublishError::NotSent(Amqp::Encode(_))));

    publisher.publish("key", "fine").await.unwrap();
    assert_eq!(rig.take_bodies(&rig.queue).await, ["fine"]);
}

#[tokio::test]
async fn a_plain_loop_pipelines_and_keeps_its_order() {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("#").await;
    let publisher = rig.publisher().await;
    proxy.stall(Direction::ToClient);
    let receipts = send_all(&publisher, numbers(200)).await;
    rig.until_holds(&rig.queue, 200, 0).await;
    assert_eq!((publisher.stats().in_flight, publisher.stats().confirmed), (200, 0));
    still_waits(publisher.flush()).await;

    proxy.resume();
    soon(publisher.flush()).await;
    all_confirmed(receipts).await;
    assert_eq!(rig.take_bodies(&rig.queue).await, numbers(200));
}

#[tokio::test(flavor = "multi_thread")]
async fn clones_publish_from_spawned_tasks() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let publisher = tokio::spawn(rig.broker.publisher(rig.exchange()).into_future());
    let publisher = publisher.await.unwrap().unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for id in numbers(100) {
        let publisher = publisher.clone();
        tasks.spawn(async move {
            publisher.publish("key", Json(&id)).await?;
            publisher.send("key", Outgoing::new(&id).correlation_id(&id)).await?.await
        });
    }
    soon(tasks.join_all()).await.into_iter().for_each(Result::unwrap);
    rig.until_holds(&rig.queue, 200, 0).await;
}

#[tokio::test]
async fn a_failure_whose_receipt_was_dropped_is_counted() {
    let rig = Rig::new().await;
    let publisher = rig.publisher().await;
    drop(publisher.send("astray", "unwatched").await.unwrap());
    publisher.publish("astray", "watched").await.unwrap_err();
    let stats = publisher.stats();
    assert_eq!((stats.accepted, stats.failed, stats.failed_unobserved), (2, 2, 1));
}

#[tokio::test]
async fn a_dropped_publisher_finishes_its_messages_and_closes_its_channel() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    drop(send_all(&rig.publisher().await, numbers(100)).await);
    rig.until_holds(&rig.queue, 100, 0).await;
    let idle = [("(consume)".into(), 0), ("(publish)".into(), 0)];
    eventually("no channel is left", async || rig.connections() == idle).await;
}

#[track_caller]
fn assert_closed_with(result: Result<(), PublishError>, code: ReplyCode) {
    assert_matches!(result, Err(PublishError::Refused(Refusal::ChannelClosed(reason))) if reason.code == code);
}

/// Publishes `bad` amid good messages, which must all arrive, and gives its outcome.
async fn amid_good_ones(
    rig: &Rig,
    publisher: &Publisher,
    key: &str,
    bad: Outgoing<'_>,
) -> Result<(), PublishError> {
    let good = numbers(20);
    let mut receipts = send_all(publisher, &good[..10]).await;
    let bad = publisher.send(key, bad).await.unwrap();
    receipts.extend(send_all(publisher, &good[10..]).await);
    all_confirmed(receipts).await;

    // Those before it were unconfirmed at the close, and may have arrived twice.
    let mut arrived = rig.take_bodies(&rig.queue).await;
    let mut met = BTreeSet::new();
    arrived.retain(|body| met.insert(body.clone()));
    assert_eq!(arrived, good);
    soon(bad).await
}

#[tokio::test]
async fn a_publish_with_a_property_that_the_broker_refuses_fails_alone() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let foreign = Properties { user_id: Some("someone-else".into()), ..Properties::default() };
    let bad = Outgoing::new("bad").properties(foreign);
    let result = amid_good_ones(&rig, &rig.publisher().await, "key", bad).await;
    assert_closed_with(result, ReplyCode::PRECONDITION_FAILED);
}

#[tokio::test]
async fn a_publish_without_permission_fails_alone() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let broker = rig.connect_as(Permissions::ALL).await;
    rig.rabbit.eval(&format!(
        r#"ok = rabbit_auth_backend_internal:set_topic_permissions(
               <<"{}">>, <<"/">>, <<"{}">>, <<"^key$">>, <<"">>, <<"tests">>)"#,
        rig.queue,
        rig.exchange().name
    ));
    let publisher = broker.publisher(rig.exchange()).await.unwrap();
    let result = amid_good_ones(&rig, &publisher, "forbidden", "bad".into()).await;
    assert_closed_with(result, ReplyCode::ACCESS_REFUSED);
}

#[tokio::test]
async fn publishes_to_a_missing_exchange_are_refused_until_it_exists() {
    let rig = Rig::new().await;
    let publisher = rig.broker.publisher(rig.exchange()).attach().await.unwrap();
    for receipt in send_all(&publisher, numbers(5)).await {
        assert_closed_with(soon(receipt).await, ReplyCode::NOT_FOUND);
    }
    rig.sink("#").await;
    publisher.publish("key", "now").await.unwrap();
    assert_eq!(rig.take_bodies(&rig.queue).await, ["now"]);
}

#[tokio::test]
async fn the_default_exchange_routes_by_queue_name() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let publisher = rig.broker.publisher(Exchange::default_exchange()).await.unwrap();
    publisher.publish(&rig.queue, Outgoing::new("x").header("n", 7)).await.unwrap();
    assert_eq!(rig.take(&rig.queue).await.properties().header("n"), Some(Value::I32(7)));
}
