//! `dlq peek` and `dlq purge`

use broker_kit::admin::{QueueAdmin, Selection};
use broker_kit::engine::Publish;
use broker_kit::{Broker, Properties, Queue, secs};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::unique;
use serde_json::json;

use crate::support::*;

/// A work queue with a DLQ that someone else declared, holding three messages.
async fn foreign(dlq: impl FnOnce(String) -> Queue) -> String {
    let (queue, channel) = (unique("foreign"), channel().await);
    channel.declare_queue(&Queue::classic(&queue)).await.unwrap();
    channel.declare_queue(&dlq(format!("{queue}.dlq"))).await.unwrap();
    fill_dlq(&format!("{queue} --layout rabbitkit"), 3);
    queue
}

#[tokio::test]
async fn peeking_more_often_than_the_default_delivery_limit_removes_nothing() {
    let queue = work_queue().await;
    fill_dlq(&queue, 25);
    for _ in 0..23 {
        let lines = run(&format!("dlq peek {queue} --limit 5 --json")).ok().json_lines();
        assert_eq!((lines.len(), &lines[5]["summary"]["depth"]), (6, &json!(25)));
    }
    let summary = run(&format!("dlq peek {queue} --summary")).ok().out;
    assert_eq!(summary, "25 of 25 dead letters counted\n      13  even\n      12  odd\n");
    assert!(run(&format!("dlq peek {queue}")).ok().out.contains("20 of 25 dead letters shown"));
    run(&format!("dlq peek {queue}.dlq")).fails("name the work queue");
}

#[tokio::test]
async fn a_dlq_with_a_delivery_limit_is_not_read_but_can_be_replayed() {
    let queue =
        foreign(|name| Queue::quorum(name).max_length(9).argument("x-delivery-limit", 1)).await;
    for command in ["peek", "peek", "export", "replay --dry-run", "replay --error odd"] {
        run(&format!("dlq {command} {queue} --layout rabbitkit")).fails("more than 1 times");
    }
    run(&format!("dlq peek {queue} --ignore-delivery-limit")).ok();
    assert_eq!(
        run(&format!("dlq replay {queue} --layout rabbitkit")).ok().out,
        "3 replayed, 0 failed\n"
    );

    let by_default = run(&format!("dlq peek {}", foreign(Queue::quorum).await));
    if node().version().starts_with("3.") {
        by_default.ok();
    } else {
        by_default.fails("more than 20 times");
    }
}

#[tokio::test]
async fn a_classic_dlq_is_read_whatever_its_arguments() {
    let queue =
        foreign(|name| Queue::classic(name).message_ttl(secs(600)).max_length(9).max_priority(3))
            .await;
    assert!(run(&format!("dlq peek {queue}")).ok().out.contains("3 of 3"));
}

#[tokio::test]
async fn a_terminal_gets_no_control_characters() {
    let (queue, text) = (unique("peek"), "a\x1b[2J\u{9b}\r\x07\u{202e}z");
    let worker =
        Running::worker(&format!("{queue} --retry none --bind {queue}:#"), "cat >&2; exit 1");
    let properties = Properties { message_id: Some(text.into()), ..Properties::default() };
    send(Publish::new(&queue, text, text).properties(properties)).await;
    wait_for_depth(&format!("{queue}.dlq"), 1).await;
    drop(worker);

    for command in ["peek", "peek --json", "export"] {
        let out = run(&format!("dlq {command} {queue}")).ok().out;
        assert!(
            out.contains("[2J") && !out.contains(|c: char| c.is_control() && c != '\n'),
            "{out:?}"
        );
    }
}

#[tokio::test]
async fn a_user_who_may_not_declare_can_replay_but_peeks_only_at_their_own_risk() {
    let queue = work_queue().await;
    fill_dlq(&queue, 2);
    node().add_user(&queue, "secret");
    let (write, read) = (&format!("^{queue}\\.dlx$"), &format!("^{queue}(\\.dlq)?$"));
    node().set_permissions(&queue, "/", Permissions { configure: "^$", write, read });
    let url = node().url_for(&queue, "secret", "%2f");
    let peek = format!("dlq peek {queue} --url {url}");
    run(&peek).fails("may drop a message");
    assert!(run(&format!("{peek} --ignore-delivery-limit")).ok().out.contains("2 of 2"));
    run(&format!("dlq replay {queue} --url {url}")).ok();
}

#[tokio::test]
async fn purge_asks_first() {
    let queue = work_queue().await;
    fill_dlq(&queue, 3);
    for answer in ["", "\n", "no\n"] {
        run_with(&format!("dlq purge {queue}"), answer).fails("Delete the 3 messages");
    }
    assert_eq!(run_with(&format!("dlq purge {queue}"), "Y\r\n").ok().out, "3 purged\n");
    fill_dlq(&queue, 1);
    assert_eq!(run(&format!("dlq purge {queue} --yes --json")).ok().json()["purged"], 1);
    assert_eq!(depth(&format!("{queue}.dlq")).await, 0);
}

#[tokio::test]
async fn small_messages_do_not_make_it_read_far_ahead() {
    let (queue, broker) = (work_queue().await, Broker::connect(node().url()).await.unwrap());
    fill_dlq(&queue, 1000);
    let admin = QueueAdmin::new(&broker, &queue).unwrap();
    let mut letters = admin.browse(Selection::all()).await.unwrap();
    for _ in 0..300 {
        letters.next().await.unwrap().unwrap();
    }
    assert!(admin.dead_letters().await.unwrap() >= 500);
}
