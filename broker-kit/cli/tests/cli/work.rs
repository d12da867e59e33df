//! `work` and `status`

use broker_kit::engine::Publish;
use broker_kit::{Array, Broker, Compression, Exchange, Properties, Table};
use broker_kit_tests::{unique, wait_until};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn the_exit_status_acks_retries_or_dead_letters() {
    let queue = unique("work");
    let script = r#"read body; echo "$body $AMQP_ATTEMPT $AMQP_ROUTING_KEY"
        case $body$AMQP_ATTEMPT in
            good1 | flaky2) ;;
            bad1) seq 5000 >&2; echo no such article >&2; exit 3 ;;
            crash1) kill -KILL $$ ;;
            *) exit 75 ;;
        esac"#;
    let mut worker = Running::worker(
        &format!("{queue} --bind {queue}:order.* --retry 20ms,40ms --json"),
        script,
    );
    run_with(&format!("publish -e {queue} -k order.new"), "good\nflaky\nbad\ncrash\nhopeless\n")
        .ok();
    wait_for_depth(&format!("{queue}.dlq"), 3).await;
    worker.wait_for("flaky 2 order.new");

    let status = run(&format!("status {queue} --retry 20ms,40ms --json")).ok().json();
    let row = |suffix, role, ready, consumers| json!({ "name": format!("{queue}{suffix}"), "role": role, "ready": ready, "consumers": consumers });
    let rows = [
        row("", "work", 0, 1),
        row(".retry.20ms", "delay", 0, 0),
        row(".retry.40ms", "delay", 0, 0),
        row(".dlq", "dlq", 3, 0),
    ];
    assert_eq!(status["queues"], json!(rows));
    assert!(worker.terminate().ok().out.contains(r#""handled":2,"#));

    let letters = run(&format!("dlq peek {queue} --json")).ok().json_lines();
    let failure = |body| &letters.iter().find(|letter| letter["body"] == body).unwrap()["failure"];
    let error = failure("bad")["error"].as_str().unwrap();
    assert!(
        error.starts_with("exit status: 3: …") && error.ends_with("5000\nno such article"),
        "{error}"
    );
    assert!(failure("crash")["error"].as_str().unwrap().contains("SIGKILL"));
    assert_eq!(failure("hopeless")["count"], 3);
}

#[tokio::test]
async fn metadata_reaches_the_program_as_text_under_its_own_prefix() {
    let (queue, channel) = (unique("work"), channel().await);
    channel.declare_exchange(&Exchange::fanout(&queue)).await.unwrap();
    let mut command = kit(&format!("work {queue} --retry none --bind {queue}: -- env"));
    let mut worker =
        Running::start(command.env("AMQP_HEADER_STALE", "1").env("AMQP_REPLY_TO", "stale"));
    worker.wait_for("consuming \"");

    let headers = Table::new()
        .with("PATH", "/nowhere")
        .with("a=b c", "$(echo run) `x`")
        .with("nul", "a\0b")
        .with("list", &Array::from_iter([1, 2]));
    let properties = Properties {
        message_id: Some("id-1".into()),
        headers: Some(headers.view()),
        ..Properties::default()
    };
    // `env` never reads its input, which is more than a pipe holds.
    send(Publish::new(&queue, "some.key", vec![0; 1 << 20]).properties(properties)).await;
    worker.wait_for("AMQP_ROUTING_KEY=");

    let out = worker.terminate().ok().out;
    for line in [
        "AMQP_MESSAGE_ID=id-1",
        "AMQP_ROUTING_KEY=some.key",
        "AMQP_HEADER_PATH=/nowhere",
        "AMQP_HEADER_A_B_C=$(echo run) `x`",
        "AMQP_HEADER_NUL=a\u{fffd}b",
        "AMQP_HEADER_LIST=[1,2]",
    ] {
        assert!(out.lines().any(|printed| printed == line), "no {line}");
    }
    assert!(!out.contains("AMQP_HEADER_STALE") && !out.contains("AMQP_REPLY_TO"));
    assert_eq!((depth(&queue).await, depth(&format!("{queue}.dlq")).await), (0, 0));
}

#[tokio::test]
async fn sigterm_lets_running_programs_finish_and_gives_back_the_rest() {
    let (queue, folder) = (unique("work"), tempfile::tempdir().unwrap());
    let go = folder.path().join("go");
    let script = format!("echo began; until [ -e {go:?} ]; do sleep 0.02; done; echo ended");
    let mut worker = Running::worker(&format!("{queue} --retry none --concurrency 2"), &script);
    run_with(&format!("publish -k {queue}"), "1\n2\n3\n4\n5\n").ok();
    worker.wait_for("began\nbegan\n");

    worker.signal(rustix::process::Signal::TERM);
    wait_for_depth(&queue, 3).await;
    std::fs::write(go, "").unwrap();
    assert_eq!(worker.wait().ok().out, "began\nbegan\nended\nended\n");
    assert_eq!(depth(&queue).await, 3);
}

#[tokio::test]
async fn the_drain_takes_its_deadline_from_the_environment() {
    let queue = unique("work");
    let mut command = kit(&format!("work {queue} --retry none -- sh -c"));
    command.arg("echo began; sleep 20; echo ended").env("AMQP_SHUTDOWN_TIMEOUT", "1s");
    let mut worker = Running::start(&mut command);
    worker.wait_for("consuming \"");
    run_with(&format!("publish -k {queue}"), "slow\n").ok();
    worker.wait_for("began");
    assert_eq!(worker.terminate().fails("1 cut off").out, "began\n");
}

#[tokio::test]
async fn one_wildcard_makes_a_new_exchange_a_topic_exchange_in_rabbitkits_layout() {
    let queue = unique("work");
    let binds = format!("--bind {queue}:a.created --bind {queue}:b.*");
    let mut worker = Running::worker(&format!("{queue} --layout rabbitkit {binds}"), "cat");
    run_with(&format!("publish --exchange {queue} -k b.paid"), "routed\n").ok();
    worker.wait_for("routed");
}

fn wait_until_gone(process_id: &str) {
    let stat = format!("/proc/{}/stat", process_id.trim().parse::<u32>().unwrap());
    wait_until("the grandchild is gone", || {
        !std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z"))
    });
}

#[tokio::test]
async fn a_second_signal_kills_the_running_programs() {
    let queue = unique("work");
    let script = "sleep 100 & echo $!; echo began >&2; wait";
    let mut worker = Running::worker(&format!("{queue} --retry none"), script);
    run_with(&format!("publish -k {queue}"), "slow\n").ok();
    worker.wait_for("began");

    worker.signal(rustix::process::Signal::INT);
    let ended = worker.terminate();
    assert_eq!(ended.code, Some(130));
    wait_until_gone(&ended.out);
    wait_for_depth(&queue, 1).await;
}

#[tokio::test]
async fn the_program_gets_a_compressed_body_inflated() {
    let (queue, broker) = (unique("work"), Broker::connect(node().url()).await.unwrap());
    let mut worker = Running::worker(&format!("{queue} --retry none"), "wc -c");
    for compression in [Compression::gzip(), Compression::zstd()] {
        let publisher = broker.publisher(Exchange::default_exchange()).compress(compression);
        publisher.await.unwrap().publish(&queue, "x".repeat(5000)).await.unwrap();
    }
    worker.wait_for("5000\n5000\n");
}

#[tokio::test]
async fn a_time_out_kills_the_program_with_what_it_started() {
    let queue = unique("work");
    let worker =
        Running::worker(&format!("{queue} --retry none --timeout 2s"), "sleep 60 & echo $!; wait");
    run_with(&format!("publish -k {queue}"), "slow\n").ok();
    wait_for_depth(&format!("{queue}.dlq"), 1).await;

    wait_until_gone(&worker.out());
    assert!(run(&format!("dlq peek {queue}")).ok().out.contains("timed out after 2s"));
}

#[test]
fn a_missing_program_is_refused_before_any_message_is_taken() {
    let queue = unique("work");
    run(&format!("work {queue} -- no-such-program"))
        .fails("\"no-such-program\" is not an executable file");
    assert_eq!(node().queue(&queue), None);
}

#[tokio::test]
async fn status_follows_a_queue_and_names_what_is_missing() {
    let queue = work_queue().await;
    run(&format!("status {queue} --retry 7s")).fails(".retry.7s");
    run("status no-such-queue").fails("there is no queue \"no-such-queue\"");
    assert!(run(&format!("status {queue}")).ok().out.contains("missing"));

    let mut watch = Running::start(&mut kit(&format!(
        "status {queue} --retry none --watch --interval 50ms --json"
    )));
    watch.wait_for(r#""ready":0"#);
    fill_dlq(&queue, 2);
    watch.wait_for(r#""ready":2"#);
    watch.terminate().ok();
}
