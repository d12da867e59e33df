//! The blocking API, and handlers on threads of their own.

use std::sync::{Arc, Barrier};
use std::thread;

use broker_kit::blocking::{Broker, Context, Publisher};
use broker_kit::{Exchange, Failure, Json, PublishError, Queue, State, Topology, millis, secs};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{eventually, unique, wait_until};

use crate::support::{self, Seen, proxy, rabbitmq};

fn connect(url: &str) -> (Broker, Publisher) {
    let broker = Broker::connect(url).unwrap();
    let publisher = broker.publisher(Exchange::default_exchange()).max_in_flight(50).start();
    (broker, publisher.unwrap())
}

fn declared(broker: &Broker) -> String {
    let queue = Topology::new().queue(Queue::classic(unique("blocking")));
    broker.declare(queue).unwrap().remove(0).name
}

#[test]
fn threads_share_a_publisher_and_keep_their_own_order() {
    let ((broker, publisher), queue) = (connect(&rabbitmq().url()), unique("blocking"));
    let seen = Seen::<(u32, u32)>::default();
    let note = |Json(pair): Json<(u32, u32)>, State(seen): State<Seen<(u32, u32)>>| {
        seen.push(pair);
        Ok(())
    };
    broker
        .worker(&queue)
        .retry([])
        .concurrency(1)
        .prefetch(100)
        .state(seen.clone())
        .start(note)
        .unwrap();

    thread::scope(|scope| {
        for sender in 0..4 {
            let (publisher, queue) = (&publisher, &queue);
            scope.spawn(move || {
                let send = |number| publisher.send(queue, Json((sender, number))).unwrap();
                let receipts: Vec<_> = (0..500).map(send).collect();
                receipts.into_iter().for_each(|receipt| receipt.wait().unwrap());
            });
        }
    });
    wait_until("all are handled", || seen.all().len() == 2000);
    for sender in 0..4 {
        assert!(seen.all().iter().filter(|pair| pair.0 == sender).map(|pair| pair.1).eq(0..500));
    }
    let unroutable = publisher.publish("no such queue", "lost");
    assert!(matches!(unroutable, Err(PublishError::Unroutable { .. })));
    assert!(broker.shutdown().is_clean());
}

#[test]
fn waiting_threads_have_their_confirms_in_flight_together() {
    let (proxy, url) = proxy();
    let (broker, publisher) = connect(&url);
    let queue = declared(&broker);
    proxy.stall(Direction::ToClient);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| publisher.publish(&queue, "hello").unwrap());
        }
        wait_until("all have arrived", || rabbitmq().queue(&queue).unwrap().ready == 8);
        assert_eq!(publisher.stats().confirmed, 0);
        proxy.resume();
    });
    assert_eq!(publisher.stats().confirmed, 8);
}

#[test]
fn handlers_block_side_by_side_and_fail_as_async_ones_do() {
    let ((broker, publisher), queue) = (connect(&rabbitmq().url()), unique("blocking"));
    let (output, together) = (declared(&broker), Arc::new(Barrier::new(4)));
    let forward_to = output.clone();
    let handler = move |Json(number): Json<u32>, context: Context| {
        if context.attempt() == 1 {
            together.wait();
        }
        match (number, context.attempt()) {
            (0, 1) => Err(Failure::transient("not yet")),
            (1, _) => panic!("one"),
            _ => Ok(context.publish("", &forward_to, Json(number))?),
        }
    };
    let worker = broker.worker(&queue).retry([millis(10)]).concurrency(4).start(handler).unwrap();
    (0..4).for_each(|number| publisher.publish(&queue, Json(number)).unwrap());

    wait_until("all are settled", || {
        (worker.stats().handled, worker.stats().dead_lettered) == (3, 1)
    });
    assert_eq!(rabbitmq().queue(&output).unwrap().ready, 3);
    assert!(worker.stop().is_clean());
}

