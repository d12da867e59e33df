//! Bounded memory, and fair shares of the socket.

use amqp_codec::FrameKind;
use amqp_codec::method::{BasicCancel, BasicDeliver};
use amqp_engine::{
    ConsumeOptions, Error, Heartbeat, Publish, PublishError, PublishLimits, PublishLog, Status,
};
use tokio::time::{Instant, timeout};

use super::support::*;

const MEBIBYTE: usize = 1 << 20;

#[tokio::test(start_paused = true)]
async fn a_fast_publisher_waits_at_the_byte_budget_until_a_confirm_makes_room() {
    let mut script = Script::with(|options| options.publish_limits.bytes = 100_000).await;
    let publish = Publish::new("", "q", patterned(10_000));
    let taken: Vec<_> = std::iter::from_fn(|| script.channel.try_publish(&publish).ok()).collect();
    assert_eq!(taken.len(), 10);
    assert_matches!(script.channel.try_publish(&publish), Err(PublishError::NotSent(Error::Full)));

    let start = Instant::now();
    let hasty = script.channel.publish(&within(SECOND, publish.clone())).await;
    assert_matches!(hasty, Err(PublishError::NotSent(Error::Timeout(_))));
    assert_elapsed(start, SECOND);

    let mut waiting = Box::pin(script.channel.publish(&publish));
    still_waits(&mut waiting).await;
    script.peer.send(1, ack(1)).await;
    assert_matches!(soon(waiting).await, Ok(_));
}

#[tokio::test(start_paused = true)]
async fn publishers_get_room_in_the_order_in_which_they_asked() {
    let mut script = Script::with(|options| options.publish_limits.messages = 1).await;
    for index in 0..5 {
        let channel = script.channel.clone();
        tokio::spawn(async move { confirmed(&channel, &Publish::new("", "q", vec![index])).await });
        idle().await;
    }
    for index in 0..5 {
        assert_eq!(script.peer.expect_publish(1).await.body[..], [index]);
        script.peer.send(1, ack(u64::from(index) + 1)).await;
    }
}

#[tokio::test]
async fn a_long_run_of_publishes_stays_within_its_limits_and_leaves_nothing_behind() {
    let (real, mut limits) = (Real::classic().await, PublishLimits::default());
    limits.messages = 500;
    let log = PublishLog::new(limits);
    real.channel.attach(&log).unwrap();
    let publish = Publish::new("", "nowhere", patterned(256)).allow_unroutable();
    for _ in 0..20_000 {
        drop(soon(log.append(&publish)).await.unwrap());
        assert!(log.stats().in_flight <= 500);
    }
    soon(log.drained_to(0)).await;
    assert_eq!((log.stats().confirmed, log.stats().bytes_in_flight), (20_000, 0));
}

#[tokio::test(start_paused = true)]
async fn a_publisher_that_never_waits_still_lets_the_driver_write() {
    let Script { channel, mut peer, .. } = Script::start().await;
    let reader = tokio::spawn(async move { (peer.expect_publish(1).await, peer) });
    for _ in 0..5000 {
        drop(channel.publish(&Publish::new("", "q", "")).await.unwrap());
    }
    assert!(reader.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_large_message_does_not_hold_up_other_channels() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new()).await;
    let bulk = script.open(2).await;
    let _large = bulk.try_publish(&Publish::new("", "q", vec![0; 8 * MEBIBYTE])).unwrap();
    script.deliver(1..=1).await;
    next(&mut consumer).await.ack().unwrap();
    let _small = script.publish("small").await;

    let (mut bulk_bytes, mut small_frames) = (0, 0);
    // The ack, and the method, header and body of the small message.
    while small_frames < 4 {
        match script.peer.receive_frame().await.unwrap().head {
            head if head.channel == 2 => bulk_bytes += head.size as usize,
            _ => small_frames += 1,
        }
    }
    assert!(bulk_bytes < MEBIBYTE, "{bulk_bytes} bytes went first");
}

