//! Exchanges, queues and bindings.

use amqp_codec::Method;
use amqp_codec::method::{BasicConsume, BasicQos, QueueDeclare};
use amqp_engine::{
    Binding, ConsumeOptions, DeleteCondition, Exchange, Publish, PublishError, Queue, ReplyCode,
};
use broker_kit_tests::unique;

use super::support::*;

#[tokio::test]
async fn bindings_route_until_they_are_removed() {
    let real = Real::classic().await;
    let (outer, mut inner) = (Exchange::topic(unique("outer")), Exchange::direct(unique("inner")));
    inner.internal = true;
    real.channel.declare_exchange(&outer).await.unwrap();
    real.channel.declare_exchange(&inner).await.unwrap();
    let bindings = [
        Binding::exchange(&outer.name, &inner.name, "orders.#"),
        Binding::queue(&inner.name, &real.queue, "orders.new"),
    ];
    let publish = Publish::new(&outer.name, "orders.new", "");

    for removed in &bindings {
        for binding in &bindings {
            real.channel.bind(binding).await.unwrap();
        }
        confirmed(&real.channel, &publish).await.unwrap();
        real.channel.unbind(removed).await.unwrap();
        let outcome = confirmed(&real.channel, &publish).await;
        assert_matches!(outcome, Err(PublishError::Unroutable { .. }));
    }
    real.until_ready(2).await;
}

#[tokio::test]
async fn an_exchange_is_inspected_and_deleted_on_its_condition() {
    let (real, name) = (Real::classic().await, unique("exchange"));
    real.channel.declare_exchange(&Exchange::fanout(&name)).await.unwrap();
    real.channel.bind(&Binding::queue(&name, &real.queue, "")).await.unwrap();

    let spare = real.connection.open_channel().await.unwrap();
    let in_use = spare.delete_exchange(&name, DeleteCondition::IfUnused).await;
    assert_eq!(channel_code(in_use), ReplyCode::PRECONDITION_FAILED);
    real.channel.inspect_exchange(&name).await.unwrap();
    real.channel.delete_exchange(&name, DeleteCondition::Always).await.unwrap();
    assert_eq!(channel_code(real.channel.inspect_exchange(&name).await), ReplyCode::NOT_FOUND);
}

#[tokio::test]
async fn a_queue_is_counted_purged_and_deleted_on_its_condition() {
    let real = Real::classic().await;
    let Real { connection, channel, queue } = &real;
    let refuses = async |condition| {
        let deleted = connection.open_channel().await.unwrap().delete_queue(queue, condition).await;
        assert_eq!(channel_code(deleted), ReplyCode::PRECONDITION_FAILED);
    };
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    assert_eq!(channel.inspect_queue(queue).await.unwrap().consumers, 1);
    refuses(DeleteCondition::IfUnused).await;
    consumer.cancel().await.unwrap();

    real.fill(3).await;
    refuses(DeleteCondition::IfEmpty).await;
    assert_eq!(channel.purge_queue(queue).await.unwrap(), 3);
    assert_matches!(channel.get(queue).await, Ok(None));
    real.fill(2).await;
    assert_eq!(channel.delete_queue(queue, DeleteCondition::Always).await.unwrap(), 2);
    assert_eq!(channel_code(channel.inspect_queue(queue).await), ReplyCode::NOT_FOUND);
}

#[tokio::test]
async fn a_server_named_queue_belongs_to_its_connection() {
    let (owner, other) = (Real::classic().await, Real::classic().await);
    let name = owner.channel.declare_queue(&Queue::server_named()).await.unwrap().name;
    assert!(name.starts_with("amq.gen-"), "{name}");
    assert_eq!(channel_code(other.channel.get(&name).await), ReplyCode::RESOURCE_LOCKED);
}

#[tokio::test]
async fn a_differing_declaration_names_the_argument_and_costs_only_its_channel() {
    let real = Real::classic().await;
    let spare = real.connection.open_channel().await.unwrap();
    let expiring = Queue::classic(&real.queue).argument("x-expires", 60_000);
    let error = spare.declare_queue(&expiring).await.unwrap_err();
    let reason = error.close_reason().unwrap();
    assert_eq!((reason.code, reason.cause), (ReplyCode::PRECONDITION_FAILED, QueueDeclare::ID));
    assert!(error.to_string().contains("x-expires"), "{error}");
    real.assert_usable().await;
}

#[tokio::test(start_paused = true)]
async fn the_defaults_ask_for_nothing_that_rabbitmq_4_3_refuses() {
    let Script { channel, mut peer, .. } = Script::start().await;
    for queue in
        [Queue::classic("q"), Queue::quorum("q"), Queue::stream("q"), Queue::server_named()]
    {
        let (_, sent) =
            tokio::join!(channel.declare_queue(&queue), peer.answer(1, QueueDeclare::ID));
        assert_matches!(sent.method(), Method::QueueDeclare(declare)
            if (declare.durable || declare.exclusive)
                && declare.arguments.iter().flatten().map(|(key, _)| key).eq(["x-queue-type"]));
    }
    let options = ConsumeOptions::new();
    let (consumer, ()) = tokio::join!(channel.consume("q", &options), async {
        let qos = BasicQos { prefetch_size: 0, prefetch_count: 200, global: false };
        let sent = peer.expect(1, qos).await;
        peer.reply_to(&sent).await;
        peer.answer(1, BasicConsume::ID).await;
    });
    consumer.unwrap();
}
