//! The queues of a virtual host, joined by where each sends its dead letters.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use super::keys::Keys;
use super::policy::{Kind, Policies, Setting, Settings};
use super::routing::Router;
use super::{Report, Rule};
use crate::definitions::{Subject, VirtualHost, file};

pub(super) struct Node<'a> {
    pub(super) entry: &'a file::Queue,
    pub(super) subject: Subject,
    pub(super) settings: Settings<'a>,
    pub(super) role: Role,
    pub(super) exit: Option<Exit<'a>>,
}

/// A file does not say what a queue is for, so this is inferred.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Work,
    /// Messages wait out its TTL.
    Delay,
    /// Dead or unroutable messages end here.
    DeadLetter,
}

/// The way that a queue's dead letters take.
pub(super) struct Exit<'a> {
    pub(super) exchange: Setting<'a>,
    /// That one, and those that it passes them on to.
    exchanges: BTreeSet<&'a str>,
    pub(super) queues: BTreeSet<&'a str>,
    /// Keys that lead to no queue.
    pub(super) lost: Option<Keys<'a>>,
    /// Keys that lead to a queue for some messages only.
    pub(super) doubtful: Option<Keys<'a>>,
}

pub(super) struct Graph<'a>(pub(super) BTreeMap<&'a str, Node<'a>>);

impl<'a> Graph<'a> {
    pub(super) fn new(
        host: &'a VirtualHost,
        policies: &Policies<'a>,
        router: &Router<'a>,
        report: &mut Report,
    ) -> Self {
        let mut nodes = BTreeMap::new();
        for entry in &host.queues {
            let subject = host.subject("queue", &entry.name);
            let kind = match entry.stated_type().unwrap_or(host.default_type()) {
                "classic" => Kind::Classic,
                "quorum" => Kind::Quorum,
                "stream" => Kind::Stream,
                other => {
                    let problem = format!("its type {other:?} is unknown, so it was not checked");
                    report.error(Rule::Invalid, &subject, problem, "use quorum, classic or stream");
                    continue;
                }
            };
            let settings = policies.settings(&subject, kind, &entry.arguments, report);
            let exit = Exit::of(&entry.name, &settings, router);
            nodes.insert(&*entry.name, Node { entry, subject, settings, role: Role::Work, exit });
        }
        let mut graph = Self(nodes);
        graph.assign_roles(router);
        graph
    }

    fn assign_roles(&mut self, router: &Router<'a>) {
        let alternates: HashSet<_> = router.alternates().collect();
        let mut dead_letter_exchanges = HashSet::new();
        let mut gets_failures = HashSet::new();
        for node in self.0.values_mut() {
            let Some(exit) = &node.exit else { continue };
            dead_letter_exchanges.extend(exit.exchanges.iter().copied());
            let has_ttl = node.settings.get("message-ttl").is_some();
            match has_ttl && is_named(&node.entry.name, &["retry", "delay", "wait", "backoff"]) {
                true => node.role = Role::Delay,
                false => gets_failures.extend(exit.queues.iter().copied()),
            }
        }
        for (name, node) in self.0.iter_mut().filter(|(_, node)| node.role == Role::Work) {
            let catches = |source| alternates.contains(source);
            let has_producers = router
                .sources(name)
                .any(|source| !catches(source) && !dead_letter_exchanges.contains(source));
            let is_target = gets_failures.contains(name) || router.sources(name).any(catches);
            let is_sink = is_target && !has_producers && node.exit.is_none();
            if is_sink || is_named(name, &["dlq", "deadletter", "parkinglot"]) {
                node.role = Role::DeadLetter;
            }
        }
    }

    /// Dead-letter cycles, such that every queue on a cycle is in one of them.
    pub(super) fn cycles(&self) -> Vec<Vec<&'a str>> {
        let mut cycles = Vec::new();
        let mut covered = HashSet::new();
        for &start in self.0.keys() {
            if !covered.contains(start)
                && let Some(cycle) = self.shortest_cycle(start)
            {
                covered.extend(cycle.iter().copied());
                cycles.push(cycle);
            }
        }
        cycles
    }

    fn shortest_cycle(&self, start: &'a str) -> Option<Vec<&'a str>> {
        let mut came_from = HashMap::new();
        let mut pending = VecDeque::from([start]);
        while let Some(name) = pending.pop_front() {
            let exit = self.0.get(name).and_then(|node| node.exit.as_ref());
            for &next in exit.into_iter().flat_map(|exit| &exit.queues) {
                if next == start {
                    let back = std::iter::successors(Some(name), |at| came_from.get(at).copied());
                    let mut cycle: Vec<_> = back.collect();
                    cycle.reverse();
                    return Some(cycle);
                }
                came_from.entry(next).or_insert_with(|| {
                    pending.push_back(next);
                    name
                });
            }
        }
        None
    }
}

impl<'a> Exit<'a> {
    fn of(queue: &'a str, settings: &Settings<'a>, router: &Router<'a>) -> Option<Self> {
        let exchange = settings.get("dead-letter-exchange")?;
        let name = exchange.value.as_str()?;
        let all_keys = match settings.text("dead-letter-routing-key") {
            Some(key) => [Keys::exactly(key)].into(),
            None => router.keys_into(queue),
        };
        let (exchanges, queues) = Default::default();
        let mut exit = Self { exchange, exchanges, queues, lost: None, doubtful: None };
        for keys in all_keys {
            let route = router.route(name, &keys);
            if route.queues.is_empty() {
                exit.lost.get_or_insert(keys);
            } else if !route.is_certain {
                exit.doubtful.get_or_insert(keys);
            }
            exit.exchanges.extend(route.exchanges);
            exit.queues.extend(route.queues);
        }
        Some(exit)
    }
}

/// Whether one of `stems` begins a word of `name`, in any case and across separators.
fn is_named(name: &str, stems: &[&str]) -> bool {
    let name = name.to_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_alphanumeric()).collect();
    let pairs = words.windows(2).map(<[_]>::concat);
    let mut candidates = pairs.chain(words.iter().map(|word| word.to_string()));
    candidates.any(|word| stems.iter().any(|stem| word.starts_with(stem)))
}
