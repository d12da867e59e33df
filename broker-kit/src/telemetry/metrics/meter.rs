//! The metrics of one publisher, worker or connection.

use std::sync::{Mutex, OnceLock};

use metrics::{Histogram, Label, counter, gauge, histogram};
use tokio::time::Instant;

use super::catalog;
use super::sampler::Sampler;
use crate::{Role, lock};

/// A figure as it stands now, with the name of its metric.
#[derive(Debug, Clone, Copy)]
pub(super) enum Reading {
    Total(&'static str, u64),
    Level(&'static str, usize),
}

/// Passes on changes, not values, so that meters with the same label add up.
pub(crate) struct Meter {
    label: Label,
    /// The histogram's name, if the source has one.
    duration: Option<&'static str>,
    histogram: OnceLock<Histogram>,
    sampler: Sampler,
    reported: Mutex<Reported>,
}

#[derive(Default)]
struct Reported {
    /// Always the same metrics in the same order. The first counts the messages.
    readings: Vec<Reading>,
    messages_before_period: u64,
    is_retired: bool,
}

impl Meter {
    /// Without an exchange, it is for what handlers and others publish wherever they like.
    pub(crate) fn for_publisher(exchange: Option<&str>) -> Self {
        let label = Label::new("exchange", exchange.unwrap_or("(any)").to_owned());
        Self::new(label, Some(catalog::CONFIRM_DURATION))
    }

    pub(crate) fn for_worker(queue: &str) -> Self {
        Self::new(Label::new("queue", queue.to_owned()), Some(catalog::HANDLER_DURATION))
    }

    pub(super) fn for_link(role: Role) -> Self {
        Self::new(Label::new("connection", role.to_string()), None)
    }

    fn new(label: Label, duration: Option<&'static str>) -> Self {
        let (histogram, sampler, reported) = Default::default();
        Self { label, duration, histogram, sampler, reported }
    }

    /// Whether to time this message.
    #[inline]
    pub(in crate::telemetry) fn picks(&self) -> bool {
        self.sampler.picks()
    }

    pub(in crate::telemetry) fn stopwatch(&self, start: Instant) -> Option<Stopwatch> {
        Some(Stopwatch { histogram: self.histogram.get()?.clone(), start })
    }

    /// Hands the recorder what has changed. `read` runs under the lock, so that a scrape and the
    /// timer cannot report out of order.
    pub(super) fn report<const N: usize>(&self, read: impl FnOnce() -> [Reading; N]) {
        let mut reported = lock(&self.reported);
        if reported.is_retired {
            return;
        }
        if let Some(name) = self.duration {
            self.histogram.get_or_init(|| histogram!(name, self.labels()));
            self.sampler.start();
        }
        let mut readings = read();
        for (index, reading) in readings.iter_mut().enumerate() {
            let before = reported.readings.get(index).map_or(0, Reading::value);
            match reading {
                Reading::Total(name, now) => {
                    // A worker's count dips when a compressed pack gives way to its items.
                    *now = before.max(*now);
                    counter!(*name, self.labels()).increment(*now - before);
                }
                Reading::Level(name, now) => {
                    gauge!(*name, self.labels()).increment(*now as f64 - before as f64);
                }
            }
        }
        reported.readings = readings.into();
    }

    /// Fits the share of messages that are timed to the period that has just ended.
    pub(super) fn end_period(&self) {
        let mut reported = lock(&self.reported);
        let messages = reported.readings.first().map_or(0, Reading::value);
        let before = std::mem::replace(&mut reported.messages_before_period, messages);
        self.sampler.expect(messages.saturating_sub(before));
    }

    /// Sets a figure that belongs to the broker, and so is the same for all who report it.
    pub(super) fn set(&self, name: &'static str, value: f64) {
        let reported = lock(&self.reported);
        if !reported.is_retired {
            gauge!(name, self.labels()).set(value);
        }
    }

    /// Takes this source's share out of the gauges, for good.
    pub(crate) fn retire(&self) {
        let mut reported = lock(&self.reported);
        reported.is_retired = true;
        for reading in std::mem::take(&mut reported.readings) {
            if let Reading::Level(name, level) = reading {
                gauge!(name, self.labels()).decrement(level as f64);
            }
        }
    }

    fn labels(&self) -> Vec<Label> {
        vec![self.label.clone()]
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.retire();
    }
}

impl Reading {
    fn value(&self) -> u64 {
        match *self {
            Self::Total(_, total) => total,
            Self::Level(_, level) => level as u64,
        }
    }
}

pub(in crate::telemetry) struct Stopwatch {
    histogram: Histogram,
    start: Instant,
}

impl Stopwatch {
    pub(in crate::telemetry) fn stop(self) {
        self.histogram.record(self.start.elapsed());
    }
}
