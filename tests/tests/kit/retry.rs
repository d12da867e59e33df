//! Which failures are retried, the ladder, and what keeps a copy from being made.

use std::io;
use std::time::Instant;

use anyhow::Context as _;
use broker_kit::{Classify, Event, Failure, FailureKind, Json, Message, Queue, millis};
use broker_kit_tests::eventually;
use broker_kit_tests::launcher::Permissions;

use crate::support::*;

#[tokio::test]
async fn a_transient_failure_climbs_the_ladder_and_ends_in_the_dlq() {
    let (rig, tries) = (Rig::new().await, Seen::new());
    let (log, ladder) = (tries.clone(), [millis(50), millis(300), millis(50)]);
    let handler = move |message: Message| {
        let route = format!("{} {}", message.exchange(), message.routing_key());
        log.push((message.attempt(), route, Instant::now()));
        fail_for_now(message)
    };
    let worker = rig.worker().retry(ladder).start(handler).await.unwrap();
    rig.put("x").await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!((&*text(&dead), failures(&dead), reason(&dead)), ("x", 4, "the warehouse is busy"));
    let tries = tries.all();
    assert_eq!(tries.iter().map(|(attempt, ..)| *attempt).collect::<Vec<_>>(), [1, 2, 3, 4]);
    assert!(tries.iter().all(|(_, route, _)| *route == format!("{} key", rig.exchange().name)));
    for (pair, delay) in tries.windows(2).zip(ladder) {
        assert!(pair[1].2 - pair[0].2 >= delay - millis(2));
    }
    rig.until_settled().await;
    let stats = worker.stats();
    assert_eq!((stats.consumed, stats.retried, stats.dead_lettered, stats.handled), (4, 3, 1, 0));
}

#[tokio::test]
async fn a_retry_returns_to_its_own_queue_alone() {
    let rig = Rig::new().await;
    let worker = rig.worker().start(fail_once).await.unwrap();
    rig.bind(Queue::classic(rig.name("other")), "#").await;
    rig.put("x").await;
    eventually("the retry is handled", async || worker.stats().handled == 1).await;
    assert_eq!(rig.take_bodies(&rig.name("other")).await, ["x"]);
    rig.until_holds(&rig.dlq(), 0, 0).await;
}

#[tokio::test]
async fn a_waiting_retry_is_not_held_unacked() {
    let rig = Rig::new().await;
    rig.worker().retry([broker_kit::secs(600)]).start(fail_for_now).await.unwrap();
    rig.put("x").await;
    rig.until_holds(&rig.name("retry.600s"), 1, 0).await;
    rig.until_settled().await;
}

async fn fail_as_told(Json(how): Json<String>) -> Handled {
    let io = || Err::<(), _>(io::Error::other("disk on fire"));
    match &*how {
        "io" => io()?,
        "anyhow io" => io().context("saving").context("reserving")?,
        "elapsed" => tokio::time::timeout(millis(1), std::future::pending()).await?,
        "hangs" => std::future::pending().await,
        "marked transient" => "x".parse::<u8>().map(drop).transient()?,
        "marked permanent" => io().permanent()?,
        "unknown" => "x".parse::<u8>().map(drop)?,
        _ => panic!("boom"),
    }
    Ok(())
}

