//! One outcome for each publish.

use amqp_codec::method::{BasicNack, BasicPublish};
use amqp_engine::{
    Array, Binding, ChannelMode, ConnectOptions, Error, Exchange, Properties, Publish,
    PublishError, Queue, QueueKind, Refusal, ReplyCode, Table,
};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{Proxy, RabbitMq, eventually, unique};
use tokio::task::JoinSet;

use super::support::*;

#[tokio::test(start_paused = true)]
async fn confirms_out_of_order_settle_each_publish_once() {
    let mut script = Script::start().await;
    let mut confirms = Vec::new();
    for _ in 0..6 {
        confirms.push(script.publish("").await);
        script.peer.expect_publish(1).await;
    }
    let [mut first, second, third, mut fourth, fifth, mut sixth] = confirms.try_into().unwrap();

    script.peer.send(1, ack(3)).await;
    soon(third).await.unwrap();
    still_waits(&mut first).await;
    script.peer.send(1, ack_up_to(2)).await;
    all_confirmed([first, second]).await;
    still_waits(&mut fourth).await;
    script.peer.send(1, BasicNack { delivery_tag: 4, ..BasicNack::default() }).await;
    script.peer.send(1, ack_up_to(5)).await;
    soon(fifth).await.unwrap();
    assert_matches!(fourth.await, Err(PublishError::Refused(Refusal::Nacked)));
    still_waits(&mut sixth).await;
    script.peer.send(1, ack_up_to(0)).await;
    soon(sixth).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_confirm_for_what_was_never_sent_is_a_protocol_error() {
    let mut script = Script::start().await;
    let confirm = script.publish("").await;
    script.peer.expect_publish(1).await;
    script.peer.send(1, ack_up_to(2)).await;
    assert_matches!(soon(confirm).await, Err(PublishError::Unknown(Error::Protocol(_))));
}

/// Publishes all at once, drops every fifth receipt, and checks the others against `is_routable`.
async fn pipeline<'a>(
    real: &Real,
    is_routable: impl Fn(usize) -> bool,
    publish: impl Fn(usize) -> Publish<'a>,
) {
    let mut confirms = Vec::new();
    for index in 0..600 {
        let confirm = real.channel.publish(&publish(index)).await.unwrap();
        confirms.extend((index % 5 != 0).then_some((index, confirm)));
    }
    for (index, confirm) in confirms {
        match (soon(confirm).await, is_routable(index)) {
            (Ok(()), true) | (Err(PublishError::Unroutable { .. }), false) => {}
            (outcome, _) => panic!("publish {index} ended as {outcome:?}"),
        }
    }
}

#[tokio::test]
async fn a_return_fails_the_publish_that_it_belongs_to() {
    let real = Real::quorum().await;
    let (is_routable, large) = (|index| index % 3 != 1, patterned(20_000));
    pipeline(&real, is_routable, |index| {
        let key = if is_routable(index) { &real.queue } else { "nowhere" };
        Publish::new("", key, &large[..if index % 50 < 3 { large.len() } else { 4 }])
    })
    .await;
}

#[tokio::test]
async fn returns_from_a_headers_exchange_are_told_apart_by_their_headers() {
    let (real, exchange) = (Real::quorum().await, unique("headers"));
    real.channel.declare_exchange(&Exchange::headers(&exchange)).await.unwrap();
    let binding = Binding::queue(&exchange, &real.queue, "").argument("region", "eu");
    real.channel.bind(&binding).await.unwrap();

    // The broker sorts these and removes `BCC`.
    let hidden = Array::from_iter(["hidden"]);
    let tables = ["us", "eu"]
        .map(|region| Table::new().with("z", 1).with("region", region).with("BCC", &hidden));
    let is_routable = |index| index % 3 != 1;
    pipeline(&real, is_routable, |index| {
        let headers = Some(tables[usize::from(is_routable(index))].view());
        Publish::new(&exchange, "", "same").properties(Properties { headers, ..Default::default() })
    })
    .await;
}

#[tokio::test]
async fn an_unroutable_message_is_confirmed_only_if_that_is_allowed() {
    let real = Real::classic().await;
    let publish = Publish::new("amq.direct", "no\nwhere", "");
    assert_matches!(confirmed(&real.channel, &publish).await,
        Err(PublishError::Unroutable { exchange, routing_key })
            if (&*exchange, &*routing_key) == ("amq.direct", "no\\nwhere"));
    confirmed(&real.channel, &publish.allow_unroutable()).await.unwrap();
}

#[tokio::test]
async fn without_confirms_returns_go_to_a_listener() {
    let real = Real::classic().await;
    let channel = real.connection.open_channel_with(ChannelMode::Unconfirmed).await.unwrap();
    let mut returns = channel.returns().unwrap();
    confirmed(&channel, &Publish::new("", &real.queue, "routed")).await.unwrap();
    confirmed(&channel, &Publish::new("", "nowhere", "returned")).await.unwrap();
    assert_eq!(soon(returns.recv()).await.unwrap().body(), "returned");
    channel.close().await.unwrap();
    assert_matches!(returns.recv().await, None);
    real.until_ready(1).await;
}

