//! Each rule, as one change to a safe topology. No I/O.

use broker_kit::definitions::Export;
use broker_kit::{Exchange, Queue, secs};
use serde_json::{Value, json};

use super::*;

const WORK: usize = 0;
const DLQ: usize = 1;
const DELAY: usize = 2;

fn changed(change: impl FnOnce(&mut Value)) -> String {
    let export = Export::new(Queue::quorum("a.b").max_length(9)).retry([secs(5)]);
    let json = export.bind(Exchange::topic("a.events"), "a.*").to_json().unwrap();
    let mut file = serde_json::from_str(&json).unwrap();
    change(&mut file);
    file.to_string()
}

fn errors(change: impl FnOnce(&mut Value)) -> Vec<String> {
    found(Severity::Error, changed(change))
}

fn warnings(change: impl FnOnce(&mut Value)) -> Vec<String> {
    found(Severity::Warning, changed(change))
}

/// Null removes the argument.
fn set(file: &mut Value, queue: usize, key: &str, value: Value) {
    let arguments = file["queues"][queue]["arguments"].as_object_mut().unwrap();
    arguments.insert(key.into(), value);
    arguments.retain(|_, value| !value.is_null());
}

#[test]
fn our_export_has_no_findings() {
    assert_eq!(Definitions::parse(changed(|_| ()).as_bytes()).unwrap().check(), []);
}

#[test]
fn one_argument_can_lose_messages() {
    for (queue, key, value, expected) in [
        (WORK, "x-expires", json!(1000), &["not-durable a.b"][..]),
        (WORK, "x-dead-letter-exchange", json!(null), &["no-dead-letter-route a.b"]),
        (WORK, "x-dead-letter-exchange", json!("gone"), &["dead-letter-unrouted a.b"]),
        (WORK, "x-dead-letter-exchange", json!(""), &["dead-letter-unrouted a.b"]),
        (WORK, "x-dead-letter-routing-key", json!("typo"), &["dead-letter-unrouted a.b"]),
        (WORK, "x-dead-letter-routing-key", json!("return"), &["dead-letter-cycle a.b"]),
        (WORK, "x-dead-letter-routing-key", json!("retry.5s"), &["dead-letter-cycle a.b"]),
        (WORK, "x-queue-type", json!("classic"), &["at-most-once a.b"]),
        (WORK, "x-overflow", json!("reject-publish-dlx"), &["drop-head a.b", "at-most-once a.b"]),
        (WORK, "x-max-length", json!("9"), &["invalid a.b"]),
        (DELAY, "x-dead-letter-strategy", json!(null), &["at-most-once a.b.retry.5s"]),
        (DELAY, "x-overflow", json!(null), &["at-most-once a.b.retry.5s"]),
        (DLQ, "x-message-ttl", json!(5), &["dlq-loses a.b.dlq"]),
        (DLQ, "x-expires", json!(5), &["dlq-loses a.b.dlq"]),
        (DLQ, "x-max-length-bytes", json!(5), &["dlq-loses a.b.dlq"]),
        (DLQ, "x-delivery-limit", json!(null), &["dlq-loses a.b.dlq"]),
        (DLQ, "x-delivery-limit", json!(-1), &[]),
    ] {
        assert_eq!(errors(|file| set(file, queue, key, value.clone())), expected, "{key} {value}");
    }
    assert_eq!(errors(|file| file["queues"][WORK]["durable"] = false.into()), ["not-durable a.b"]);
    let transient = |file: &mut Value| file["exchanges"][0]["durable"] = false.into();
    assert_eq!(errors(transient), ["not-durable a.b.dlx"]);
    let old = |file: &mut Value| {
        file["rabbit_version"] = "3.13.7".into();
        set(file, DLQ, "x-delivery-limit", json!(-1));
    };
    assert_eq!(errors(old), ["dlq-loses a.b.dlq"]);
}

