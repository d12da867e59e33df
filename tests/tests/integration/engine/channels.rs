//! The lives of channels and connections.

use amqp_codec::method::*;
use amqp_engine::{
    Connection, ConsumeOptions, Error, Publish, PublishError, Queue, QueueKind, ReplyCode, Status,
};
use broker_kit_tests::{RabbitMq, unique};
use tokio::task::JoinSet;

use super::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrent_calls_each_get_their_own_reply() {
    let real = Real::classic().await;
    let mut tasks = JoinSet::new();
    for _ in 0..30 {
        let (channel, queue) = (real.channel.clone(), Queue::exclusive(unique("concurrent")));
        tasks.spawn(async move {
            assert_eq!(channel.declare_queue(&queue).await.unwrap().name, queue.name);
        });
    }
    tasks.join_all().await;
}

#[tokio::test]
async fn channel_numbers_are_used_again_after_either_side_closes() {
    let (real, missing) = (Real::classic().await, unique("missing"));
    for round in 0..2100 {
        let channel = real.connection.open_channel().await.unwrap();
        assert_eq!(channel.number(), 2);
        match round % 50 {
            0 => assert_eq!(
                channel_code(channel.inspect_queue(&missing).await),
                ReplyCode::NOT_FOUND
            ),
            _ => channel.close().await.unwrap(),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_number_is_not_used_again_before_close_ok() {
    let mut script = Script::with(|options| options.channel_max = 2).await;
    still_waits(script.channel.close()).await;
    let close = script.peer.expect_any(1, ChannelClose::ID).await;
    let _second = script.open(2).await;
    assert_matches!(script.connection.open_channel().await, Err(Error::ChannelLimit(2)));

    script.peer.reply_to(&close).await;
    script.channel.close().await.unwrap();
    script.open(1).await;
}

#[tokio::test]
async fn cleanup_on_a_channel_that_the_broker_closed_harms_neither_connection_nor_successor() {
    let real = Real::classic().await;
    real.fill(1).await;
    let doomed = real.connection.open_channel().await.unwrap();
    let mut consumer = doomed.consume(&real.queue, &ConsumeOptions::new()).await.unwrap();
    let stale = next(&mut consumer).await;
    assert_eq!(channel_code(doomed.inspect_queue(&unique("missing")).await), ReplyCode::NOT_FOUND);

    let successor = real.connection.open_channel().await.unwrap();
    let mut heir = successor.consume(&real.queue, &ConsumeOptions::new()).await.unwrap();
    let again = next(&mut heir).await;
    assert_eq!((successor.number(), again.tag()), (doomed.number(), stale.tag()));

    let (_, stale) = stale.into_parts();
    assert!(!stale.is_live() && !doomed.is_open());
    for result in [stale.ack(), consumer.cancel().await, doomed.close().await, doomed.close().await]
    {
        assert_eq!(channel_code(result), ReplyCode::NOT_FOUND);
    }
    drop((consumer, doomed));
    again.ack().unwrap();
    successor.close().await.unwrap();
    real.connection.close().await.unwrap();
}

#[tokio::test]
async fn closing_twice_is_harmless_and_later_calls_fail_here() {
    let real = Real::classic().await;
    for _ in 0..2 {
        real.channel.close().await.unwrap();
    }
    assert_matches!(real.channel.inspect_queue(&real.queue).await, Err(Error::Closed));
    assert_matches!(real.channel.closed().await, Error::Closed);
    for _ in 0..2 {
        real.connection.close().await.unwrap();
    }
    assert_matches!(real.connection.open_channel().await, Err(Error::Closed));
    assert_matches!(real.connection.status(), Status::Closed(Error::Closed));
}

#[tokio::test(start_paused = true)]
async fn crossing_channel_closes_are_both_answered_before_the_number_is_free() {
    let mut script = Script::start().await;
    still_waits(script.channel.close()).await;
    let ours = script.peer.expect_any(1, ChannelClose::ID).await;
    script.peer.close_channel(1, ReplyCode::PRECONDITION_FAILED, BasicAck::ID).await;
    assert_eq!(channel_code(script.channel.close().await), ReplyCode::PRECONDITION_FAILED);

    let _second = script.open(2).await;
    script.peer.reply_to(&ours).await;
    idle().await;
    script.open(1).await;
}

#[tokio::test(start_paused = true)]
async fn a_channel_close_that_crosses_the_brokers_connection_close_ends_with_its_reason() {
    let Script { channel, mut peer, .. } = Script::start().await;
    let (closed, ()) = tokio::join!(channel.close(), async {
        peer.expect_any(1, ChannelClose::ID).await;
        peer.close_connection(ReplyCode::CONNECTION_FORCED, "shutdown").await;
    });
    assert_matches!(closed, Err(Error::ConnectionClosed(why)) if why.text == "shutdown");
}

#[tokio::test(start_paused = true)]
async fn crossing_connection_closes_are_answered() {
    let Script { connection, mut peer, channel: _channel } = Script::start().await;
    let (closed, ()) = tokio::join!(connection.close(), async {
        peer.answer_until(ConnectionClose::ID).await;
        peer.close_connection(ReplyCode::CONNECTION_FORCED, "shutdown").await;
    });
    assert_matches!(closed, Err(Error::ConnectionClosed(_)));
}

#[tokio::test(start_paused = true)]
async fn a_close_overtakes_neither_a_call_nor_a_confirm() {
    let mut script = Script::start().await;
    let (confirm, peer) = (script.publish("").await, &mut script.peer);
    let (inspected, closed, ()) =
        tokio::join!(script.channel.inspect_queue("q"), script.channel.close(), async {
            peer.expect_publish(1).await;
            let call = peer.expect_any(1, QueueDeclare::ID).await;
            peer.expect_silence(SECOND).await;
            peer.reply_to(&call).await;
            peer.expect_silence(SECOND).await;
            peer.send(1, ack(1)).await;
            peer.answer(1, ChannelClose::ID).await;
        });
    assert_matches!((inspected, closed, confirm.await), (Ok(_), Ok(()), Ok(())));
}

#[tokio::test]
async fn a_forced_close_gives_every_waiter_the_one_cause() {
    let (mut options, name) = (options(), unique("forced"));
    options.name = Some(name.clone());
    let real = Real::with(&options, QueueKind::Classic).await;
    real.fill(1).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    let held = next(&mut consumer).await;
    let closing =
        tokio::task::spawn_blocking(move || RabbitMq::shared().close_connections_named(&name));
    assert_eq!(closing.await.unwrap(), 1);

    let ended = soon(consumer.recv()).await.unwrap().unwrap_err();
    let Err(PublishError::NotSent(unsent)) = real.channel.try_publish(&Publish::new("", "", ""))
    else {
        panic!("a dead channel took a message");
    };
    let others = [held.ack(), real.channel.close().await, real.connection.close().await];
    for cause in others.map(Result::unwrap_err).into_iter().chain([ended, unsent]) {
        assert_matches!(cause, Error::ConnectionClosed(why) if why.code == ReplyCode::CONNECTION_FORCED);
    }
}

#[tokio::test(start_paused = true)]
async fn an_abort_drops_the_socket_without_a_word() {
    let mut script = Script::start().await;
    let confirm = script.publish("").await;
    script.peer.expect_publish(1).await;
    script.connection.abort(Error::Timeout("by choice"));
    assert_matches!(soon(confirm).await, Err(PublishError::Unknown(Error::Timeout("by choice"))));
    script.peer.expect_hang_up().await;
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_closes_cleanly() {
    let Script { connection, channel, mut peer } = Script::start().await;
    drop(connection);
    peer.expect_silence(SECOND).await;
    drop(channel);
    peer.answer(1, ChannelClose::ID).await;
    peer.answer(0, ConnectionClose::ID).await;
    peer.expect_hang_up().await;
}

#[tokio::test]
async fn a_close_does_not_wait_for_a_caller_that_holds_a_delivery_and_reads_nothing() {
    let real = Real::classic().await;
    real.fill(50).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    let held = next(&mut consumer).await;
    let _never_awaited = real.channel.try_publish(&Publish::new("", &real.queue, "")).unwrap();
    real.connection.close().await.unwrap();
    assert_matches!(held.ack(), Err(Error::Closed));
    until_left(&real.queue, 51).await;
}

#[test]
fn a_runtime_that_shuts_down_fails_waiters_elsewhere() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let home = runtime();
    let connection = home.block_on(Connection::connect(&options())).unwrap();
    drop(home);
    assert_matches!(runtime().block_on(soon(connection.closed())), Error::Io(_));
}
