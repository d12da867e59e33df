//! What stands in for the `metrics` feature: nothing that the compiler keeps.

use tokio::time::Instant;

use crate::Worker;
use crate::broker::Core;
use crate::publisher::Outflow;

pub(crate) struct BrokerMetrics;

impl BrokerMetrics {
    pub(crate) fn new() -> Self {
        Self
    }
}

impl Core {
    pub(crate) fn report_metrics(&self) {}

    pub(crate) fn report_worker(&self, _: &Worker) {}

    pub(crate) fn report_publisher(&self, _: &Outflow) {}

    pub(crate) fn retire_worker(&self, _: &Worker) {}
}

pub(crate) struct Meter;

impl Meter {
    pub(crate) fn for_publisher(_exchange: Option<&str>) -> Self {
        Self
    }

    pub(crate) fn for_worker(_queue: &str) -> Self {
        Self
    }

    #[inline]
    pub(super) fn picks(&self) -> bool {
        false
    }

    pub(super) fn stopwatch(&self, _: Instant) -> Option<Stopwatch> {
        None
    }

    pub(crate) fn retire(&self) {}
}

pub(super) enum Stopwatch {}

impl Stopwatch {
    pub(super) fn stop(self) {
        match self {}
    }
}
