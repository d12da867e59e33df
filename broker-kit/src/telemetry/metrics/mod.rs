//! Handing the kit's own counts to the `metrics` facade: each second, at a scrape, and at the end.

mod catalog;
mod depth;
mod meter;
mod sampler;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;

use self::catalog::*;
pub(crate) use self::meter::Meter;
use self::meter::Reading::{Level, Total};
pub(super) use self::meter::Stopwatch;
use crate::broker::Core;
use crate::link::Link;
use crate::publisher::Outflow;
use crate::{Broker, Problem, Role, Worker, secs};

const PERIOD: Duration = secs(1);

impl Broker {
    /// Reports this broker's metrics to the [`metrics`](::metrics) recorder, from now until it
    /// shuts down. Install the recorder first. `docs/telemetry.md` lists the metrics.
    ///
    /// They are brought up to date each second, at shutdown, and by each further call, which suits
    /// the moment before a scrape. It can be called from any thread.
    pub fn record_metrics(&self) {
        let metrics = &self.0.metrics;
        if !metrics.is_on.swap(true, Ordering::SeqCst) {
            catalog::describe();
            metrics.runtime.spawn(keep_reporting(Arc::downgrade(&self.0)));
            metrics.runtime.spawn(depth::keep_reporting(Arc::downgrade(&self.0)));
        }
        self.0.report_metrics();
    }
}

pub(crate) struct BrokerMetrics {
    is_on: AtomicBool,
    runtime: Handle,
    consuming: Meter,
    publishing: Meter,
    retrying: Meter,
}

impl BrokerMetrics {
    pub(crate) fn new() -> Self {
        Self {
            is_on: AtomicBool::new(false),
            runtime: Handle::current(),
            consuming: Meter::for_link(Role::Consume),
            publishing: Meter::for_link(Role::Publish),
            retrying: Meter::for_link(Role::Retry),
        }
    }
}

impl Core {
    pub(crate) fn report_metrics(&self) {
        if !self.records_metrics() {
            return;
        }
        for (link, meter) in self.metered_links() {
            meter.report(|| {
                let problem = link.problem();
                [
                    Total(RECONNECTS, link.reconnects()),
                    Level(DISCONNECTED, matches!(problem, Some(Problem::Disconnected(_))).into()),
                    Level(BLOCKED, matches!(problem, Some(Problem::Blocked(_))).into()),
                ]
            });
        }
        self.workers().iter().for_each(|worker| self.report_worker(worker));
        self.outflows().iter().for_each(|outflow| self.report_publisher(outflow));
    }

    pub(crate) fn report_worker(&self, worker: &Worker) {
        if self.records_metrics() {
            worker.meter().report(|| {
                let stats = worker.stats();
                [
                    Total(CONSUMED, stats.consumed),
                    Total(HANDLED, stats.handled),
                    Total(RETRIED, stats.retried),
                    Total(DEAD_LETTERED, stats.dead_lettered),
                    Total(DUPLICATES, stats.duplicates),
                    Level(HANDLERS_IN_FLIGHT, stats.running),
                    Level(PARKED, stats.parked),
                ]
            });
        }
    }

    pub(crate) fn report_publisher(&self, outflow: &Outflow) {
        if self.records_metrics() {
            outflow.meter().report(|| {
                let stats = outflow.stats();
                [
                    Total(PUBLISHED, stats.accepted),
                    Total(CONFIRMED, stats.confirmed),
                    Total(PUBLISH_FAILED, stats.failed),
                    Level(PUBLISHES_IN_FLIGHT, stats.in_flight),
                ]
            });
        }
    }

    pub(crate) fn retire_worker(&self, worker: &Worker) {
        if self.records_metrics() {
            self.report_worker(worker);
            depth::forget(worker);
        }
        worker.meter().retire();
    }

    fn records_metrics(&self) -> bool {
        self.metrics.is_on.load(Ordering::SeqCst)
    }

    fn metered_links(&self) -> [(&Link, &Meter); 3] {
        let BrokerMetrics { consuming, publishing, retrying, .. } = &self.metrics;
        [(&self.consuming, consuming), (&self.publishing, publishing), (&self.retrying, retrying)]
    }
}

async fn keep_reporting(core: Weak<Core>) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(core) = core.upgrade().filter(|core| !core.is_closed()) else { return };
        core.report_metrics();
        core.workers().iter().for_each(|worker| worker.meter().end_period());
        core.outflows().iter().for_each(|outflow| outflow.meter().end_period());
    }
}
