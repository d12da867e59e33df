//! `broker-kit topology`, and the kit's `definitions` beneath it.
//!
//! `exports/` holds what `rabbitmqctl export_definitions` wrote on a new node of each version,
//! after an import of `shop.json`.

mod broker;
mod files;
mod lint;

use broker_kit::definitions::{Definitions, Severity};

/// The errors in `shop.json`.
const SHOP_ERRORS: [&str; 5] = [
    "drop-head orders.audit",
    "no-dead-letter-route orders.audit",
    "dlq-loses orders.dlq",
    "dead-letter-unrouted orders.mail",
    "at-most-once orders.mail",
];

fn fixture(name: &str) -> String {
    format!("{}/tests/cli/topology/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The rule and the name of each finding of one severity.
#[track_caller]
fn found(severity: Severity, file: impl AsRef<[u8]>) -> Vec<String> {
    let findings = Definitions::parse(file.as_ref()).unwrap().check();
    let findings = findings.iter().filter(|finding| finding.severity == severity);
    findings.map(|finding| format!("{} {}", finding.rule.as_str(), finding.subject.name)).collect()
}
