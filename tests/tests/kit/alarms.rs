//! A broker that takes no publishes.

use broker_kit::{Event, Events, Message, Outgoing, Problem, PublishError, Publisher, Role};
use broker_kit::{Failure, Worker, WorkerBuilder, millis, secs};
use broker_kit_tests::{assert_matches, eventually, soon};

use crate::support::*;

/// Raises the alarm, and sends the publish that makes the broker say so.
async fn block(solo: &Solo, publisher: &Publisher, events: &mut Events) -> broker_kit::Receipt {
    solo.raise_alarm();
    let receipt = publisher.send("key", "first").await.unwrap();
    event(events, |event| matches!(event, Event::Blocked { role: Role::Publish, .. })).await;
    receipt
}

async fn assert_expires_unsent(publisher: &Publisher) {
    let hasty = Outgoing::new("expires").timeout(millis(200));
    let result = ends_after(millis(200), publisher.publish("key", hasty)).await;
    assert_matches!(result, Err(PublishError::NotSent(_)));
}

#[tokio::test]
async fn an_alarm_pauses_publishers_and_deadlines_still_hold() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    rig.sink("#").await;
    let (publisher, mut events) = (rig.publisher().await, rig.broker.events());
    let mut receipts = vec![block(&solo, &publisher, &mut events).await];
    let health = rig.broker.health();
    assert_eq!(
        (health.problems(), health.is_live()),
        (&[Problem::Blocked(Role::Publish)][..], true)
    );

    assert_expires_unsent(&publisher).await;
    let started_meanwhile = soon(rig.publisher()).await;
    assert_expires_unsent(&started_meanwhile).await;
    receipts.extend(send_all(&publisher, ["waits"]).await);
    solo.clear_alarm();
    event(&mut events, |event| matches!(event, Event::Unblocked { role: Role::Publish, .. })).await;
    all_confirmed(receipts).await;
    assert_eq!(rig.take_bodies(&rig.queue).await, ["first", "waits"]);
    rig.until_ready().await;
}

#[tokio::test]
async fn the_watchdog_replaces_a_blocked_connection_and_the_new_one_counts_as_blocked() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder.blocked_timeout(millis(400))).await;
    rig.sink("#").await;
    let (publisher, mut events) = (rig.publisher().await, rig.broker.events());
    let first = block(&solo, &publisher, &mut events).await;
    for _ in 0..3 {
        event(&mut events, |event| matches!(event, Event::Connected { role: Role::Publish, .. }))
            .await;
        assert!(!rig.broker.health().is_ready());
        assert_expires_unsent(&publisher).await;
    }

    solo.clear_alarm();
    soon(first).await.unwrap();
    rig.until_ready().await;
    // The first connection's copy may still be read; none of the later ones had any.
    let arrived = rig.take_bodies(&rig.queue).await;
    assert!(arrived == ["first"] || arrived == ["first", "first"], "{arrived:?}");
}

/// Starts a worker under an alarm, on a backlog in which every second message fails.
async fn half_failing(solo: &Solo, rig: &Rig, builder: WorkerBuilder, backlog: usize) -> Worker {
    rig.declare_worker().await;
    rig.fill(backlog).await;
    solo.raise_alarm();
    let handler = |message: Message| async move {
        match body(&message).parse::<u32>()? % 2 {
            0 => Ok(()),
            _ => Err(Failure::permanent("odd")),
        }
    };
    builder.prefetch(20).start(handler).await.unwrap()
}

#[tokio::test]
async fn parked_failures_do_not_hold_up_healthy_messages_and_their_copies_do_not_multiply() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder.blocked_timeout(millis(100))).await;
    let worker = half_failing(&solo, &rig, rig.worker(), 200).await;
    rig.until_holds(&rig.queue, 0, 100).await;
    let is_through = async || (worker.stats().handled, worker.stats().parked) == (100, 100);
    eventually("half are handled, and half parked", is_through).await;
    assert_eq!(rig.broker.health().problems(), [Problem::Blocked(Role::Retry)]);

    solo.clear_alarm();
    rig.until_settled().await;
    rig.until_holds(&rig.dlq(), 100, 0).await;
    assert_eq!((worker.stats().consumed, worker.stats().parked), (200, 0));
}

#[tokio::test]
async fn at_the_cap_on_parked_bytes_the_worker_stalls_visibly_and_resumes() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    let mut events = rig.broker.events();
    let worker = half_failing(&solo, &rig, rig.worker().max_parked_bytes(50_000), 200).await;
    event(&mut events, |event| matches!(event, Event::WorkerStalled { .. })).await;
    let health = rig.broker.health();
    assert!(health.problems().contains(&Problem::WorkerStalled(rig.queue.clone())));
    assert!(health.is_live());
    still_waits(eventually("more is parked", async || worker.stats().parked > 70)).await;

    solo.clear_alarm();
    event(&mut events, |event| matches!(event, Event::WorkerResumed { .. })).await;
    rig.until_settled().await;
    rig.until_holds(&rig.dlq(), 100, 0).await;
    rig.until_ready().await;
}

#[tokio::test]
async fn shutdown_keeps_its_deadline_under_an_alarm_and_the_healthy_acks_stick() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder.shutdown_timeout(secs(2))).await;
    let publisher = rig.publisher().await;
    half_failing(&solo, &rig, rig.worker(), 10).await;
    let written = block(&solo, &publisher, &mut rig.broker.events()).await;
    let unwritten = publisher.send("key", "second").await.unwrap();
    rig.until_holds(&rig.queue, 0, 5).await;

    let report = ends_after(millis(1600), rig.broker.shutdown()).await;
    assert_eq!((report.cut_off, report.unconfirmed, report.is_clean()), (5, 2, false));
    assert_matches!(soon(written).await, Err(PublishError::Unknown(_)));
    assert_matches!(soon(unwritten).await, Err(PublishError::NotSent(_)));
    rig.until_holds(&rig.queue, 5, 0).await;
}

#[tokio::test]
async fn a_parked_copy_is_withdrawn_when_its_original_goes_back_to_the_broker() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    let mut events = rig.broker.events();
    rig.declare_worker().await;
    rig.fill(21).await;
    solo.raise_alarm();
    // The first copy alone is written, and makes the broker say that it is blocked.
    let (blocked, is_blocked) = tokio::sync::watch::channel(false);
    let handler = move |message: Message| async move {
        if body(&message) != "0" {
            is_blocked.clone().wait_for(|blocked| *blocked).await?;
        }
        fail_for_good(message).await
    };
    let worker = rig.worker().start(handler).await.unwrap();
    event(&mut events, |event| matches!(event, Event::Blocked { role: Role::Retry, .. })).await;
    blocked.send_replace(true);
    eventually("all are parked", async || worker.stats().parked == 21).await;

    rig.rabbit.close_connections_named(&format!("{} (consume)", rig.queue));
    let is_parked_again = async || (worker.stats().consumed, worker.stats().parked) == (42, 21);
    eventually("each is parked once", is_parked_again).await;
    solo.clear_alarm();
    rig.until_settled().await;
    let mut dead = rig.take_bodies(&rig.dlq()).await;
    dead.retain(|body| body != "0");
    assert_eq!(dead.len(), 20);
}
