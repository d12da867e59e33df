//! `dlq replay`

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use broker_kit::admin::{QueueAdmin, Selection};
use broker_kit::dedup::Dedup;
use broker_kit::engine::{Overflow, Publish, Settlement};
use broker_kit::{Array, Binding, Broker, Exchange, Failure, Properties, Queue, Table, millis};
use broker_kit_tests::{Proxy, RabbitMq, eventually, unique};
use rustix::process::Signal;

use crate::support::*;

const PRINT: &str = r#"echo "$AMQP_MESSAGE_ID $AMQP_ATTEMPT $AMQP_EXCHANGE $AMQP_ROUTING_KEY""#;

#[tokio::test]
async fn it_returns_to_the_work_queue_alone_with_its_route_and_a_fresh_or_kept_count() {
    let (queue, bystander) = (unique("replay"), work_queue().await);
    let worker = Running::worker(
        &format!("{queue} --bind {queue}:# --retry 10ms"),
        &format!("{PRINT}; exit 75"),
    );
    channel().await.bind(&Binding::queue(&queue, &bystander, "#")).await.unwrap();
    let properties = Properties { message_id: Some("m".into()), ..Properties::default() };
    send(Publish::new(&queue, "created", "x").properties(properties)).await;

    let dlq = format!("{queue}.dlq");
    for option in ["", "--keep-attempts"] {
        wait_for_depth(&dlq, 1).await;
        assert_eq!(run(&format!("dlq replay {queue} {option}")).ok().out, "1 replayed, 0 failed\n");
    }
    wait_for_depth(&dlq, 1).await;
    assert_eq!(
        worker.out(),
        [1, 2, 1, 2, 3].map(|attempt| format!("m {attempt} {queue} created\n")).concat()
    );
    assert_eq!(depth(&bystander).await, 1);
}

#[tokio::test]
async fn what_the_broker_dead_lettered_comes_back_without_its_counts_or_forged_headers() {
    let queue = declare(Queue::quorum(unique("replay")).argument("x-delivery-limit", 9)).await;
    let headers = Table::new()
        .with("x-broker-kit-exchange", "forged")
        .with("x-broker-kit-failures", 7)
        .with("CC", &Array::from_iter(["dead"]));
    let properties = Properties {
        message_id: Some("m".into()),
        user_id: Some("guest".into()),
        headers: Some(headers.view()),
        ..Properties::default()
    };
    send(Publish::new("", &queue, "x").properties(properties)).await;
    let (channel, dlq) = (channel().await, format!("{queue}.dlq"));
    eventually("its delivery limit is spent", async || {
        if let Some(delivery) = channel.get(&queue).await.unwrap() {
            delivery.settle(Settlement::Requeue).unwrap();
        }
        channel.inspect_queue(&dlq).await.unwrap().messages == 1
    })
    .await;
    for _ in 0..9 {
        assert!(run(&format!("dlq peek {queue}")).ok().out.contains("delivered too often"));
    }

    run(&format!("dlq replay {queue} --keep-attempts")).ok();
    let script = format!(
        r#"{PRINT}; echo "[$AMQP_HEADER_X_DEATH$AMQP_HEADER_CC] ${{AMQP_HEADER_X_DELIVERY_COUNT:-0}}.""#
    );
    let mut worker = Running::worker(&format!("{queue} --attach"), &script);
    worker.wait_for(".\n");
    assert_eq!(worker.terminate().ok().out, format!("m 1  {queue}\n[] 0.\n"));
    assert_eq!(depth(&dlq).await, 0);
}

