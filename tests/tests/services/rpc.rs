//! Request and reply.

use std::time::Instant;

use broker_kit::dedup::Dedup;
use broker_kit::rpc::{CallError, Client};
use broker_kit::{
    Broker, Context, Exchange, Failure, FailureKind, Json, Message, Outgoing, PublishError, Queue,
    millis, secs,
};
use broker_kit_tests::{PATIENCE, eventually, unique};
use futures_util::future::join_all;

use crate::support::*;

/// Doubles a number. Some numbers make it misbehave.
async fn double(Json(number): Json<i32>, context: Context) -> Result<Json<i32>, Failure> {
    match number {
        -1 => return Err(Failure::permanent("no\nnegatives")),
        -2 => panic!("very negative"),
        -3 => std::future::pending().await,
        -4 if context.attempt() == 1 => return Err(Failure::transient("not yet")),
        -5 => drop(context.send("", "no such queue", "lost").await?),
        _ => tokio::time::sleep(millis(number.unsigned_abs() as u64 % 5)).await,
    }
    Ok(Json(number * 2))
}

async fn serving() -> (broker_kit::Worker, String) {
    let name = unique("double");
    (connect().await.worker(&name).serve(double).await.unwrap(), name)
}

async fn client(broker: &Broker) -> Client {
    broker.rpc(Exchange::default_exchange()).timeout(PATIENCE).await.unwrap()
}

async fn call(client: &Client, queue: &str, number: i32) -> Result<i32, CallError> {
    client.call(queue, Json(number)).await.map(|Json(reply)| reply)
}

#[tokio::test(flavor = "multi_thread")]
async fn many_calls_at_once_each_get_their_own_reply() {
    let (broker, (_, queue)) = (connect().await, serving().await);
    let clients = [client(&broker).await, client(&broker).await];
    let calls = (0..500).map(|number| call(&clients[number as usize % 2], &queue, number));
    let replies: Vec<_> = join_all(calls).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(replies, Vec::from_iter((0..1000).step_by(2)));

    let whole: Message = clients[0].call(&queue, Json(1)).await.unwrap();
    assert_eq!(whole.properties().content_type.unwrap(), "application/json");
    let mistyped = clients[0].call::<Json<String>>(&queue, Json(1)).await;
    assert!(matches!(mistyped, Err(CallError::Unreadable(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_failure_reaches_the_caller() {
    let (broker, queue) = (connect().await, unique("double"));
    broker.worker(&queue).timeout(secs(1)).serve(double).await.unwrap();
    let client = client(&broker).await;
    let failures = [
        ("-1", "no\\nnegatives"),
        ("-2", "panicked: very negative"),
        ("-3", "timed out"),
        ("-4", "not yet"),
        ("-5", "no such queue"),
        ("five", "cannot decode"),
    ];
    for (request, reason) in failures {
        match client.call::<String>(&queue, request).await {
            Err(CallError::Handler(text)) => assert!(text.contains(reason), "{text}"),
            other => panic!("{request} gave {other:?}"),
        }
    }
    holds(&format!("{queue}.dlq"), 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_ladder_the_reply_comes_from_the_retry() {
    let broker = connect().await;
    for queue in [Queue::quorum(unique("double")), Queue::exclusive(unique("double"))] {
        broker.worker(queue.clone()).retry([millis(20)]).serve(double).await.unwrap();
        assert_eq!(call(&client(&broker).await, &queue.name, -4).await.unwrap(), -8);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_no_queue_takes_fails_at_once() {
    let outcome = call(&client(&connect().await).await, &unique("nobody"), 1).await;
    assert!(matches!(outcome, Err(CallError::Request(PublishError::Unroutable { .. }))));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unserved_request_times_out_and_expires() {
    let (worker, queue) = serving().await;
    worker.stop().await;
    let client = client(&connect().await).await;
    let began = Instant::now();
    let request = Outgoing::new(Json(1)).timeout(secs(1));
    let error = client.call::<String>(&queue, request).await.unwrap_err();
    assert!(matches!(error, CallError::TimedOut(_)), "{error}");
    assert!((secs(1)..PATIENCE).contains(&began.elapsed()));
    assert_eq!(Failure::from(error).kind(), FailureKind::Transient);
    holds(&format!("{queue}.dlq"), 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reconnect_interrupts_open_calls_and_serves_later_ones() {
    let ((broker, proxy), (worker, queue)) = (connect_by_proxy().await, serving().await);
    let client = client(&broker).await;
    let cut = async {
        eventually("the handler runs", async || worker.stats().running == 1).await;
        // Confirms come in order, so the open call has had its own.
        call(&client, &queue, 1).await.unwrap();
        proxy.refuse();
        proxy.cut_all();
    };
    let (open, ()) = tokio::join!(call(&client, &queue, -3), cut);
    assert!(matches!(open, Err(CallError::Interrupted(_))), "{open:?}");

    let (during_the_outage, _) =
        tokio::join!(biased; call(&client, &queue, 2), async { proxy.accept() });
    assert_eq!(during_the_outage.unwrap(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_ends_open_calls() {
    let (broker, (worker, queue)) = (connect().await, serving().await);
    let client = client(&broker).await;
    let shut_down = async {
        eventually("the handler runs", async || worker.stats().running == 1).await;
        broker.shutdown().await
    };
    let (open, _) = tokio::join!(call(&client, &queue, -3), shut_down);
    assert!(matches!(open, Err(CallError::Interrupted(_))), "{open:?}");
    assert!(matches!(call(&client, &queue, 1).await, Err(CallError::Request(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn other_clients_may_name_a_reply_queue_or_none() {
    let (worker, queue) = serving().await;
    let replies = Seen::default();
    let noted = replies.clone();
    let note = async move |body: String, reply: Message| {
        noted.push((body, reply.properties().correlation_id.unwrap().to_string()));
        Ok(())
    };
    let inbox = connect().await.worker(Queue::server_named()).start(note).await.unwrap().queue();

    let publisher = to_queues().await;
    let request = Outgoing::new(Json(4)).correlation_id("mine");
    for request in [request.clone(), request.clone().reply_to("gone"), request.reply_to(&inbox)] {
        publisher.publish(&queue, request).await.unwrap();
    }
    eventually("all are handled", async || worker.stats().handled == 3).await;
    assert_eq!(replies.at_least(1).await, [("8".into(), "mine".into())]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_duplicate_request_is_told_so() {
    let (broker, queue) = (connect().await, unique("double"));
    let dedup = Dedup::in_memory(10).key(|request| Some(request.body().to_vec()));
    broker.worker(&queue).layer(dedup).serve(double).await.unwrap();
    let client = client(&broker).await;
    assert_eq!(call(&client, &queue, 1).await.unwrap(), 2);
    let again = call(&client, &queue, 1).await;
    assert!(
        matches!(&again, Err(CallError::Handler(text)) if text == "already handled"),
        "{again:?}"
    );
}
