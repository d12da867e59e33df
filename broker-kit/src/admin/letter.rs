//! A dead letter, choosing among them, and counting them by error.

use std::collections::HashMap;
use std::time::SystemTime;

use amqp_engine::{Bytes, Message, Properties, ShortStr};

use crate::Unpacker;
use crate::worker::Record;

/// A message in a dead-letter queue, with what a worker of either layout or the broker recorded.
#[derive(Debug, Clone)]
pub struct DeadLetter(pub(super) Message);

impl DeadLetter {
    /// The `message_id`.
    pub fn id(&self) -> Option<ShortStr<'_>> {
        self.properties().message_id
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        self.0.body()
    }

    /// The properties and headers, as they are in the DLQ.
    pub fn properties(&self) -> Properties<'_> {
        self.0.properties()
    }

    /// The exchange that it was first published to.
    pub fn exchange(&self) -> ShortStr<'_> {
        self.record().history.exchange
    }

    /// The routing key that it was first published with.
    pub fn routing_key(&self) -> ShortStr<'_> {
        self.record().history.routing_key
    }

    /// Why it is here. This is other parties' text: escape it before printing.
    pub fn error(&self) -> Option<String> {
        self.record().error()
    }

    /// How often a handler failed on it.
    pub fn failures(&self) -> u32 {
        self.record().failures()
    }

    /// When it first failed.
    pub fn first_failed_at(&self) -> Option<SystemTime> {
        self.record().first_failed_at()
    }

    /// When it last failed.
    pub fn last_failed_at(&self) -> Option<SystemTime> {
        self.record().last_failed_at()
    }

    /// Its items, if it is a pack that the broker dead-lettered whole.
    pub fn items(&self) -> Option<Unpacker> {
        Unpacker::new(&self.0).ok()
    }

    pub(super) fn record(&self) -> Record<'_> {
        Record::of(&self.0)
    }
}

/// Which dead letters to take, of those that are there at the start.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Selection {
    ids: Vec<String>,
    error: Option<String>,
    pub(super) limit: Option<u64>,
}

impl Selection {
    /// Every one.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only those with this `message_id`, or with another one that is named. A pack is taken whole
    /// if one of its items has the id.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.ids.push(id.into());
        self
    }

    /// Only those whose [error](DeadLetter::error) contains `text`, in any letter case.
    pub fn error_containing(self, text: &str) -> Self {
        Self { error: Some(text.to_lowercase()), ..self }
    }

    /// At most the first `count` that match.
    pub fn limit(self, count: u64) -> Self {
        Self { limit: Some(count), ..self }
    }

    pub(super) fn filters(&self) -> bool {
        !self.ids.is_empty() || self.error.is_some()
    }

    pub(super) fn matches(&self, letter: &DeadLetter) -> bool {
        let has_error =
            |text: &String| letter.error().is_some_and(|error| error.to_lowercase().contains(text));
        (self.ids.is_empty() || !self.ids_of(letter).is_empty())
            && self.error.as_ref().is_none_or(has_error)
    }

    /// Those of the named ids that `letter` or one of its items has.
    pub(super) fn ids_of(&self, letter: &DeadLetter) -> Vec<String> {
        if self.ids.is_empty() {
            return Vec::new();
        }
        let named = |message: Message| {
            let id = message.properties().message_id?;
            self.ids.iter().find(|named| id == *named).cloned()
        };
        let items = letter.items().into_iter().flatten();
        std::iter::once(letter.0.clone()).chain(items).filter_map(named).collect()
    }
}

/// Counts dead letters by their error, in bounded memory.
#[derive(Debug, Clone, Default)]
pub struct ErrorSummary(HashMap<String, u64>);

impl ErrorSummary {
    /// Errors often hold an id, and then all differ.
    const MAX_ERRORS: usize = 1000;

    /// Counts one more.
    pub fn add(&mut self, letter: &DeadLetter) {
        let mut error = letter.error().unwrap_or_else(|| "(no error recorded)".into());
        if self.0.len() >= Self::MAX_ERRORS && !self.0.contains_key(&error) {
            error = "(other errors)".into();
        }
        *self.0.entry(error).or_default() += 1;
    }

    /// Each error with its count, the most frequent first.
    pub fn counts(&self) -> Vec<(&str, u64)> {
        let mut counts: Vec<_> =
            self.0.iter().map(|(error, count)| (error.as_str(), *count)).collect();
        counts.sort_unstable_by_key(|&(error, count)| (std::cmp::Reverse(count), error));
        counts
    }
}
