//! What comes back after a lost connection, channel, consumer or queue.

use broker_kit::engine::{DeleteCondition, Error as Amqp};
use broker_kit::{
    Broker, Event, Message, Problem, PublishError, Queue, Role, Worker, WorkerBuilder, millis,
};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{RabbitMq, assert_matches, eventually, soon};

use crate::support::*;

fn is_start(event: &Event) -> bool {
    matches!(event, Event::ConsumerStarted { .. })
}

/// Does `harm`, and waits until the worker has lost its consumer and has a new one.
async fn survive(rig: &Rig, harm: impl FnOnce()) -> Amqp {
    let mut events = rig.broker.events();
    harm();
    let lost = event(&mut events, |event| matches!(event, Event::ConsumerLost { .. })).await;
    event(&mut events, is_start).await;
    let Event::ConsumerLost { cause, .. } = lost else { unreachable!() };
    cause
}

#[tokio::test]
async fn handles_stay_valid_and_prefetch_and_confirms_come_back() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    gate.guard(rig.worker().prefetch(7)).await;
    let publisher = rig.publisher().await;
    let cause =
        survive(&rig, || assert_eq!(rig.rabbit.close_connections_named(&rig.queue), 2)).await;
    assert_matches!(cause, Amqp::ConnectionClosed(_));

    all_confirmed(send_all(&publisher, numbers(10)).await).await;
    rig.until_holds(&rig.queue, 3, 7).await;
    gate.open();
    rig.until_settled().await;
    let channels = [("(consume)".into(), 1), ("(publish)".into(), 1)];
    eventually("no channel is left over", async || rig.connections() == channels).await;
}

#[tokio::test]
async fn events_tell_of_an_outage_in_order() {
    let (rig, proxy) = Rig::proxied().await;
    let mut events = rig.broker.events();
    rig.worker().start(succeed).await.unwrap();
    event(&mut events, is_start).await;
    begin_outage(&proxy);
    event(&mut events, |event| matches!(event, Event::Disconnected { role: Role::Consume, .. }))
        .await;
    let failed = event(&mut events, |event| matches!(event, Event::ConnectFailed { .. })).await;
    assert_matches!(failed, Event::ConnectFailed { cause, .. } if cause.to_string().contains("cannot reach"));

    proxy.accept();
    let connected = event(&mut events, |event| matches!(event, Event::Connected { .. })).await;
    assert_matches!(connected, Event::Connected { node, .. } if node == proxy.address().to_string());
    let started = event(&mut events, is_start).await;
    assert_matches!(started, Event::ConsumerStarted { queue, .. } if queue == rig.queue);
}

#[tokio::test]
async fn running_handlers_finish_and_their_stale_acks_reach_nothing() {
    let (rig, proxy) = Rig::proxied().await;
    let (old, new) = (Gate::new(), Gate::new());
    let gates = (old.clone(), new.clone());
    let handler = move |message: Message| {
        if message.redelivered() { gates.1 } else { gates.0 }.pass(body(&message))
    };
    let worker = rig.worker().start(handler).await.unwrap();
    rig.fill(10).await;
    old.arrived.until(10).await;
    proxy.cut_all();
    // They run side by side: one reconnect does not narrow the worker.
    new.arrived.until(10).await;

    old.open();
    eventually("the old handlers finish", async || worker.stats().handled == 10).await;
    still_waits(rig.until_settled()).await;
    rig.until_holds(&rig.queue, 0, 10).await;
    new.open();
    rig.until_settled().await;
    assert_eq!(worker.stats().consumed, 20);
}

#[tokio::test]
async fn unconfirmed_publishes_are_sent_again_in_order_under_their_ids() {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("#").await;
    let publisher = rig.publisher().await;
    proxy.stall(Direction::ToClient);
    let receipts = send_all(&publisher, numbers(50)).await;
    rig.until_holds(&rig.queue, 50, 0).await;
    proxy.cut_all();
    proxy.resume();
    all_confirmed(receipts).await;

    let arrived = rig.take_all(&rig.queue).await;
    assert_eq!(arrived.iter().map(text).collect::<Vec<_>>(), [numbers(50), numbers(50)].concat());
    let ids: Vec<_> = arrived.iter().map(|message| message.properties().message_id).collect();
    assert_eq!(ids[..50], ids[50..]);
}

