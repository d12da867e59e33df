//! A publisher's limits.

use broker_kit::engine::Error as Amqp;
use broker_kit::{Error, Outgoing, PublishError, Publisher, PublisherBuilder, WhenFull, millis};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{Proxy, assert_matches, soon};

use crate::support::*;

/// A publisher whose confirms the proxy holds back.
pub async fn unanswered(
    adjust: impl FnOnce(PublisherBuilder) -> PublisherBuilder,
) -> (Rig, Proxy, Publisher) {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("#").await;
    let publisher = adjust(rig.broker.publisher(rig.exchange())).await.unwrap();
    proxy.stall(Direction::ToClient);
    (rig, proxy, publisher)
}

/// How many messages with this body a publisher that fails at once takes.
pub async fn count_until_full(publisher: &Publisher, body: &[u8]) -> usize {
    for taken in 0..100_000 {
        if let Err(error) = publisher.send("key", body).await {
            assert_matches!(error, PublishError::NotSent(Amqp::Full));
            return taken;
        }
    }
    panic!("the publisher has no limit");
}

#[tokio::test]
async fn at_its_limit_a_publisher_waits_for_a_confirm() {
    let (rig, proxy, publisher) = unanswered(|builder| builder.max_in_flight(3)).await;
    let receipts = send_all(&publisher, numbers(3)).await;
    still_waits(publisher.send("key", "withdrawn by dropping the call")).await;

    let (fourth, ()) = tokio::join!(publisher.publish("key", "3"), async { proxy.resume() });
    fourth.unwrap();
    all_confirmed(receipts).await;
    assert_eq!(rig.take_bodies(&rig.queue).await, numbers(4));
}

#[tokio::test]
async fn the_deadline_covers_waiting_for_room() {
    let (rig, proxy, publisher) = unanswered(|builder| builder.max_in_flight(1)).await;
    let first = send_all(&publisher, ["first"]).await;
    let late = Outgoing::new("late").timeout(millis(200));
    let result = ends_after(millis(200), publisher.send("key", late)).await;
    assert_matches!(result, Err(PublishError::NotSent(Amqp::Timeout(_))));
    proxy.resume();
    all_confirmed(first).await;
    assert_eq!(rig.take_bodies(&rig.queue).await, ["first"]);
}

#[tokio::test]
async fn by_default_ten_thousand_messages_may_be_in_flight() {
    let (_rig, proxy, publisher) = unanswered(|builder| builder.when_full(WhenFull::Fail)).await;
    proxy.stall(Direction::Both);
    assert_eq!(count_until_full(&publisher, b"x").await, 10_000);
}

#[tokio::test]
async fn by_default_32_mib_may_be_in_flight() {
    let (_rig, proxy, publisher) = unanswered(|builder| builder.when_full(WhenFull::Fail)).await;
    proxy.stall(Direction::Both);
    assert_eq!(count_until_full(&publisher, &vec![0; 1 << 20]).await, 32);
}

#[tokio::test]
async fn a_full_publisher_that_fails_at_once_takes_more_after_its_confirms() {
    let limits = |builder: PublisherBuilder| builder.max_bytes_in_flight(10_000);
    let (_rig, proxy, publisher) =
        unanswered(|builder| limits(builder).when_full(WhenFull::Fail)).await;
    assert_eq!(count_until_full(&publisher, &[0; 4000]).await, 3);
    proxy.resume();
    soon(publisher.flush()).await;
    publisher.publish("key", "more").await.unwrap();
}

#[tokio::test]
async fn a_rate_spaces_publishes_out() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let publisher = rig.broker.publisher(rig.exchange()).rate(100).await.unwrap();
    all_confirmed(ends_after(millis(280), send_all(&publisher, numbers(30))).await).await;
}

#[tokio::test]
async fn a_turn_that_is_too_far_off_fails_the_publish_without_a_wait() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let slow = || rig.broker.publisher(rig.exchange()).rate(1);
    let (hasty, failing) = (slow().await.unwrap(), slow().when_full(WhenFull::Fail).await.unwrap());

    let _first = send_all(&hasty, ["first"]).await;
    let second = hasty.send("key", Outgoing::new("second").timeout(millis(10))).await;
    assert_matches!(second, Err(PublishError::NotSent(Amqp::Timeout(_))));
    assert_eq!(count_until_full(&failing, b"x").await, 1);
}

#[tokio::test]
async fn a_limit_of_zero_is_refused_by_name() {
    let rig = Rig::new().await;
    let publisher = || rig.broker.publisher(rig.exchange());
    for (name, builder) in [
        ("max_in_flight", publisher().max_in_flight(0)),
        ("max_bytes_in_flight", publisher().max_bytes_in_flight(0)),
        ("rate", publisher().rate(0)),
        ("timeout", publisher().timeout(millis(0))),
    ] {
        assert_matches!(builder.await, Err(Error::Setting { setting, .. }) if setting == name);
    }
}

#[tokio::test]
async fn the_largest_settings_mean_no_limit() {
    let forever = std::time::Duration::MAX;
    let rig = Rig::with(|builder| {
        let builder = builder.connect_timeout(forever).blocked_timeout(forever);
        builder.shutdown_timeout(forever).liveness_timeout(forever)
    })
    .await;
    let gate = Gate::new();
    gate.guard(rig.worker().timeout(forever).prefetch(u16::MAX)).await;
    let publisher = rig.broker.publisher(rig.exchange()).timeout(forever).rate(u32::MAX);
    let publisher = publisher.max_in_flight(usize::MAX).max_bytes_in_flight(usize::MAX);
    publisher.await.unwrap().publish("key", "x").await.unwrap();
    gate.arrived.until(1).await;
    assert!(rig.broker.health().is_ready());
    gate.open();
    assert!(soon(rig.broker.shutdown()).await.is_clean());
}
