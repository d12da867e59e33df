//! A clean close loses no ack, although a quorum queue forgets all but the first few of a burst
//! when the channel closes right behind it.

use amqp_codec::method::{BasicAck, BasicCancel, BasicConsume, BasicQos, ChannelClose};
use amqp_engine::{Channel, Connection, ConsumeOptions, Consumer, Delivery, Queue, ReplyCode};
use broker_kit_tests::unique;

use super::support::*;

const ROUNDS: usize = 4;
const MESSAGES: usize = 200;

/// Lets `work` take and ack all the messages, on a connection of its own, several times over.
async fn loses_no_ack(work: impl AsyncFn(Connection, Channel, &str)) {
    let real = Real::quorum().await;
    for _ in 0..ROUNDS {
        real.fill(MESSAGES).await;
        let connection = Connection::connect(&options()).await.unwrap();
        let channel = connection.open_channel().await.unwrap();
        let mut status = connection.watch_status();
        work(connection, channel, &real.queue).await;
        while soon(status.changed()).await.is_ok() {}
    }
    until_left(&real.queue, 0).await;
}

async fn consume_all(channel: &Channel, queue: &str) -> (Consumer, Vec<Delivery>) {
    let options = ConsumeOptions::new().prefetch(MESSAGES as u16);
    let mut consumer = channel.consume(queue, &options).await.unwrap();
    let deliveries = take(&mut consumer, MESSAGES).await;
    (consumer, deliveries)
}

async fn get_all(channel: &Channel, queue: &str) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while let Some(delivery) = channel.get(queue).await.unwrap() {
        deliveries.push(delivery);
    }
    deliveries
}

fn ack_fresh(delivery: Delivery) {
    assert!(!delivery.redelivered(), "an ack of the round before was lost");
    delivery.ack().unwrap();
}

/// Keeps the first back until the others are written, so that they cannot be merged.
async fn ack_singly(mut deliveries: Vec<Delivery>) {
    let first = deliveries.remove(0);
    deliveries.into_iter().for_each(ack_fresh);
    tokio::task::yield_now().await;
    ack_fresh(first);
}

#[tokio::test]
async fn acks_of_a_live_consumer_stick() {
    loses_no_ack(async |connection, channel, queue| {
        let (_consumer, deliveries) = consume_all(&channel, queue).await;
        ack_singly(deliveries).await;
        connection.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn single_acks_after_a_cancel_stick() {
    loses_no_ack(async |_connection, channel, queue| {
        let (mut consumer, deliveries) = consume_all(&channel, queue).await;
        consumer.cancel().await.unwrap();
        ack_singly(deliveries).await;
        channel.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_merged_ack_after_a_cancel_sticks() {
    loses_no_ack(async |connection, channel, queue| {
        let (mut consumer, deliveries) = consume_all(&channel, queue).await;
        consumer.cancel().await.unwrap();
        deliveries.into_iter().for_each(ack_fresh);
        connection.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn acks_of_an_earlier_consumer_stick_beside_a_live_one() {
    loses_no_ack(async |connection, channel, queue| {
        let (mut consumer, deliveries) = consume_all(&channel, queue).await;
        consumer.cancel().await.unwrap();
        let _successor = channel.consume(queue, &ConsumeOptions::new()).await.unwrap();
        ack_singly(deliveries).await;
        connection.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn single_acks_of_fetched_messages_stick() {
    loses_no_ack(async |connection, channel, queue| {
        ack_singly(get_all(&channel, queue).await).await;
        connection.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_merged_ack_of_fetched_messages_sticks() {
    loses_no_ack(async |connection, channel, queue| {
        get_all(&channel, queue).await.into_iter().for_each(ack_fresh);
        connection.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn acks_stick_when_the_handles_are_just_dropped() {
    loses_no_ack(async |connection, channel, queue| {
        let (consumer, deliveries) = consume_all(&channel, queue).await;
        drop((consumer, channel, connection));
        tokio::task::yield_now().await;
        ack_singly(deliveries).await;
    })
    .await;
}

#[tokio::test]
async fn securing_the_acks_of_fetched_messages_does_not_trigger_auto_delete() {
    let (mut real, mut queue) = (Real::classic().await, Queue::classic(unique("auto-delete")));
    queue.auto_delete = true;
    real.queue = real.channel.declare_queue(&queue).await.unwrap().name;
    real.fill(50).await;

    let connection = Connection::connect(&options()).await.unwrap();
    let channel = connection.open_channel().await.unwrap();
    for _ in 0..40 {
        channel.get(&real.queue).await.unwrap().unwrap().ack().unwrap();
    }
    connection.close().await.unwrap();
    real.until_ready(10).await;
}

/// A channel that has cancelled its consumer, and then acked `count` deliveries one by one.
async fn acked_after_cancel(count: u64) -> Script {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    script.deliver(1..=count).await;
    tokio::join!(consumer.cancel(), script.peer.answer(1, BasicCancel::ID)).0.unwrap();
    for delivery in take(&mut consumer, count as usize).await {
        delivery.ack().unwrap();
        script.peer.expect_any(1, BasicAck::ID).await;
    }
    script
}

#[tokio::test(start_paused = true)]
async fn a_few_acks_need_no_throwaway_consumer() {
    let Script { channel, mut peer, .. } = acked_after_cancel(3).await;
    tokio::join!(channel.close(), peer.answer(1, ChannelClose::ID)).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_is_gone_does_not_fail_the_close() {
    let Script { channel, mut peer, .. } = acked_after_cancel(40).await;
    let (closed, ()) = tokio::join!(channel.close(), async {
        let qos = peer.expect(1, BasicQos { prefetch_count: 1, ..BasicQos::default() }).await;
        peer.reply_to(&qos).await;
        peer.expect_any(1, BasicConsume::ID).await;
        peer.close_channel(1, ReplyCode::NOT_FOUND, BasicConsume::ID).await;
    });
    closed.unwrap();
}
