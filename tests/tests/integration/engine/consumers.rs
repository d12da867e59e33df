//! Starting, feeding and ending consumers.

use amqp_codec::method::{BasicCancel, BasicNack};
use amqp_engine::{
    ChannelMode, ConsumeOptions, DeleteCondition, Error, Prefetch, Properties, Publish, Queue,
    QueueKind, ReplyCode, Settlement, Value,
};
use broker_kit_tests::unique;

use super::support::*;

#[tokio::test]
async fn the_prefetch_is_the_consumers_own_or_else_the_channels() {
    let real = Real::classic().await;
    real.fill(20).await;
    real.channel.qos(Prefetch(5)).await.unwrap();
    let mut own = real.consume(ConsumeOptions::new().prefetch(2)).await;
    let mut inherited = real.consume(ConsumeOptions::new()).await;
    let _held = (take(&mut own, 2).await, take(&mut inherited, 5).await);
    assert_eq!(real.channel.inspect_queue(&real.queue).await.unwrap().messages, 13);
}

#[tokio::test]
async fn each_settlement_does_what_it_says() {
    let dead = Real::classic().await;
    let queue = Queue::quorum(unique("settled"))
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", &dead.queue);
    let channel = &dead.channel;
    channel.declare_queue(&queue).await.unwrap();
    let mut consumer = channel.consume(&queue.name, &ConsumeOptions::new()).await.unwrap();
    confirmed(channel, &Publish::new("", &queue.name, "")).await.unwrap();

    let first = next(&mut consumer).await;
    assert!(!first.redelivered());
    drop(first);
    for settlement in [Settlement::Requeue, Settlement::Release, Settlement::Discard] {
        let again = next(&mut consumer).await;
        assert!(again.redelivered());
        again.settle(settlement).unwrap();
    }
    dead.until_ready(1).await;
}

#[tokio::test]
async fn consumers_and_deliveries_keep_their_channel_alive() {
    let real = Real::classic().await;
    real.fill(1).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    let Real { queue, connection, channel } = real;
    drop((connection, channel));
    let delivery = next(&mut consumer).await;
    drop(consumer);
    delivery.ack().unwrap();
    until_left(&queue, 0).await;
}

#[tokio::test]
async fn a_task_that_panics_gives_its_delivery_back() {
    let real = Real::classic().await;
    real.fill(1).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    let delivery = next(&mut consumer).await;
    let task = tokio::spawn(async move { assert!(delivery.redelivered(), "as intended") });
    assert!(task.await.unwrap_err().is_panic());
    assert!(next(&mut consumer).await.redelivered());
}

#[tokio::test(start_paused = true)]
async fn deliveries_between_cancel_and_cancel_ok_are_handed_over() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    let (cancelled, ()) = tokio::join!(consumer.cancel(), async {
        let cancel = script.peer.expect_any(1, BasicCancel::ID).await;
        script.deliver(1..=2).await;
        script.peer.reply_to(&cancel).await;
    });
    cancelled.unwrap();
    take(&mut consumer, 2).await.into_iter().for_each(|delivery| delivery.ack().unwrap());
    assert_matches!(consumer.recv().await, None);
    script.peer.expect(1, ack_up_to(2)).await;
}

#[tokio::test(start_paused = true)]
async fn a_dropped_consumer_gives_back_what_it_held_only_once_it_can_get_no_more() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    script.deliver(1..=2).await;
    next(&mut consumer).await.ack().unwrap();
    drop(consumer);

    script.peer.expect(1, ack(1)).await;
    let cancel = script.peer.expect_any(1, BasicCancel::ID).await;
    script.deliver(3..=3).await;
    // Any sooner and they would come straight back, with one more delivery counted against them.
    script.peer.expect_silence(SECOND).await;
    script.peer.reply_to(&cancel).await;
    for delivery_tag in [2, 3] {
        script.peer.expect(1, BasicNack { delivery_tag, multiple: false, requeue: true }).await;
    }
}

#[tokio::test]
async fn a_dropped_consumer_leaves_its_queue_as_it_found_it() {
    let real = Real::quorum().await;
    real.fill(300).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    next(&mut consumer).await.ack().unwrap();
    drop(consumer);
    until_left(&real.queue, 299).await;
    real.assert_usable().await;
}

