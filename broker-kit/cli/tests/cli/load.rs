//! `perf` and `soak`

use broker_kit_tests::{RabbitMq, wait_until};

use crate::support::*;

/// Starts a load, and gives its queue's name once the queue has a consumer.
fn start(node: &RabbitMq, line: &str) -> (Running, String) {
    let mut load = Running::start(&mut kit(&format!("{line} --json --url {}", node.url())));
    load.wait_for("\n");
    let queue = load.err().lines().next().unwrap().replace("running on ", "");
    wait_until("it consumes", || node.queue(&queue).is_some_and(|counts| counts.consumers == 1));
    (load, queue)
}

fn wait_for_dead_letters(node: &RabbitMq, queue: &str, count: u64) {
    wait_until("it has dead-lettered", || {
        node.queue(&format!("{queue}.dlq")).is_some_and(|dlq| dlq.ready >= count)
    });
}

#[test]
fn perf_measures_and_cleans_up() {
    for options in ["", "--pack --size 16", "--rate 200 --queue-type classic"] {
        let ended = run(&format!("perf --duration 500ms --json {options}")).ok();
        let report = ended.json();
        assert!(
            report["verdict"] == "pass" && report["handled"] == report["confirmed"],
            "{report}"
        );
        let micros = |percentile| report["delivery_latency_us"][percentile].as_u64().unwrap();
        assert!(0 < micros("p50") && micros("p50") <= micros("max"), "{report}");
        let queue = ended.err.lines().next().unwrap().replace("running on ", "");
        assert!(queue.starts_with("broker-kit.perf."));
        assert_eq!((node().queue(&queue), node().queue(&format!("{queue}.dlq"))), (None, None));
    }
}

#[test]
fn soak_passes_through_a_broker_kill() {
    let node = RabbitMq::launch().unwrap();
    let (soak, queue) = start(&node, "soak --rate 450");
    // That takes over six seconds. RabbitMQ may not recover a younger quorum queue.
    wait_for_dead_letters(&node, &queue, 4);
    node.kill();
    node.start();
    wait_for_dead_letters(&node, &queue, 6);

    let report = soak.terminate().ok().json();
    assert!(report["verdict"] == "pass" && report["disconnects"].as_u64() > Some(0), "{report}");
    assert!(report["dead_lettered"].as_u64() >= Some(5), "{report}");
}

#[test]
fn soak_fails_when_a_confirmed_message_is_lost() {
    let (soak, queue) = start(node(), "soak --rate 50 --drain-timeout 2s");
    wait_for_dead_letters(node(), &queue, 1);
    run(&format!("dlq purge {queue} --yes")).ok();
    let report = soak.terminate().fails("never arrived").json();
    assert!(report["verdict"] == "fail" && report["lost"].as_u64() >= Some(1), "{report}");
}
