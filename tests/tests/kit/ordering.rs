//! Workers that retry in place: ordered ones, and those on a queue without a ladder.

use broker_kit::{Message, Queue, secs};
use broker_kit_tests::{eventually, soon};

use crate::support::*;

#[tokio::test]
async fn nothing_overtakes_a_failed_message_of_an_ordered_worker() {
    let (rig, tries) = (Rig::new().await, Seen::new());
    let log = tries.clone();
    let handler = move |message: Message| async move {
        log.push(format!("{}/{}", body(&message), message.attempt()));
        match &*body(&message) {
            "0" => fail_once(message).await,
            "1" => fail_for_now(message).await,
            _ => Ok(()),
        }
    };
    rig.worker().ordered().start(handler).await.unwrap();
    rig.fill(3).await;
    assert_eq!(tries.until(5).await, ["0/1", "0/2", "1/1", "1/2", "2/1"]);
    assert_eq!(failures(&rig.take(&rig.dlq()).await), 2);
}

#[tokio::test]
async fn stopping_during_a_delay_keeps_the_order_and_does_not_wait() {
    let rig = Rig::new().await;
    let ordered = || rig.worker().ordered().retry([secs(600)]);
    let worker = ordered().start(fail_for_now).await.unwrap();
    rig.fill(4).await;
    rig.until_holds(&rig.queue, 0, 4).await;
    eventually("the first message waits", async || worker.stats().retried == 1).await;
    let report = soon(worker.stop()).await;
    assert!(report.is_clean(), "{report}");

    let seen = Seen::<String>::new();
    ordered().start(seen.handler()).await.unwrap();
    assert_eq!(seen.until(4).await, numbers(4));
}

#[tokio::test]
async fn an_exclusive_queue_retries_in_place_and_then_drops() {
    let rig = Rig::new().await;
    let worker = rig.broker.worker(Queue::exclusive(&rig.queue)).bind(rig.exchange(), "#");
    let worker = worker.retry([DELAY]).start(fail_for_now).await.unwrap();
    rig.put("x").await;
    eventually("it gives up", async || worker.stats().dead_lettered == 1).await;
    rig.until_settled().await;
    assert_eq!((worker.stats().retried, rig.rabbit.queue(&rig.dlq())), (1, None));
}
