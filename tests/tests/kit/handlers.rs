//! What a handler can take and do, and how many run.

use std::collections::HashSet;
use std::sync::Arc;

use broker_kit::{
    Bytes, Context, Failure, Json, Message, Outgoing, Properties, PublishError, Queue, State,
    Value, millis,
};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{assert_matches, eventually};

use crate::support::*;

#[tokio::test]
async fn a_handler_takes_the_body_as_json_text_or_bytes_and_its_success_acks() {
    let (rig, seen) = (Rig::new().await, Seen::new());
    let log = seen.clone();
    let handler = move |Json(json): Json<Vec<u8>>, text: String, bytes: Bytes, vec: Vec<u8>| async move {
        log.push((json, text, bytes == vec));
        Ok(())
    };
    let worker = rig.worker().concurrency(1).start(handler).await.unwrap();
    let bodies = ["[1,2]", "\u{feff}[1, 2]\r\n"];
    for body in bodies {
        rig.put(body).await;
    }
    assert_eq!(seen.until(2).await, bodies.map(|body| (vec![1, 2], body.to_owned(), true)));
    rig.until_settled().await;
    let stats = worker.stats();
    assert_eq!((stats.consumed, stats.handled), (2, 2));
    eventually("no handler runs", async || worker.stats().running == 0).await;
}

#[tokio::test]
async fn a_handler_reaches_the_route_the_properties_and_the_attempt() {
    let (rig, seen) = (Rig::new().await, Seen::<Message>::new());
    rig.worker().start(seen.handler()).await.unwrap();
    let message = Outgoing::new("x").message_id("id").header("region", "eu");
    rig.publisher().await.publish("a.b", message).await.unwrap();

    let message = &seen.until(1).await[0];
    assert_eq!(message.exchange(), &rig.exchange().name);
    assert_eq!((message.routing_key(), message.id()), ("a.b".into(), Some("id".into())));
    assert_eq!(message.header("region"), Some(Value::from("eu")));
    assert_eq!(
        (message.attempt(), message.redelivered(), message.queue()),
        (1, false, &*rig.queue)
    );
}

#[tokio::test]
async fn a_closure_captures_a_pool_takes_state_and_uses_any_error() {
    let (rig, pool) = (Rig::new().await, Arc::new(Seen::new()));
    let captured = pool.clone();
    let handler = move |text: String, State(factor): State<u32>| async move {
        let number: u32 = text.parse()?;
        let product = number.checked_mul(factor).ok_or("too large")?;
        anyhow::Ok(captured.push(u8::try_from(product)?))?;
        Ok(())
    };
    rig.worker().state(10_u32).start(handler).await.unwrap();
    for body in ["seven", "4000000000", "26", "7"] {
        rig.put(body).await;
    }
    assert_eq!(pool.until(1).await, [70]);
    rig.until_holds(&rig.dlq(), 3, 0).await;
}

#[tokio::test]
async fn by_default_fifty_handlers_run_and_two_hundred_messages_are_prefetched() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let worker = gate.guard(rig.worker()).await;
    rig.fill(250).await;
    rig.until_holds(&rig.queue, 50, 200).await;
    gate.arrived.until(50).await;
    still_waits(gate.arrived.until(51)).await;
    assert_eq!(worker.stats().running, 50);

    gate.open();
    rig.until_settled().await;
    assert_eq!(sorted(gate.arrived.all()), sorted(numbers(250)));
}

#[tokio::test]
async fn a_prefetch_of_one_holds_on_a_backlog_too() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    rig.declare_worker().await;
    rig.fill(3).await;
    gate.guard(rig.worker().prefetch(1)).await;
    gate.arrived.until(1).await;
    still_waits(gate.arrived.until(2)).await;
    gate.open();
    assert_eq!(gate.arrived.until(3).await, numbers(3));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn handlers_that_compute_run_on_several_threads() {
    let (rig, threads) = (Rig::new().await, Seen::new());
    let log = threads.clone();
    let handler = move |_: Message| async move {
        std::thread::sleep(millis(2));
        log.push(std::thread::current().id());
        Ok(())
    };
    rig.worker().start(handler).await.unwrap();
    rig.fill(100).await;
    assert!(HashSet::<_>::from_iter(threads.until(100).await).len() > 1);
}

