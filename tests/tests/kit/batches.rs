//! Handlers that take many messages at once.

use broker_kit::{BatchItem, Failure, Json, Queue, Worker, WorkerBuilder, millis};
use broker_kit_tests::eventually;

use crate::support::*;

type Batch = Vec<BatchItem<Json<u32>>>;

/// Starts a worker for batches of up to ten, which notes each of them.
async fn start(worker: WorkerBuilder, handle: fn(&Batch) -> Handled) -> (Worker, Seen<Vec<u32>>) {
    let seen = Seen::new();
    let log = seen.clone();
    let handler = move |batch: Batch| async move {
        log.push(batch.iter().map(|item| item.value.0).collect());
        handle(&batch)
    };
    (worker.start_batch(10, handler).await.unwrap(), seen)
}

async fn until_handled(worker: &Worker, count: u64) {
    eventually("they are handled", async || worker.stats().handled == count).await;
}

#[tokio::test]
async fn a_batch_takes_what_waits_up_to_its_size_packed_or_not() {
    let (rig, gate, seen) = (Rig::new().await, Gate::new(), Seen::new());
    let (waiting, log) = (gate.clone(), seen.clone());
    let handler = move |batch: Vec<BatchItem<String>>| {
        log.push(batch.into_iter().map(|item| item.value).collect::<Vec<_>>());
        waiting.pass(String::new())
    };
    let worker = rig.worker().concurrency(1).start_batch(10, handler).await.unwrap();
    rig.put("lone").await;
    assert_eq!(seen.until(1).await, [["lone"]]);

    rig.fill(15).await;
    rig.put_batch(&numbers(15)).await;
    rig.until_holds(&rig.queue, 0, 17).await;
    still_waits(seen.until(2)).await;
    gate.open();
    until_handled(&worker, 31).await;
    assert_eq!(seen.all()[1..], [numbers(15), numbers(15)].concat().chunks(10).collect::<Vec<_>>());
    rig.until_settled().await;
}

#[tokio::test]
async fn each_message_of_a_batch_is_settled_on_its_own() {
    let rig = Rig::new().await;
    let (worker, seen) = start(rig.worker(), |batch| {
        for item in batch {
            match (item.value.0, item.attempt()) {
                (1, 1) => item.fail(Failure::transient("busy")),
                (2, _) => item.fail("no such article"),
                _ => {}
            }
        }
        Ok(())
    })
    .await;
    rig.put_batch(&["0", "1", "2", "not json", "4"]).await;
    until_handled(&worker, 3).await;
    rig.until_settled().await;
    assert_eq!(seen.all(), [vec![0, 1, 2, 4], vec![1]]);
    assert_eq!(sorted(rig.take_bodies(&rig.dlq()).await), ["2", "not json"]);
}

#[tokio::test]
async fn a_transient_error_retries_the_whole_batch() {
    let rig = Rig::new().await;
    let (worker, _) = start(rig.worker(), |batch| match batch[0].attempt() {
        1 => Err(std::io::Error::other("the database is away"))?,
        _ => Ok(()),
    })
    .await;
    rig.put_batch(&numbers(10)).await;
    until_handled(&worker, 10).await;
    rig.until_settled().await;
    assert_eq!((worker.stats().retried, worker.stats().dead_lettered), (10, 0));
}

#[tokio::test]
async fn after_a_permanent_error_or_a_panic_only_the_message_at_fault_is_dead_lettered() {
    let rig = Rig::new().await;
    let (worker, _) = start(rig.worker(), |batch| {
        assert!(batch.iter().all(|item| item.value.0 != 7), "seven");
        if batch.iter().any(|item| item.value.0 == 2) { Err("two")? } else { Ok(()) }
    })
    .await;
    rig.put_batch(&numbers(10)).await;
    until_handled(&worker, 8).await;
    rig.until_settled().await;
    let dead = rig.take_all(&rig.dlq()).await;
    let dead = sorted(dead.iter().map(|copy| format!("{} {}", text(copy), reason(copy))).collect());
    assert_eq!(dead, ["2 two", "7 the handler panicked: seven"]);
}

#[tokio::test]
async fn a_batch_that_is_retried_in_place_waits_out_its_delay_once() {
    let rig = Rig::new().await;
    let exclusive = rig.broker.worker(Queue::exclusive(&rig.queue)).bind(rig.exchange(), "#");
    let (worker, seen) = start(exclusive.retry([millis(500)]), |batch| match batch[0].attempt() {
        1 => Err(Failure::transient("busy")),
        _ => Ok(()),
    })
    .await;
    ends_after(millis(500), async {
        rig.put_batch(&numbers(10)).await;
        until_handled(&worker, 10).await;
    })
    .await;
    assert_eq!(seen.all().len(), 2);
}

#[tokio::test]
async fn a_failed_publish_fails_only_the_message_that_it_was_made_for() {
    let rig = Rig::new().await;
    let output = rig.name("output");
    rig.admin.declare_queue(&Queue::classic(&output)).await.unwrap();
    let handler = move |batch: Batch| async move {
        for item in &batch {
            drop(item.send("", if item.value.0 == 1 { "astray" } else { &output }, "x").await?);
        }
        Ok(())
    };
    rig.worker().start_batch(10, handler).await.unwrap();
    rig.put_batch(&numbers(3)).await;
    rig.until_settled().await;
    assert_eq!(rig.take_bodies(&rig.dlq()).await, ["1"]);
    rig.until_holds(&rig.name("output"), 2, 0).await;
}