#[tokio::test]
async fn a_deleted_queue_comes_back_with_its_binding_and_consumer() {
    let (rig, seen) = (Rig::new().await, Seen::<String>::new());
    rig.worker().start(seen.handler()).await.unwrap();
    let cause = survive(&rig, || rig.rabbit.delete_queue(&rig.queue)).await;
    assert_matches!(cause, Amqp::ConsumerCancelled);
    rig.put("after").await;
    assert_eq!(seen.until(1).await, ["after"]);
}

#[tokio::test]
async fn a_deleted_dlq_delay_queue_or_dlx_comes_back_when_a_copy_needs_it() {
    let rig = Rig::new().await;
    rig.worker().start(fail_for_now).await.unwrap();
    for victim in ["dlq", "retry.50ms", "dlx"] {
        let name = rig.name(victim);
        match victim {
            "dlx" => rig.admin.delete_exchange(&name, DeleteCondition::Always).await.unwrap(),
            _ => rig.rabbit.delete_queue(&name),
        }
        rig.put(victim).await;
        let dead = rig.take(&rig.dlq()).await;
        assert_eq!((&*text(&dead), failures(&dead)), (victim, 2));
    }
    rig.until_settled().await;
}

#[tokio::test]
async fn a_publisher_declares_its_deleted_exchange_again() {
    let rig = Rig::new().await;
    let publisher = rig.publisher().await;
    rig.admin.delete_exchange(publisher.exchange(), DeleteCondition::Always).await.unwrap();
    assert_matches!(
        soon(publisher.publish("key", "x")).await,
        Err(PublishError::Unroutable { .. })
    );
    rig.admin.inspect_exchange(publisher.exchange()).await.unwrap();
}

fn on_a_server_named_queue(rig: &Rig) -> WorkerBuilder {
    rig.broker.worker(Queue::server_named()).bind(rig.exchange(), "#")
}

#[tokio::test]
async fn a_server_named_queue_comes_back_under_a_new_name_and_goes_with_its_worker() {
    let (rig, seen) = (Rig::new().await, Seen::<String>::new());
    let worker = on_a_server_named_queue(&rig).start(seen.handler()).await.unwrap();
    let first = worker.queue();
    survive(&rig, || _ = rig.rabbit.close_connections_named(&rig.queue)).await;
    rig.put("after").await;
    assert_eq!(seen.until(1).await, ["after"]);
    assert!(worker.queue().starts_with("amq.gen-") && worker.queue() != first);

    assert!(worker.stop().await.is_clean());
    assert_eq!(rig.rabbit.queue(&worker.queue()), None);
}

#[tokio::test]
async fn an_exclusive_queue_comes_back_once_the_old_connection_lets_go() {
    let (proxy, url) = proxy();
    let builder = Broker::builder().uri(format!("{url}?heartbeat=1"));
    let (rig, seen) = (Rig::on(RabbitMq::shared(), builder).await, Seen::<String>::new());
    let worker = rig.broker.worker(Queue::exclusive(&rig.queue)).bind(rig.exchange(), "#");
    worker.start(seen.handler()).await.unwrap();

    let cause = survive(&rig, || proxy.stall_open_connections()).await;
    assert_matches!(cause, Amqp::HeartbeatTimeout);
    rig.put("after").await;
    assert_eq!(seen.until(1).await, ["after"]);
}

