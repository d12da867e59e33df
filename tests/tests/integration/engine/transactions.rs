//! Transactions.

use amqp_codec::method::{ChannelOpen, TxCommit, TxSelect};
use amqp_engine::{ChannelMode, ConsumeOptions, Error, Publish};

use super::support::*;

#[tokio::test]
async fn publishes_take_effect_at_the_commit_and_not_after_a_rollback() {
    let real = Real::classic().await;
    let channel = real.connection.open_channel_with(ChannelMode::Transactional).await.unwrap();
    let publish = |body| drop(channel.try_publish(&Publish::new("", &real.queue, body)).unwrap());
    publish("undone");
    channel.rollback().await.unwrap();
    publish("kept");
    channel.inspect_queue(&real.queue).await.unwrap();
    assert_matches!(real.channel.get(&real.queue).await, Ok(None));

    channel.commit().await.unwrap();
    publish("never committed");
    channel.close().await.unwrap();
    let kept = real.channel.get(&real.queue).await.unwrap().unwrap();
    assert_eq!(kept.body(), "kept");
    assert_matches!(real.channel.get(&real.queue).await, Ok(None));
}

#[tokio::test]
async fn a_later_commit_does_not_cover_acks_that_were_rolled_back() {
    let real = Real::classic().await;
    real.fill(5).await;
    let channel = real.connection.open_channel_with(ChannelMode::Transactional).await.unwrap();
    let mut consumer = channel.consume(&real.queue, &ConsumeOptions::new()).await.unwrap();
    let mut deliveries = take(&mut consumer, 5).await;
    deliveries.drain(..2).for_each(|delivery| delivery.ack().unwrap());
    channel.rollback().await.unwrap();
    deliveries.drain(..).for_each(|delivery| delivery.ack().unwrap());
    channel.commit().await.unwrap();
    channel.close().await.unwrap();
    until_left(&real.queue, 2).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_on_a_channel_while_it_commits() {
    let Script { connection, mut peer, channel: _first } = Script::start().await;
    let (channel, ()) =
        tokio::join!(connection.open_channel_with(ChannelMode::Transactional), async {
            peer.answer(2, ChannelOpen::ID).await;
            peer.answer(2, TxSelect::ID).await;
        });
    let channel = channel.unwrap();
    still_waits(channel.commit()).await;
    let _next = channel.try_publish(&Publish::new("", "q", "")).unwrap();
    let commit = peer.expect_any(2, TxCommit::ID).await;
    peer.expect_silence(SECOND).await;
    peer.reply_to(&commit).await;
    peer.expect_publish(2).await;
}

#[tokio::test]
async fn a_commit_without_a_transaction_fails_here() {
    let real = Real::classic().await;
    assert_matches!(real.channel.commit().await, Err(Error::Misuse(_)));
    assert_matches!(real.channel.rollback().await, Err(Error::Misuse(_)));
    real.assert_usable().await;
}
