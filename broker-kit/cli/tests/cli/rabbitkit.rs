//! Sharing a queue with the real rabbitkit, and moving away from its layout.

use std::collections::BTreeMap;

use broker_kit::engine::DeleteCondition;
use broker_kit_tests::{unique, wait_until};

use crate::support::*;

const MESSAGES: u32 = 31;
const PRINT: &str = r#"echo "tried $(cat) $AMQP_ATTEMPT $AMQP_ROUTING_KEY""#;

fn service(queue: &str, kind: &str, consumers: u64) -> Running {
    let service = python(&format!("serve {queue} {kind}"));
    wait_until("rabbitkit consumes", || {
        assert!(!service.err().contains("Traceback"), "{}", service.err());
        node().queue(queue).is_some_and(|counts| counts.consumers == consumers)
    });
    service
}

fn worker(queue: &str, kind: &str) -> Running {
    let line =
        format!("{queue} --layout rabbitkit --queue-type {kind} --retry 1s,1s,1s --concurrency 16");
    Running::worker(
        &format!("{line} --bind {queue}:created"),
        &format!("{PRINT}; echo busy >&2; exit 75"),
    )
}

/// The body, attempt and routing key of each try.
fn tries(output: &str) -> impl Iterator<Item = [&str; 3]> {
    let words = output.lines().filter_map(|line| line.strip_prefix("tried "));
    words.map(|line| line.split(' ').collect::<Vec<_>>().try_into().unwrap())
}

/// Has both sides fail every message to the end of the ladder.
async fn fail_together(queue: &str, theirs: Running, ours: Running) {
    let lines: String = (0..MESSAGES).map(|n| format!("m{n}\n")).collect();
    run_with(&format!("publish -e {queue} -k created"), lines).ok();
    wait_for_depth(&format!("{queue}.dlq"), MESSAGES).await;
    let outputs = [("theirs", theirs.terminate().out), ("ours", ours.terminate().ok().out)];

    let mut attempts = BTreeMap::<_, Vec<_>>::new();
    for (side, output) in &outputs {
        for [body, attempt, key] in tries(output) {
            assert_eq!(key, "created");
            attempts.entry(body).or_default().push((attempt, *side));
        }
    }
    assert_eq!(attempts.len(), MESSAGES as usize);
    let mut handovers = Vec::new();
    for attempts in attempts.values_mut() {
        attempts.sort();
        assert_eq!(
            attempts.iter().map(|(attempt, _)| *attempt).collect::<Vec<_>>(),
            ["1", "2", "3", "4"]
        );
        handovers.extend(attempts.windows(2).map(|pair| (pair[0].1, pair[1].1)));
    }
    assert!(handovers.contains(&("theirs", "ours")) && handovers.contains(&("ours", "theirs")));

    let mut letters =
        run(&format!("dlq peek {queue} --layout rabbitkit --all --json")).ok().json_lines();
    assert_eq!(letters.pop().unwrap()["summary"]["selected"], MESSAGES);
    for letter in letters {
        let failure = &letter["failure"];
        assert!(letter["exchange"] == queue && letter["routing_key"] == "created", "{letter}");
        assert!(
            failure["count"] == 4 && failure["first_at"].as_str() < failure["last_at"].as_str(),
            "{letter}"
        );
        assert!(failure["first_at"].is_string(), "{letter}");
        let error = failure["error"].as_str().unwrap();
        assert!(
            error.ends_with("busy") || error.ends_with("TimeoutError: the warehouse is slow"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_worker_joins_a_service_and_then_moves_to_its_own_layout() {
    let queue = unique("rabbitkit");
    fail_together(&queue, service(&queue, "classic", 1), worker(&queue, "classic")).await;

    let status =
        run(&format!("status {queue} --layout rabbitkit --retry 1s,1s,1s --json")).ok().json();
    assert_eq!(status["queues"][3]["name"], format!("{queue}.retry.3"));
    run(&format!("dlq replay {queue}")).fails("--layout rabbitkit");
    run(&format!("work {queue} -- true")).fails("--layout");

    // The steps of docs/migrating.md.
    let export = run(&format!("dlq export {queue} --layout rabbitkit")).ok().out;
    for suffix in ["", ".dlq", ".retry.1", ".retry.2", ".retry.3"] {
        channel()
            .await
            .delete_queue(&format!("{queue}{suffix}"), DeleteCondition::Always)
            .await
            .unwrap();
    }
    let moved = Running::worker(&format!("{queue} --retry none --concurrency 8"), PRINT);
    run_with(&format!("dlq import {queue}"), export).ok();
    run(&format!("dlq replay {queue}")).ok();
    wait_until("all are handled", || tries(&moved.out()).count() == MESSAGES as usize);
    assert!(tries(&moved.out()).all(|[_, attempt, key]| attempt == "1" && key == "created"));
}

#[tokio::test]
async fn a_service_with_quorum_queues_joins_a_worker_and_takes_a_replay() {
    let queue = unique("rabbitkit");
    let ours = worker(&queue, "quorum");
    fail_together(&queue, service(&queue, "quorum", 2), ours).await;

    run(&format!("dlq replay {queue} --layout rabbitkit --id nothing")).fails("no message");
    run(&format!("dlq replay {queue} --layout rabbitkit --limit 1")).ok();
    let mut theirs = python(&format!("serve {queue} quorum"));
    theirs.wait_for(" 1 created");
    run(&format!("dlq replay {queue} --layout rabbitkit --limit 1 --keep-attempts")).ok();
    theirs.wait_for(" 4 created");
}

#[tokio::test]
async fn a_quorum_dlq_that_rabbitkit_made_is_taken_as_it_is() {
    let queue = unique("rabbitkit");
    let theirs = service(&queue, "quorum", 1);
    let ours = worker(&queue, "quorum");
    drop(theirs);
    ours.terminate().ok();

    fill_dlq(&format!("{queue} --layout rabbitkit"), 1);
    let peek = run(&format!("dlq peek {queue} --layout rabbitkit --json")).ok();
    assert_eq!(peek.json()["summary"]["selected"], 1);
}
