//! A broker that has stopped reading.

use amqp_codec::method::{ChannelFlow, ChannelFlowOk, ConnectionBlocked, ConnectionUnblocked};
use amqp_engine::{
    ConnectOptions, ConsumeOptions, Error, Publish, PublishError, QueueKind, Status,
};
use broker_kit_tests::RabbitMq;
use broker_kit_tests::launcher::Alarm;
use tokio::time::Instant;

use super::support::*;

/// Ends the alarm also if the test fails, for the sake of the next.
struct Alarmed<'a>(&'a RabbitMq);

impl Drop for Alarmed<'_> {
    fn drop(&mut self) {
        self.0.clear_alarm(Alarm::Memory);
    }
}

/// The broker blocks a connection only once it publishes.
async fn get_blocked(real: &Real) {
    drop(real.channel.publish(&Publish::new("", "nowhere", "").allow_unroutable()).await.unwrap());
    let mut status = real.connection.watch_status();
    soon(status.wait_for(|status| matches!(status, Status::Blocked(_)))).await.unwrap();
}

#[tokio::test]
async fn an_alarm_blocks_publishers_alone_and_their_deadlines_hold() {
    let broker = strict_broker().await;
    let mut options: ConnectOptions = broker.url().parse().unwrap();
    options.close_timeout = SECOND / 4;
    let start = async || Real::with(&options, QueueKind::Classic).await;
    let (patient, hasty, consuming) = (start().await, start().await, start().await);
    patient.fill(3).await;
    broker.raise_alarm(Alarm::Memory);
    let alarm = Alarmed(&broker);

    get_blocked(&patient).await;
    get_blocked(&hasty).await;
    let waiting = patient.channel.publish(&Publish::new("", &patient.queue, "")).await.unwrap();
    assert_matches!(hasty.connection.status(), Status::Blocked(why) if why.contains("memory"));

    let late = within(SECOND / 10, Publish::new("", &hasty.queue, ""));
    let late = confirmed(&hasty.channel, &late).await;
    let closed = soon(hasty.connection.close()).await;
    let options = ConsumeOptions::new().prefetch(1);
    let mut consumer = consuming.channel.consume(&patient.queue, &options).await.unwrap();
    for _ in 0..3 {
        next(&mut consumer).await.ack().unwrap();
    }
    drop(alarm);

    assert_matches!(late, Err(PublishError::NotSent(Error::Timeout(_))));
    assert_matches!(closed, Err(Error::Timeout(_)));
    soon(waiting).await.unwrap();
    assert_matches!(patient.connection.status(), Status::Open);
}

#[tokio::test(start_paused = true)]
async fn publishes_wait_out_a_block_and_one_that_expires_is_never_written() {
    let mut script = Script::start().await;
    script.peer.send(0, ConnectionBlocked { reason: "low on memory".into() }).await;
    idle().await;
    let start = Instant::now();
    let hasty = script.channel.publish(&within(SECOND, Publish::new("", "q", "hasty"))).await;
    let patient = script.publish("patient").await;
    assert_matches!(soon(hasty.unwrap()).await, Err(PublishError::NotSent(Error::Timeout(_))));
    assert_elapsed(start, SECOND);
    script.peer.expect_silence(SECOND).await;

    script.peer.send(0, ConnectionUnblocked {}).await;
    assert_eq!(script.peer.expect_publish(1).await.body, "patient");
    script.peer.send(1, ack(1)).await;
    patient.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn closing_a_channel_keeps_its_deadline_while_the_socket_is_full() {
    let script = Script::start().await;
    let confirm = script.stall_writes().await;
    let start = Instant::now();
    assert_matches!(soon(script.channel.close()).await, Err(Error::Timeout(_)));
    assert_elapsed(start, 10 * SECOND);
    assert_matches!(confirm.await, Err(PublishError::Unknown(Error::Timeout(_))));
}

#[tokio::test(start_paused = true)]
async fn closing_the_connection_falls_back_to_dropping_the_socket() {
    let mut script = Script::start().await;
    let (half_written, unwritten) = (script.stall_writes().await, script.publish("").await);
    let start = Instant::now();
    assert_matches!(soon(script.connection.close()).await, Err(Error::Timeout(_)));
    assert_elapsed(start, 10 * SECOND);
    assert_matches!(half_written.await, Err(PublishError::Unknown(_)));
    assert_matches!(unwritten.await, Err(PublishError::NotSent(_)));
    // No polite close follows half a message.
    script.peer.expect_hang_up().await;
}

#[tokio::test(start_paused = true)]
async fn channel_flow_is_answered_and_obeyed() {
    let mut script = Script::start().await;
    script.peer.send(1, ChannelFlow { active: false }).await;
    script.peer.expect(1, ChannelFlowOk { active: false }).await;
    let _confirm = script.publish("held").await;
    script.peer.expect_silence(SECOND).await;
    script.peer.send(1, ChannelFlow { active: true }).await;
    script.peer.expect(1, ChannelFlowOk { active: true }).await;
    script.peer.expect_publish(1).await;
}
