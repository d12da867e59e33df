//! Finding what can lose messages. Plain code, without I/O.

mod graph;
mod keys;
mod policy;
mod queue;
mod routing;

use fancy_regex::Regex;

use self::graph::Graph;
use self::policy::Policies;
use self::queue::QueueCheck;
use self::routing::Router;
use super::file::DestinationType;
use super::{Definitions, Finding, Rule, Severity, Subject, VirtualHost};

impl Definitions {
    /// What can lose messages, and then what is merely unwise. It needs no broker.
    ///
    /// Arguments, policies and operator policies are combined as RabbitMQ combines them.
    #[must_use]
    pub fn check(&self) -> Vec<Finding> {
        let mut report = Report::default();
        for host in &self.hosts {
            self.check_host(host, &mut report);
        }
        self.check_users(&mut report);
        report.0.sort_by_key(|finding| finding.severity);
        report.0
    }

    fn check_host(&self, host: &VirtualHost, report: &mut Report) {
        let policies = Policies::new(host, report);
        let router = &Router::new(host, &policies, report);
        let graph = Graph::new(host, &policies, router, report);

        for node in graph.0.values() {
            QueueCheck { node, host, router, major_version: self.major_version, report }.run();
            check_name(&node.subject, report);
        }
        for cycle in graph.cycles() {
            let path: Vec<_> =
                cycle.iter().chain(&cycle[..1]).map(|it| format!("{it:?}")).collect();
            report.error(
                Rule::DeadLetterCycle,
                &host.subject("queue", cycle[0]),
                format!(
                    "its dead letters come back ({}), and circle until RabbitMQ drops or holds them",
                    path.join(" -> ")
                ),
                "end the route at a queue that has no dead-letter exchange",
            );
        }
        for exchange in &host.exchanges {
            let subject = host.subject("exchange", &exchange.name);
            if !exchange.durable {
                let problem = "it goes with its bindings when the broker restarts";
                report.error(Rule::NotDurable, &subject, problem, "set durable to true");
            }
            check_name(&subject, report);
        }
        for binding in &host.bindings {
            let source = (DestinationType::Exchange, &binding.source);
            let ends = [source, (binding.destination_type, &binding.destination)];
            for (_, name) in ends.into_iter().filter(|(kind, name)| !router.has(*kind, name)) {
                report.warning(
                    Rule::DanglingBinding,
                    &host.subject("binding", &binding.name()),
                    format!("the file lacks {name:?}"),
                    "add it, or make sure that the broker has it before an import",
                );
            }
        }
    }

    fn check_users(&self, report: &mut Report) {
        let user = |name: &str, vhost| Subject { kind: "user", name: name.into(), vhost };
        if self.users.iter().any(|user| user.name == "guest")
            || self.permissions.iter().any(|permission| permission.user == "guest")
        {
            let fix = "delete it, and give each service a user of its own";
            report.warning(Rule::Guest, &user("guest", None), "everyone knows this login", fix);
        }
        for it in &self.permissions {
            if [&it.configure, &it.write, &it.read].into_iter().all(|it| allows_all(it)) {
                report.warning(
                    Rule::AllAccess,
                    &user(&it.user, it.vhost.clone()),
                    "it may read, write to and delete every queue and exchange",
                    "narrow the patterns to the names that it uses",
                );
            }
        }
    }
}

fn check_name(subject: &Subject, report: &mut Report) {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '_';
    let is_word = |word: &str| !word.is_empty() && word.chars().all(is_plain);
    if !subject.name.contains('.') || !subject.name.split('.').all(is_word) {
        let fix = "name it like orders.reserve-stock, so that policies and permissions can match";
        report.warning(Rule::Name, subject, "the name is not lower-case and dotted", fix);
    }
}

/// There are many ways to write `.*`, so the pattern is tried on names that have nothing in common.
fn allows_all(pattern: &str) -> bool {
    let names = ["q", "zebra.crossing-7", "Other_Name"];
    let matches_all = |it: Regex| names.iter().all(|name| it.is_match(*name).unwrap_or(false));
    // To RabbitMQ the empty pattern allows nothing.
    !pattern.is_empty() && Regex::new(pattern).is_ok_and(matches_all)
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn error(&mut self, rule: Rule, on: &Subject, problem: impl Into<String>, fix: &'static str) {
        let (subject, problem) = (on.clone(), problem.into());
        self.0.push(Finding { severity: Severity::Error, rule, subject, problem, fix });
    }

    fn warning(&mut self, rule: Rule, on: &Subject, problem: impl Into<String>, fix: &'static str) {
        let (subject, problem) = (on.clone(), problem.into());
        self.0.push(Finding { severity: Severity::Warning, rule, subject, problem, fix });
    }
}