#[tokio::test]
async fn a_slow_or_failing_message_settles_nothing_but_itself() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let slow = gate.clone();
    let handler = move |body: String| async move {
        match &*body {
            "0" => slow.pass(body).await,
            "4" => panic!("message {body} is cursed"),
            _ => Ok(()),
        }
    };
    let worker = rig.worker().concurrency(2).start(handler).await.unwrap();
    rig.fill(100).await;
    eventually("the others are handled", async || worker.stats().handled == 98).await;
    rig.until_holds(&rig.queue, 0, 1).await;
    assert_eq!(reason(&rig.take(&rig.dlq()).await), "the handler panicked: message 4 is cursed");
    gate.open();
    rig.until_settled().await;
    assert_eq!(worker.stats().consumed, 100);
}

/// Starts a worker that passes each message on to a queue, and drops the receipt.
async fn forward(rig: &Rig) -> String {
    let output = rig.name("output");
    rig.admin.declare_queue(&Queue::classic(&output)).await.unwrap();
    let handler = |context: Context, State(output): State<String>| async move {
        drop(context.send("", &output, "inherits").await?);
        drop(context.send("", &output, Outgoing::new("own").correlation_id("own")).await?);
        Ok(())
    };
    rig.worker().state(output.clone()).start(handler).await.unwrap();
    output
}

#[tokio::test]
async fn what_a_handler_publishes_inherits_the_correlation_id() {
    let rig = Rig::new().await;
    let output = forward(&rig).await;
    rig.put_with(Properties { correlation_id: Some("saga".into()), ..Default::default() }, "")
        .await;
    for expected in ["saga", "own"] {
        assert_eq!(rig.take(&output).await.properties().correlation_id, Some(expected.into()));
    }
}

#[tokio::test]
async fn the_input_is_acked_only_after_what_its_handler_published_is_confirmed() {
    let (rig, proxy) = Rig::proxied().await;
    let (output, gate) = (rig.name("output"), Gate::new());
    rig.admin.declare_queue(&Queue::classic(&output)).await.unwrap();
    let (waiting, target) = (gate.clone(), output.clone());
    let handler = move |body: String, context: Context| async move {
        context.publish("", &target, "opens the channel").await?;
        waiting.pass(body).await?;
        drop(context.send("", &target, "unconfirmed").await?);
        Ok(())
    };
    let worker = rig.worker().start(handler).await.unwrap();
    rig.put("x").await;
    gate.arrived.until(1).await;

    // Acks could still reach the broker, and confirms cannot come back.
    proxy.stall(Direction::ToClient);
    gate.open();
    rig.until_holds(&output, 2, 0).await;
    still_waits(rig.until_settled()).await;
    assert_eq!(worker.stats().handled, 0);
    proxy.resume();
    rig.until_settled().await;
}

#[tokio::test]
async fn an_unroutable_publish_fails_its_input_for_good_even_with_the_receipt_dropped() {
    let rig = Rig::new().await;
    rig.rabbit.delete_queue(&forward(&rig).await);
    rig.put("x").await;
    let dead = rig.take(&rig.dlq()).await;
    assert!(reason(&dead).contains("no queue is bound"), "{}", reason(&dead));
    assert_eq!(failures(&dead), 1);
}

#[tokio::test]
async fn a_handlers_publish_to_a_missing_exchange_fails_alone_and_is_retried() {
    let (rig, outcomes) = (Rig::new().await, Seen::new());
    let (log, output) = (outcomes.clone(), rig.name("output"));
    rig.admin.declare_queue(&Queue::classic(&output)).await.unwrap();
    let handler = move |body: String, context: Context| async move {
        let exchange = if body == "5" { &output } else { "" };
        let outcome = context.publish(exchange, &output, body).await;
        log.push(outcome.clone());
        outcome.map_err(Failure::from)
    };
    let worker = rig.worker().start(handler).await.unwrap();
    rig.fill(10).await;

    let dead = rig.take(&rig.dlq()).await;
    assert_eq!((&*text(&dead), failures(&dead), worker.stats().handled), ("5", 2, 9));
    for error in outcomes.all().into_iter().filter_map(Result::err) {
        assert_matches!(error, PublishError::Refused(why) if why.to_string().contains("NOT_FOUND"));
    }
}

#[tokio::test]
async fn a_context_publish_that_never_leaves_fails_the_message_even_if_its_error_is_ignored() {
    let rig = Rig::new().await;
    let handler = |context: Context| async move {
        let _ignored = context.publish("", &"k".repeat(256), "output").await;
        Ok(())
    };
    rig.worker().start(handler).await.unwrap();
    rig.put("input").await;
    assert!(reason(&rig.take(&rig.dlq()).await).contains("routing_key is 256 bytes"));
}
