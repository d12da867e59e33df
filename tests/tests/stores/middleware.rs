//! Middleware from a function, the time-out and the rate limit.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use broker_kit::middleware::{CircuitBreaker, Next, RateLimit, Timeout, from_fn};
use broker_kit::{Error, Failure, FailureKind, Message, millis, secs};

use crate::support::{Rig, Seen, dead_lettered, handled};

#[tokio::test]
async fn the_first_layer_is_outermost_and_may_refuse_a_message() {
    let (rig, seen) = (Rig::new().await, Seen::default());
    let steps = Arc::new(Mutex::new(Vec::new()));
    let layer = |name: &'static str| {
        let steps = steps.clone();
        from_fn(move |message: Message, next: Next| async move {
            steps.lock().unwrap().push(format!("{name} in"));
            if message.body() == "refused" {
                return Err(Failure::permanent("refused"));
            }
            let result = next.run(message).await;
            steps.lock().unwrap().push(format!("{name} out"));
            result
        })
    };
    let worker = rig.worker().concurrency(1).layer(layer("a")).layer(layer("b"));
    let worker = worker.start(seen.handler()).await.unwrap();

    rig.publish(["taken", "refused"]).await;
    dead_lettered(&worker, 1).await;
    assert_eq!(*steps.lock().unwrap(), ["a in", "b in", "b out", "a out", "a in"]);
    assert_eq!(seen.bodies(), ["taken"]);
}

#[tokio::test]
async fn a_time_out_is_a_transient_failure_that_outer_layers_see() {
    let rig = Rig::new().await;
    let (sender, mut failures) = tokio::sync::mpsc::unbounded_channel();
    let watch = from_fn(move |message, next: Next| async move {
        next.run(message).await.inspect_err(|failure| {
            sender.send((failure.kind(), failure.to_string())).unwrap();
        })
    });
    let worker = rig.worker().layer(watch).layer(Timeout::new(millis(20)));
    let worker = worker.start(|_: Message| std::future::pending()).await.unwrap();

    rig.publish(["slow"]).await;
    dead_lettered(&worker, 1).await;
    let (kind, text) = failures.recv().await.unwrap();
    assert_eq!(kind, FailureKind::Transient);
    assert!(text.contains("timed out after 20ms"), "{text}");
}

#[tokio::test]
async fn workers_share_a_rate_and_waiting_for_it_is_no_time_out() {
    let (rigs, limit) = ([Rig::new().await, Rig::new().await], RateLimit::per_second(40));
    let mut workers = Vec::new();
    for rig in &rigs {
        let worker = rig.worker().timeout(millis(100)).layer(limit.clone());
        workers.push(worker.start(Seen::default().handler()).await.unwrap());
    }

    let began = Instant::now();
    for rig in &rigs {
        rig.publish(0..20).await;
    }
    for worker in &workers {
        handled(worker, 20).await;
    }
    assert!(began.elapsed() >= millis(39 * 25 - 10), "{:?}", began.elapsed());
}

#[tokio::test]
async fn a_handler_still_times_out_after_waiting_for_its_turn() {
    let rig = Rig::new().await;
    let worker = rig.worker().timeout(millis(50)).layer(RateLimit::per_second(5));
    let worker = worker.start(|_: Message| std::future::pending()).await.unwrap();
    rig.publish(0..3).await;
    dead_lettered(&worker, 3).await;
}

#[tokio::test]
async fn messages_that_wait_for_a_turn_go_back_at_a_stop() {
    let (rig, seen) = (Rig::new().await, Seen::default());
    let worker = rig.worker().layer(RateLimit::new(1, secs(3600)));
    let worker = worker.start(seen.handler()).await.unwrap();
    rig.publish(0..10).await;
    broker_kit_tests::eventually("all are taken", async || worker.stats().consumed == 10).await;

    let report = worker.stop().await;
    assert!(report.is_clean(), "{report}");
    assert_eq!((seen.count(), worker.stats().dead_lettered, rig.counts().ready), (1, 0, 9));
}

#[tokio::test]
async fn a_setting_of_zero_fails_the_start_by_name() {
    let (rig, seen) = (Rig::new().await, Seen::default());
    let breaker = CircuitBreaker::new;
    let results = [
        ("rate", rig.worker().layer(RateLimit::per_second(0)).start(seen.handler()).await),
        ("timeout", rig.worker().layer(Timeout::new(secs(0))).start(seen.handler()).await),
        ("threshold", rig.worker().layer(breaker().threshold(0)).start(seen.handler()).await),
        ("cool_down", rig.worker().layer(breaker().cool_down(secs(0))).start(seen.handler()).await),
    ];
    for (name, result) in results {
        assert!(matches!(result, Err(Error::Setting { setting, .. }) if setting == name), "{name}");
    }
}
