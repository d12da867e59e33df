//! A message that kills the process that handles it.

use broker_kit::engine::{Connection, ConsumeOptions};
use broker_kit::{Broker, Event, Message, Properties, Queue, Table, Worker, WorkerBuilder, millis};
use broker_kit_tests::{eventually, soon};
use tokio::sync::Notify;

use crate::support::*;

/// Runs a service again and again, and ends it without a word whenever it meets `poison`, until
/// the DLQ holds a message and the queue none. Gives the number of crashes.
pub async fn crash_loop(
    rig: &Rig,
    poison: &'static str,
    handled: &Seen<String>,
    adjust: fn(WorkerBuilder) -> WorkerBuilder,
) -> usize {
    for crashes in 0..25 {
        let (rabbit, queue, handled) = (rig.rabbit, rig.queue.clone(), handled.clone());
        let life = move || async move {
            let crash = std::sync::Arc::new(Notify::new());
            let trigger = crash.clone();
            let handler = move |message: Message| async move {
                if body(&message) == poison {
                    // Late enough for a worker that widens to have its neighbours in hand.
                    tokio::time::sleep(millis(30)).await;
                    trigger.notify_one();
                    std::future::pending::<()>().await;
                }
                tokio::time::sleep(millis(if message.redelivered() { 0 } else { 500 })).await;
                handled.push(body(&message));
                Ok(())
            };
            let broker = Broker::connect(rabbit.url()).await.unwrap();
            let worker = adjust(broker.worker(&queue).retry([DELAY])).start(handler).await.unwrap();
            let is_done = async || {
                worker.stats().dead_lettered > 0
                    && rabbit.queue(&queue).is_some_and(|left| left.ready + left.unacked == 0)
            };
            tokio::select! {
                () = crash.notified() => true,
                () = eventually("the queue is empty", is_done) => false,
            }
        };
        // Dropping a runtime drops its sockets, and none of its tasks gets to say goodbye.
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        if !tokio::task::spawn_blocking(move || runtime().block_on(life())).await.unwrap() {
            return crashes;
        }
        let is_back = async || rig.rabbit.queue(&rig.queue).unwrap().consumers == 0;
        eventually("the broker has noticed the crash", is_back).await;
    }
    panic!("the service never stopped crashing");
}

async fn assert_poison_dies_alone(rig: &Rig, adjust: fn(WorkerBuilder) -> WorkerBuilder) {
    adjust(rig.worker()).start(succeed).await.unwrap().stop().await;
    rig.fill(30).await;
    let handled = Seen::new();
    let crashes = crash_loop(rig, "1", &handled, adjust).await;
    assert!((2..=9).contains(&crashes), "{crashes} crashes");

    let dead = rig.take_all(&rig.dlq()).await;
    assert_eq!(dead.iter().map(text).collect::<Vec<_>>(), ["1"]);
    assert!(reason(&dead[0]).contains("may crash its consumer"));
    let handled = std::collections::BTreeSet::from_iter(handled.all());
    assert_eq!(handled.len(), 29);
}

#[tokio::test]
async fn poison_reaches_the_dlq_alone_within_about_eight_crashes() {
    assert_poison_dies_alone(&Rig::new().await, |worker| worker).await;
}

#[tokio::test]
async fn poison_reaches_the_dlq_alone_under_an_ordered_worker_too() {
    assert_poison_dies_alone(&Rig::new().await, |worker| worker.ordered().prefetch(30)).await;
}

#[tokio::test]
async fn a_worker_that_starts_on_a_backlog_widens_at_once() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    rig.declare_worker().await;
    rig.fill(60).await;
    gate.guard(rig.worker()).await;
    gate.arrived.until(50).await;
}

#[tokio::test]
async fn innocent_suspects_run_alone_and_the_worker_widens_after_them() {
    let (rig, proxy) = Rig::proxied().await;
    let (gate, later) = (Gate::new(), Gate::new());
    let gates = (gate.clone(), later.clone());
    let handler = move |body: String| if body == "later" { gates.1 } else { gates.0 }.pass(body);
    let worker = rig.worker().start(handler).await.unwrap();
    rig.fill(5).await;
    for arrivals in [5, 10] {
        gate.arrived.until(arrivals).await;
        proxy.cut_all();
    }
    still_waits(gate.arrived.until(11)).await;
    gate.open();
    gate.arrived.until(15).await;
    rig.until_settled().await;

    for _ in 0..5 {
        rig.put("later").await;
    }
    later.arrived.until(5).await;
    later.open();
    assert!(soon(worker.stop()).await.is_clean());
    assert_eq!(worker.stats().dead_lettered, 0);
}

#[tokio::test]
async fn connections_that_a_living_worker_loses_are_not_taken_for_crashes() {
    let ((rig, proxy), gate) = (Rig::proxied().await, Gate::new());
    let worker = gate.guard(rig.worker()).await;
    let mut events = rig.broker.events();
    rig.put("slow").await;
    for _ in 0..8 {
        rig.until_holds(&rig.queue, 0, 1).await;
        proxy.cut_all();
        event(&mut events, |event| matches!(event, Event::ConsumerStarted { .. })).await;
    }
    gate.open();
    rig.until_settled().await;
    assert_eq!(rig.take_bodies(&rig.dlq()).await, [""; 0]);
    assert!(worker.stats().handled > 0);
}

/// Has the broker take `count` messages back, `times` times over.
async fn bounce(rig: &Rig, count: usize, times: usize) {
    let connection = Connection::connect(&rig.rabbit.url().parse().unwrap()).await.unwrap();
    for _ in 0..times {
        let channel = connection.open_channel().await.unwrap();
        let mut consumer = channel.consume(&rig.queue, &ConsumeOptions::new()).await.unwrap();
        let mut held = Vec::new();
        while held.len() < count {
            held.push(soon(consumer.recv()).await.unwrap().unwrap());
        }
        channel.close().await.unwrap();
        rig.until_holds(&rig.queue, count as u64, 0).await;
    }
}

