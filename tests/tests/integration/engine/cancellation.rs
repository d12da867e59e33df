//! Futures that are dropped, and calls that time out.

use amqp_codec::method::*;
use amqp_engine::{ConsumeOptions, Error, Properties, Publish, Queue};
use tokio::time::Instant;

use super::support::*;

#[tokio::test(start_paused = true)]
async fn a_late_reply_does_not_reach_the_next_caller() {
    let Script { channel, mut peer, .. } = Script::start().await;
    let start = Instant::now();
    assert_matches!(channel.declare_queue(&Queue::quorum("first")).await, Err(Error::Timeout(_)));
    assert_elapsed(start, 60 * SECOND);

    let second = Queue::quorum("second");
    let (declared, ()) = tokio::join!(channel.declare_queue(&second), async {
        let first = peer.expect_any(1, QueueDeclare::ID).await;
        peer.expect_silence(SECOND).await;
        peer.reply_to(&first).await;
        peer.answer(1, QueueDeclare::ID).await;
    });
    assert_eq!(declared.unwrap().name, "second");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_given_up_before_its_turn_is_never_sent() {
    let mut script = Script::start().await;
    still_waits(script.channel.inspect_queue("q")).await;
    still_waits(script.channel.purge_queue("q")).await;
    let _behind_it = script.publish("").await;

    script.peer.answer(1, QueueDeclare::ID).await;
    script.peer.expect_publish(1).await;
    script.peer.expect_silence(SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_channel_that_nobody_came_for_is_closed_and_its_number_used_again() {
    let mut script = Script::start().await;
    still_waits(script.connection.open_channel()).await;
    script.peer.accept_channel(2).await;
    script.peer.answer(2, ChannelClose::ID).await;
    idle().await;
    script.open(2).await;
}

#[tokio::test(start_paused = true)]
async fn a_channel_whose_open_never_left_is_not_closed_on_the_wire() {
    let mut script = Script::start().await;
    let _confirm = script.stall_writes().await;
    still_waits(script.connection.open_channel()).await;
    // The abandoned channel's close times out meanwhile.
    tokio::time::sleep(20 * SECOND).await;

    script.peer.expect_publish(1).await;
    script.peer.expect_silence(SECOND).await;
    script.open(2).await;
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_nobody_came_for_is_cancelled_and_its_deliveries_go_back() {
    let mut script = Script::start().await;
    still_waits(script.channel.consume("q", &ConsumeOptions::new().tag("c"))).await;
    script.peer.accept_consumer(1).await;
    script.deliver(1..=1).await;
    script.peer.answer(1, BasicCancel::ID).await;
    script.peer.expect(1, BasicNack { delivery_tag: 1, multiple: false, requeue: true }).await;
}

#[tokio::test(start_paused = true)]
async fn a_message_that_nobody_came_to_get_goes_back() {
    let Script { channel, mut peer, .. } = Script::start().await;
    let mut answer = async |delivery_tag| {
        peer.expect_any(1, BasicGet::ID).await;
        let found = BasicGetOk { delivery_tag, ..BasicGetOk::default() };
        peer.send_message(1, found, &Properties::default(), b"").await;
        peer.expect(1, BasicNack { delivery_tag, multiple: false, requeue: true }).await;
    };
    still_waits(channel.get("q")).await;
    answer(1).await;

    // This time the reply arrives first, and the future is dropped without seeing it.
    let mut get = Box::pin(channel.get("q"));
    still_waits(&mut get).await;
    tokio::join!(answer(2), async {
        idle().await;
        drop(get);
    });
}

#[tokio::test(start_paused = true)]
async fn a_publish_that_is_dropped_while_it_waits_for_room_takes_nothing() {
    let mut script = Script::with(|options| options.publish_limits.messages = 1).await;
    let first = script.publish("first").await;
    still_waits(script.channel.publish(&Publish::new("", "q", "dropped"))).await;
    script.peer.expect_publish(1).await;
    script.peer.send(1, ack(1)).await;
    first.await.unwrap();

    let _last = script.channel.try_publish(&Publish::new("", "q", "last")).unwrap();
    assert_eq!(script.peer.expect_publish(1).await.body, "last");
}

#[tokio::test(start_paused = true)]
async fn a_half_written_message_is_finished_before_its_channel_says_anything_else() {
    let mut script = Script::start().await;
    drop(script.stall_writes().await);
    script.peer.send(1, ChannelClose::default()).await;
    idle().await;
    script.peer.expect_publish(1).await;
    script.peer.expect(1, ChannelCloseOk {}).await;
}
