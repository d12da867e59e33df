//! Heartbeats.

use amqp_codec::FrameKind;
use amqp_engine::{ConnectOptions, ConsumeOptions, Error, Heartbeat, QueueKind, Status};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::scripted::{self, Greeting};
use broker_kit_tests::{Proxy, RabbitMq};
use tokio::time::{Instant, sleep};

use super::support::*;

async fn every_ten_seconds() -> Script {
    Script::with(|options| options.heartbeat = Heartbeat::Every(10 * SECOND)).await
}

#[tokio::test(start_paused = true)]
async fn unset_off_and_an_interval_are_three_different_wishes() {
    for (wish, offer, agreed) in [
        (scripted::options().heartbeat, 60, 30),
        (Heartbeat::Every(20 * SECOND), 0, 20),
        (Heartbeat::Every(20 * SECOND), 5, 5),
        (Heartbeat::Every(SECOND / 10), 60, 1),
        (Heartbeat::Every(std::time::Duration::MAX), 0, u16::MAX),
        (Heartbeat::Off, 60, 0),
        (Heartbeat::BrokerDefault, 60, 60),
        (Heartbeat::BrokerDefault, 0, 0),
    ] {
        let (mut options, mut greeting) = (scripted::options(), Greeting::default());
        (options.heartbeat, greeting.tune.heartbeat) = (wish, offer);
        let (_connection, _peer, login) = scripted::connect_with(&options, &greeting).await;
        assert_eq!(login.tune.heartbeat, agreed, "{wish:?} against {offer}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_only_receives_beats_every_half_interval() {
    let mut script = every_ten_seconds().await;
    let _unread = script.consume(ConsumeOptions::new().no_ack()).await;
    for tag in 1..=10 {
        let start = Instant::now();
        script.deliver(tag..=tag).await;
        let frame = script.peer.receive_frame().await.unwrap();
        assert_eq!(frame.head.kind, FrameKind::Heartbeat);
        assert_elapsed(start, 5 * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn two_silent_intervals_end_the_connection_for_every_waiter() {
    let mut script = every_ten_seconds().await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    let start = Instant::now();
    assert_matches!(script.channel.inspect_queue("q").await, Err(Error::HeartbeatTimeout));
    assert_elapsed(start, 20 * SECOND);
    assert_matches!(consumer.recv().await, Some(Err(Error::HeartbeatTimeout)));
    assert_matches!(consumer.recv().await, None);
}

#[tokio::test(start_paused = true)]
async fn any_byte_counts_as_a_sign_of_life() {
    let mut script = every_ten_seconds().await;
    for byte in [8, 0, 0, 0, 0, 0, 0, 0xCE].repeat(3) {
        sleep(19 * SECOND).await;
        script.peer.send_bytes(&[byte]).await;
    }
    assert_matches!(script.connection.status(), Status::Open);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_write_is_not_death_while_the_broker_beats() {
    let mut script = every_ten_seconds().await;
    let confirm = script.stall_writes().await;
    for _ in 0..20 {
        sleep(10 * SECOND).await;
        script.peer.send_frame(FrameKind::Heartbeat, 0, b"").await;
    }
    script.peer.expect_publish(1).await;
    script.peer.send(1, ack(1)).await;
    confirm.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn with_heartbeats_off_an_idle_connection_stays_silent_and_open() {
    let mut script = Script::start().await;
    assert_matches!(
        tokio::time::timeout(86_400 * SECOND, script.peer.receive_frame()).await,
        Err(_)
    );
    assert_matches!(script.connection.status(), Status::Open);
}

#[tokio::test]
async fn an_idle_link_lives_and_one_that_vanishes_without_a_word_is_noticed() {
    let proxy = Proxy::start(RabbitMq::shared().address()).unwrap();
    let mut options: ConnectOptions = RabbitMq::url_at(proxy.address()).parse().unwrap();
    options.heartbeat = Heartbeat::Every(SECOND);
    let real = Real::with(&options, QueueKind::Classic).await;
    // The broker drops a silent client within three intervals.
    assert_matches!(tokio::time::timeout(7 * SECOND / 2, real.connection.closed()).await, Err(_));

    proxy.stall(Direction::Both);
    assert_matches!(soon(real.connection.closed()).await, Error::HeartbeatTimeout);
}
