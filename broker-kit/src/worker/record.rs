//! Reading the history of a message in a dead-letter queue, and writing it for the way back.

use std::time::{SystemTime, UNIX_EPOCH};

use amqp_engine::{Message, Properties, ShortStr, Table, TableRef, Value};

use super::history::{self, Names};
use super::{History, Layout, rabbitkit};
use crate::secs;

/// The end of the year 9999. A later time is nonsense, and cannot be printed.
const LATEST_TIME: u64 = 253_402_300_799;

/// What a dead letter's headers say. It reads either layout's, so that dead letters can move from
/// one to the other.
pub(crate) struct Record<'a> {
    pub(crate) history: History<'a>,
    properties: Properties<'a>,
    /// The headers that a worker wrote, if they are believed.
    names: Option<&'static Names>,
    /// The broker's newest entry, if the broker dead-lettered the message.
    death: Option<TableRef<'a>>,
}

impl<'a> Record<'a> {
    pub(crate) fn of(message: &'a Message) -> Self {
        let properties = message.properties();
        let death = properties.header("x-death").and_then(|deaths| first(deaths)?.as_table());
        let route = death
            .and_then(|death| {
                Some((text(death.get("exchange")?)?, text(first(death.get("routing-keys")?)?)?))
            })
            .unwrap_or((message.exchange(), message.routing_key()));

        // What died on its first way in carries only what its producer wrote.
        let came_by = |exchange: &str| death.is_none() || route.0 == exchange;
        let queue = death.and_then(|death| death.get("queue")?.as_str()).unwrap_or_default();
        let names = [(&history::NAMES, format!("{queue}.dlx")), (&rabbitkit::NAMES, String::new())]
            .into_iter()
            .find(|(names, exchange)| {
                came_by(exchange) && properties.header(names.exchange).is_some()
            })
            .map(|(names, _)| names);
        Self { history: History::read(&properties, route, names), properties, names, death }
    }

    /// Whether the original route is in the headers, and so does not depend on the last hop.
    pub(crate) fn has_route(&self) -> bool {
        self.names.is_some() || self.death.is_some()
    }

    /// How often a handler failed on it, as far as that was recorded.
    pub(crate) fn failures(&self) -> u32 {
        let last_is_uncounted = match self.death {
            Some(_) => self.death_reason() == Some("rejected"),
            None => self.names == Some(&rabbitkit::NAMES),
        };
        self.history.failures + u32::from(last_is_uncounted)
    }

    pub(crate) fn error(&self) -> Option<String> {
        let header = |key| Some(text(self.properties.header(key)?)?.to_string_lossy());
        let recorded = self.names.and_then(|names| {
            let class = header(rabbitkit::ERROR_TYPE)
                .filter(|class| *names == rabbitkit::NAMES && class != rabbitkit::OUR_ERROR_TYPE);
            match (class, header(names.error)) {
                (Some(class), Some(error)) => Some(format!("{class}: {error}")),
                (class, error) => class.or(error).map(Into::into),
            }
        });
        let death = self.death_reason().map(|reason| match reason {
            "rejected" => "rejected by its consumer",
            "expired" => "expired in the queue",
            "maxlen" => "pushed out of a full queue",
            "delivery_limit" => "delivered too often without being settled",
            other => other,
        });
        match (death, recorded) {
            (Some(death), Some(earlier)) => Some(format!("{death}, after: {earlier}")),
            (death, recorded) => recorded.or(death.map(Into::into)),
        }
    }

    pub(crate) fn first_failed_at(&self) -> Option<SystemTime> {
        self.recorded_time(|names| names.first_failed_at).or_else(|| self.last_failed_at())
    }

    pub(crate) fn last_failed_at(&self) -> Option<SystemTime> {
        let died = self.death.and_then(|death| time(death.get("time")?));
        died.or_else(|| self.recorded_time(|names| names.last_failed_at))
    }

    /// The headers for its return to the work queue of `layout`, as after `failures` failures.
    pub(crate) fn replay_headers(&self, layout: &Layout, failures: u32) -> Table {
        let names = layout.names();
        let mut headers = self.history.carried_headers(&self.properties);
        for stale in [&history::NAMES, &rabbitkit::NAMES] {
            if failures == 0 || stale != names {
                headers.retain(|key| !stale.contains(key));
            }
        }
        names.record_route(&mut headers, self.history.exchange, self.history.routing_key);
        if failures > 0 {
            headers.insert(names.failures, i64::from(failures));
        }
        headers
    }

    fn death_reason(&self) -> Option<&'a str> {
        self.death?.get("reason")?.as_str()
    }

    fn recorded_time(&self, key: impl Fn(&Names) -> &str) -> Option<SystemTime> {
        time(self.properties.header(key(self.names?))?)
    }
}

fn first(array: Value<'_>) -> Option<Value<'_>> {
    array.as_array()?.iter().next()?.ok()
}

fn text(value: Value<'_>) -> Option<ShortStr<'_>> {
    value.as_bytes().map(ShortStr::from)
}

fn time(value: Value<'_>) -> Option<SystemTime> {
    match value {
        Value::Timestamp(seconds) => (seconds <= LATEST_TIME).then(|| UNIX_EPOCH + secs(seconds)),
        text => humantime::parse_rfc3339(text.as_str()?).ok(),
    }
}
