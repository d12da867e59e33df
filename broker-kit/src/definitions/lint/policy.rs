//! Which policy an exchange or a queue gets, and which of its values count.
//!
//! Of the policies that match, only the one of the highest priority applies. The same goes for
//! operator policies. A setting then comes from the argument, the policy or the operator policy.

use std::fmt;

use fancy_regex::Regex;
use serde_json::Value as Json;

use super::{Report, Rule};
use crate::definitions::arguments::Arguments;
use crate::definitions::file::{ApplyTo, Policy};
use crate::definitions::{Subject, VirtualHost};

/// What a policy can apply to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Exchange,
    Classic,
    Quorum,
    Stream,
}

impl Kind {
    /// RabbitMQ passes over a whole policy if it has one key that the queue's type lacks.
    fn takes(self, policy: &Policy) -> bool {
        let is_addressed = match policy.apply_to {
            ApplyTo::All => true,
            ApplyTo::Exchanges => self == Self::Exchange,
            ApplyTo::Queues => self != Self::Exchange,
            ApplyTo::ClassicQueues => self == Self::Classic,
            ApplyTo::QuorumQueues => self == Self::Quorum,
            ApplyTo::Streams => self == Self::Stream,
        };
        is_addressed && policy.definition.0.keys().all(|key| self.supports(key))
    }

    fn supports(self, key: &str) -> bool {
        let kinds: &[Self] = match key {
            "max-priority" | "queue-mode" | "queue-master-locator" => &[Self::Classic],
            _ if key.starts_with("ha-") => &[Self::Classic],
            "delivery-limit" | "dead-letter-strategy" | "target-group-size" => &[Self::Quorum],
            "max-in-memory-length" | "max-in-memory-bytes" => &[Self::Quorum],
            "max-age" | "stream-max-segment-size-bytes" | "initial-cluster-size" => &[Self::Stream],
            "expires" | "message-ttl" | "max-length" | "overflow" => &[Self::Classic, Self::Quorum],
            "dead-letter-exchange" | "dead-letter-routing-key" => &[Self::Classic, Self::Quorum],
            _ => return true,
        };
        self == Self::Exchange || kinds.contains(&self)
    }
}

/// The policies of one virtual host.
pub(super) struct Policies<'a> {
    regular: Ranking<'a>,
    operator: Ranking<'a>,
}

impl<'a> Policies<'a> {
    pub(super) fn new(host: &'a VirtualHost, report: &mut Report) -> Self {
        Self {
            regular: Ranking::new(&host.policies, host, report),
            operator: Ranking::new(&host.operator_policies, host, report),
        }
    }

    pub(super) fn settings(
        &self,
        subject: &Subject,
        kind: Kind,
        arguments: &'a Arguments,
        report: &mut Report,
    ) -> Settings<'a> {
        let policy = self.regular.best(subject, kind, report);
        let operator = self.operator.best(subject, kind, report);
        Settings { kind, arguments, policy, operator }
    }
}

/// Highest priority first.
struct Ranking<'a>(Vec<(&'a Policy, Regex)>);

impl<'a> Ranking<'a> {
    fn new(policies: &'a [Policy], host: &VirtualHost, report: &mut Report) -> Self {
        let mut ranking = Vec::new();
        for policy in policies {
            match Regex::new(&policy.pattern) {
                Ok(pattern) => ranking.push((policy, pattern)),
                Err(cause) => {
                    unusable(policy, &host.subject("policy", &policy.name), cause, report)
                }
            }
        }
        ranking.sort_by_key(|(policy, _)| (std::cmp::Reverse(policy.priority), &policy.name));
        Self(ranking)
    }

    fn best(&self, subject: &Subject, kind: Kind, report: &mut Report) -> Option<&'a Policy> {
        let mut best: Option<&Policy> = None;
        for (policy, pattern) in self.0.iter().filter(|(policy, _)| kind.takes(policy)) {
            if best.is_some_and(|best| best.priority > policy.priority) {
                break;
            }
            match (pattern.is_match(&subject.name), best) {
                (Ok(false), _) => {}
                (Ok(true), None) => best = Some(policy),
                (Ok(true), Some(best)) => report.warning(
                    Rule::PolicyTie,
                    subject,
                    format!(
                        "{:?} and {:?} both match at priority {}, and RabbitMQ takes either; \
                         this check took the first",
                        best.name, policy.name, policy.priority
                    ),
                    "give the policies different priorities",
                ),
                (Err(cause), _) => unusable(policy, subject, cause, report),
            }
        }
        best
    }
}

fn unusable(policy: &Policy, subject: &Subject, cause: fancy_regex::Error, report: &mut Report) {
    let problem = format!("the pattern {:?} cannot be evaluated: {cause}", policy.pattern);
    report.error(Rule::Invalid, subject, problem, "correct or simplify the policy's pattern");
}

/// All that configures one exchange or queue.
pub(super) struct Settings<'a> {
    pub(super) kind: Kind,
    arguments: &'a Arguments,
    pub(super) policy: Option<&'a Policy>,
    operator: Option<&'a Policy>,
}

impl<'a> Settings<'a> {
    /// The value in force for a policy key, such as `max-length`.
    pub(super) fn get(&self, key: &'static str) -> Option<Setting<'a>> {
        let [argument, policy, operator] = self.candidates(key);
        let by_precedence = match (key, self.kind) {
            ("overflow", Kind::Quorum) => [operator, policy, argument],
            _ => [argument, operator, policy],
        };
        // The lowest number counts, and a negative one is no limit. Of texts the first counts.
        let rank = |setting: &Setting<'_>| setting.value.as_i64().map(|number| number as u64);
        by_precedence.into_iter().flatten().min_by_key(rank)
    }

    pub(super) fn text(&self, key: &'static str) -> Option<&'a str> {
        self.get(key)?.value.as_str()
    }

    /// What the argument, the policy and the operator policy say.
    pub(super) fn candidates(&self, key: &'static str) -> [Option<Setting<'a>>; 3] {
        let prefix = if self.kind == Kind::Exchange { "" } else { "x-" };
        let argument = self.arguments.0.get(&format!("{prefix}{key}"));
        let from = |policy: Option<&'a Policy>, source: fn(&'a str) -> Source<'a>| {
            let value = policy?.definition.0.get(key)?;
            Some(Setting { key, value, source: source(&policy?.name) })
        };
        [
            argument.map(|value| Setting { key, value, source: Source::Argument }),
            from(self.policy, Source::Policy),
            from(self.operator, Source::OperatorPolicy),
        ]
    }
}

/// A value, and where it is set.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    key: &'static str,
    pub(super) value: &'a Json,
    source: Source<'a>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Argument,
    Policy(&'a str),
    OperatorPolicy(&'a str),
}

impl fmt::Display for Setting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, source } = self;
        match source {
            Source::Argument => write!(f, "x-{key} {value}"),
            Source::Policy(name) => write!(f, "{key} {value} from policy {name:?}"),
            Source::OperatorPolicy(name) => {
                write!(f, "{key} {value} from operator policy {name:?}")
            }
        }
    }
}