/// Holds one message past the broker's consumer time-out, and sees it handled all the same.
async fn outlast_the_consumer_timeout(rig: &Rig, builder: WorkerBuilder) -> Worker {
    let (gate, mut events) = (Gate::new(), rig.broker.events());
    // A channel reads the setting when it opens, so only the worker's first one has it.
    rig.rabbit.eval("application:set_env(rabbit, consumer_timeout, 300)");
    let worker = gate.guard(builder).await;
    rig.rabbit.eval("application:set_env(rabbit, consumer_timeout, 1800000)");
    let queue = worker.queue();
    rig.put("slow").await;

    let lost = event(&mut events, |event| matches!(event, Event::ConsumerLost { .. })).await;
    assert_matches!(lost, Event::ConsumerLost { cause: Amqp::ChannelClosed(_), .. });
    assert_eq!(gate.arrived.until(2).await, ["slow", "slow"]);
    gate.open();
    rig.until_holds(&queue, 0, 0).await;
    worker
}

#[tokio::test]
async fn a_channel_closed_by_the_consumer_timeout_comes_back() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    outlast_the_consumer_timeout(&rig, rig.worker()).await;
}

#[tokio::test]
async fn a_server_named_queue_keeps_its_messages_when_only_the_channel_closes() {
    let solo = Solo::take().await;
    let rig = solo.rig(|builder| builder).await;
    outlast_the_consumer_timeout(&rig, on_a_server_named_queue(&rig)).await;
}

#[tokio::test]
async fn recovery_outlasts_a_refused_declaration_and_a_second_close() {
    let (rig, proxy) = Rig::proxied().await;
    let (seen, mut events) = (Seen::<String>::new(), rig.broker.events());
    rig.worker().start(seen.handler()).await.unwrap();
    begin_outage(&proxy);
    rig.rabbit.delete_queue(&rig.queue);
    rig.admin.declare_queue(&Queue::classic(&rig.queue)).await.unwrap();
    proxy.accept();

    let is_refusal = |event: &Event| event.to_string().contains("inequivalent arg");
    event(&mut events, is_refusal).await;
    assert_eq!(rig.broker.health().problems(), [Problem::ConsumerMissing(rig.queue.clone())]);
    proxy.cut_all();
    event(&mut events, |event| matches!(event, Event::Connected { .. })).await;
    event(&mut events, is_refusal).await;

    rig.rabbit.delete_queue(&rig.queue);
    rig.until_ready().await;
    rig.put("after").await;
    assert_eq!(seen.until(1).await, ["after"]);
}

#[tokio::test]
async fn reconnecting_backs_off() {
    let (rig, proxy) = Rig::proxied().await;
    let mut events = rig.broker.events();
    begin_outage(&proxy);
    let twenty_attempts = async {
        for _ in 0..20 {
            event(&mut events, |event| matches!(event, Event::ConnectFailed { .. })).await;
        }
    };
    assert!(tokio::time::timeout(millis(500), twenty_attempts).await.is_err());
}

#[tokio::test]
async fn a_copy_survives_the_loss_of_its_own_connection() {
    let rig = Rig::new().await;
    let worker = rig.worker().start(fail_for_good).await.unwrap();
    for body in ["before", "after"] {
        rig.put(body).await;
        assert_eq!(text(&rig.take(&rig.dlq()).await), body);
        rig.until_settled().await;
        assert_eq!(rig.rabbit.close_connections_named(&format!("{} (retry)", rig.queue)), 1);
    }
    assert_eq!(worker.stats().consumed, 2);
}

#[tokio::test]
async fn what_is_declared_once_stays_gone_and_what_is_declared_comes_back() {
    let rig = Rig::new().await;
    let (once, kept) = (rig.name("once"), rig.name("kept"));
    let topology = |name: &str| broker_kit::Topology::new().queue(Queue::classic(name));
    rig.broker.declare_once(topology(&once)).await.unwrap();
    rig.broker.declare(topology(&kept)).await.unwrap();
    for queue in [&once, &kept] {
        assert!(rig.rabbit.queue(queue).is_some());
        rig.admin.delete_queue(queue, DeleteCondition::Always).await.unwrap();
    }

    rig.rabbit.close_connections_named(&rig.queue);
    eventually("the kept queue is back", async || rig.rabbit.queue(&kept).is_some()).await;
    assert_eq!(rig.rabbit.queue(&once), None);
}
