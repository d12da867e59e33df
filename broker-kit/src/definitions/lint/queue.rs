//! The rules for one queue.

use serde_json::Value as Json;

use super::graph::{Exit, Node, Role};
use super::policy::{Kind, Setting};
use super::routing::Router;
use super::{Report, Rule};
use crate::definitions::VirtualHost;
use crate::definitions::file::DestinationType;
use crate::worker::HARMLESS_DELIVERY_LIMIT;

pub(super) struct QueueCheck<'a> {
    pub(super) node: &'a Node<'a>,
    pub(super) host: &'a VirtualHost,
    pub(super) router: &'a Router<'a>,
    pub(super) major_version: Option<u32>,
    pub(super) report: &'a mut Report,
}

impl<'a> QueueCheck<'a> {
    pub(super) fn run(mut self) {
        self.values();
        self.lifetime();
        self.queue_type();
        self.bounds();
        match (&self.node.exit, self.node.role) {
            _ if self.kind() == Kind::Stream => {}
            (Some(exit), _) => {
                self.route(exit);
                self.strategy();
            }
            (None, Role::DeadLetter) => self.keeps_dead_letters(),
            (None, _) => self.no_route(),
        }
    }

    /// A value of the wrong type would otherwise be passed over, or taken for a safe one.
    fn values(&mut self) {
        let one_of =
            |value: &Json, all: &[&str]| value.as_str().is_some_and(|it| all.contains(&it));
        let mut require = |key, is_valid: &dyn Fn(&Json) -> bool, fix| {
            for setting in self.node.settings.candidates(key).into_iter().flatten() {
                if !is_valid(setting.value) {
                    self.error(Rule::Invalid, format!("RabbitMQ refuses {setting}"), fix);
                }
            }
        };
        for key in ["message-ttl", "expires", "max-length", "max-length-bytes"] {
            require(key, &Json::is_u64, "write a whole number from 0 up, without quotes");
        }
        require("delivery-limit", &Json::is_i64, "write a whole number, without quotes");
        for key in ["dead-letter-exchange", "dead-letter-routing-key"] {
            require(key, &Json::is_string, "write a name in quotes");
        }
        require(
            "overflow",
            &|value| one_of(value, &["drop-head", "reject-publish", "reject-publish-dlx"]),
            "write reject-publish",
        );
        require(
            "dead-letter-strategy",
            &|value| one_of(value, &["at-least-once", "at-most-once"]),
            "write at-least-once",
        );
    }

    fn lifetime(&mut self) {
        if !self.node.entry.durable {
            let problem = "it goes with its messages when the broker restarts";
            self.error(Rule::NotDurable, problem, "set durable to true");
        }
        if self.node.entry.auto_delete {
            let problem = "it goes with its messages when its last consumer does";
            self.error(Rule::NotDurable, problem, "set auto_delete to false");
        }
        if let Some(expires) = self.get("expires") {
            let problem = format!("it is deleted with its messages when unused ({expires})");
            self.error(self.unless_dlq(Rule::NotDurable), problem, "remove the expiry");
        }
    }

    fn queue_type(&mut self) {
        let (entry, default) = (self.node.entry, self.host.default_type());
        let fix = "set the argument x-queue-type to quorum, on a new queue";
        if let Some(mirrors) = self.get("ha-mode") {
            let problem = format!("it is mirrored ({mirrors}), which RabbitMQ 4 no longer does");
            self.warning(Rule::Mirrored, problem, fix);
        } else if self.kind() == Kind::Classic {
            self.warning(Rule::Classic, "a classic queue is gone while its one node is", fix);
        } else if entry.type_argument().is_none() && default == "classic" {
            let problem = "RabbitMQ's import ignores \"type\", and makes this a classic queue";
            self.warning(Rule::Classic, problem, "repeat the type in the argument x-queue-type");
        }
    }

    fn bounds(&mut self) {
        let limit = self.get("max-length").or(self.get("max-length-bytes"));
        match (limit, self.kind()) {
            (None, Kind::Stream) if self.get("max-age").is_none() => {
                let fix = "set max-age or max-length-bytes";
                self.warning(Rule::Unbounded, "it keeps everything, until the disk is full", fix);
            }
            (_, Kind::Stream) => {}
            (None, _) if self.node.role == Role::Work => self.warning(
                Rule::Unbounded,
                "it can grow until the broker blocks every publisher",
                "set max-length or max-length-bytes, with overflow reject-publish",
            ),
            (None, _) => {}
            (Some(limit), _) => {
                if let Some(overflow) = self.drop_head() {
                    self.error(
                        self.unless_dlq(Rule::DropHead),
                        format!("at {limit} it gives up its oldest messages ({overflow})"),
                        "set overflow to reject-publish",
                    );
                }
            }
        }
    }

