//! The circuit breaker. These workers have no ladder, so each failure that counts is in the DLQ.

use broker_kit::middleware::CircuitBreaker;
use broker_kit::{
    Context, Exchange, Failure, Handler, Message, Outgoing, Overflow, Packing, Queue, Topology,
    Worker, millis, secs,
};
use broker_kit_tests::eventually;

use crate::support::{Rig, Seen, Switch, dead_lettered, handled};

#[derive(Clone, Default)]
struct Downstream {
    is_up: Switch,
    failed: Seen,
    served: Seen,
}

impl Downstream {
    fn handler(&self) -> impl Handler<(Message,)> {
        let downstream = self.clone();
        move |message: Message| async move {
            if downstream.is_up.is_on() && message.body() != "bad" {
                downstream.served.add(&message);
                return Ok(());
            }
            downstream.failed.add(&message);
            Err(Failure::transient("the downstream is out"))
        }
    }
}

fn breaker() -> CircuitBreaker {
    CircuitBreaker::new().threshold(1).cool_down(millis(20))
}

async fn paused(worker: &Worker) {
    eventually("the worker is paused", async || worker.is_paused()).await;
}

#[tokio::test]
async fn an_outage_costs_no_ladder_step_and_no_redelivery() {
    let (rig, downstream) = (Rig::new().await, Downstream::default());
    let mut events = rig.broker.events();
    // Opening can cost a message one redelivery, in a rare race. Waiting must cost none.
    let queue = Queue::quorum(&rig.queue).argument("x-delivery-limit", 1);
    let worker = rig.broker.worker(queue).retry([]).layer(breaker().threshold(3));
    let worker = worker.start(downstream.handler()).await.unwrap();

    rig.publish(0..12).await;
    downstream.failed.reaches(40).await;
    assert!(worker.is_paused());
    downstream.is_up.turn_on();
    handled(&worker, 10).await;

    // The two failures before the one that opened it are ordinary ones.
    assert_eq!((worker.stats().dead_lettered, worker.is_paused()), (2, false));
    for message in downstream.served.messages() {
        assert_eq!((message.attempt(), message.redelivered()), (1, false));
        assert_eq!(message.routing_key(), rig.queue.as_str());
    }
    for expected in ["is paused", "is no longer paused"] {
        let is_next = async || events.recv().await.unwrap().to_string().contains(expected);
        eventually(expected, is_next).await;
    }
}

#[tokio::test]
async fn an_open_circuit_holds_no_consumer_and_no_delivery() {
    let (rig, downstream) = (Rig::new().await, Downstream::default());
    let worker = rig.worker().layer(breaker().cool_down(secs(3600)));
    let worker = worker.start(downstream.handler()).await.unwrap();

    rig.publish(0..300).await;
    paused(&worker).await;
    eventually("all is back in the queue", async || {
        let counts = rig.counts();
        (counts.ready, counts.unacked, counts.consumers) == (300, 0, 0)
    })
    .await;
    assert_eq!(downstream.failed.count(), 1);
    assert!(rig.broker.health().is_ready());
    assert!(rig.broker.shutdown().await.is_clean());
}

#[tokio::test]
async fn handlers_that_hang_open_it_and_one_probes_at_a_time() {
    let (rig, is_up, seen) = (Rig::new().await, Switch::default(), Seen::default());
    let (answers, calls) = (is_up.clone(), seen.clone());
    let worker = rig.worker().concurrency(5).timeout(millis(100)).layer(breaker());
    let handler = move |message: Message| async move {
        calls.add(&message);
        answers.turned_on().await;
        Ok(())
    };
    let worker = worker.start(handler).await.unwrap();

    rig.publish(0..20).await;
    seen.reaches(7).await;
    eventually("more have probed", async || {
        assert!(worker.stats().running <= 1);
        seen.count() >= 10
    })
    .await;
    is_up.turn_on();
    handled(&worker, 20).await;
}

