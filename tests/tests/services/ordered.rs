//! No message overtakes another on an ordered worker.

use std::sync::Arc;
use std::time::Duration;

use broker_kit::middleware::CircuitBreaker;
use broker_kit::{
    BatchItem, Broker, Error, Event, Exchange, Failure, Json, Message, Packing, Queue, Worker,
    WorkerBuilder, millis, secs,
};
use broker_kit_tests::{RabbitMq, eventually, unique};
use futures_util::FutureExt;

use crate::support::*;

/// Longer than any test.
const LONG: Duration = secs(600);

/// Notes every try, and fails those that `verdict` says.
async fn trying(
    worker: WorkerBuilder,
    verdict: impl Fn(u32, &Message) -> Result<(), Failure> + Clone + Send + Sync + 'static,
) -> (Worker, Seen<u32>) {
    let tries = Seen::default();
    let noted = tries.clone();
    let handler = async move |Json(number): Json<u32>, message: Message| {
        noted.push(number);
        verdict(number, &message)
    };
    (worker.ordered().start(handler).await.unwrap(), tries)
}

fn fail_if(fails: bool) -> Result<(), Failure> {
    if fails { Err(Failure::transient("not yet")) } else { Ok(()) }
}

fn both_kinds() -> [Queue; 2] {
    [Queue::quorum(unique("ordered")), Queue::classic(unique("ordered"))]
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_happen_in_place_and_the_last_leads_to_the_dlq() {
    let name = unique("ordered");
    let worker = connect().await.worker(&name).retry([millis(20), millis(20)]);
    let (worker, tries) = trying(worker, |number, message| {
        fail_if(number == 3 || number == 1 && message.attempt() < 2)
    })
    .await;
    publish(&to_queues().await, &name, 0..6).await;
    assert_eq!(tries.includes(5).await, [0, 1, 1, 2, 3, 3, 3, 4, 5]);
    assert_eq!((worker.stats().consumed, worker.stats().retried), (9, 3));
    holds(&format!("{name}.dlq"), 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reconnect_ends_the_delay_and_lets_nothing_pass() {
    for queue in both_kinds() {
        let (broker, proxy) = connect_by_proxy().await;
        let worker = broker.worker(queue.clone()).retry([LONG]);
        let (worker, tries) =
            trying(worker, |number, message| fail_if(number == 0 && !message.redelivered())).await;
        publish(&to_queues().await, &queue.name, 0..10).await;
        eventually("it waits", async || worker.stats().retried == 1).await;
        proxy.cut_all();
        assert_eq!(tries.includes(9).await, [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_from_the_waiting_message_at_a_shutdown() {
    for queue in both_kinds() {
        let active = connect().await;
        let (worker, tries) =
            trying(active.worker(queue.clone()).retry([LONG]), |number, _| fail_if(number == 2))
                .await;
        let (_, standby) =
            noting(connect().await.worker(queue.clone()).retry([LONG]).ordered()).await;
        publish(&to_queues().await, &queue.name, 0..20).await;
        eventually("it waits", async || worker.stats().retried == 1).await;

        assert!(active.shutdown().await.is_clean());
        assert_eq!(tries.all(), [0, 1, 2]);
        assert_eq!(standby.at_least(18).await, Vec::from_iter(2..20));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_from_a_handler_that_is_cut_off() {
    let name = unique("ordered");
    let active = Broker::builder().uri(rabbitmq().url()).shutdown_timeout(secs(1));
    let active = active.connect().await.unwrap();
    let hang = |_: String| std::future::pending();
    let worker = active.worker(&name).retry([]).ordered().start(hang).await.unwrap();
    let (_, standby) = noting(connect().await.worker(&name).retry([]).ordered()).await;
    publish(&to_queues().await, &name, 0..20).await;
    eventually("it runs", async || worker.stats().running == 1).await;

    assert_eq!(active.shutdown().await.cut_off, 1);
    assert_eq!(standby.at_least(20).await, Vec::from_iter(0..20));
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_that_stop_under_load_hand_over_without_gap_or_repeat() {
    let (name, seen) = (unique("ordered"), Seen::default());
    let mut replicas = Vec::new();
    for _ in 0..4 {
        let noted = seen.clone();
        let note = async move |Json(number): Json<u32>| {
            noted.push(number);
            tokio::time::sleep(millis(1)).await;
            Ok(())
        };
        replicas.push(connect().await.worker(&name).retry([]).ordered().start(note).await.unwrap());
    }
    publish(&to_queues().await, &name, 0..400).await;
    for (index, replica) in replicas[..3].iter().enumerate() {
        seen.at_least(index * 80).await;
        assert!(replica.stop().await.is_clean());
    }
    assert_eq!(seen.includes(399).await, Vec::from_iter(0..400));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rest_of_a_pack_does_not_pass_at_a_shutdown() {
    let (broker, name) = (connect().await, unique("ordered"));
    let (worker, tries) =
        trying(broker.worker(&name).retry([LONG]), |number, _| fail_if(number == 150)).await;
    let packer = broker.publisher(Exchange::default_exchange()).packing(Packing::ordered());
    publish(&packer.await.unwrap(), &name, 0..300).await;
    eventually("it waits", async || worker.stats().retried == 1).await;
    broker.shutdown().await;
    assert_eq!(tries.all(), Vec::from_iter(0..=150));
    assert!(rabbitmq().queue(&name).unwrap().ready < 150, "nothing was packed");
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_passes_a_message_whose_copy_is_not_in_the_dlq_yet() {
    let (broker, name) = (connect().await, unique("ordered"));
    let (declaring, _) = noting(broker.worker(&name).retry([]).ordered()).await;
    declaring.stop().await;
    rabbitmq().delete_queue(&format!("{name}.dlq"));
    let (worker, tries) =
        trying(broker.worker(&name).retry([]).attach(), |number, _| fail_if(number == 0)).await;
    publish(&to_queues().await, &name, 0..3).await;
    eventually("it holds the message", async || worker.stats().parked == 1).await;
    assert_eq!(rabbitmq().queue(&name).unwrap().unacked, 3);
    assert_eq!(tries.all(), [0]);

    let _repairs_and_stands_by = noting(broker.worker(&name).retry([]).ordered()).await;
    assert_eq!(tries.includes(2).await, [0, 1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delay_beyond_the_consumer_timeout_does_not_cost_its_place() {
    let node = RabbitMq::builder().consumer_timeout(millis(200)).launch().unwrap();
    let connect = async || Broker::connect(node.url()).await.unwrap();
    let (active, queue, ladder) = (connect().await, Queue::quorum("ordered"), [secs(2)]);
    let mut events = active.events();
    let (_, tries) = trying(active.worker(queue.clone()).retry(ladder), |number, message| {
        fail_if(number == 0 && message.attempt() == 1)
    })
    .await;
    let (_, standby) = noting(connect().await.worker(queue.clone()).retry(ladder).ordered()).await;
    let publisher = active.publisher(Exchange::default_exchange()).await.unwrap();
    publish(&publisher, &queue.name, 0..3).await;

    assert_eq!(tries.includes(2).await, [0, 0, 1, 2]);
    assert!(standby.all().is_empty());
    while let Some(Some(event)) = events.recv().now_or_never() {
        assert!(!matches!(event, Event::ConsumerLost { .. }), "{event}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn order_holds_through_many_cuts_and_failures() {
    let ((broker, proxy), name) = (connect_by_proxy().await, unique("ordered"));
    let done = Seen::default();
    let (noted, proxy) = (done.clone(), Arc::new(proxy));
    let verdict = move |number, message: &Message| {
        // Cutting from inside the handler makes the failure race with the loss of its channel.
        if number % 25 == 10 && !message.redelivered() {
            tokio::task::block_in_place(|| proxy.cut_all());
        }
        fail_if(number % 5 == 0 && message.attempt() == 1)?;
        noted.push(number);
        Ok(())
    };
    trying(broker.worker(&name).retry([millis(1)]), verdict).await;
    publish(&to_queues().await, &name, 0..100).await;

    let mut next = 0;
    for number in done.includes(99).await {
        assert!(number <= next, "{number} overtook {next}");
        next = next.max(number + 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn settings_that_would_break_the_order_are_refused() {
    let broker = connect().await;
    let ordered = || broker.worker(unique("ordered")).ordered();
    let side_by_side = ordered().concurrency(2).start(async |_: String| Ok(())).await;
    assert!(matches!(side_by_side, Err(Error::Setting { setting: "concurrency", .. })));
    let batched = ordered().start_batch(10, async |_: Vec<BatchItem<String>>| Ok(())).await;
    assert!(matches!(batched, Err(Error::Setting { setting: "ordered", .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn one_bad_message_does_not_open_a_breaker_but_five_do() {
    let (name, tries) = (unique("ordered"), Seen::default());
    let noted = tries.clone();
    let handler = async move |Json(number): Json<u32>| {
        noted.push(number);
        fail_if(number != 1)
    };
    let worker = connect().await.worker(&name).ordered().retry([millis(1); 4]);
    let worker = worker.layer(CircuitBreaker::new().cool_down(LONG)).start(handler).await.unwrap();
    publish(&to_queues().await, &name, 0..10).await;

    eventually("it is paused", async || worker.is_paused()).await;
    assert_eq!(tries.all()[..6], [0, 0, 0, 0, 0, 1]);
    assert_eq!(tries.all()[25..], [5, 6]);
}
