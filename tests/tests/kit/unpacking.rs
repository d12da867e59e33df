//! A worker that is delivered packs.

use broker_kit::{Message, Table, Unpacker, secs};
use broker_kit_tests::{eventually, soon};

use crate::poison::crash_loop;
use crate::support::*;

#[tokio::test]
async fn the_items_of_a_spring_batch_are_ordinary_messages_with_ids_of_their_own() {
    let (rig, seen) = (Rig::new().await, Seen::<Message>::new());
    let worker = rig.worker().concurrency(1).start(seen.handler()).await.unwrap();
    rig.put_batch(&["a", "", "c"]).await;
    let describe = |item: &Message| {
        assert_eq!(item.properties().headers, Some(Table::new().with("tenant", "acme").view()));
        format!("{} {} {}", item.id().unwrap(), item.routing_key(), body(item))
    };
    let items: Vec<_> = seen.until(3).await.iter().map(describe).collect();
    assert_eq!(items, ["batch:0 key a", "batch:1 key ", "batch:2 key c"]);
    rig.until_settled().await;
    assert_eq!(worker.stats().handled, 3);
}

#[tokio::test]
async fn one_failing_item_is_retried_or_dead_lettered_alone() {
    let (rig, tries) = (Rig::new().await, Seen::new());
    let log = tries.clone();
    let handler = move |message: Message| async move {
        log.push(format!("{} {}", message.id().unwrap(), message.attempt()));
        match &*body(&message) {
            "flaky" => fail_once(message).await,
            "bad" => fail_for_good(message).await,
            _ => Ok(()),
        }
    };
    rig.worker().start(handler).await.unwrap();
    rig.put_batch(&["fine", "flaky", "bad", "fine"]).await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!((&*text(&dead), dead.properties().message_id), ("bad", Some("batch:2".into())));
    assert!(!Unpacker::is_pack(&dead));
    tries.until(5).await;
    rig.until_settled().await;
    assert_eq!(
        sorted(tries.all()),
        ["batch:0 1", "batch:1 1", "batch:1 2", "batch:2 1", "batch:3 1"]
    );
}

#[tokio::test]
async fn a_pack_is_acked_only_when_every_item_is_safe() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let slow = gate.clone();
    let handler =
        move |body: String| async move { if body == "0" { slow.pass(body).await } else { Ok(()) } };
    let worker = rig.worker().start(handler).await.unwrap();
    rig.put_batch(&numbers(10)).await;
    eventually("the others are handled", async || worker.stats().handled == 9).await;
    still_waits(rig.until_settled()).await;
    gate.open();
    rig.until_settled().await;
}

#[tokio::test]
async fn concurrency_counts_items_and_prefetch_counts_packs() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    gate.guard(rig.worker().concurrency(7).prefetch(2)).await;
    for _ in 0..3 {
        rig.put_batch(&numbers(20)).await;
    }
    rig.until_holds(&rig.queue, 1, 2).await;
    gate.arrived.until(7).await;
    still_waits(gate.arrived.until(8)).await;
    gate.open();
    gate.arrived.until(60).await;
}

#[tokio::test]
async fn a_malformed_pack_goes_whole_to_the_dlq_with_the_reason() {
    let rig = Rig::new().await;
    let worker = rig.worker().start(succeed).await.unwrap();
    let pack = || Table::new().with("springBatchFormat", "lengthHeader4");
    let cases: [(Table, &[u8], _); 4] = [
        (pack(), b"\0\0\0\x01a\0\0\0\x09b", "runs past the end"),
        (pack().with("amqp_batchSize", 2), b"\0\0\0\x01a", "amqp_batchSize"),
        (pack().with("x-broker-kit-items", &b"\x63"[..]), b"\0\0\0\x01a", "unknown version"),
        (pack().with("springBatchFormat", "other"), b"\0\0\0\x01a", "not lengthHeader4"),
    ];
    for (headers, body, why) in cases {
        rig.put_with(with_headers(&headers), body).await;
        let dead = rig.take(&rig.dlq()).await;
        assert!(reason(&dead).starts_with("malformed pack") && reason(&dead).contains(why));
        assert_eq!(dead.body(), body);
        for (key, value) in headers.view().iter().flatten() {
            assert_eq!(dead.properties().headers.unwrap().get(key), Some(value));
        }
    }
    rig.until_settled().await;
    assert_eq!(worker.stats().consumed, 0);
}

