//! A log that outlives its channels.

use amqp_codec::EncodeError;
use amqp_engine::{
    Confirm, ConsumeOptions, Error, Properties, Publish, PublishError, PublishLimits, PublishLog,
    Refusal, ReplyCode, Table,
};
use broker_kit_tests::unique;
use tokio::time::Instant;

use super::support::*;

fn new_log() -> PublishLog {
    let log = PublishLog::new(PublishLimits::default());
    let kept = log.clone();
    tokio::spawn(async move { kept.keep_deadlines().await });
    log
}

fn append(log: &PublishLog, body: &[u8]) -> Confirm {
    log.try_append(&Publish::new("", "q", body)).unwrap()
}

async fn lose(script: Script) {
    drop(script.peer);
    soon(script.connection.closed()).await;
}

#[tokio::test(start_paused = true)]
async fn the_unconfirmed_are_sent_again_in_order_on_any_channel_and_frame_size() {
    let (log, mut first) = (new_log(), Script::start().await);
    first.channel.attach(&log).unwrap();
    let bodies = [1, 2, 12_000, 4, 200_000, 0].map(patterned);
    let mut confirms: Vec<_> = bodies.iter().map(|body| append(&log, body)).collect();
    for _ in &bodies {
        first.peer.expect_publish(1).await;
    }
    first.peer.send(1, ack(1)).await;
    first.peer.send(1, ack(4)).await;
    lose(first).await;
    confirms.push(append(&log, b"meanwhile"));

    let mut second = Script::with(|options| options.frame_max = 8192).await;
    let channel = second.open(2).await;
    channel.attach(&log).unwrap();
    confirms.push(append(&log, b"after"));
    for body in [&bodies[1][..], &bodies[2], &bodies[4], &bodies[5], b"meanwhile", b"after"] {
        assert!(second.peer.expect_publish(2).await.body == body);
    }
    second.peer.send(2, ack_up_to(6)).await;
    all_confirmed(confirms).await;
    let stats = log.stats();
    assert_eq!((stats.accepted, stats.confirmed), (8, 8));
    assert_eq!((stats.in_flight, stats.bytes_in_flight), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn headers_that_no_longer_fit_a_frame_fail_alone() {
    let (log, headers) = (new_log(), Table::new().with("large", &"x".repeat(10_000)));
    let properties = Properties { headers: Some(headers.view()), ..Properties::default() };
    let large = log.try_append(&Publish::new("", "q", "").properties(properties)).unwrap();
    let _small = append(&log, b"small");

    let mut script = Script::with(|options| options.frame_max = 8192).await;
    script.channel.attach(&log).unwrap();
    assert_eq!(script.peer.expect_publish(1).await.body, "small");
    assert_matches!(
        large.await,
        Err(PublishError::NotSent(Error::Encode(EncodeError::FrameTooLarge { .. })))
    );
}

#[tokio::test(start_paused = true)]
async fn at_its_deadline_a_message_is_unknown_if_it_was_ever_written_and_else_not_sent() {
    let (log, mut first, start) = (new_log(), Script::start().await, Instant::now());
    let due_in = |span| log.try_append(&within(span, Publish::new("", "q", "hasty"))).unwrap();
    first.channel.attach(&log).unwrap();
    let written = due_in(5 * SECOND);
    first.peer.expect_publish(1).await;
    lose(first).await;
    let (unwritten, _patient) = (due_in(2 * SECOND), append(&log, b"patient"));

    assert_matches!(soon(unwritten).await, Err(PublishError::NotSent(Error::Timeout(_))));
    assert_elapsed(start, 2 * SECOND);
    assert_matches!(soon(written).await, Err(PublishError::Unknown(Error::Timeout(_))));
    assert_elapsed(start, 5 * SECOND);

    let mut second = Script::start().await;
    second.channel.attach(&log).unwrap();
    assert_eq!(second.peer.expect_publish(1).await.body, "patient");
}

#[tokio::test(start_paused = true)]
async fn a_confirm_after_the_deadline_settles_nothing_else() {
    let (log, mut script) = (new_log(), Script::start().await);
    script.channel.attach(&log).unwrap();
    let late = log.try_append(&within(SECOND, Publish::new("", "q", ""))).unwrap();
    assert_matches!(soon(late).await, Err(PublishError::Unknown(Error::Timeout(_))));
    let mut following = append(&log, b"");
    script.peer.expect_publish(1).await;
    script.peer.expect_publish(1).await;

    script.peer.send(1, ack(1)).await;
    still_waits(&mut following).await;
    script.peer.send(1, ack(2)).await;
    soon(following).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_close_stops_waiting_for_a_confirm_that_has_expired() {
    let (log, mut script, start) = (new_log(), Script::start().await, Instant::now());
    script.channel.attach(&log).unwrap();
    let _never_confirmed = log.try_append(&within(SECOND, Publish::new("", "q", ""))).unwrap();
    let (closed, _) = tokio::join!(script.connection.close(), script.peer.answer_all());
    closed.unwrap();
    assert_elapsed(start, SECOND);
}

#[tokio::test]
async fn a_publish_that_closes_the_channel_fails_alone() {
    let (log, real, missing) = (new_log(), Real::classic().await, unique("missing"));
    let is_bad = |index| index == 5 || index == 12;
    let confirms: Vec<_> = (0..20)
        .map(|index| {
            let exchange = if is_bad(index) { &missing } else { "" };
            log.try_append(&Publish::new(exchange, &real.queue, vec![index])).unwrap()
        })
        .collect();

    let reattach = async {
        for _ in 0..10 {
            let channel = real.connection.open_channel().await.unwrap();
            channel.attach(&log).unwrap();
            channel.closed().await;
        }
    };
    tokio::select! {
        () = soon(log.drained_to(0)) => {}
        () = reattach => panic!("the bad publishes are sent again and again"),
    }
    for (index, confirm) in (0..).zip(confirms) {
        match (confirm.await, is_bad(index)) {
            (Err(PublishError::Refused(Refusal::ChannelClosed(why))), true) => {
                assert_eq!(why.code, ReplyCode::NOT_FOUND);
            }
            (Ok(()), false) => {}
            (outcome, _) => panic!("publish {index} ended as {outcome:?}"),
        }
    }

    // Some were sent twice; their first arrivals are complete and in order.
    let mut consumer = real.consume(ConsumeOptions::new().no_ack()).await;
    let mut seen = Vec::new();
    while seen.last() != Some(&19) {
        let index = next(&mut consumer).await.body()[0];
        seen.extend(Some(index).filter(|index| !seen.contains(index)));
    }
    assert_eq!(seen, (0..20).filter(|&index| !is_bad(index)).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_closed_log_finishes_its_messages_and_an_aborted_one_ends_them() {
    let log = new_log();
    let (mut held, dropped) = (append(&log, b""), append(&log, b""));
    drop(dropped);
    log.close();
    let refused = log.append(&Publish::new("", "q", "")).await;
    assert_matches!(refused, Err(PublishError::NotSent(Error::Closed)));
    still_waits(&mut held).await;

    log.abort(&Error::Closed);
    assert_matches!(held.await, Err(PublishError::NotSent(Error::Closed)));
    assert_eq!((log.stats().failed, log.stats().failed_unobserved), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_log_has_one_channel_and_a_channel_one_log() {
    let (log, mut script) = (new_log(), Script::start().await);
    let (other, used) = (script.open(2).await, script.open(3).await);
    script.channel.attach(&log).unwrap();
    let _confirm = used.try_publish(&Publish::new("", "q", "")).unwrap();

    assert_matches!(other.attach(&log), Err(Error::Misuse(_)));
    assert_matches!(script.channel.attach(&new_log()), Err(Error::Misuse(_)));
    assert_matches!(used.attach(&new_log()), Err(Error::Misuse(_)));
    let own = script.channel.try_publish(&Publish::new("", "q", ""));
    assert_matches!(own, Err(PublishError::NotSent(Error::Misuse(_))));
}

#[tokio::test(start_paused = true)]
async fn a_withdrawn_message_is_not_sent_again_or_at_all() {
    let (log, mut first) = (new_log(), Script::start().await);
    first.channel.attach(&log).unwrap();
    let (confirmed, written) = (append(&log, b"confirmed"), append(&log, b"written"));
    first.peer.expect_publish(1).await;
    first.peer.expect_publish(1).await;
    first.peer.send(1, ack(1)).await;
    lose(first).await;
    let (unwritten, kept) = (append(&log, b"unwritten"), append(&log, b"kept"));

    assert_matches!(unwritten.withdraw(), Err(PublishError::NotSent(Error::Withdrawn)));
    assert_matches!(written.withdraw(), Err(PublishError::Unknown(Error::Withdrawn)));
    confirmed.withdraw().unwrap();
    let mut second = Script::start().await;
    second.channel.attach(&log).unwrap();
    assert!(second.peer.expect_publish(1).await.body == b"kept"[..]);
    second.peer.send(1, ack(1)).await;
    soon(kept).await.unwrap();
    assert_eq!((log.stats().in_flight, log.stats().failed_unobserved), (0, 0));
}
