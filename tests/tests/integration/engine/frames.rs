//! Splitting, joining and negotiating the size of frames.

use amqp_codec::method::{BasicDeliver, ConnectionTune};
use amqp_codec::{EncodeError, FrameHead, FrameKind};
use amqp_engine::{
    ConsumeOptions, Error, Properties, Publish, PublishError, Queue, QueueKind, Table,
};
use broker_kit_tests::scripted::{self, Greeting};
use tokio::task::JoinSet;

use super::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn bodies_of_every_size_make_the_round_trip() {
    for frame_max in [8192, 131_072] {
        let mut options = options();
        options.frame_max = frame_max;
        let real = Real::with(&options, QueueKind::Quorum).await;
        let payload = frame_max as usize - 8;
        let edges = [0, 16_384, 16_385, payload - 1, payload, payload + 1, 2 * payload, 4 << 20];
        let bodies: Vec<_> = edges.into_iter().chain(1..500).map(patterned).collect();

        let mut confirms = Vec::new();
        for body in &bodies {
            confirms
                .push(real.channel.publish(&Publish::new("", &real.queue, body)).await.unwrap());
        }
        all_confirmed(confirms).await;
        let mut consumer = real.consume(ConsumeOptions::new()).await;
        for body in &bodies {
            let delivery = next(&mut consumer).await;
            assert!(delivery.body() == body, "a body of {} bytes differs", body.len());
            delivery.ack().unwrap();
        }
        real.connection.close().await.unwrap();
        until_left(&real.queue, 0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_is_reassembled_across_any_read_boundary() {
    let mut script = Script::with(|options| options.frame_max = 8192).await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    let body = patterned(8192 + 100);
    let deliver = BasicDeliver { consumer_tag: "c".into(), delivery_tag: 1, ..Default::default() };
    for byte in script.peer.encode_message(1, deliver, &Properties::default(), &body) {
        script.peer.send_bytes(&[byte]).await;
        tokio::task::yield_now().await;
    }
    assert!(next(&mut consumer).await.body() == &body);
}

#[tokio::test(start_paused = true)]
async fn frames_of_several_channels_and_heartbeats_may_interleave() {
    let mut script = Script::start().await;
    let (second, options) = (script.open(2).await, ConsumeOptions::new().tag("c"));
    let mut consumers = [
        script.consume(options.clone()).await,
        tokio::join!(second.consume("q", &options), script.peer.accept_consumer(2)).0.unwrap(),
    ];
    let deliver = BasicDeliver { consumer_tag: "c".into(), delivery_tag: 1, ..Default::default() };
    for channel in [1, 2] {
        script.peer.send(channel, deliver).await;
    }
    let four_bytes = [0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0];
    for (kind, channel, payload) in [
        (FrameKind::Header, 1, &four_bytes[..]),
        (FrameKind::Body, 1, b"ab"),
        (FrameKind::Header, 2, &four_bytes),
        (FrameKind::Heartbeat, 0, b""),
        (FrameKind::Body, 2, b"wx"),
        (FrameKind::Body, 1, b"cd"),
        (FrameKind::Body, 2, b"yz"),
    ] {
        script.peer.send_frame(kind, channel, payload).await;
    }
    assert_eq!(next(&mut consumers[0]).await.body(), "abcd");
    assert_eq!(next(&mut consumers[1]).await.body(), "wxyz");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_comes_between_the_frames_of_a_message() {
    let real = Real::classic().await;
    let mut tasks = JoinSet::new();
    for index in 0..100 {
        let (channel, queue) = (real.channel.clone(), real.queue.clone());
        tasks.spawn(async move {
            let body = patterned(if index % 4 == 0 { 300_000 } else { index });
            let confirm = channel.publish(&Publish::new("", &queue, body)).await.unwrap();
            channel.declare_queue(&Queue::classic(&queue)).await.unwrap();
            confirm.await.unwrap();
        });
    }
    soon(tasks.join_all()).await;

    let last = real.channel.publish(&Publish::new("", &real.queue, patterned(1 << 20))).await;
    real.channel.close().await.unwrap();
    last.unwrap().await.unwrap();
    until_left(&real.queue, 101).await;
}

#[tokio::test]
async fn headers_larger_than_a_frame_fail_that_publish_alone() {
    let real = Real::classic().await;
    for size in [131_072 - 30, 180_000] {
        let headers = Table::new().with("error", &"x".repeat(size));
        let properties = Properties { headers: Some(headers.view()), ..Properties::default() };
        let publish = Publish::new("", &real.queue, "").properties(properties);
        assert_matches!(
            real.channel.publish(&publish).await,
            Err(PublishError::NotSent(Error::Encode(EncodeError::FrameTooLarge { .. })))
        );
    }
    real.fill(1).await;
}

#[tokio::test(start_paused = true)]
async fn a_header_frame_that_dead_lettering_grew_past_frame_max_is_accepted() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    let headers = Table::new().with("x-death", &"x".repeat(300_000));
    let properties = Properties { headers: Some(headers.view()), ..Properties::default() };
    let deliver = BasicDeliver { consumer_tag: "c".into(), delivery_tag: 1, ..Default::default() };
    script.peer.send_message(1, deliver, &properties, b"body").await;
    let delivery = next(&mut consumer).await;
    assert!(delivery.properties() == properties && delivery.body() == "body");
}

#[tokio::test(start_paused = true)]
async fn a_frame_that_announces_gigabytes_ends_the_connection_at_once() {
    let mut script = Script::start().await;
    let head = FrameHead { kind: FrameKind::Method, channel: 1, size: u32::MAX };
    script.peer.send_bytes(&head.to_bytes()).await;
    assert_matches!(soon(script.connection.closed()).await, Error::Protocol(_));
}

#[tokio::test]
async fn the_broker_accepts_whatever_limits_are_asked_for() {
    for (frame_max, agreed) in [(4096, 8192), (0, 131_072), (u32::MAX, 131_072)] {
        let mut options = options();
        (options.frame_max, options.channel_max) = (frame_max, 0);
        let real = Real::with(&options, QueueKind::Classic).await;
        let tuning = real.connection.tuning();
        assert_eq!((tuning.frame_max.get(), tuning.channel_max), (agreed, 2047));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_without_limits_gets_ours() {
    let unlimited = Greeting { tune: ConnectionTune::default(), ..Greeting::default() };
    for (asked, agreed) in [((0, 0), (u16::MAX, 131_072)), ((9, 10_000), (9, 10_000))] {
        let mut options = scripted::options();
        (options.channel_max, options.frame_max) = asked;
        let (_connection, _peer, login) = scripted::connect_with(&options, &unlimited).await;
        assert_eq!((login.tune.channel_max, login.tune.frame_max), agreed);
    }
}