#[tokio::test]
async fn a_pack_that_keeps_coming_back_is_split_and_its_poison_dies_alone() {
    let (rig, handled) = (Rig::new().await, Seen::new());
    rig.declare_worker().await;
    rig.put_batch(&numbers(10)).await;
    let crashes = crash_loop(&rig, "3", &handled, |worker| worker).await;
    assert!((3..=11).contains(&crashes), "{crashes} crashes");

    let dead = rig.take_all(&rig.dlq()).await;
    assert_eq!(dead.iter().map(text).collect::<Vec<_>>(), ["3"]);
    assert_eq!(dead[0].properties().message_id, Some("batch:3".into()));
    assert_eq!(recorded(&dead[0], "routing-key"), Some("key".into()));
    assert_eq!(std::collections::BTreeSet::from_iter(handled.all()).len(), 9);
}

#[tokio::test]
async fn shutdown_finishes_a_begun_pack_and_gives_back_the_others_whole() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    gate.guard(rig.worker().concurrency(2)).await;
    for _ in 0..3 {
        rig.put_batch(&numbers(10)).await;
    }
    rig.until_holds(&rig.queue, 0, 3).await;
    gate.arrived.until(2).await;
    still_waits(rig.broker.shutdown()).await;
    gate.open();
    let report = soon(rig.broker.shutdown()).await;
    assert_eq!((report.finished, report.released, report.is_clean()), (10, 2, true));
    rig.until_holds(&rig.queue, 2, 0).await;
}

#[tokio::test]
async fn a_rolling_restart_does_not_get_waiting_packs_split() {
    let rig = Rig::new().await;
    rig.declare_worker().await;
    for _ in 0..4 {
        rig.put_batch(&numbers(10)).await;
    }
    for left in [4, 3] {
        let gate = Gate::new();
        let worker = gate.guard(rig.worker().concurrency(1).prefetch(10)).await;
        gate.arrived.until(1).await;
        rig.until_holds(&rig.queue, 0, left).await;
        assert!(rig.stop_at_gate(&worker, &gate, left - 1).await.is_clean());
    }

    let gate = Gate::new();
    gate.guard(rig.worker()).await;
    let items = gate.arrived.until(20).await;
    assert_eq!(sorted(items), sorted([numbers(10), numbers(10)].concat()));
    rig.until_holds(&rig.queue, 0, 2).await;
}

#[tokio::test]
async fn the_rest_of_a_pack_does_not_overtake_a_failed_item_when_an_ordered_worker_stops() {
    let rig = Rig::new().await;
    let worker = rig.worker().ordered().retry([secs(600)]).start(fail_for_now).await.unwrap();
    rig.put_batch(&numbers(5)).await;
    eventually("the first item waits", async || worker.stats().retried == 1).await;
    assert!(soon(worker.stop()).await.is_clean());
    assert_eq!(worker.stats().consumed, 1);
    rig.until_holds(&rig.queue, 1, 0).await;
}

#[tokio::test]
async fn a_failed_item_keeps_its_pack_unacked_under_an_alarm() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    rig.declare_worker().await;
    for _ in 0..10 {
        rig.put_batch(&["1", "x", "2"]).await;
    }
    solo.raise_alarm();
    let handler = |body: String| async move { Ok(body.parse::<u8>().map(drop)?) };
    let worker = rig.worker().prefetch(2).start(handler).await.unwrap();
    eventually("the healthy items are handled", async || worker.stats().handled == 20).await;
    rig.until_holds(&rig.queue, 0, 10).await;
    solo.clear_alarm();
    rig.until_settled().await;
    assert_eq!(rig.take_bodies(&rig.dlq()).await, ["x"; 10]);
}

#[tokio::test]
async fn failing_items_do_not_pile_up_past_the_cap_under_an_alarm() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    let mut events = rig.broker.events();
    rig.declare_worker().await;
    rig.put_batch(&numbers(500)).await;
    solo.raise_alarm();
    let worker = rig.worker().concurrency(2).max_parked_bytes(50_000);
    let worker = worker.start(fail_for_good).await.unwrap();
    event(&mut events, |event| matches!(event, broker_kit::Event::WorkerStalled { .. })).await;
    still_waits(eventually("more is parked", async || worker.stats().parked > 50)).await;

    solo.clear_alarm();
    rig.until_settled().await;
    rig.until_holds(&rig.dlq(), 500, 0).await;
}
