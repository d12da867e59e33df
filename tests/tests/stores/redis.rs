//! Deduplication in Redis: its keys, leases and outages.

use broker_kit::dedup::{Dedup, RedisStore};
use broker_kit::{Broker, Error, Message, millis};
use broker_kit_tests::{RabbitMq, Redis, eventually};

use crate::support::{Rig, Seen, Switch, handled};

async fn store(redis: &Redis) -> RedisStore {
    RedisStore::connect(redis.url()).await.unwrap()
}

fn key(rig: &Rig, id: &str) -> String {
    format!("broker-kit:dedup:{}:{}:{id}", rig.queue.len(), rig.queue)
}

#[tokio::test]
async fn a_stop_leaves_every_key_done_in_the_documented_format() {
    let (rig, redis) = (Rig::new().await, Redis::shared());
    let worker = rig.worker().layer(Dedup::in_redis(store(redis).await));
    let worker = worker.start(Seen::default().handler()).await.unwrap();
    let id = "a b\r\n'\"{}";
    rig.publish([id]).await;
    handled(&worker, 1).await;
    worker.stop().await;

    assert_eq!(redis.command(&["GET", &key(&rig, id)]), "1");
    let ttl: u32 = redis.command(&["TTL", &key(&rig, id)]).parse().unwrap();
    assert!((86_300..=86_400).contains(&ttl), "{ttl}");
}

#[tokio::test]
async fn a_lease_lasts_as_long_as_its_process_and_a_crash_is_no_duplicate() {
    let (rig, redis, crashing, taking_over) =
        (Rig::new().await, Redis::shared(), Seen::default(), Seen::default());
    let dedup = Dedup::in_redis(store(redis).await.lease(millis(1500)));

    // A runtime that is dropped releases nothing, just as a process that is killed.
    let process = tokio::runtime::Runtime::new().unwrap();
    let (queue, layer, seen) = (rig.queue.clone(), dedup.clone(), crashing.clone());
    let start = process.spawn(async move {
        let broker = Broker::connect(RabbitMq::shared().url()).await.unwrap();
        let hang = move |message: Message| {
            seen.add(&message);
            std::future::pending()
        };
        broker.worker(queue).retry([]).concurrency(1).prefetch(1).layer(layer).start(hang).await
    });
    start.await.unwrap().unwrap();
    rig.publish(["same"]).await;
    crashing.reaches(1).await;

    // The twin waits for far longer than its time-out, and than one lease.
    let worker = rig.worker().timeout(millis(500)).layer(dedup);
    let worker = worker.start(taking_over.handler()).await.unwrap();
    rig.publish(["same"]).await;
    tokio::time::sleep(millis(3000)).await;
    assert_eq!((worker.stats().running, taking_over.count()), (1, 0));

    process.shutdown_background();
    handled(&worker, 2).await;
    assert_eq!((taking_over.count(), worker.stats().dead_lettered), (1, 0));
}

#[tokio::test]
async fn an_outage_pauses_the_worker_and_loses_neither_messages_nor_keys() {
    let (rig, redis) = (Rig::new().await, Redis::launch().unwrap());
    let (seen, is_out) = (Seen::default(), Switch::default());
    let (runs, out) = (seen.clone(), is_out.clone());
    let handler = move |message: Message| async move {
        runs.add(&message);
        out.turned_on().await;
        Ok(())
    };
    let worker = rig.worker().layer(Dedup::in_redis(store(&redis).await));
    let worker = worker.start(handler).await.unwrap();

    // These succeed while Redis is away.
    rig.publish(0..10).await;
    seen.reaches(10).await;
    redis.kill();
    is_out.turn_on();
    handled(&worker, 10).await;

    rig.publish(0..100).await;
    eventually("the worker is paused", async || worker.is_paused()).await;
    assert_eq!(seen.count(), 10);
    redis.start();
    handled(&worker, 110).await;
    assert_eq!((seen.count(), worker.stats().dead_lettered), (100, 0));
}

#[tokio::test]
async fn concurrent_handlers_share_commands_and_a_closed_connection_is_no_outage() {
    let (rig, redis) = (Rig::new().await, Redis::launch().unwrap());
    let worker = rig.worker().layer(Dedup::in_redis(store(&redis).await));
    let worker = worker.start(Seen::default().handler()).await.unwrap();
    rig.publish(0..2000).await;
    handled(&worker, 2000).await;
    let statistics = redis.command(&["INFO", "commandstats"]);
    let calls = statistics.split("cmdstat_eval:calls=").nth(1).unwrap().split(',').next().unwrap();
    assert!(calls.parse::<u32>().unwrap() < 1000, "{calls} calls for 4,000 steps");

    assert_ne!(redis.command(&["CLIENT", "KILL", "TYPE", "normal"]), "0");
    rig.publish(["later"]).await;
    handled(&worker, 2001).await;
    assert_eq!(worker.stats().consumed, 2001);
}

#[tokio::test]
async fn a_wrong_password_fails_at_once_and_no_password_shows() {
    let redis = Redis::shared();
    redis.command(&[
        "ACL",
        "SETUSER",
        "dedup",
        "on",
        ">right-secret",
        "~*",
        "+eval",
        "+get",
        "+set",
        "+del",
        "+pexpire",
    ]);
    let url = |password| format!("redis://dedup:{password}@{}", redis.address());

    let error = RedisStore::connect(url("wrong-secret")).await.unwrap_err();
    assert!(matches!(error, Error::Store { .. }), "{error}");
    let dedup = Dedup::in_redis(RedisStore::connect(url("right-secret")).await.unwrap());
    assert!(!format!("{error} {error:?} {dedup:?}").contains("secret"));

    let rig = Rig::new().await;
    let worker = rig.worker().layer(dedup).start(Seen::default().handler()).await.unwrap();
    rig.publish(["same", "same"]).await;
    handled(&worker, 2).await;
}

#[tokio::test]
async fn a_blocking_worker_deduplicates_too() {
    let (rig, seen) = (Rig::new().await, Seen::default());
    let (queue, noted) = (rig.queue.clone(), seen.clone());
    // A thread of its own knows of no runtime, like a plain `main`.
    let start = std::thread::spawn(move || {
        let broker = broker_kit::blocking::Broker::connect(RabbitMq::shared().url()).unwrap();
        let dedup = Dedup::in_redis(broker.wait(store(Redis::shared())));
        let handler = move |message: Message| {
            noted.add(&message);
            Ok(())
        };
        broker.worker(queue).retry([]).layer(dedup).start(handler).unwrap()
    });
    let worker = start.join().unwrap();
    rig.publish(["a", "a", "b"]).await;
    eventually("all are handled", async || worker.stats().handled == 3).await;
    assert_eq!(seen.sorted_bodies(), ["a", "b"]);
}