#[tokio::test(start_paused = true)]
async fn large_bodies_keep_a_window_ahead_of_another_channels_unconfirmed_small_message() {
    /// The body bytes that arrive before the clock moves on by a tick.
    async fn bulk_bytes(script: &mut Script) -> usize {
        let (start, mut bytes) = (Instant::now(), 0);
        loop {
            let head = script.peer.receive_frame().await.unwrap().head;
            if Instant::now() > start {
                return bytes;
            }
            bytes += if head.kind == FrameKind::Body { head.size as usize } else { 0 };
        }
    }

    let mut script = Script::start().await;
    let bulk = script.open(2).await;
    let _small = script.publish("small").await;
    script.peer.expect_publish(1).await;
    let _large = bulk.try_publish(&Publish::new("", "q", vec![0; 8 * MEBIBYTE])).unwrap();

    // Without a confirm, each tick opens one more window, so the body is slowed and never stopped.
    for _ in 0..3 {
        let bytes = bulk_bytes(&mut script).await;
        assert!((MEBIBYTE / 4..MEBIBYTE).contains(&bytes), "{bytes} bytes in one tick");
    }
}

#[tokio::test(start_paused = true)]
async fn small_messages_that_are_kept_pin_a_bounded_number_of_read_buffers() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new().no_ack()).await;
    let (filler, mut kept) = (vec![0; 131_064], Vec::new());
    for _ in 0..100 {
        for body in [&b"small"[..], &filler, &filler] {
            script.peer.deliver(1, "c", 1, body).await;
        }
        kept.push(take(&mut consumer, 3).await.swap_remove(0));
    }
    // A body that was copied out has its allocation to itself.
    let pinning = kept.iter().filter(|message| !message.body().is_unique()).count();
    assert!((1..=32).contains(&pinning), "{pinning} of {} pin a buffer", kept.len());
}

/// Sends messages of 1 MiB until the client stops reading, which is in the middle of one.
/// Returns how many were begun, and the rest of the last.
async fn flood(script: &mut Script) -> (usize, Vec<u8>) {
    let deliver = BasicDeliver { consumer_tag: "c".into(), ..Default::default() };
    let frames = script.peer.encode_message(1, deliver, &Default::default(), &vec![0; MEBIBYTE]);
    for count in 1..100 {
        let mut rest = &frames[..];
        if timeout(SECOND, script.peer.send_all(&mut rest)).await.is_err() {
            return (count, rest.to_vec());
        }
    }
    panic!("the client reads without bound");
}

#[tokio::test(start_paused = true)]
async fn a_backlog_without_prefetch_stops_the_reading_and_not_the_heartbeats() {
    let mut script =
        Script::with(|options| options.heartbeat = Heartbeat::Every(10 * SECOND)).await;
    let mut consumer = script.consume(ConsumeOptions::new().no_ack()).await;
    let (count, rest) = flood(&mut script).await;
    assert_matches!(count, 32..=34);
    for _ in 0..20 {
        assert_eq!(script.peer.receive_frame().await.unwrap().head.kind, FrameKind::Heartbeat);
    }
    assert_matches!(script.connection.status(), Status::Open);
    tokio::join!(take(&mut consumer, count), script.peer.send_bytes(&rest));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_does_not_keep_a_confirm_or_a_cancel_ok_from_its_waiter() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new().no_ack()).await;
    let (count, rest) = flood(&mut script).await;

    let confirm = script.publish("").await;
    script.peer.expect_publish(1).await;
    script.peer.send_bytes(&rest).await;
    script.peer.send(1, ack(1)).await;
    soon(confirm).await.unwrap();

    tokio::join!(consumer.cancel(), script.peer.answer(1, BasicCancel::ID)).0.unwrap();
    take(&mut consumer, count).await;
    assert_matches!(consumer.recv().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_falls_ever_further_behind_a_waiter_is_cancelled_and_loses_nothing() {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new().no_ack()).await;
    let _unconfirmed = script.publish("").await;
    script.peer.expect_publish(1).await;
    let body = vec![0; MEBIBYTE];
    for tag in 1..=140 {
        script.peer.deliver(1, "c", tag, &body).await;
    }
    script.peer.answer(1, BasicCancel::ID).await;
    take(&mut consumer, 140).await;
    assert_matches!(consumer.recv().await, Some(Err(Error::ConsumerOverrun)));
    assert_matches!(soon(consumer.recv()).await, None);
}