/// Has the worker that `start` gives inherit five messages that have come back `times` times.
async fn inherit_suspects(rig: &Rig, times: usize, start: impl Future<Output = Worker>) -> Worker {
    rig.declare_worker().await;
    rig.fill(5).await;
    bounce(rig, 5, times - 1).await;
    // The replica that is about to crash holds them all, so that ours starts on an empty queue.
    let crashing = Connection::connect(&rig.rabbit.url().parse().unwrap()).await.unwrap();
    let channel = crashing.open_channel().await.unwrap();
    let _consumer = channel.consume(&rig.queue, &ConsumeOptions::new()).await.unwrap();
    rig.until_holds(&rig.queue, 0, 5).await;
    let worker = start.await;
    crashing.abort(broker_kit::engine::Error::Closed);
    worker
}

#[tokio::test]
async fn a_replica_at_full_width_blames_the_first_of_the_suspects_that_it_inherits() {
    let (rig, handled) = (Rig::new().await, Seen::<String>::new());
    inherit_suspects(&rig, 8, async { rig.worker().start(handled.handler()).await.unwrap() }).await;
    assert_eq!(handled.until(4).await.len(), 4);
    rig.until_settled().await;
    assert_eq!(rig.take_all(&rig.dlq()).await.len(), 1);
}

#[tokio::test]
async fn a_worker_that_starts_on_suspects_blames_only_the_first() {
    let (rig, handled) = (Rig::new().await, Seen::<String>::new());
    rig.declare_worker().await;
    rig.fill(5).await;
    bounce(&rig, 5, 8).await;
    let worker = rig.worker().start(handled.handler()).await.unwrap();
    rig.until_settled().await;
    assert_eq!((handled.all().len(), worker.stats().dead_lettered), (4, 1));
}

#[tokio::test]
async fn a_clean_stop_does_not_bring_waiting_suspects_nearer_to_the_dlq() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let worker = inherit_suspects(&rig, 7, gate.guard(rig.worker())).await;
    gate.arrived.until(1).await;
    assert!(rig.stop_at_gate(&worker, &gate, 4).await.is_clean());

    let handled = Seen::<String>::new();
    let next = rig.worker().start(handled.handler()).await.unwrap();
    rig.until_settled().await;
    assert_eq!((handled.all().len(), next.stats().dead_lettered), (4, 0));
}

#[tokio::test]
async fn a_rolling_restart_makes_no_suspects_of_the_messages_that_it_passes_along() {
    let rig = Rig::new().await;
    rig.declare_worker().await;
    rig.fill(12).await;
    for left in [12, 11] {
        let gate = Gate::new();
        let worker = gate.guard(rig.worker().concurrency(1).prefetch(20)).await;
        gate.arrived.until(1).await;
        rig.until_holds(&rig.queue, 0, left).await;
        assert!(rig.stop_at_gate(&worker, &gate, left - 1).await.is_clean());
    }

    // Suspects would reach the gate one at a time.
    let gate = Gate::new();
    gate.guard(rig.worker()).await;
    assert_eq!(gate.arrived.until(10).await.len(), 10);
}

#[tokio::test]
async fn a_stop_releases_what_a_full_queue_would_not_take_back_as_copies() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let queue = Queue::quorum(&rig.queue).max_length(5);
    let worker = || rig.broker.worker(queue.clone()).bind(rig.exchange(), "#").retry([]);
    worker().start(succeed).await.unwrap().stop().await;
    rig.fill(4).await;
    bounce(&rig, 4, 1).await;
    let worker = gate.guard(worker().concurrency(1).prefetch(4)).await;
    rig.until_holds(&rig.queue, 0, 4).await;
    let (publisher, mut waiting) = (rig.publisher().await, 0);
    while publisher.publish("key", "more").await.is_ok() {
        waiting += 1;
    }

    assert!(rig.stop_at_gate(&worker, &gate, waiting + 3).await.is_clean());
}

#[tokio::test]
async fn a_stop_leaves_waiting_messages_their_expiration_and_user_id() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    rig.declare_worker().await;
    let expiring = Properties { expiration: Some("600000".into()), ..Properties::default() };
    let signed = Properties { user_id: Some("guest".into()), ..Properties::default() };
    for properties in [Properties::default(), expiring, signed] {
        rig.put_with(properties, "x").await;
    }
    bounce(&rig, 3, 1).await;
    let worker = gate.guard(rig.worker().concurrency(1)).await;
    rig.until_holds(&rig.queue, 0, 3).await;
    rig.stop_at_gate(&worker, &gate, 2).await;

    let left = rig.take_all(&rig.queue).await;
    assert!(left.iter().any(|message| message.properties().expiration == expiring.expiration));
    assert!(left.iter().any(|message| message.properties().user_id == signed.user_id));
}

#[tokio::test]
async fn a_producers_delivery_count_is_not_believed_on_a_classic_queue() {
    let rig = Rig::new().await;
    let worker = || rig.broker.worker(Queue::classic(&rig.queue)).bind(rig.exchange(), "#");
    worker().start(succeed).await.unwrap().stop().await;
    rig.put_with(with_headers(&Table::new().with("x-delivery-count", 50)), "stale").await;
    bounce(&rig, 1, 1).await;

    let handled = Seen::<String>::new();
    worker().start(handled.handler()).await.unwrap();
    assert_eq!(handled.until(1).await, ["stale"]);
}