    fn no_route(&mut self) {
        let mut problem = "it has no dead-letter exchange, so it drops what is rejected, \
                           expires or is redelivered too often"
            .to_owned();
        if let Some(policy) = self.node.settings.policy {
            problem += &format!(" (only the policy {:?} applies to it)", policy.name);
        }
        let fix = "set dead-letter-exchange; `broker-kit topology export` writes a safe layout";
        self.error(Rule::NoDeadLetterRoute, problem, fix);
    }

    fn route(&mut self, exit: &Exit<'_>) {
        let (exchange, rule) = (exit.exchange, Rule::DeadLetterUnrouted);
        let name = exchange.value.as_str().unwrap_or_default();
        let fix = match name {
            "" => "set dead-letter-routing-key to the name of a queue",
            _ => "bind a queue to that exchange, and set dead-letter-routing-key to its key",
        };
        if !self.router.has(DestinationType::Exchange, name) {
            let problem = format!("{exchange} names an exchange that the file lacks");
            self.error(rule, problem, "add the exchange, and bind a queue to it");
        } else if let Some(keys) = &exit.lost {
            let problem = format!("{exchange} routes the key {:?} to no queue", keys.text);
            self.error(rule, problem, fix);
        } else if let Some(keys) = &exit.doubtful {
            let problem = format!("{exchange} routes only some messages of key {:?}", keys.text);
            self.warning(rule, problem, fix);
        }
    }

    fn strategy(&mut self) {
        let strategy = self.get("dead-letter-strategy");
        let why = if self.kind() == Kind::Classic {
            "a classic queue has no other way".into()
        } else if strategy.is_none_or(|strategy| strategy.value != "at-least-once") {
            strategy.map_or("the default strategy".into(), |strategy| strategy.to_string())
        } else if let Some(overflow) = self.drop_head() {
            format!("at-least-once is ignored with {overflow}")
        } else {
            return;
        };
        self.error(
            Rule::AtMostOnce,
            format!("it dead-letters at most once, and a restart can lose those in transit ({why})"),
            "use a quorum queue with dead-letter-strategy at-least-once and overflow reject-publish",
        );
    }

    fn keeps_dead_letters(&mut self) {
        if let Some(ttl) = self.get("message-ttl") {
            let problem = format!("this dead-letter queue lets its messages expire ({ttl})");
            self.error(Rule::DlqLoses, problem, "remove the TTL");
        }
        if self.kind() != Kind::Quorum {
            return;
        }
        let is_version_3 = self.major_version.is_some_and(|major| major < 4);
        let fix = "set delivery-limit to 2147483647";
        let drops = "this dead-letter queue drops a message that is read and put back too often";
        match self.get("delivery-limit").map(|limit| (limit, limit.value.as_i64())) {
            Some((_, Some(HARMLESS_DELIVERY_LIMIT..) | None)) => {}
            // Only RabbitMQ 4 takes a negative limit for none.
            Some((_, Some(..0))) if !is_version_3 => {}
            Some((limit, _)) => self.error(Rule::DlqLoses, format!("{drops} ({limit})"), fix),
            None if is_version_3 => {
                self.warning(Rule::DlqLoses, format!("once on RabbitMQ 4, {drops}"), fix);
            }
            None => self.error(Rule::DlqLoses, format!("{drops} (RabbitMQ 4's default: 20)"), fix),
        }
    }

    /// What makes it drop its oldest messages at a length limit, if anything does.
    fn drop_head(&self) -> Option<String> {
        let Some(overflow) = self.get("overflow") else {
            return Some("the default overflow, drop-head".into());
        };
        match (overflow.value.as_str(), self.kind()) {
            (Some("reject-publish"), _) | (Some("reject-publish-dlx"), Kind::Classic) => None,
            (Some("reject-publish-dlx"), _) => {
                Some(format!("{overflow}, which a quorum queue takes for drop-head"))
            }
            _ => Some(overflow.to_string()),
        }
    }

    fn unless_dlq(&self, rule: Rule) -> Rule {
        if self.node.role == Role::DeadLetter { Rule::DlqLoses } else { rule }
    }

    fn kind(&self) -> Kind {
        self.node.settings.kind
    }

    fn get(&self, key: &'static str) -> Option<Setting<'a>> {
        self.node.settings.get(key)
    }

    fn error(&mut self, rule: Rule, problem: impl Into<String>, fix: &'static str) {
        self.report.error(rule, &self.node.subject, problem, fix);
    }

    fn warning(&mut self, rule: Rule, problem: impl Into<String>, fix: &'static str) {
        self.report.warning(rule, &self.node.subject, problem, fix);
    }
}