#[tokio::test]
async fn bad_messages_do_not_keep_it_open_and_then_go_their_usual_way() {
    let (rig, downstream) = (Rig::new().await, Downstream::default());
    downstream.is_up.turn_on();
    let worker = rig.worker().layer(breaker().threshold(2));
    let worker = worker.start(downstream.handler()).await.unwrap();

    rig.publish(["bad", "bad"]).await;
    paused(&worker).await;
    rig.publish(["good"]).await;
    dead_lettered(&worker, 2).await;
    assert_eq!((downstream.served.count(), worker.is_paused()), (1, false));
}

#[tokio::test]
async fn permanent_failures_do_not_open_it() {
    let rig = Rig::new().await;
    let worker = rig.worker().layer(breaker().cool_down(secs(3600)));
    let worker = worker.start(|_: Message| async { Err(Failure::permanent("no")) }).await.unwrap();
    rig.publish(0..10).await;
    dead_lettered(&worker, 10).await;
}

#[tokio::test]
async fn an_ordered_worker_keeps_its_order_and_its_place() {
    let (rig, downstream) = (Rig::new().await, Downstream::default());
    let worker = rig.worker().ordered().layer(breaker());
    let worker = worker.start(downstream.handler()).await.unwrap();

    rig.publish(0..10).await;
    downstream.failed.reaches(5).await;
    assert_eq!(rig.counts().consumers, 1);
    downstream.is_up.turn_on();
    handled(&worker, 10).await;
    assert_eq!(downstream.served.bodies().concat(), "0123456789");
    assert!(downstream.failed.bodies().iter().all(|body| body == "0"));
}

#[tokio::test]
async fn each_item_of_a_pack_is_handled_once_after_an_outage() {
    let (mut rig, downstream) = (Rig::new().await, Downstream::default());
    let packing = rig.broker.publisher(Exchange::default_exchange()).packing(Packing::ordered());
    rig.publisher = packing.await.unwrap();
    let worker = rig.worker().layer(breaker()).start(downstream.handler()).await.unwrap();

    rig.publish(1000..2000).await;
    downstream.failed.reaches(4).await;
    downstream.is_up.turn_on();
    handled(&worker, 1000).await;
    let expected: Vec<_> = (1000..2000).map(|id| id.to_string()).collect();
    assert_eq!(downstream.served.sorted_bodies(), expected);
}

#[tokio::test]
async fn a_pause_outlasts_a_lost_connection() {
    let (mut rig, downstream) = (Rig::new().await, Downstream::default());
    let node = broker_kit_tests::RabbitMq::shared();
    let broker = broker_kit::Broker::builder().uri(node.url()).name(&rig.queue);
    rig.broker = broker.connect().await.unwrap();
    let worker = rig.worker().layer(breaker()).start(downstream.handler()).await.unwrap();

    rig.publish(10..40).await;
    downstream.failed.reaches(3).await;
    assert!(node.close_connections_named(&rig.queue) > 0);
    downstream.failed.reaches(10).await;
    downstream.is_up.turn_on();
    eventually("every message is served", async || {
        let mut bodies = downstream.served.sorted_bodies();
        bodies.dedup();
        bodies.len() == 30
    })
    .await;
    assert_eq!(worker.stats().dead_lettered, 0);
}

#[tokio::test]
async fn a_refused_publish_opens_it_although_the_handler_dropped_the_receipt() {
    let rig = Rig::new().await;
    let output = format!("{}.output", rig.queue);
    let full = Queue::classic(&output).max_length(0).overflow(Overflow::RejectPublish);
    let handler = move |context: Context| async move {
        drop(context.send("", &output, "result").await?);
        Ok(())
    };
    let worker = rig.worker().declare(Topology::new().queue(full)).layer(breaker());
    let worker = worker.start(handler).await.unwrap();
    rig.publish(0..3).await;
    paused(&worker).await;
    assert_eq!(worker.stats().dead_lettered, 0);
}

#[tokio::test]
async fn a_message_that_is_put_back_still_expires() {
    let (rig, downstream) = (Rig::new().await, Downstream::default());
    let worker = rig.worker().layer(breaker()).start(downstream.handler()).await.unwrap();
    rig.publisher.publish(&rig.queue, Outgoing::new("x").expires_in(secs(600))).await.unwrap();
    paused(&worker).await;
    downstream.is_up.turn_on();
    downstream.served.reaches(1).await;
    assert_eq!(downstream.served.messages()[0].properties().expiration, Some("600000".into()));
}