#[test]
fn heartbeats_go_on_while_the_caller_idles_and_a_handler_blocks() {
    let (proxy, url) = proxy();
    let ((broker, publisher), queue) = (connect(&format!("{url}?heartbeat=1")), unique("blocking"));
    // The broker drops a silent client after three intervals at most.
    let outlast_the_broker = |_: String| {
        thread::sleep(secs(4));
        Ok(())
    };
    let worker = broker.worker(&queue).retry([]).concurrency(1).start(outlast_the_broker).unwrap();
    publisher.publish(&queue, "slow").unwrap();
    wait_until("it runs", || worker.stats().running == 1);

    let report = broker.shutdown();
    assert!(report.is_clean() && report.finished == 1, "{report}");
    assert_eq!(proxy.counts().connections, 2);
    assert_eq!(rabbitmq().queue(&queue).unwrap().ready, 0);
}

#[test]
fn dropping_the_last_handle_waits_for_what_is_in_flight() {
    let (broker, publisher) = connect(&rabbitmq().url());
    let queue = declared(&broker);
    drop(broker);
    let receipts: Vec<_> = (0..200).map(|_| publisher.send(&queue, "hello").unwrap()).collect();
    drop(publisher);
    assert_eq!(rabbitmq().queue(&queue).unwrap().ready, 200);
    receipts.into_iter().for_each(|receipt| receipt.wait().unwrap());
}

#[test]
fn a_server_outlives_its_handles_and_answers_calls() {
    let queue = unique("shout");
    let shout = |text: String| Ok(text.to_uppercase());
    Broker::connect(rabbitmq().url()).unwrap().worker(&queue).serve(shout).unwrap();

    let broker = Broker::connect(rabbitmq().url()).unwrap();
    let client = broker.wait(broker.as_async().rpc(Exchange::default_exchange())).unwrap();
    assert_eq!(broker.wait(client.call::<String>(&queue, "hello")).unwrap(), "HELLO");
}

#[test]
fn a_shutdown_does_not_wait_for_ever_for_a_blocked_thread() {
    let settings = broker_kit::Broker::builder().uri(rabbitmq().url()).shutdown_timeout(secs(1));
    let (broker, queue) = (Broker::connect_with(settings).unwrap(), unique("blocking"));
    let gate = Arc::new(Barrier::new(2));
    let wait = |_: String, State(gate): State<Arc<Barrier>>| {
        gate.wait();
        Ok(())
    };
    let worker = broker.worker(&queue).retry([]).state(gate.clone()).start(wait).unwrap();
    connect(&rabbitmq().url()).1.publish(&queue, "stuck").unwrap();
    wait_until("it runs", || worker.stats().running == 1);

    assert_eq!(broker.shutdown().cut_off, 1);
    gate.wait();
    wait_until("the threads have ended", || Arc::strong_count(&gate) == 1);
    wait_until("the message is back", || rabbitmq().queue(&queue).unwrap().ready == 1);
}

#[tokio::test]
async fn blocking_calls_inside_a_runtime_neither_panic_nor_hang() {
    let (broker, publisher) = connect(&rabbitmq().url());
    let queue = declared(&broker);
    (0..1000).for_each(|number| drop(publisher.send(&queue, Json(number)).unwrap()));
    publisher.flush();
    assert_eq!(publisher.stats().confirmed, 1000);
}

#[tokio::test]
async fn own_threads_leave_a_single_threaded_runtime_free() {
    let (broker, queue) = (support::connect().await, unique("compute"));
    let gate = Arc::new(Barrier::new(3));
    let blocked = Seen::default();
    let noted = blocked.clone();
    let compute = async move |body: String, State(gate): State<Arc<Barrier>>| {
        tokio::time::sleep(millis(1)).await;
        noted.push(body);
        gate.wait();
        Ok(())
    };
    let worker = broker.worker(&queue).retry([]).own_threads().concurrency(2).state(gate.clone());
    let worker = worker.start(compute).await.unwrap();
    let publisher = support::to_queues().await;
    support::publish(&publisher, &queue, 0..2).await;
    blocked.at_least(2).await;

    // This needs the runtime, while both handlers hold their threads.
    assert!(publisher.publish("no such queue", "probe").await.is_err());
    gate.wait();
    eventually("both are handled", async || worker.stats().handled == 2).await;
}
