//! What a copy of a failed message records, and when that record is believed.
//!
//! These headers are stored in users' queues. Changing one needs a migration.

use std::fmt::{self, Write};

use amqp_engine::{DeliveryMode, Message, Properties, ShortStr, Table, Value};

use super::{Layout, rabbitkit};

const PREFIX: &str = "x-broker-kit-";
const FAILURES: &str = "x-broker-kit-failures";
const EXCHANGE: &str = "x-broker-kit-exchange";
const ROUTING_KEY: &str = "x-broker-kit-routing-key";
const ERROR: &str = "x-broker-kit-error";
const FIRST_FAILED_AT: &str = "x-broker-kit-first-failed-at";
const LAST_FAILED_AT: &str = "x-broker-kit-last-failed-at";
const EXPIRATION: &str = "x-broker-kit-expiration";
const USER_ID: &str = "x-broker-kit-user-id";
const CC: &str = "x-broker-kit-cc";

pub(super) const NAMES: Names = Names {
    failures: FAILURES,
    exchange: EXCHANGE,
    routing_key: ROUTING_KEY,
    error: ERROR,
    first_failed_at: FIRST_FAILED_AT,
    last_failed_at: LAST_FAILED_AT,
    others: &[],
};

/// Keeps a copy's headers well inside one frame, and a log line readable.
const MAX_ERROR_BYTES: usize = 1024;

/// Far past any ladder, and far from overflow.
const MAX_FAILURES: i64 = 1_000_000;

/// The headers that one layout keeps its record in.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Names {
    pub(super) failures: &'static str,
    pub(super) exchange: &'static str,
    pub(super) routing_key: &'static str,
    pub(super) error: &'static str,
    pub(super) first_failed_at: &'static str,
    pub(super) last_failed_at: &'static str,
    pub(super) others: &'static [&'static str],
}

impl Names {
    pub(super) fn contains(&self, key: ShortStr<'_>) -> bool {
        [
            self.failures,
            self.exchange,
            self.routing_key,
            self.error,
            self.first_failed_at,
            self.last_failed_at,
        ]
        .iter()
        .chain(self.others)
        .any(|name| key == *name)
    }

    pub(crate) fn record_route(
        &self,
        headers: &mut Table,
        exchange: ShortStr<'_>,
        routing_key: ShortStr<'_>,
    ) {
        headers.insert(self.exchange, exchange);
        headers.insert(self.routing_key, routing_key);
    }
}

/// Whether either layout keeps its record in this header.
pub(crate) fn is_record(key: ShortStr<'_>) -> bool {
    NAMES.contains(key) || rabbitkit::NAMES.contains(key)
}

/// Where a message first came from, and how often it has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct History<'a> {
    pub(crate) exchange: ShortStr<'a>,
    pub(crate) routing_key: ShortStr<'a>,
    pub(crate) failures: u32,
    /// Whether the message's own record was believed.
    trusted: bool,
}

impl<'a> History<'a> {
    /// A record counts only on a delivery from the queue's own exchange, which producers have no
    /// business writing to. Elsewhere anyone could have set these headers.
    pub(crate) fn of(message: &'a Message, layout: &Layout) -> Self {
        let route = (message.exchange(), message.routing_key());
        let is_believed = layout.exchange().is_some_and(|own| route.0 == own);
        Self::read(&message.properties(), route, is_believed.then(|| layout.names()))
    }

    /// Reads the headers in `names`, if any are believed, of a message that came by `route`.
    pub(super) fn read(
        properties: &Properties<'a>,
        (exchange, routing_key): (ShortStr<'a>, ShortStr<'a>),
        names: Option<&Names>,
    ) -> Self {
        let Some(names) = names else {
            return Self { exchange, routing_key, failures: 0, trusted: false };
        };
        let text = |key| properties.header(key).and_then(Value::as_bytes).map(ShortStr::from);
        let failures = properties.header(names.failures).and_then(Value::as_i64).unwrap_or(0);
        Self {
            exchange: text(names.exchange).unwrap_or(exchange),
            routing_key: text(names.routing_key).unwrap_or(routing_key),
            failures: failures.clamp(0, MAX_FAILURES) as u32,
            trusted: true,
        }
    }

    /// What a copy takes over of the original's headers, in either layout.
    pub(super) fn carried_headers(&self, original: &Properties<'_>) -> Table {
        let mut headers = Table::from(original.headers.unwrap_or_default());
        headers.retain(|key| {
            let is_ours =
                key.as_bytes().starts_with(PREFIX.as_bytes()) && key != crate::pack::ITEMS_HEADER;
            let is_forged = !self.trusted && (is_ours || rabbitkit::NAMES.contains(key));
            !is_forged && !is_the_brokers(key)
        });
        set_hazards_aside(original, &mut headers);
        headers
    }

    /// The headers of a copy of the message that this is the history of.
    pub(super) fn copy_headers(&self, original: &Properties<'_>, failed: Option<&Failed>) -> Table {
        let mut headers = self.carried_headers(original);
        NAMES.record_route(&mut headers, self.exchange, self.routing_key);
        if let Some(failed) = failed {
            headers.insert(FAILURES, i64::from(self.failures) + i64::from(failed.tries));
            headers.insert(ERROR, &failed.reason);
            headers.insert(LAST_FAILED_AT, Value::Timestamp(failed.at));
            if headers.get(FIRST_FAILED_AT).is_none() {
                headers.insert(FIRST_FAILED_AT, Value::Timestamp(failed.at));
            }
        }
        headers
    }
}

