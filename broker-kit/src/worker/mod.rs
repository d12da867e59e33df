//! Workers: from a delivery to its ack.
//!
//! ```text
//!  broker ─▶ intake ─▶ pool ─▶ slots (run handlers) ── ok ───────────────▶ ack
//!                                 └─ failed ─▶ copier ─▶ Q.dlx, confirmed ─▶ ack
//! ```
//!
//! `layout` and `history` are the policy, free of I/O: which queues there are, and what a copy
//! records.

mod builder;
mod copier;
mod history;
mod inflate;
mod intake;
mod layout;
mod lookout;
mod opening;
mod order;
mod pause;
mod pool;
mod queue;
mod rabbitkit;
#[cfg(feature = "admin")]
mod record;
mod runner;
mod server_named;
mod slot;
mod ticket;
#[cfg(feature = "testing")]
mod trial;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

pub use self::builder::WorkerBuilder;
use self::builder::{Order, Settings};
use self::copier::Copier;
pub(crate) use self::history::{History, bounded_text, is_record};
pub(crate) use self::layout::{Layout, MAX_DELAY};
use self::pool::Pool;
pub use self::queue::WorkQueue;
pub use self::rabbitkit::Rabbitkit;
#[cfg(feature = "testing")]
pub(crate) use self::trial::Trial;
#[cfg(any(feature = "admin", feature = "definitions"))]
pub(crate) use self::{builder::DEFAULT_LADDER, layout::HARMLESS_DELIVERY_LIMIT};
#[cfg(feature = "admin")]
pub(crate) use self::{
    history::{copy_properties, set_hazards_aside},
    layout::{Step, dead_letter_queue},
    record::Record,
};
use crate::broker::{Core, Deadlines};
use crate::handler::Origin;
use crate::middleware::Control;
use crate::telemetry::Meter;
use crate::{Problem, ShutdownReport, Topology, lock};

/// A running worker. It goes on until it is [stopped](Self::stop) or its broker shuts down,
/// whether or not this handle is kept.
#[derive(Clone)]
pub struct Worker(Arc<Shared>);

struct Shared {
    core: Arc<Core>,
    settings: Settings,
    topology: Topology,
    origin: Arc<Origin>,
    pool: Pool,
    copier: Copier,
    /// The queue's name, which the broker may choose anew at each reconnect.
    queue_name: Mutex<String>,
    consuming: AtomicBool,
    stalled: AtomicBool,
    counters: Counters,
    meter: Meter,
    stop: watch::Sender<Option<Deadlines>>,
    report: watch::Sender<Option<ShutdownReport>>,
}

#[derive(Default)]
struct Counters {
    handled: AtomicU64,
    retried: AtomicU64,
    dead_lettered: AtomicU64,
}

impl Worker {
    /// Stops this worker as [`Broker::shutdown`](crate::Broker::shutdown) would, and leaves the
    /// rest running. It goes on if this future is dropped.
    pub async fn stop(&self) -> ShutdownReport {
        self.stop_by(Deadlines::within(self.0.core.shutdown_timeout)).await
    }

    /// The queue's name. That of a server-named queue changes with each reconnect.
    pub fn queue(&self) -> String {
        lock(&self.0.queue_name).clone()
    }

    /// What it has done, and holds now. A pack counts as its items.
    pub fn stats(&self) -> WorkerStats {
        let Counters { handled, retried, dead_lettered } = &self.0.counters;
        let load = self.0.pool.load();
        WorkerStats {
            consumed: load.taken,
            handled: handled.load(Ordering::Relaxed),
            retried: retried.load(Ordering::Relaxed),
            dead_lettered: dead_lettered.load(Ordering::Relaxed),
            duplicates: self.0.control().duplicates(),
            running: load.running,
            parked: self.0.copier.waiting(),
        }
    }

    /// Whether middleware, such as an open circuit breaker, has it take nothing but probes.
    pub fn is_paused(&self) -> bool {
        self.0.control().probe_interval().is_some()
    }

    pub(crate) async fn stop_by(&self, deadlines: Deadlines) -> ShutdownReport {
        self.0.stop.send_if_modified(|stop| stop.is_none() && stop.replace(deadlines).is_none());
        self.stopped().await
    }

    pub(crate) async fn stopped(&self) -> ShutdownReport {
        let mut report = self.0.report.subscribe();
        let report = report.wait_for(Option::is_some).await;
        report.ok().and_then(|report| report.clone()).unwrap_or_default()
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn meter(&self) -> &Meter {
        &self.0.meter
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn dead_letter_queue(&self) -> Option<String> {
        let layout = &self.0.origin.layout;
        layout.exchange().map(|exchange| layout.queue_for(layout::Step::Dead, exchange).name)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// `grace` is how long a handler may outlive its time-out.
    pub(crate) fn problems(&self, grace: Duration, problems: &mut Vec<Problem>) {
        let shared = &self.0;
        if !shared.consuming.load(Ordering::Relaxed) {
            problems.push(Problem::ConsumerMissing(self.queue()));
        }
        if shared.stalled.load(Ordering::Relaxed) {
            problems.push(Problem::WorkerStalled(self.queue()));
        }
        // A handler that only waits is ended by its time-out; one that outlives it holds its thread.
        if shared.pool.longest_run() > shared.settings.timeout.saturating_add(grace) {
            problems.push(Problem::WorkerStuck(self.queue()));
        }
    }
}

impl Shared {
    fn control(&self) -> &Control {
        &self.origin.control
    }

    fn needs_steady_consumer(&self) -> bool {
        self.origin.layout.work_queue().needs_steady_consumer()
    }

    /// A short-lived queue has no ladder to send a failure to.
    fn retries_in_place(&self) -> bool {
        self.is_ordered() || self.origin.layout.exchange().is_none()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("queue", &self.queue()).finish_non_exhaustive()
    }
}

/// Counts of what a [`Worker`] has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerStats {
    /// Messages given to the handler; each retry counts again.
    pub consumed: u64,
    /// Messages that it handled.
    pub handled: u64,
    /// Failures that are, or were, waiting for another try.
    pub retried: u64,
    /// Messages put into the dead-letter queue.
    pub dead_lettered: u64,
    /// Of the handled messages, those that were skipped as duplicates.
    pub duplicates: u64,
    /// Handlers running now.
    pub running: usize,
    /// Failed messages that are held until the broker takes their copies.
    pub parked: usize,
}

#[inline]
fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Ordering::Relaxed);
}
