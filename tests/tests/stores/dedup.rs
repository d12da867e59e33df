//! What deduplication promises, in memory and in Redis alike.

use broker_kit::dedup::{Dedup, RedisStore};
use broker_kit::{Context, Exchange, Failure, Message, Outgoing, millis};
use broker_kit_tests::{Redis, eventually, unique};

use crate::support::{Rig, Seen, Switch, dead_lettered, handled};

macro_rules! with_each_store {
    ($($test:ident,)*) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn in_memory() {
                $test(Rig::new().await, Dedup::in_memory(10_000)).await;
            }

            #[tokio::test]
            async fn in_redis() {
                let store = RedisStore::connect(Redis::shared().url()).await.unwrap();
                $test(Rig::new().await, Dedup::in_redis(store)).await;
            }
        }
    )*};
}

with_each_store! {
    replicas_run_each_id_once,
    a_duplicate_waits_for_its_twin_and_runs_if_that_fails,
    a_retry_and_a_replay_are_no_duplicates,
    a_failed_publish_leaves_the_key_open,
    keys_are_scoped_to_the_queue,
    a_key_function_decides_and_blank_keys_are_none,
    a_key_is_forgotten_after_its_ttl,
}

async fn replicas_run_each_id_once(rig: Rig, dedup: Dedup) {
    let seen = Seen::default();
    let mut workers = Vec::new();
    for _ in 0..2 {
        workers.push(rig.worker().layer(dedup.clone()).start(seen.handler()).await.unwrap());
    }
    rig.publish((0..1500).map(|index| index / 3)).await;

    let total = |count: fn(broker_kit::WorkerStats) -> u64| {
        workers.iter().map(|worker| count(worker.stats())).sum::<u64>()
    };
    eventually("all are acked", async || total(|stats| stats.handled) == 1500).await;
    assert_eq!((seen.count(), total(|stats| stats.duplicates)), (500, 1000));
}

async fn a_duplicate_waits_for_its_twin_and_runs_if_that_fails(rig: Rig, dedup: Dedup) {
    let (seen, may_end) = (Seen::default(), Switch::default());
    let (runs, end) = (seen.clone(), may_end.clone());
    let handler = move |message: Message| async move {
        let run = runs.add(&message);
        end.turned_on().await;
        assert!(run > 1, "the first run panics");
        Ok(())
    };
    let worker = rig.worker().layer(dedup).start(handler).await.unwrap();

    rig.publish(["same"; 3]).await;
    eventually("all are taken", async || worker.stats().running == 3).await;
    seen.reaches(1).await;
    assert_eq!((seen.count(), worker.stats().handled), (1, 0));
    may_end.turn_on();
    handled(&worker, 2).await;
    assert_eq!((seen.count(), worker.stats().duplicates), (2, 1));
}

async fn a_retry_and_a_replay_are_no_duplicates(rig: Rig, dedup: Dedup) {
    let seen = Seen::default();
    let runs = seen.clone();
    let handler = move |message: Message| async move {
        if runs.add(&message) < 3 { Err(Failure::transient("not yet")) } else { Ok(()) }
    };
    let worker = rig.worker().retry([millis(10)]).layer(dedup).start(handler).await.unwrap();

    rig.publish(["same"]).await;
    dead_lettered(&worker, 1).await;
    rig.publish(["same", "same"]).await;
    handled(&worker, 2).await;
    assert_eq!((seen.count(), worker.stats().duplicates), (3, 1));
}

async fn a_failed_publish_leaves_the_key_open(rig: Rig, dedup: Dedup) {
    let handler = |context: Context| async move {
        drop(context.send("", &unique("nowhere"), "lost").await?);
        Ok(())
    };
    let worker = rig.worker().layer(dedup).start(handler).await.unwrap();
    rig.publish(["same", "same"]).await;
    dead_lettered(&worker, 2).await;
}

async fn keys_are_scoped_to_the_queue(rig: Rig, dedup: Dedup) {
    let (seen, exchange) = (Seen::default(), Exchange::fanout(&rig.queue));
    let named = |name| rig.broker.worker(unique(name)).retry([]).bind(exchange.clone(), "");
    let nameless = || rig.broker.subscribe(exchange.clone(), "");
    for worker in [named("first"), named("second"), nameless(), nameless()] {
        worker.layer(dedup.clone()).start(seen.handler()).await.unwrap();
    }
    rig.broker.publisher(exchange).await.unwrap().publish("", "to all").await.unwrap();
    seen.reaches(4).await;
}

async fn a_key_function_decides_and_blank_keys_are_none(rig: Rig, dedup: Dedup) {
    let seen = Seen::default();
    let dedup = dedup.key(|message| Some(message.header("order")?.as_bytes()?.to_vec()));
    let worker = rig.worker().layer(dedup).start(seen.handler()).await.unwrap();

    let too_long = "k".repeat(1025);
    for key in ["7", "7", "", "", " ", " ", &too_long] {
        rig.publisher.publish(&rig.queue, Outgoing::new(key).header("order", key)).await.unwrap();
    }
    rig.publish(["none", "none"]).await;
    handled(&worker, 8).await;
    dead_lettered(&worker, 1).await;
    assert_eq!(seen.sorted_bodies(), ["", "", " ", " ", "7", "none", "none"]);
}

async fn a_key_is_forgotten_after_its_ttl(rig: Rig, dedup: Dedup) {
    let seen = Seen::default();
    rig.worker().layer(dedup.ttl(millis(200))).start(seen.handler()).await.unwrap();
    let began = std::time::Instant::now();
    eventually("it runs again", async || {
        rig.publish(["same"]).await;
        seen.count() >= 2
    })
    .await;
    assert!(began.elapsed() >= millis(200));
}
