//! Where an exchange sends a message.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::Report;
use super::keys::Keys;
use super::policy::{Kind, Policies};
use crate::definitions::VirtualHost;
use crate::definitions::file::{Binding, DestinationType};

/// Every virtual host has these, and exports leave them out.
const BUILT_IN: [(&str, &str); 6] = [
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
    ("amq.rabbitmq.trace", "topic"),
    ("amq.topic", "topic"),
];

/// The exchanges and bindings of one virtual host.
pub(super) struct Router<'a> {
    exchanges: HashMap<&'a str, Exchange<'a>>,
    /// The bindings that lead to each queue.
    queues: HashMap<&'a str, Vec<&'a Binding>>,
}

#[derive(Default)]
struct Exchange<'a> {
    kind: &'a str,
    alternate: Option<&'a str>,
    /// Indexed, since thousands of queues may share one dead-letter exchange.
    by_key: BTreeMap<&'a str, Vec<Link<'a>>>,
    by_pattern: Vec<Link<'a>>,
}

struct Link<'a> {
    keys: Keys<'a>,
    binding: &'a Binding,
}

/// Where the messages with some keys go.
#[derive(Default)]
pub(super) struct Route<'a> {
    /// The exchanges that at least some of them pass.
    pub(super) exchanges: BTreeSet<&'a str>,
    /// The queues that at least some of them reach.
    pub(super) queues: BTreeSet<&'a str>,
    /// Whether each of them reaches a queue.
    pub(super) is_certain: bool,
}

impl<'a> Router<'a> {
    pub(super) fn new(host: &'a VirtualHost, policies: &Policies<'a>, report: &mut Report) -> Self {
        let built_in = BUILT_IN.map(|(name, kind)| (name, Exchange { kind, ..Default::default() }));
        let mut exchanges = HashMap::from(built_in);
        for entry in &host.exchanges {
            let subject = host.subject("exchange", &entry.name);
            let settings = policies.settings(&subject, Kind::Exchange, &entry.arguments, report);
            // A delayed exchange routes as the type that it wraps.
            let kind = entry.arguments.text("x-delayed-type").unwrap_or(&entry.kind);
            let alternate = settings.text("alternate-exchange");
            exchanges.insert(&entry.name, Exchange { kind, alternate, ..Default::default() });
        }

        let mut queues: HashMap<_, _> =
            host.queues.iter().map(|queue| (queue.name.as_str(), Vec::new())).collect();
        for binding in &host.bindings {
            let Some(source) = exchanges.get_mut(binding.source.as_str()) else { continue };
            let link = Link { keys: source.keys_of(binding), binding };
            match link.keys.is_single() {
                true => source.by_key.entry(link.keys.text).or_default().push(link),
                false => source.by_pattern.push(link),
            }
            if binding.destination_type == DestinationType::Queue {
                queues.entry(&binding.destination).and_modify(|bindings| bindings.push(binding));
            }
        }
        Self { exchanges, queues }
    }

    pub(super) fn has(&self, kind: DestinationType, name: &str) -> bool {
        match kind {
            DestinationType::Queue => self.queues.contains_key(name),
            DestinationType::Exchange => name.is_empty() || self.exchanges.contains_key(name),
        }
    }

    /// The exchanges that take what others cannot route.
    pub(super) fn alternates(&self) -> impl Iterator<Item = &'a str> {
        self.exchanges.values().filter_map(|exchange| exchange.alternate)
    }

    /// The exchanges that `queue` is bound to.
    pub(super) fn sources(&self, queue: &str) -> impl Iterator<Item = &'a str> {
        self.bindings_to(queue).map(|binding| binding.source.as_str())
    }

    /// The keys that messages arrive at `queue` with. Without bindings, that is its name.
    pub(super) fn keys_into(&self, queue: &'a str) -> BTreeSet<Keys<'a>> {
        let keys_of =
            |binding: &'a Binding| self.exchanges[binding.source.as_str()].keys_of(binding);
        let keys: BTreeSet<_> = self.bindings_to(queue).map(keys_of).collect();
        if keys.is_empty() { [Keys::exactly(queue)].into() } else { keys }
    }

    pub(super) fn route(&self, exchange: &'a str, keys: &Keys<'a>) -> Route<'a> {
        let mut route = Route::default();
        // Each exchange, with whether all of the messages get that far.
        let mut pending = vec![(exchange, true)];
        let mut seen = HashSet::new();
        while let Some((name, all_arrive)) = pending.pop() {
            if !seen.insert((name, all_arrive)) {
                continue;
            }
            if name.is_empty() && keys.is_single() {
                self.deliver(keys.text, all_arrive, &mut route);
            }
            let Some(exchange) = self.exchanges.get(name) else { continue };
            route.exchanges.insert(name);
            let mut takes_all = false;
            for link in exchange.links_for(keys) {
                let is_certain = link.keys.covers(keys) && !exchange.filters(link.binding);
                takes_all |= is_certain;
                let (next, all_arrive) = (&link.binding.destination, all_arrive && is_certain);
                match link.binding.destination_type {
                    DestinationType::Queue => self.deliver(next, all_arrive, &mut route),
                    DestinationType::Exchange => pending.push((next, all_arrive)),
                }
            }
            let alternate = exchange.alternate.filter(|_| !takes_all);
            pending.extend(alternate.map(|alternate| (alternate, all_arrive)));
        }
        route
    }

    fn deliver(&self, queue: &'a str, all_arrive: bool, route: &mut Route<'a>) {
        if self.queues.contains_key(queue) {
            route.queues.insert(queue);
            route.is_certain |= all_arrive;
        }
    }

    fn bindings_to(&self, queue: &str) -> impl Iterator<Item = &'a Binding> {
        self.queues.get(queue).into_iter().flatten().copied()
    }
}

impl<'a> Exchange<'a> {
    fn keys_of(&self, binding: &'a Binding) -> Keys<'a> {
        match self.kind {
            "direct" => Keys::exactly(&binding.routing_key),
            "topic" => Keys::matching(&binding.routing_key),
            // Plugins such as the consistent hash pick one of their bindings, whatever the key.
            _ => Keys::any(),
        }
    }

    fn links_for(&self, keys: &Keys<'a>) -> impl Iterator<Item = &Link<'a>> {
        let by_key = match keys.is_single() {
            true => self.by_key.range(keys.text..=keys.text),
            false => self.by_key.range::<&str, _>(..),
        };
        let links = by_key.flat_map(|(_, links)| links).chain(&self.by_pattern);
        links.filter(|link| link.keys.overlaps(keys))
    }

    /// Whether it depends on a message's headers if `binding` takes it.
    fn filters(&self, binding: &Binding) -> bool {
        let mode = binding.arguments.text("x-match").unwrap_or("all");
        let counts = |key: &String| key != "x-match" && (mode != "all" || !key.starts_with("x-"));
        self.kind == "headers"
            && (mode.starts_with("any") || binding.arguments.0.keys().any(counts))
    }
}