#[tokio::test]
async fn only_transient_failures_are_retried_and_the_dlq_tells_the_reason() {
    let rig = Rig::new().await;
    rig.worker().timeout(millis(300)).start(fail_as_told).await.unwrap();
    let cases = [
        (r#""io""#, 2, "disk on fire"),
        (r#""anyhow io""#, 2, "reserving: saving: disk on fire"),
        (r#""elapsed""#, 2, "deadline has elapsed"),
        (r#""hangs""#, 2, "the handler timed out after 300ms"),
        (r#""marked transient""#, 2, "invalid digit"),
        (r#""marked permanent""#, 1, "disk on fire"),
        (r#""unknown""#, 1, "invalid digit"),
        (r#""panics""#, 1, "the handler panicked: boom"),
        ("{ not json", 1, "cannot decode the body as JSON: "),
    ];
    for (body, ..) in cases {
        rig.put(body).await;
    }
    rig.until_holds(&rig.dlq(), cases.len() as u64, 0).await;
    let dead = rig.take_all(&rig.dlq()).await;
    for (body, tries, why) in cases {
        let copy = dead.iter().find(|copy| text(copy) == body).unwrap();
        assert_eq!(failures(copy), tries, "{body}");
        assert!(reason(copy).starts_with(why), "{body}: {}", reason(copy));
    }
    rig.until_settled().await;
}

#[tokio::test]
async fn the_rule_can_be_replaced() {
    let rig = Rig::new().await;
    let rule = |failure: &Failure| match failure.find::<std::num::ParseIntError>() {
        Some(_) => FailureKind::Transient,
        None => FailureKind::Permanent,
    };
    rig.worker().classify(rule).start(fail_as_told).await.unwrap();
    for (body, tries) in [(r#""unknown""#, 2), (r#""io""#, 1)] {
        rig.put(body).await;
        assert_eq!(failures(&rig.take(&rig.dlq()).await), tries);
    }
}

#[tokio::test]
async fn a_rule_that_panics_sends_the_message_to_the_dlq() {
    let rig = Rig::new().await;
    let worker = rig.worker().classify(|_| panic!("no rule")).start(fail_for_now).await.unwrap();
    rig.put("x").await;
    assert_eq!(reason(&rig.take(&rig.dlq()).await), "the warehouse is busy");
    assert_eq!(worker.stats().consumed, 1);
}

#[tokio::test]
async fn without_a_ladder_every_failure_goes_to_the_dlq() {
    let rig = Rig::new().await;
    rig.worker().retry([]).start(fail_for_now).await.unwrap();
    rig.put("x").await;
    assert_eq!(failures(&rig.take(&rig.dlq()).await), 1);
}

#[tokio::test]
async fn without_write_permission_on_the_dlx_the_original_is_kept_until_there_is() {
    let rig = Rig::new().await;
    rig.declare_worker().await;
    let broker = rig.connect_as(Permissions { write: "^$", ..Permissions::ALL }).await;
    let worker = broker.worker(&rig.queue).attach().start(fail_for_good).await.unwrap();
    rig.fill(3).await;

    let refusals =
        || rig.rabbit.log().matches(&format!("refused for user '{}'", rig.queue)).count();
    eventually("every copy was refused", async || refusals() >= 8).await;
    still_waits(rig.until_settled()).await;
    assert!(refusals() < 100, "a hot loop");
    assert_eq!((worker.stats().parked, worker.stats().dead_lettered), (3, 0));
    rig.until_holds(&rig.queue, 0, 3).await;

    rig.rabbit.set_permissions(&rig.queue, "/", Permissions::ALL);
    rig.until_settled().await;
    assert_eq!(sorted(rig.take_bodies(&rig.dlq()).await), numbers(3));
    assert_eq!(worker.stats().consumed, 3);
}

#[tokio::test]
async fn a_copy_that_the_dlq_refuses_is_kept_and_arrives_once() {
    let rig = Rig::new().await;
    rig.declare_worker().await;
    rig.rabbit.delete_queue(&rig.dlq());
    let tiny = Queue::classic(rig.dlq()).argument("x-max-length", 1);
    rig.admin.declare_queue(&tiny.argument("x-overflow", "reject-publish")).await.unwrap();
    rig.admin.bind(&broker_kit::Binding::queue(rig.name("dlx"), rig.dlq(), "dead")).await.unwrap();
    rig.worker().attach().start(fail_for_good).await.unwrap();
    rig.fill(3).await;
    rig.until_holds(&rig.queue, 0, 2).await;

    let mut dead = Vec::new();
    for _ in 0..3 {
        dead.push(text(&rig.take(&rig.dlq()).await));
    }
    rig.until_settled().await;
    dead.extend(rig.take_bodies(&rig.dlq()).await);
    assert_eq!(sorted(dead), numbers(3));
}

#[tokio::test]
async fn a_dlq_that_cannot_be_repaired_is_reported_and_loses_nothing() {
    let rig = Rig::new().await;
    let mut events = rig.broker.events();
    rig.worker().start(fail_for_good).await.unwrap();
    rig.rabbit.delete_queue(&rig.dlq());
    rig.admin.declare_queue(&Queue::classic(rig.dlq())).await.unwrap();
    rig.put("x").await;
    event(&mut events, |event| matches!(event, Event::RecoveryFailed { .. })).await;
    rig.until_holds(&rig.queue, 0, 1).await;

    rig.rabbit.delete_queue(&rig.dlq());
    assert_eq!(text(&rig.take(&rig.dlq()).await), "x");
}