#[tokio::test]
async fn a_deleted_queue_ends_its_consumer_with_an_error_and_spares_the_channel() {
    for real in [Real::classic().await, Real::quorum().await] {
        let mut consumer = real.consume(ConsumeOptions::new()).await;
        let other = real.connection.open_channel().await.unwrap();
        other.delete_queue(&real.queue, DeleteCondition::Always).await.unwrap();
        assert_matches!(soon(consumer.recv()).await, Some(Err(Error::ConsumerCancelled)));
        assert_matches!(soon(consumer.recv()).await, None);
        real.channel.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_brokers_cancel_is_answered_with_our_own_and_never_with_cancel_ok() {
    let Script { channel, mut peer, .. } = Script::start().await;
    let options = ConsumeOptions::new();
    let (consumer, tag) = tokio::join!(channel.consume("q", &options), peer.accept_consumer(1));
    let (mut consumer, consumer_tag) = (consumer.unwrap(), (&tag).into());
    peer.send(1, BasicCancel { consumer_tag, nowait: true }).await;
    assert_matches!(soon(consumer.recv()).await, Some(Err(Error::ConsumerCancelled)));
    let cancel = peer.expect(1, BasicCancel { consumer_tag, nowait: false }).await;
    peer.reply_to(&cancel).await;

    drop(consumer);
    let (_again, new_tag) = tokio::join!(channel.consume("q", &options), peer.accept_consumer(1));
    assert_ne!(new_tag, tag);
}

#[tokio::test]
async fn a_consumer_timeout_ends_the_consumer_with_the_reason_and_spares_the_connection() {
    let broker = strict_broker().await;
    let real = Real::with(&broker.url().parse().unwrap(), QueueKind::Quorum).await;
    real.fill(1).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    let held = next(&mut consumer).await;
    assert_eq!(channel_code(soon(consumer.recv()).await.unwrap()), ReplyCode::PRECONDITION_FAILED);
    assert_eq!(channel_code(held.ack()), ReplyCode::PRECONDITION_FAILED);

    let channel = real.connection.open_channel().await.unwrap();
    let mut consumer = channel.consume(&real.queue, &ConsumeOptions::new()).await.unwrap();
    next(&mut consumer).await.ack().unwrap();
}

#[tokio::test]
async fn a_tag_in_use_fails_here_and_an_exclusive_consumer_keeps_others_out() {
    let real = Real::classic().await;
    let options = ConsumeOptions::new().tag("mine").exclusive();
    let consumer = real.consume(options.clone()).await;
    assert_eq!(consumer.tag(), "mine");
    assert_matches!(real.channel.consume(&real.queue, &options).await, Err(Error::Misuse(_)));
    let other = real.connection.open_channel().await.unwrap();
    assert_eq!(channel_code(other.consume(&real.queue, &options).await), ReplyCode::ACCESS_REFUSED);
    real.assert_usable().await;
}

#[tokio::test]
async fn a_stream_is_read_from_an_offset_and_dropping_grants_credit() {
    let real = Real::with(&options(), QueueKind::Stream).await;
    real.fill(30).await;
    let options = ConsumeOptions::new().prefetch(4).argument("x-stream-offset", 10);
    let mut consumer = real.consume(options).await;
    for offset in 10..30 {
        let delivery = next(&mut consumer).await;
        let header = delivery.properties().header("x-stream-offset");
        assert_eq!(header.and_then(Value::as_i64), Some(offset));
    }
    real.connection.close().await.unwrap();
}

#[tokio::test]
async fn direct_replies_share_a_channel_with_deliveries_that_need_acks() {
    const REPLIES: &str = "amq.rabbitmq.reply-to";
    let real = Real::classic().await;
    let channel = real.connection.open_channel_with(ChannelMode::Unconfirmed).await.unwrap();
    let mut replies = channel.consume(REPLIES, &ConsumeOptions::new().no_ack()).await.unwrap();
    let mut requests = channel.consume(&real.queue, &ConsumeOptions::new()).await.unwrap();
    for body in ["a", "b", "c"] {
        let properties = Properties { reply_to: Some(REPLIES.into()), ..Properties::default() };
        let request = Publish::new("", &real.queue, body).properties(properties);
        confirmed(&channel, &request).await.unwrap();

        let request = next(&mut requests).await;
        let reply = Publish::new("", request.properties().reply_to.unwrap(), request.body());
        confirmed(&real.channel, &reply.allow_unroutable()).await.unwrap();
        request.ack().unwrap();
        assert_eq!(next(&mut replies).await.body(), body);
    }
    channel.close().await.unwrap();
    until_left(&real.queue, 0).await;
}

#[tokio::test(start_paused = true)]
async fn what_one_read_brought_is_ready_together() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new().no_ack()).await;
    script.deliver(1..=5).await;
    assert_eq!(next(&mut consumer).await.tag(), 1);
    assert_eq!(consumer.ready().len(), 4);
    assert_eq!(consumer.ready().next().unwrap().tag(), 2);
    assert_eq!(next(&mut consumer).await.tag(), 3);
}

#[tokio::test(start_paused = true)]
async fn after_a_loss_only_deliveries_that_exist_nowhere_else_are_handed_over() {
    for (options, left) in [(ConsumeOptions::new(), 0), (ConsumeOptions::new().no_ack(), 3)] {
        let mut script = Script::start().await;
        let mut consumer = script.consume(options).await;
        script.deliver(1..=3).await;
        drop(script.peer);
        script.connection.closed().await;
        take(&mut consumer, left).await;
        assert_matches!(consumer.recv().await, Some(Err(Error::Io(_))));
    }
}
