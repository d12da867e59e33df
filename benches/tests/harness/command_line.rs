//! The harness as `scripts/bench` runs it. Nothing here depends on a speed.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

fn bench(arguments: &str, directory: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bench"));
    command.args(arguments.split(' ')).current_dir(directory).env_remove("AMQP_URL");
    command.output().unwrap()
}

#[test]
fn every_client_publishes_and_consumes_on_the_wire() {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(broker_kit_tests::unique("bench"));
    std::fs::create_dir_all(&directory).unwrap();
    let output = bench(
        "--server wire --scenario tls-publish-256b,headers-consume-256b,round-trip --runs 1 \
         --seconds 0.01 --json out.json --markdown out.md --charts .",
        &directory,
    );
    assert!(output.status.success(), "{output:?}");
    let read = |name| std::fs::read_to_string(directory.join(name)).unwrap();

    let records: Vec<Value> = serde_json::from_str(&read("out.json")).unwrap();
    let clients: BTreeSet<_> =
        records.iter().map(|record| record["client"].as_str().unwrap()).collect();
    assert_eq!(clients, ["raw", "engine", "kit", "lapin", "amqprs"].into());
    assert_eq!(records.len(), 3 * clients.len());
    for record in &records {
        let keys: BTreeSet<_> = record.as_object().unwrap().keys().map(String::as_str).collect();
        let expected = [
            "scenario",
            "server",
            "client",
            "msgs_per_s",
            "cpu_us_per_msg",
            "p50_us",
            "p99_us",
            "peak_rss_mb",
        ];
        assert_eq!(keys, expected.into());
        assert!(record["msgs_per_s"].as_f64().unwrap() > 0.0);
        assert_eq!(record["p99_us"].is_number(), record["scenario"] == "round-trip");
    }
    assert!(read("out.md").contains("| round-trip (wire) | raw |"));
    assert!(read("throughput.svg").contains("tls-publish-256b (wire)"));
    std::fs::remove_dir_all(directory).unwrap();
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    for (arguments, cause) in [
        ("--scenario publsh", "no scenario \"publsh\""),
        ("--scenario mixed --client raw", "no scenario has that server and those clients"),
        ("--json missing/out.json", "cannot write missing/out.json"),
    ] {
        let output = bench(arguments, Path::new(env!("CARGO_TARGET_TMPDIR")));
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
