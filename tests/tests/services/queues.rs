//! Queue options, bindings, subscriptions and attaching.

use broker_kit::{
    Error, Exchange, Failure, HeaderMatch, Json, Message, Outgoing, Overflow, PublishError, Queue,
    Refusal, Table, Topology, millis, secs,
};
use broker_kit_tests::{eventually, unique};

use crate::support::*;

/// Declares `queue` with its DLQ, and leaves it without a consumer.
async fn declare_idle(queue: Queue) {
    noting(connect().await.worker(queue).retry([])).await.0.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_message_goes_to_the_dlq() {
    for queue in [Queue::quorum(unique("ttl")), Queue::classic(unique("ttl"))] {
        declare_idle(queue.clone().message_ttl(millis(50))).await;
        publish(&to_queues().await, &queue.name, [1]).await;
        holds(&format!("{}.dlq", queue.name), 1).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_queue_refuses_publishes() {
    let publisher = to_queues().await;
    let limited = [
        Queue::quorum(unique("full")).max_length(3),
        Queue::classic(unique("full")).max_length(3),
        Queue::classic(unique("full")).max_bytes(30),
    ];
    for queue in limited {
        declare_idle(queue.clone()).await;
        let mut confirmed = 0;
        let refusal = loop {
            match publisher.publish(&queue.name, "ten bytes.").await {
                Ok(()) => confirmed += 1,
                Err(refusal) => break refusal,
            }
            assert!(confirmed < 100, "{queue:?} never filled up");
        };
        assert!(matches!(refusal, PublishError::Refused(Refusal::Nacked)), "{refusal}");
        assert!(confirmed >= 3 && rabbitmq().queue(&queue.name).unwrap().ready >= confirmed);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn drop_head_moves_the_oldest_to_the_dlq() {
    let queue = Queue::classic(unique("ring")).overflow(Overflow::DropHead).max_length(2);
    declare_idle(queue.clone()).await;
    publish(&to_queues().await, &queue.name, 0..5).await;
    holds(&format!("{}.dlq", queue.name), 3).await;
    let (_, seen) = noting(connect().await.worker(queue).retry([]).concurrency(1)).await;
    assert_eq!(seen.at_least(2).await, [3, 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn higher_priorities_go_first() {
    let queue = Queue::classic(unique("priority")).max_priority(5);
    declare_idle(queue.clone()).await;
    let publisher = to_queues().await;
    for priority in [1, 5, 0, 3] {
        let message = Outgoing::new(Json(priority)).priority(priority);
        publisher.publish(&queue.name, message).await.unwrap();
    }
    let (_, seen) = noting(connect().await.worker(queue).retry([]).concurrency(1)).await;
    assert_eq!(seen.at_least(4).await, [5, 3, 1, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn options_that_do_not_fit_are_refused_by_name() {
    let broker = connect().await;
    let unfit = [
        (Queue::quorum(unique("unfit")).overflow(Overflow::DropHead), "overflow"),
        (Queue::quorum(unique("unfit")).argument("x-dead-letter-exchange", "x"), "x-dead-letter"),
        (Queue::classic(unique("unfit")).max_age(secs(60)), "x-max-age"),
        (Queue::classic(unique("unfit")).delivery_limit(3), "x-delivery-limit"),
        (Queue::stream(unique("unfit")), "stream"),
    ];
    for (queue, name) in unfit {
        let error = broker.worker(queue).start(async |_: String| Ok(())).await.unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn header_bindings_match_all_or_any() {
    let (broker, exchange) = (connect().await, Exchange::headers(unique("headers")));
    let wanted = Table::new().with("region", "eu").with("x-tenant", "acme");
    let bound = |headers| {
        let worker = broker.worker(Queue::server_named()).concurrency(1);
        noting(worker.bind_headers(exchange.clone(), headers))
    };
    let (_, all) = bound(HeaderMatch::All(wanted.clone())).await;
    let (_, any) = bound(HeaderMatch::Any(wanted)).await;

    let publisher = broker.publisher(exchange.clone()).await.unwrap();
    let cases = [("us", "other"), ("eu", "other"), ("us", "acme"), ("eu", "acme")];
    for (number, (region, tenant)) in cases.into_iter().enumerate() {
        let message =
            Outgoing::new(Json(number)).header("region", region).header("x-tenant", tenant);
        assert_eq!(publisher.publish("", message).await.is_ok(), number > 0);
    }
    assert_eq!(all.includes(3).await, [3]);
    assert_eq!(any.includes(3).await, [1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_exchange_forwards_to_another() {
    let broker = connect().await;
    let (all, europe) = (Exchange::topic(unique("all")), Exchange::fanout(unique("europe")));
    let route = Topology::new().forward(all.clone(), "eu.#", europe.clone());
    let (_, seen) = noting(broker.subscribe(europe, "").declare(route)).await;

    let publisher = broker.publisher(all).await.unwrap();
    let elsewhere = publisher.publish("us.order", Json(1)).await;
    assert!(matches!(elsewhere, Err(PublishError::Unroutable { .. })));
    publish(&publisher, "eu.order", [2]).await;
    assert_eq!(seen.at_least(1).await, [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_subscriber_gets_a_copy_and_leaves_no_queue() {
    let exchange = Exchange::direct(unique("news"));
    let (steady, (shaky, proxy)) = (connect().await, connect_by_proxy().await);
    let (_, first) = noting(steady.subscribe(exchange.clone(), "key")).await;
    let (worker, second) = noting(shaky.subscribe(exchange.clone(), "key")).await;
    let publisher = steady.publisher(exchange).await.unwrap();
    publish(&publisher, "key", [1]).await;
    second.includes(1).await;

    let old_queue = worker.queue();
    proxy.cut_all();
    let is_back = async || worker.queue() != old_queue && shaky.health().is_ready();
    eventually("it has subscribed again", is_back).await;
    publish(&publisher, "key", [2]).await;
    assert_eq!(second.includes(2).await, [1, 2]);
    assert_eq!(first.includes(2).await, [1, 2]);

    assert!(worker.stop().await.is_clean());
    let are_gone = async || {
        rabbitmq().queue(&old_queue).is_none() && rabbitmq().queue(&worker.queue()).is_none()
    };
    eventually("its queues are gone", are_gone).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_exclusive_queue_retries_in_place_and_returns_after_a_reconnect() {
    let ((broker, proxy), name) = (connect_by_proxy().await, unique("exclusive"));
    let tries = Seen::default();
    let noted = tries.clone();
    let fail = async move |Json(number): Json<u32>, message: Message| {
        noted.push((number, message.attempt()));
        if number == 1 { Err(Failure::transient("not yet")) } else { Ok(()) }
    };
    let worker = broker.worker(Queue::exclusive(&name)).retry([millis(10); 2]);
    let worker = worker.start(fail).await.unwrap();
    let publisher = to_queues().await;
    publish(&publisher, &name, [1]).await;
    eventually("it is dropped", async || worker.stats().dead_lettered == 1).await;
    assert_eq!(tries.all(), [(1, 1), (1, 2), (1, 3)]);
    assert_eq!(rabbitmq().queue(&format!("{name}.dlq")), None);

    let mut events = broker.events();
    proxy.cut_all();
    while !matches!(events.recv().await, Some(broker_kit::Event::ConsumerStarted { .. })) {}
    publish(&publisher, &name, [2]).await;
    tries.includes((2, 1)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn attaching_needs_no_configure_permission() {
    let (name, exchange) = (unique("attach"), Exchange::topic(unique("events")));
    let worker = |broker: &broker_kit::Broker| {
        broker.worker(&name).bind(exchange.clone(), "#").retry([millis(20)])
    };
    noting(worker(&connect().await)).await.0.stop().await;

    let write = format!("^({name}\\.dlx|{})$", exchange.name);
    let broker = connect_restricted(&write, &format!("^{name}$")).await;
    let declaring = worker(&broker).start(async |_: String| Ok(())).await;
    assert!(matches!(declaring, Err(Error::Declare { .. })));

    let fail_odd = async |Json(number): Json<u32>| match number % 2 {
        0 => Ok(()),
        _ => Err(Failure::transient("odd")),
    };
    let attached = worker(&broker).attach().start(fail_odd).await.unwrap();
    publish(&broker.publisher(exchange.clone()).attach().await.unwrap(), "key", 0..10).await;
    holds(&format!("{name}.dlq"), 5).await;
    assert!(broker.shutdown().await.is_clean());
    assert_eq!((attached.stats().handled, attached.stats().retried), (5, 5));
}

#[tokio::test(flavor = "multi_thread")]
async fn attaching_to_a_missing_queue_fails_at_once() {
    let name = unique("missing");
    let started = connect().await.worker(&name).attach().start(async |_: String| Ok(())).await;
    assert!(started.unwrap_err().to_string().contains(&format!("no queue '{name}'")));
}