#[tokio::test]
async fn filters_limits_and_dry_runs_take_only_what_they_name() {
    let queue = work_queue().await;
    fill_dlq(&queue, 3000);
    let replay = |options| run(&format!("dlq replay {queue} {options} --json")).ok().json();
    assert_eq!(replay("--error ODD --dry-run")["summary"]["selected"], 1500);
    assert_eq!(depth(&queue).await, 0);

    assert_eq!(replay("--id m2999 --id m7")["replayed"], 2);
    assert_eq!(
        BTreeSet::from_iter(ids(&take_all(&queue).await)),
        ["m7".into(), "m2999".into()].into()
    );
    assert_eq!(replay("--error odd --limit 10")["replayed"], 10);
    assert_eq!(replay("--error odd")["replayed"], 1488);
    assert!(ids(&take_all(&queue).await).iter().all(|id| id.ends_with(['1', '3', '5', '7', '9'])));

    let began = Instant::now();
    assert_eq!(replay("--limit 6 --rate 10")["replayed"], 6);
    assert!(began.elapsed() > millis(450));
    wait_for_depth(&format!("{queue}.dlq"), 1494).await;
    run(&format!("dlq replay {queue} --rate 0")).fails("invalid rate");
    run(&format!("dlq replay {queue} --id m2998 --id m7")).fails(r#"matches ["m7"]"#);
}

#[tokio::test]
async fn the_id_of_an_item_replays_its_pack() {
    let queue = work_queue().await;
    let (dlq, headers) =
        (format!("{queue}.dlq"), Table::new().with("springBatchFormat", "lengthHeader4"));
    let properties = Properties {
        message_id: Some("batch".into()),
        headers: Some(headers.view()),
        ..Properties::default()
    };
    send(Publish::new("", &dlq, b"\0\0\0\x01a\0\0\0\x01b").properties(properties)).await;
    assert_eq!(run(&format!("dlq replay {queue} --id batch:1")).ok().out, "1 replayed, 0 failed\n");
}

#[tokio::test]
async fn it_ends_although_every_message_fails_again() {
    let queue = work_queue().await;
    fill_dlq(&queue, 30);
    let _worker = Running::worker(&format!("{queue} --retry none --concurrency 4"), "exit 1");
    assert_eq!(run(&format!("dlq replay {queue} --rate 40")).ok().out, "30 replayed, 0 failed\n");
    wait_for_depth(&format!("{queue}.dlq"), 30).await;
}

#[tokio::test]
async fn it_goes_on_past_a_message_that_is_refused_and_keeps_that_one() {
    let small = Queue::classic(unique("replay"))
        .argument("x-max-length-bytes", 10)
        .overflow(Overflow::RejectPublish);
    let queue = declare(small).await;
    let lines = [("a", "1"), ("large", "12345678901"), ("b", "2")]
        .map(|(id, body)| format!(r#"{{"properties":{{"message_id":"{id}"}},"body":"{body}"}}"#));
    run_with(&format!("dlq import {queue}"), lines.join("\n")).ok();

    let ended = run(&format!("dlq replay {queue}")).fails("message \"large\": the broker refused");
    assert_eq!(ended.out, "2 replayed, 1 failed\n");
    assert_eq!(ids(&take_all(&queue).await), ["a", "b"]);
    assert_eq!(ids(&take_all(&format!("{queue}.dlq")).await), ["large"]);
}

#[tokio::test]
async fn an_unroutable_copy_leaves_the_original() {
    let queue = work_queue().await;
    fill_dlq(&queue, 2);
    channel()
        .await
        .unbind(&Binding::queue(format!("{queue}.dlx"), &queue, "return"))
        .await
        .unwrap();
    run(&format!("dlq replay {queue}")).fails("no queue is bound");
    assert_eq!(depth(&format!("{queue}.dlq")).await, 2);
}

#[tokio::test]
async fn interrupted_it_repeats_nothing_and_killed_it_loses_nothing() {
    const COUNT: usize = 6000;
    let queue = work_queue().await;
    let dlq = format!("{queue}.dlq");
    fill_dlq(&queue, COUNT as u64);
    let stop_midway = async |signal| {
        let (channel, before) = (channel().await, depth(&queue).await);
        let replay = Running::start(&mut kit(&format!("dlq replay {queue} --rate 1000")));
        eventually("it is under way", async || {
            channel.inspect_queue(&queue).await.unwrap().messages > before + 200
        })
        .await;
        replay.signal(signal);
        let ended = replay.wait();
        eventually("the rest is back", async || node().queue(&dlq).unwrap().unacked == 0).await;
        ended
    };

    stop_midway(Signal::INT).await.fails("stopped early");
    assert_eq!((depth(&queue).await + depth(&dlq).await) as usize, COUNT);
    assert_eq!(stop_midway(Signal::KILL).await.code, None);
    run(&format!("dlq replay {queue}")).ok();
    assert_eq!(BTreeSet::from_iter(ids(&take_all(&queue).await)).len(), COUNT);
}

#[tokio::test]
async fn a_lost_connection_ends_it_with_an_error_and_loses_nothing() {
    let (queue, proxy) = (work_queue().await, Proxy::start(node().address()).unwrap());
    fill_dlq(&queue, 500);
    let url = RabbitMq::url_at(proxy.address());
    let replay = Running::start(&mut kit(&format!("dlq replay {queue} --rate 50 --url {url}")));
    eventually("it is under way", async || depth(&queue).await > 10).await;
    proxy.cut_all();
    replay.wait().fails("some of which may be in the DLQ too");

    eventually("the rest is back", async || {
        node().queue(&format!("{queue}.dlq")).unwrap().unacked == 0
    })
    .await;
    run(&format!("dlq replay {queue}")).ok();
    assert_eq!(BTreeSet::from_iter(ids(&take_all(&queue).await)).len(), 500);
}

#[tokio::test]
async fn a_program_can_do_the_same_in_a_task() {
    let (queue, broker) = (work_queue().await, Broker::connect(node().url()).await.unwrap());
    fill_dlq(&queue, 3);
    let admin = QueueAdmin::new(&broker, &queue).unwrap();
    let task = tokio::spawn(async move {
        let mut export = Vec::new();
        admin.browse(Selection::all()).await?.export(&mut export, |_| ()).await?;
        admin.purge().await?;
        admin.import(&export[..], |_| ()).await?;
        admin.status().await?;
        admin.replay(Selection::all().error_containing("even")).run(|_| ()).await
    });
    assert_eq!(task.await.unwrap().unwrap().replayed, 2);
    assert_eq!(ids(&take_all(&queue).await), ["m0", "m2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deduplicating_worker_does_not_take_a_replay_for_a_duplicate() {
    let (queue, broker) = (unique("replay"), Broker::connect(node().url()).await.unwrap());
    let runs = Arc::new(AtomicU32::new(0));
    let counted = runs.clone();
    let handler = |_: String| async move {
        match counted.fetch_add(1, Ordering::Relaxed) {
            0 => Err(Failure::permanent("broken")),
            _ => Ok(()),
        }
    };
    broker.worker(&queue).retry([]).layer(Dedup::in_memory(100)).start(handler).await.unwrap();
    run_with(&format!("publish -k {queue}"), "once").ok();
    wait_for_depth(&format!("{queue}.dlq"), 1).await;

    run(&format!("dlq replay {queue}")).ok();
    eventually("it runs again", async || runs.load(Ordering::Relaxed) == 2).await;
}

#[tokio::test]
async fn a_foreign_exchange_that_leads_back_to_the_dlq_is_refused() {
    let (queue, channel) = (unique("foreign"), channel().await);
    let (dlx, dlq) = (format!("{queue}.dlx"), format!("{queue}.dlq"));
    channel.declare_exchange(&Exchange::fanout(&dlx)).await.unwrap();
    for name in [&queue, &dlq] {
        channel.declare_queue(&Queue::classic(name)).await.unwrap();
    }
    channel.bind(&Binding::queue(&dlx, &dlq, "")).await.unwrap();
    send(Publish::new(&dlx, "", "x")).await;

    run(&format!("dlq replay {queue}")).fails("is not in broker-kit's layout");
    run(&format!("dlq replay {queue} --layout rabbitkit")).ok();
    assert_eq!((depth(&queue).await, depth(&dlq).await), (1, 0));
}

#[tokio::test]
async fn a_full_queue_costs_a_dlq_with_a_limit_one_delivery_of_one_message() {
    let (queue, channel) = (unique("foreign"), channel().await);
    let dlq = format!("{queue}.dlq");
    let small = Queue::classic(&queue).max_length(2).overflow(Overflow::RejectPublish);
    channel.declare_queue(&small).await.unwrap();
    channel.declare_queue(&Queue::quorum(&dlq).argument("x-delivery-limit", 5)).await.unwrap();
    fill_dlq(&format!("{queue} --layout rabbitkit"), 10);

    let ended = run(&format!("dlq replay {queue} --layout rabbitkit")).fails("not confirmed");
    assert_eq!(ended.out, "2 replayed, 1 failed\n");
    let left = take_all(&dlq).await;
    let counts =
        left.iter().filter_map(|left| left.properties().header("x-delivery-count")?.as_i64());
    assert_eq!(left.len(), 8);
    assert!(counts.sum::<i64>() <= 1);
}
