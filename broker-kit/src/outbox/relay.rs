//! A relay's settings, its start and its stop.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::sleep_until;

use super::Outbox;
use super::lane::{Lane, Rows};
use super::wake::ring_on_commit;
use crate::broker::{Core, Deadlines};
use crate::error::require_positive;
use crate::publisher::Outflow;
use crate::worker::MAX_DELAY;
use crate::{Error, Topology, secs};

/// Publishes the rows of an [`Outbox`]. It goes on through outages of the broker and the database,
/// until it is [stopped](Self::stop) or its broker shuts down, whether or not this handle is kept.
#[derive(Clone)]
pub struct Relay(Arc<Shared>);

pub(super) struct Shared {
    pub(super) outbox: Outbox,
    pub(super) settings: Settings,
    pub(super) relayed: AtomicU64,
    pub(super) failed: AtomicU64,
    core: Arc<Core>,
    stop: watch::Sender<Option<Deadlines>>,
    has_ended: watch::Sender<bool>,
}

#[derive(Debug)]
pub(super) struct Settings {
    pub(super) batch_size: u16,
    pub(super) poll_interval: Duration,
    pub(super) timeout: Duration,
    /// The first delay and the longest.
    pub(super) retry: (Duration, Duration),
}

impl Relay {
    /// Finishes the batch in hand, within the broker's shutdown timeout, and stops. Other rows stay
    /// in the table. It goes on if this future is dropped.
    pub async fn stop(&self) {
        self.stop_by(Deadlines::within(self.0.core.shutdown_timeout)).await;
    }

    /// What it has done.
    pub fn stats(&self) -> RelayStats {
        RelayStats {
            relayed: self.0.relayed.load(Ordering::Relaxed),
            failed: self.0.failed.load(Ordering::Relaxed),
        }
    }

    pub(crate) async fn stop_by(&self, deadlines: Deadlines) {
        self.0.stop.send_if_modified(|stop| stop.is_none() && stop.replace(deadlines).is_none());
        let _ = self.0.has_ended.subscribe().wait_for(|has_ended| *has_ended).await;
    }

    async fn run(self, new: Lane, failed: Lane) {
        let (relay, outbox) = (&self.0, &self.0.outbox.0);
        let (commits, silence) = (Notify::new(), Notify::new());
        let listen = async {
            match &outbox.signal {
                Some(signal) => ring_on_commit(&outbox.pool, signal, &commits).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            _ = futures_util::future::join(new.run(&commits), failed.run(&silence)) => {}
            () = async { sleep_until(relay.told_to_stop().await.confirms).await } => {
                tracing::warn!("the outbox relay was cut off, so its last rows may be sent again");
            }
            never = listen => match never {},
        }
        relay.core.remove_relay(|other| Arc::ptr_eq(&other.0, relay));
        relay.has_ended.send_replace(true);
    }
}

impl Shared {
    pub(super) fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    pub(super) async fn told_to_stop(&self) -> Deadlines {
        let _ = self.stop.subscribe().wait_for(Option::is_some).await;
        self.stop.borrow().unwrap_or_else(|| Deadlines::within(Duration::ZERO))
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("stats", &self.stats()).finish_non_exhaustive()
    }
}

/// Counts of what a [`Relay`] has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RelayStats {
    /// Rows that were confirmed, routed and deleted.
    pub relayed: u64,
    /// Publishes that failed, so that their rows were postponed. Each try counts.
    pub failed: u64,
}

/// The settings of a [`Relay`].
#[must_use = "a relay does nothing until it is started"]
pub struct RelayBuilder {
    outbox: Outbox,
    core: Arc<Core>,
    topology: Topology,
    settings: Settings,
}

impl RelayBuilder {
    pub(super) fn new(outbox: Outbox, core: Arc<Core>) -> Self {
        let settings = Settings {
            batch_size: 1000,
            poll_interval: secs(1),
            timeout: secs(10),
            retry: (secs(1), secs(300)),
        };
        Self { outbox, core, topology: Topology::new(), settings }
    }

    /// Declares the exchanges that rows go to, now and after every recovery. Default: nothing.
    pub fn declare(mut self, topology: Topology) -> Self {
        self.topology = self.topology.and(topology);
        self
    }

    /// The most rows in one transaction. A crash can repeat that many. Default: 1,000.
    pub fn batch_size(mut self, rows: u16) -> Self {
        self.settings.batch_size = rows;
        self
    }

    /// How often to look for rows that no commit announced, or that are due again. Default: 1 s.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.settings.poll_interval = interval;
        self
    }

    /// How long a publish may wait for its confirm, while its batch stays locked. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout.min(MAX_DELAY);
        self
    }

    /// A row that fails waits for `first`, and twice as long after each further failure, up to
    /// `longest`. It is never given up. Default: 1 s and 5 min.
    pub fn retry(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.retry = (first.min(MAX_DELAY), longest.min(MAX_DELAY));
        self
    }

    /// Declares the topology and starts relaying. A conflicting declaration fails it at once.
    pub async fn start(self) -> Result<Relay, Error> {
        let Self { outbox, core, topology, settings } = self;
        require_positive("batch_size", settings.batch_size)?;
        require_positive("poll_interval", settings.poll_interval)?;
        require_positive("timeout", settings.timeout)?;
        require_positive("retry", settings.retry.0.min(settings.retry.1))?;
        core.declare_once(&topology).await?;

        let relay = Relay(Arc::new(Shared {
            outbox,
            settings,
            relayed: AtomicU64::new(0),
            failed: AtomicU64::new(0),
            core: core.clone(),
            stop: watch::Sender::new(None),
            has_ended: watch::Sender::new(false),
        }));
        let lane = |rows| {
            let outflow = Outflow::start(&core, Default::default(), topology.clone());
            outflow.map(|outflow| Lane::new(relay.0.clone(), outflow, rows))
        };
        let (new, failed) = (lane(Rows::New)?, lane(Rows::Failed)?);
        core.add_relay(&relay)?;
        tokio::spawn(relay.clone().run(new, failed));
        Ok(relay)
    }
}

impl fmt::Debug for RelayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelayBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
