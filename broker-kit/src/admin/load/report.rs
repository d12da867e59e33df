//! What a load found.

use std::time::Duration;

use hdrhistogram::Histogram;

use super::LoadCounts;
use crate::admin::AdminError;

/// What a [`Load`](super::Load) found.
#[derive(Debug)]
#[non_exhaustive]
pub struct LoadReport {
    /// The final counts.
    pub counts: LoadCounts,
    /// Confirmed messages a second.
    pub publish_rate: f64,
    /// Handled messages a second.
    pub handle_rate: f64,
    /// From a publish to its confirm. Under a rate, latencies count from the scheduled time.
    pub confirm_latency: Latency,
    /// From a publish to its handler, for messages that do not fail on purpose.
    pub delivery_latency: Latency,
    /// Why the DLQ could not be read at the end, so that messages in it count as missing.
    pub audit_error: Option<AdminError>,
    /// Why its queues could not be deleted.
    pub cleanup_error: Option<AdminError>,
}

impl LoadReport {
    /// The verdict: messages were confirmed, and every one of them arrived intact.
    pub fn passed(&self) -> bool {
        self.counts.confirmed > 0 && self.counts.missing == 0 && self.counts.wrong == 0
    }
}

/// Percentiles, to three digits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// The 90th.
    pub p90: Duration,
    /// The 99th.
    pub p99: Duration,
    /// The 99.9th.
    pub p999: Duration,
    /// The longest.
    pub max: Duration,
}

/// Latencies, in microseconds.
#[derive(Debug)]
pub(super) struct Samples(Histogram<u64>);

impl Default for Samples {
    fn default() -> Self {
        Self(Histogram::new_with_max(1 << 40, 3).expect("these are valid bounds"))
    }
}

impl Samples {
    pub(super) fn add(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_micros() as u64);
    }

    pub(super) fn percentiles(&self) -> Latency {
        let [p50, p90, p99, p999, max] = [0.5, 0.9, 0.99, 0.999, 1.0]
            .map(|share| Duration::from_micros(self.0.value_at_quantile(share)));
        Latency { p50, p90, p99, p999, max }
    }
}
