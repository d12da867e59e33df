//! The command, against RabbitMQ's own import and export.

use broker_kit_tests::unique;
use serde_json::{Value, json};

use super::*;
use crate::support::*;

/// What `rabbitmqctl import_definitions` calls.
fn import(path: &str) {
    let import =
        format!("{{ok, Json}} = file:read_file({path:?}), rabbit_definitions:import_raw(Json)");
    assert_eq!(node().eval(&import), "ok");
}

fn outcomes(ended: &Ended) -> Vec<String> {
    ended.json_lines().iter().filter_map(|line| Some(line["outcome"].as_str()?.into())).collect()
}

#[tokio::test]
async fn an_export_passes_the_check_imports_and_suits_the_worker() {
    let queue = format!("{}.store", unique("topology"));
    let settings = format!("{queue} --retry 10ms,2s --bind {queue}.events:a.#");
    let export = run(&format!("topology export {settings} --max-length 9")).ok().out;
    run_with("topology check - --strict", &export).ok();

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &export).unwrap();
    import(file.path().to_str().unwrap());
    let applied = run_with("topology apply - --json", &export).ok();
    assert_eq!(outcomes(&applied), [["unchanged"; 6].as_slice(), &["bound"; 5]].concat());

    run_with(&format!("publish --exchange {queue}.events --key a.b"), "x").ok();
    let worker = Running::worker(&format!("{settings} --queue-argument x-max-length=9"), "exit 1");
    wait_for_depth(&format!("{queue}.dlq"), 1).await;
    worker.terminate().ok();
}

#[test]
fn a_real_export_applies_again_and_again_and_says_what_is_left() {
    let vhost = unique("topology");
    node().add_vhost(&vhost);
    let export = std::fs::read_to_string(fixture("exports/3.10.8.json")).unwrap();
    let export = export.replace("\"shop\"", &format!("{vhost:?}"));
    run_with("topology apply -", &export).fails("--all-vhosts");

    let first = run_with("topology apply - --all-vhosts --json", &export).ok();
    assert_eq!(outcomes(&first), [["created"; 8].as_slice(), &["bound"; 4]].concat());
    assert_eq!(first.json()["not_set"]["policies"], json!(["rest", "safe", "short"]));
    assert!(node().queue_in(&vhost, "orders.store").is_some());
    let url = node().url_for("guest", "guest", &vhost);
    let second = run_with(&format!("topology apply - --url {url}"), &export).ok().out;
    assert!(!second.contains("created") && second.contains("AMQP cannot set users"), "{second}");
}

#[test]
fn a_conflict_names_its_argument_and_the_rest_is_applied() {
    let name = unique("topology");
    let queue = |name: &str, ttl| json!({"name": name, "arguments": {"x-message-ttl": ttl}});
    run_with("topology apply -", json!({"queues": [queue(&name, 1)]}).to_string()).ok();
    let file = json!({
        // This refusal closes the connection on some versions.
        "exchanges": [{"name": name, "type": "no-such-type"}],
        "queues": [queue(&name, 2), queue(&format!("{name}.next"), 2)],
        "bindings": [{"source": "amq.topic", "destination": name, "destination_type": "queue"}],
    });
    let ended = run_with("topology apply - --json", file.to_string()).fails("not applied");
    assert_eq!(outcomes(&ended), ["failed", "conflict", "created", "skipped"]);
    assert_eq!(ended.json_lines()[1]["argument"], "x-message-ttl");
}

#[test]
fn the_check_blames_the_policy_that_rabbitmq_applies() {
    let shop = fixture("shop.json");
    import(&shop);
    let ended = run(&format!("topology check {shop} --json")).fails("can lose messages");
    for queue in ["orders.audit", "orders.mail"] {
        let policy = node().eval(&format!(
            r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"shop">>, queue, <<"{queue}">>)),
               binary_to_list(rabbit_policy:name(Q))"#
        ));
        let blames = |line: &Value| {
            line["name"] == queue && line["problem"].as_str().unwrap().contains(&policy)
        };
        assert!(ended.json_lines().iter().any(blames), "no {policy} in {ended:#?}");
    }
    let rules = SHOP_ERRORS.map(|error| format!("--allow {}", error.split(' ').next().unwrap()));
    run(&format!("topology check {shop} {}", rules.join(" "))).ok();
    run(&format!("topology check {shop} --strict {}", rules.join(" "))).fails("warnings");
}
