//! Merging and holding acks.

use std::time::Duration;

use amqp_codec::method::{BasicNack, BasicReject};
use amqp_engine::{ConsumeOptions, Consumer, Delivery, Settlement};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::support::*;

/// A consumer that holds the deliveries 1 to `count`.
async fn holding(prefetch: u16, count: usize) -> (Script, Consumer, Vec<Delivery>) {
    let mut script = Script::start().await;
    let mut consumer = script.consume(ConsumeOptions::new().prefetch(prefetch)).await;
    script.deliver(1..=count as u64).await;
    let deliveries = take(&mut consumer, count).await;
    (script, consumer, deliveries)
}

fn ack_all(deliveries: impl IntoIterator<Item = Delivery>) {
    deliveries.into_iter().for_each(|delivery| delivery.ack().unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_finished_prefix_leaves_as_one_ack_whatever_the_order() {
    let (mut script, _consumer, deliveries) = holding(200, 100).await;
    ack_all(deliveries.into_iter().rev());
    script.peer.expect(1, ack_up_to(100)).await;
    script.peer.expect_silence(SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn acks_behind_a_slow_message_leave_singly_and_never_cover_it() {
    let (mut script, _consumer, mut deliveries) = holding(200, 5).await;
    let slow = deliveries.remove(2);
    ack_all(deliveries);
    for expected in [ack_up_to(2), ack(4), ack(5)] {
        script.peer.expect(1, expected).await;
    }
    script.peer.expect_silence(SECOND).await;
    slow.ack().unwrap();
    script.peer.expect(1, ack(3)).await;
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_rejected_a_blameless_return_is_nacked_and_neither_touches_its_neighbours() {
    use Settlement::{Ack, Discard, Release, Requeue};
    let (mut script, _consumer, deliveries) = holding(200, 6).await;
    for (delivery, how) in deliveries.into_iter().zip([Ack, Requeue, Ack, Release, Ack, Discard]) {
        delivery.settle(how).unwrap();
    }
    script.peer.expect(1, BasicReject { delivery_tag: 2, requeue: true }).await;
    script.peer.expect(1, BasicNack { delivery_tag: 4, multiple: false, requeue: true }).await;
    script.peer.expect(1, BasicReject { delivery_tag: 6, requeue: false }).await;
    // A `multiple` ack must name a tag that is itself outstanding.
    script.peer.expect(1, ack_up_to(5)).await;
}

#[tokio::test(start_paused = true)]
async fn a_lone_ack_and_any_ack_at_a_small_prefetch_leave_at_once() {
    for (prefetch, count) in [(200, 1), (7, 7)] {
        let (mut script, _consumer, mut deliveries) = holding(prefetch, count).await;
        let start = Instant::now();
        deliveries.remove(0).ack().unwrap();
        script.peer.expect(1, ack(1)).await;
        assert_eq!(start.elapsed(), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_burst_acks_wait_for_a_quarter_of_the_prefetch_or_one_tick() {
    let (mut script, _consumer, mut deliveries) = holding(40, 40).await;
    let start = Instant::now();
    for delivery in deliveries.drain(..10) {
        delivery.ack().unwrap();
        tokio::task::yield_now().await;
    }
    script.peer.expect(1, ack_up_to(10)).await;
    assert_eq!(start.elapsed(), Duration::ZERO);

    ack_all(deliveries.drain(..3));
    script.peer.expect(1, ack_up_to(13)).await;
    assert_matches!(start.elapsed().as_millis(), 1..=2);
}

#[tokio::test(start_paused = true)]
async fn a_delivery_that_is_held_for_very_long_is_never_covered() {
    let (mut script, mut consumer, mut deliveries) = holding(200, 1).await;
    // Deliveries that need no ack use up tags too.
    script.deliver(1_000_000..=1_000_001).await;
    ack_all(take(&mut consumer, 2).await);
    script.peer.expect(1, ack(1_000_000)).await;
    script.peer.expect(1, ack(1_000_001)).await;
    ack_all(deliveries.pop());
    script.peer.expect(1, ack(1)).await;

    script.deliver(1_000_002..=1_000_003).await;
    ack_all(take(&mut consumer, 2).await);
    script.peer.expect(1, ack_up_to(1_000_003)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrent_handlers_settle_exactly_their_own_messages() {
    let real = Real::quorum().await;
    real.fill(3000).await;
    let mut consumer = real.consume(ConsumeOptions::new()).await;
    let (mut random, mut handlers) = (fastrand::Rng::with_seed(7), JoinSet::new());
    let (mut kept, mut unfinished) = (Vec::new(), 3000);
    while unfinished > 0 {
        let delivery = next(&mut consumer).await;
        let settlement = match random.u8(..100) {
            0 => {
                unfinished -= 1;
                kept.push(delivery);
                continue;
            }
            1..=5 => Settlement::Requeue,
            6..=10 => Settlement::Discard,
            _ => Settlement::Ack,
        };
        unfinished -= usize::from(settlement != Settlement::Requeue);
        let yields = random.u8(..20);
        handlers.spawn(async move {
            for _ in 0..yields {
                tokio::task::yield_now().await;
            }
            delivery.settle(settlement).unwrap();
        });
    }
    handlers.join_all().await;
    real.connection.close().await.unwrap();
    until_left(&real.queue, kept.len() as u64).await;
}
