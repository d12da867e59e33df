//! Readiness and liveness.

use std::sync::{Arc, Barrier};

use broker_kit::middleware::RateLimit;
use broker_kit::{Message, Problem, Role, millis, secs};
use broker_kit_tests::{eventually, wait_until};

use crate::support::*;

#[tokio::test]
async fn an_absent_broker_makes_a_service_unready_and_leaves_it_live() {
    let (rig, proxy) = Rig::proxied_with(|builder| builder.liveness_timeout(secs(2))).await;
    rig.worker().start(succeed).await.unwrap();
    let _publisher = rig.publisher().await;
    assert!(rig.broker.health().is_ready());

    begin_outage(&proxy);
    let expected = [
        Problem::Disconnected(Role::Consume),
        Problem::Disconnected(Role::Publish),
        Problem::ConsumerMissing(rig.queue.clone()),
    ];
    eventually("all is missed", async || rig.broker.health().problems() == expected).await;
    tokio::time::sleep(millis(2200)).await;
    let health = rig.broker.health();
    assert!(health.is_live() && !health.is_ready());
    proxy.accept();
    rig.until_ready().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_handler_that_blocks_past_its_time_out_is_not_live_until_it_returns() {
    let rig = Rig::with(|builder| builder.liveness_timeout(millis(200))).await;
    let release = Arc::new(Barrier::new(2));
    let wedge = release.clone();
    let handler = move |_: Message| async move {
        tokio::task::block_in_place(|| wedge.wait());
        Ok(())
    };
    rig.worker().timeout(millis(100)).start(handler).await.unwrap();
    rig.put("x").await;

    let stuck = [Problem::WorkerStuck(rig.queue.clone())];
    eventually("it is noticed", async || rig.broker.health().problems() == stuck).await;
    let was_live = rig.broker.health().is_live();
    release.wait();
    assert!(!was_live);
    rig.until_ready().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_wait_in_middleware_does_not_count_against_a_handler_that_blocks() {
    let rig = Rig::with(|builder| builder.liveness_timeout(millis(200))).await;
    let (broker, blocked) = (rig.broker.clone(), Seen::new());
    let note = blocked.clone();
    // The second begins shortly before the time-out would have passed.
    let worker = rig.worker().timeout(secs(3)).layer(RateLimit::new(1, millis(2800)));
    let handler = move |body: String| async move {
        let began = std::time::Instant::now();
        let is_stuck = |problem: &Problem| matches!(problem, Problem::WorkerStuck(_));
        if body == "1" {
            let is_noticed = || broker.health().problems().iter().any(is_stuck);
            tokio::task::block_in_place(|| wait_until("it is noticed", is_noticed));
            note.push(began.elapsed());
        }
        Ok(())
    };
    worker.start(handler).await.unwrap();
    rig.put("0").await;
    rig.put("1").await;
    let noticed_after = blocked.until(1).await[0];
    assert!(noticed_after > secs(2), "{noticed_after:?}");
}

#[tokio::test]
async fn a_wedged_runtime_is_not_live_until_it_turns_again() {
    let rig = Rig::with(|builder| builder.liveness_timeout(millis(200))).await;
    // This wait blocks the runtime's one thread.
    wait_until("it is noticed", || !rig.broker.health().is_live());
    assert_eq!(rig.broker.health().problems(), [Problem::RuntimeStuck]);
    rig.until_ready().await;
}

#[tokio::test]
async fn a_slow_handler_and_a_long_wait_in_place_are_not_stuck() {
    let (rig, gate) =
        (Rig::with(|builder| builder.liveness_timeout(millis(100))).await, Gate::new());
    gate.guard(rig.worker()).await;
    let ordered = rig.broker.worker(rig.name("ordered")).bind(rig.exchange(), "#").ordered();
    let ordered = ordered.timeout(millis(50)).retry([secs(600)]).start(fail_for_now).await.unwrap();
    rig.put("x").await;
    gate.arrived.until(1).await;
    eventually("it waits in place", async || ordered.stats().retried == 1).await;

    tokio::time::sleep(millis(300)).await;
    let is_stuck = |problem: &Problem| matches!(problem, Problem::WorkerStuck(_));
    assert!(!rig.broker.health().problems().iter().any(is_stuck));
}