/// Left in place, these would shorten the delay, close our channel, or route the copy twice.
pub(crate) fn set_hazards_aside(original: &Properties<'_>, headers: &mut Table) {
    let moved = [
        (EXPIRATION, original.expiration.map(Value::from)),
        (USER_ID, original.user_id.map(Value::from)),
        (CC, original.header("CC")),
    ];
    for (key, value) in moved {
        value.into_iter().for_each(|value| headers.insert(key, value));
    }
}

/// The properties of a copy, around its `headers`.
pub(crate) fn copy_properties<'a>(original: Properties<'a>, headers: &'a Table) -> Properties<'a> {
    Properties {
        headers: Some(headers.view()),
        delivery_mode: Some(DeliveryMode::PERSISTENT),
        expiration: None,
        user_id: None,
        ..original
    }
}

/// A failure, as a copy records it.
#[derive(Debug)]
pub(super) struct Failed {
    pub(super) reason: String,
    /// Seconds since 1970.
    pub(super) at: u64,
    /// How many tries failed since the message was delivered.
    pub(super) tries: u32,
}

impl Failed {
    pub(super) fn new(reason: &dyn fmt::Display, tries: u32, at: u64) -> Self {
        Self { reason: bounded_text(reason), at, tries }
    }
}

/// An error's text, cut to a size that suits a header, a log line or a span.
pub(crate) fn bounded_text(error: &dyn fmt::Display) -> String {
    let mut bounded = Bounded(String::new());
    if write!(bounded, "{error}").is_err() {
        bounded.0.push('…');
    }
    bounded.0
}

/// Takes text up to [`MAX_ERROR_BYTES`] with room for an ellipsis, and then stops the formatting.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = MAX_ERROR_BYTES - '…'.len_utf8() - self.0.len();
        let fitting =
            (0..=room.min(text.len())).rev().find_map(|end| text.get(..end)).unwrap_or_default();
        self.0.push_str(fitting);
        if fitting.len() == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// A copy that kept these would be routed again, miscounted, or taken for a dead-letter cycle.
fn is_the_brokers(key: ShortStr<'_>) -> bool {
    let key = key.as_bytes();
    matches!(key, b"CC" | b"BCC" | b"x-death" | b"x-delivery-count" | b"x-acquired-count")
        || key.starts_with(b"x-first-death-")
        || key.starts_with(b"x-last-death-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(exchange: &str, headers: &Table) -> Message {
        let properties = Properties { headers: Some(headers.view()), ..Properties::default() };
        Message::new(exchange, "key", &properties, Default::default()).unwrap()
    }

    fn history(message: &Message) -> History<'_> {
        History::of(message, &Layout::new("q".into(), &[]).unwrap())
    }

    fn fail(message: &Message, at: u64) -> Table {
        history(message).copy_headers(&message.properties(), Some(&Failed::new(&"why", 1, at)))
    }

    #[test]
    fn a_record_is_believed_only_from_the_queues_own_exchange() {
        let record = Table::new().with(FAILURES, 3).with(EXCHANGE, "orders").with(ROUTING_KEY, "k");
        let seen = |exchange| {
            let message = message(exchange, &record);
            let History { exchange, routing_key, failures, .. } = history(&message);
            format!("{exchange} {routing_key} {failures}")
        };
        assert_eq!(seen("q.dlx"), "orders k 3");
        assert_eq!(seen("other.dlx"), "other.dlx key 0");
    }

    #[test]
    fn the_count_is_clamped() {
        for (count, expected) in
            [(Value::I64(i64::MAX), 1_000_000), ((-1).into(), 0), ("3".into(), 0)]
        {
            let message = message("q.dlx", &Table::new().with(FAILURES, count));
            assert_eq!(history(&message).failures, expected);
        }
    }

    #[test]
    fn a_second_failure_keeps_the_first_route_and_time() {
        let first = fail(&message("orders", &Table::new()), 100);
        let second = fail(&message("q.dlx", &first), 200);
        assert_eq!(second.get(FAILURES), Some(Value::I64(2)));
        assert_eq!(second.get(EXCHANGE), Some("orders".into()));
        assert_eq!(second.get(FIRST_FAILED_AT), Some(Value::Timestamp(100)));
        assert_eq!(second.get(LAST_FAILED_AT), Some(Value::Timestamp(200)));
    }

    #[test]
    fn a_copy_drops_the_brokers_headers_and_forged_ones() {
        let dropped = [
            "x-death",
            "x-first-death-queue",
            "x-last-death-reason",
            "x-delivery-count",
            "x-acquired-count",
            "BCC",
            USER_ID,
        ];
        let headers = dropped.into_iter().chain(["x-deathly"]).map(|key| (key, 1)).collect();
        let copy = fail(&message("orders", &headers), 0);
        assert_eq!(dropped.map(|key| copy.get(key)), [None; 7]);
        assert_eq!(copy.get("x-deathly"), Some(1.into()));
    }

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        for padding in 0..4 {
            let reason = Failed::new(&("x".repeat(padding) + &"🦀".repeat(1000)), 1, 0).reason;
            assert!((MAX_ERROR_BYTES - 3..=MAX_ERROR_BYTES).contains(&reason.len()));
            assert!(reason.ends_with("🦀…"));
        }
    }
}
