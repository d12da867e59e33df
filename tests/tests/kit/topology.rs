//! What a worker declares, and what it needs to be allowed.

use broker_kit::engine::{Connection, Publish};
use broker_kit::{Error, Exchange, Queue, Topology, millis, secs};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::{assert_matches, soon};

use crate::support::*;

/// The broker's own view of a queue's arguments, as sorted `key=value` text.
fn arguments(rig: &Rig, queue: &str) -> String {
    let printed = rig.rabbit.eval(&format!(
        r#"{{ok, Queue}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>)),
           true = amqqueue:is_durable(Queue),
           lists:sort([{{Key, Value}} || {{Key, _, Value}} <- amqqueue:get_arguments(Queue)])"#
    ));
    let plain = printed.replace(['<', '>', '"', '[', ']', ' '], "").replace("},{", " ");
    plain.replace(['{', '}'], "").replace(',', "=").replace(&rig.queue, "Q")
}

#[tokio::test]
async fn a_worker_declares_its_queue_the_default_ladder_and_the_dlq() {
    let rig = Rig::new().await;
    rig.broker.worker(&rig.queue).start(succeed).await.unwrap();

    let dead_letters = |key| {
        format!(
            "x-dead-letter-exchange=Q.dlx x-dead-letter-routing-key={key} x-dead-letter-strategy=at-least-once"
        )
    };
    let rest = "x-overflow=reject-publish x-queue-type=quorum";
    assert_eq!(
        arguments(&rig, &rig.queue),
        format!("{} x-delivery-limit=20 {rest}", dead_letters("dead"))
    );
    assert_eq!(arguments(&rig, &rig.dlq()), "x-delivery-limit=2147483647 x-queue-type=quorum");
    for seconds in [5, 30, 120, 600] {
        assert_eq!(
            arguments(&rig, &rig.name(&format!("retry.{seconds}s"))),
            format!("{} x-message-ttl={seconds}000 {rest}", dead_letters("return"))
        );
    }
}

#[tokio::test]
async fn the_workers_exchange_routes_each_key_to_its_queue() {
    let rig = Rig::new().await;
    rig.worker().retry([secs(600)]).start(succeed).await.unwrap().stop().await;
    let dlx = rig.name("dlx");
    rig.admin.declare_exchange(&Exchange::direct(&dlx)).await.unwrap();
    let routes = [
        ("return", rig.queue.clone()),
        ("dead", rig.dlq()),
        ("retry.600s", rig.name("retry.600s")),
    ];
    for (key, queue) in routes {
        rig.admin.publish(&Publish::new(&dlx, key, key)).await.unwrap().await.unwrap();
        assert_eq!(rig.take_bodies(&queue).await, [key]);
    }
}

#[tokio::test]
async fn a_conflicting_declaration_fails_the_start_at_once_and_names_the_argument() {
    let rig = Rig::with(|builder| builder.connect_timeout(secs(600))).await;
    rig.sink("#").await;
    let error = soon(rig.worker().start(succeed)).await.unwrap_err();
    assert_matches!(&error, Error::Declare { what, .. } if what.contains(&rig.queue));
    assert!(error.to_string().contains("inequivalent arg 'x-"), "{error}");

    let other_kind = rig.broker.publisher(Exchange::fanout(rig.exchange().name));
    let error = soon(other_kind.into_future()).await.unwrap_err();
    assert!(error.to_string().contains("inequivalent arg 'type'"), "{error}");
    rig.publisher().await.publish("key", "the connection is unharmed").await.unwrap();
}

#[tokio::test]
async fn attaching_to_a_missing_queue_fails_at_once() {
    let rig = Rig::with(|builder| builder.connect_timeout(secs(600))).await;
    let error = soon(rig.worker().attach().start(succeed)).await.unwrap_err();
    assert!(error.to_string().contains("no queue"), "{error}");
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_by_name() {
    let rig = Rig::new().await;
    for (name, builder) in [
        ("concurrency", rig.worker().concurrency(0)),
        ("concurrency", rig.worker().ordered().concurrency(2)),
        ("prefetch", rig.worker().prefetch(0)),
        ("timeout", rig.worker().timeout(millis(0))),
        ("retry", rig.worker().retry([millis(0)])),
        ("queue", rig.broker.worker("q".repeat(250))),
    ] {
        let started = builder.start(succeed).await;
        assert_matches!(started, Err(Error::Setting { setting, .. }) if setting == name);
    }
    assert_eq!(rig.rabbit.queue(&rig.queue), None);
}

/// Sends one message up the ladder and into the DLQ, through the default exchange.
async fn reaches_the_dlq(rig: &Rig, worker: broker_kit::WorkerBuilder) {
    worker.retry([DELAY]).start(fail_for_now).await.unwrap();
    rig.admin.publish(&Publish::new("", &rig.queue, "x")).await.unwrap().await.unwrap();
    assert_eq!(failures(&rig.take(&rig.dlq()).await), 2);
}

#[tokio::test]
async fn a_worker_needs_permissions_only_on_its_own_names() {
    let rig = Rig::new().await;
    let own = &format!(r"^{}(\.(dlx|dlq|retry\.[^.]+))?$", rig.queue);
    let broker = rig.connect_as(Permissions { configure: own, write: own, read: own }).await;
    reaches_the_dlq(&rig, broker.worker(&rig.queue)).await;
}

#[tokio::test]
async fn an_attached_worker_needs_no_configure_permission() {
    let rig = Rig::new().await;
    rig.declare_worker().await;
    let (write, read) = (&format!(r"^{}\.dlx$", rig.queue), &format!("^{}$", rig.queue));
    let broker = rig.connect_as(Permissions { configure: "^$", write, read }).await;
    reaches_the_dlq(&rig, broker.worker(&rig.queue).attach()).await;
}

#[tokio::test]
async fn a_classic_work_queue_has_a_ladder_and_a_dlq_too() {
    let rig = Rig::new().await;
    reaches_the_dlq(&rig, rig.broker.worker(Queue::classic(&rig.queue))).await;
}

#[tokio::test]
async fn peeking_at_the_dlq_loses_nothing() {
    let rig = Rig::new().await;
    rig.worker().start(fail_for_good).await.unwrap();
    rig.put("x").await;
    let connection = Connection::connect(&rig.rabbit.url().parse().unwrap()).await.unwrap();
    for _ in 0..22 {
        rig.until_holds(&rig.dlq(), 1, 0).await;
        let channel = connection.open_channel().await.unwrap();
        let _peeked = channel.get(&rig.dlq()).await.unwrap().unwrap();
        channel.close().await.unwrap();
    }
    rig.until_holds(&rig.dlq(), 1, 0).await;
}

#[tokio::test]
async fn a_declared_topology_gives_its_queues_and_comes_back_after_a_reconnect() {
    let rig = Rig::new().await;
    let topology = Topology::new().queue(Queue::exclusive(&rig.queue));
    let broker = rig.broker.clone();
    let declared = tokio::spawn(async move { broker.declare(topology).await }).await;
    assert_eq!(declared.unwrap().unwrap()[0].name, rig.queue);

    rig.rabbit.delete_queue(&rig.queue);
    rig.rabbit.close_connections_named(&rig.queue);
    rig.until_holds(&rig.queue, 0, 0).await;
}