#[tokio::test]
async fn a_full_queue_refuses_and_the_channel_goes_on() {
    let real = Real::classic().await;
    let full = Queue::server_named().argument("x-max-length", 1);
    let full = full.argument("x-overflow", "reject-publish");
    let full = real.channel.declare_queue(&full).await.unwrap().name;
    let publish = Publish::new("", &full, "");
    confirmed(&real.channel, &publish).await.unwrap();
    let second = confirmed(&real.channel, &publish).await;
    assert_matches!(second, Err(PublishError::Refused(Refusal::Nacked)));
    real.fill(1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_confirm_is_missed_however_early_it_comes() {
    let real = Real::classic().await;
    let mut tasks = JoinSet::new();
    for _ in 0..20 {
        let (channel, queue) = (real.channel.clone(), real.queue.clone());
        tasks.spawn(async move {
            for _ in 0..50 {
                confirmed(&channel, &Publish::new("", &queue, "")).await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    real.until_ready(1000).await;
}

#[tokio::test]
async fn a_publish_to_a_missing_exchange_is_refused_with_the_brokers_reason() {
    let real = Real::classic().await;
    let outcome = confirmed(&real.channel, &Publish::new(&unique("missing"), "", "")).await;
    assert_matches!(outcome, Err(PublishError::Refused(Refusal::ChannelClosed(why)))
        if why.code == ReplyCode::NOT_FOUND);
    let later = real.channel.try_publish(&Publish::new("", &real.queue, ""));
    assert_matches!(later, Err(PublishError::NotSent(Error::ChannelClosed(_))));
}

#[tokio::test(start_paused = true)]
async fn a_channel_that_closes_over_several_publishes_leaves_them_all_unknown() {
    let mut script = Script::start().await;
    let confirms = [script.publish("a").await, script.publish("b").await];
    script.peer.expect_publish(1).await;
    script.peer.expect_publish(1).await;
    script.peer.close_channel(1, ReplyCode::NOT_FOUND, BasicPublish::ID).await;
    for confirm in confirms {
        assert_matches!(confirm.await, Err(PublishError::Unknown(Error::ChannelClosed(_))));
    }
}

#[tokio::test]
async fn a_lost_connection_wakes_the_written_the_queued_and_those_who_wait_for_room() {
    let proxy = Proxy::start(RabbitMq::shared().address()).unwrap();
    let options = RabbitMq::url_at(proxy.address()).parse().unwrap();
    let real = Real::with(&options, QueueKind::Classic).await;
    proxy.stall(Direction::Both);

    let publish = Publish::new("", &real.queue, patterned(1 << 20));
    let confirms: Vec<_> = std::iter::from_fn(|| real.channel.try_publish(&publish).ok()).collect();
    let (without_room, ()) = tokio::join!(soon(real.channel.publish(&publish)), async {
        // The driver gets to write before this task runs again.
        tokio::task::yield_now().await;
        proxy.cut_all();
    });
    assert_matches!(without_room, Err(PublishError::NotSent(Error::Io(_))));

    let mut was_written = Vec::new();
    for confirm in confirms {
        was_written.push(match soon(confirm).await {
            Err(PublishError::Unknown(Error::Io(_))) => true,
            Err(PublishError::NotSent(Error::Io(_))) => false,
            other => panic!("{other:?}"),
        });
    }
    was_written.dedup();
    assert_eq!(was_written, [true, false]);
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_here_or_else_by_the_broker() {
    let broker = strict_broker().await;
    let mut options: ConnectOptions = broker.url().parse().unwrap();
    options.publish_limits.body_size = STRICT_BODY_LIMIT + 1;
    let real = Real::with(&options, QueueKind::Classic).await;
    let of_size = async |size| {
        confirmed(&real.channel, &Publish::new("", &real.queue, patterned(size))).await
    };
    let over_ours = of_size(STRICT_BODY_LIMIT + 2).await;
    assert_matches!(over_ours, Err(PublishError::NotSent(Error::BodyTooLarge { .. })));
    of_size(STRICT_BODY_LIMIT).await.unwrap();
    assert_matches!(of_size(STRICT_BODY_LIMIT + 1).await,
        Err(PublishError::Refused(Refusal::ChannelClosed(why)))
            if why.code == ReplyCode::PRECONDITION_FAILED);
}

#[tokio::test]
async fn a_failure_whose_receipt_was_dropped_is_logged() {
    let (real, logs) = (Real::classic().await, Logs::capture());
    drop(real.channel.publish(&Publish::new("", "nowhere", "")).await.unwrap());
    eventually("the failure is logged", async || logs.text().contains("nowhere")).await;
}