#[test]
fn dead_letters_that_keep_their_key_are_routed_by_it() {
    let bound_by = |pattern: &'static str| {
        move |file: &mut Value| {
            set(file, WORK, "x-dead-letter-routing-key", json!(null));
            // Otherwise a retry would keep the key `return`, and circle.
            file["queues"].as_array_mut().unwrap().remove(DELAY);
            file["bindings"].as_array_mut().unwrap().remove(DELAY);
            file["bindings"][WORK] = file["bindings"][2].clone();
            file["exchanges"][0]["type"] = "topic".into();
            file["bindings"][DLQ]["routing_key"] = pattern.into();
        }
    };
    for pattern in ["a.*", "a.#", "*.*.#"] {
        assert!(errors(bound_by(pattern)).is_empty() && warnings(bound_by(pattern)).is_empty());
    }
    assert_eq!(warnings(bound_by("#.paid")), ["dead-letter-unrouted a.b"]);
    assert_eq!(errors(bound_by("a.*.*")), ["dead-letter-unrouted a.b"]);
    let with_alternate = |file: &mut Value| {
        bound_by("b.#")(file);
        file["exchanges"][0]["arguments"]["alternate-exchange"] = "amq.fanout".into();
        file["bindings"][DLQ]["source"] = "amq.fanout".into();
    };
    assert!(errors(with_alternate).is_empty());
}

#[test]
fn only_the_highest_policy_that_fits_applies() {
    let harmful = json!({"vhost": "/", "name": "harmful", "pattern": "dlq", "priority": 1,
        "definition": {"delivery-limit": 5}});
    let with = |key: &str, value: Value| {
        let mut harmless = json!({"vhost": "/", "name": "harmless", "pattern": "dlq",
            "priority": 2, "definition": {"queue-leader-locator": "balanced"}});
        harmless[key] = value;
        errors(|file| file["policies"] = json!([harmful, harmless]))
    };
    assert!(with("apply-to", json!("quorum_queues")).is_empty());
    for (key, value) in [
        ("priority", json!(0)),
        ("vhost", json!("other")),
        ("pattern", json!("^(?!a)")),
        ("apply-to", json!("classic_queues")),
        ("definition", json!({"ha-mode": "all"})),
    ] {
        assert_eq!(with(key, value), ["dlq-loses a.b.dlq"], "{key}");
    }
    assert!(with("pattern", json!("(")).contains(&"invalid harmless".into()));
}

#[test]
fn an_overflow_policy_beats_the_argument_of_a_quorum_queue() {
    let policy = json!([{"vhost": "/", "name": "p", "pattern": "b$",
        "definition": {"overflow": "drop-head", "dead-letter-exchange": "ignored"}}]);
    assert_eq!(errors(|file| file["policies"] = policy), ["drop-head a.b", "at-most-once a.b"]);
}

#[test]
fn what_is_unwise_is_a_warning() {
    let file = json!({
        "users": [{"name": "guest"}],
        "permissions": [
            {"user": "root", "configure": "^.*$", "write": ".*", "read": ".+"},
            {"user": "narrow", "configure": "", "write": ".*", "read": ".*"},
        ],
        "policies": [{"name": "ha", "pattern": "^m", "definition": {"ha-mode": "all"}}],
        "queues": [{"name": "Orders_DLQ"}, {"name": "m.dlq"}, {"name": "s.log", "arguments": {"x-queue-type": "stream"}}],
    });
    assert!(found(Severity::Error, file.to_string()).is_empty());
    let expected = [
        "classic Orders_DLQ",
        "name Orders_DLQ",
        "mirrored m.dlq",
        "unbounded s.log",
        "guest guest",
        "all-access root",
    ];
    assert_eq!(found(Severity::Warning, file.to_string()), expected);
    assert_eq!(warnings(|file| set(file, WORK, "x-max-length", json!(null))), ["unbounded a.b"]);
}
