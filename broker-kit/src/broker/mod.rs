//! The handle that a service holds.

mod builder;
mod events;
mod health;
mod shutdown;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use amqp_engine::{Connection, Exchange, QueueInfo};
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::builder::BrokerBuilder;
pub(crate) use self::events::Reporter;
pub use self::events::{Event, Events};
use self::health::Pulse;
pub use self::health::{Health, Problem};
pub(crate) use self::shutdown::Deadlines;
use self::shutdown::Phase;
pub use self::shutdown::ShutdownReport;
use crate::backoff::Backoff;
use crate::body::Bodies;
use crate::link::Link;
#[cfg(feature = "postgres")]
use crate::outbox::Relay;
use crate::publisher::Outflow;
use crate::stream::Presence;
use crate::telemetry::BrokerMetrics;
use crate::{Error, PublisherBuilder, Topology, WorkQueue, Worker, WorkerBuilder, lock};

/// A connection to RabbitMQ that outlives any failure of it. Clones share it.
///
/// Publishers and workers made from it stay valid across reconnects. End with
/// [`run_until_signal`](Self::run_until_signal) or [`shutdown`](Self::shutdown), so that running
/// handlers finish and their acks reach the broker.
#[derive(Clone)]
pub struct Broker(pub(crate) Arc<Core>);

/// What publishers and workers share. Each keeps it alive; it refers to them weakly or, for
/// workers, until they stop.
pub(crate) struct Core {
    pub(crate) consuming: Arc<Link>,
    pub(crate) publishing: Link,
    pub(crate) retrying: Link,
    pub(crate) reporter: Reporter,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) bodies: Arc<Bodies>,
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    pub(crate) metrics: BrokerMetrics,
    members: Mutex<Members>,
    phase: watch::Sender<Phase>,
    pulse: Pulse,
    /// Takes the publishes of a broker that connects to nothing.
    #[cfg(feature = "testing")]
    pub(crate) recorder: Option<Arc<crate::testing::Recorder>>,
}

#[derive(Default)]
struct Members {
    workers: Vec<Worker>,
    readers: Vec<Weak<Presence>>,
    #[cfg(feature = "postgres")]
    relays: Vec<Relay>,
    outflows: Vec<Weak<Outflow>>,
    /// Topologies that are declared again after each reconnect.
    declared: Vec<Topology>,
    /// Set once shutdown has taken stock, so that nothing joins unseen.
    workers_sealed: bool,
    outflows_sealed: bool,
}

impl Broker {
    /// Connects with the default settings. See [`ConnectOptions`](crate::ConnectOptions) for the URI.
    ///
    /// It keeps trying for 30 s, but fails at once on what time will not cure, such as a wrong
    /// password. After that it reconnects without end.
    pub async fn connect(uri: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder().uri(uri).connect().await
    }

    /// For several nodes, changing credentials and other settings.
    pub fn builder() -> BrokerBuilder {
        BrokerBuilder::default()
    }

    /// A publisher to `exchange`, which is declared. Await it, after any settings.
    pub fn publisher(&self, exchange: Exchange) -> PublisherBuilder {
        PublisherBuilder::new(self.0.clone(), exchange)
    }

    /// A worker on `queue`, which is declared with its retry ladder and dead-letter queue.
    pub fn worker(&self, queue: impl Into<WorkQueue>) -> WorkerBuilder {
        WorkerBuilder::new(self.0.clone(), queue.into())
    }

    /// A worker that gets its own copy of what matches `key` on `exchange`, for broadcasts that
    /// every replica should see.
    ///
    /// Its queue is [temporary](WorkQueue::temporary), so it misses what is published while it is
    /// stopped or disconnected. Failures are retried in place, and then logged and dropped.
    pub fn subscribe(&self, exchange: Exchange, key: impl Into<String>) -> WorkerBuilder {
        self.worker(WorkQueue::temporary()).bind(exchange, key)
    }

    /// Declares `topology` now and again after every reconnect, and gives its queues in order.
    ///
    /// Publishers and workers declare what they need themselves; this is for the rest. It is
    /// remembered for good, so for queues that come and go use [`declare_once`](Self::declare_once).
    pub async fn declare(&self, topology: Topology) -> Result<Vec<QueueInfo>, Error> {
        let apply = |connection| declare_on(connection, &topology);
        let (connection, queues) = self.0.consuming.establish(apply).await?;
        let mut members = lock(&self.0.members);
        if !members.declared.contains(&topology) {
            members.declared.push(topology.clone());
            tokio::spawn(keep_declared(self.0.consuming.clone(), topology, connection));
        }
        Ok(queues)
    }

    /// Declares `topology` and keeps no record of it, so that what expires or is deleted stays gone.
    pub async fn declare_once(&self, topology: Topology) -> Result<Vec<QueueInfo>, Error> {
        self.0.declare_once(&topology).await
    }

    /// What happens to the connections and consumers from now on. Each event is also logged.
    pub fn events(&self) -> Events {
        self.0.reporter.subscribe()
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("health", &self.health()).finish_non_exhaustive()
    }
}

impl Core {
    pub(crate) async fn declare_once(&self, topology: &Topology) -> Result<Vec<QueueInfo>, Error> {
        self.consuming
            .establish(|connection| async move { topology.apply(&connection).await })
            .await
    }

    fn links(&self) -> [&Link; 3] {
        [&self.consuming, &self.publishing, &self.retrying]
    }

    pub(crate) fn add_worker(&self, worker: &Worker) -> Result<(), Error> {
        let mut members = lock(&self.members);
        if members.workers_sealed {
            return Err(Error::ShutDown);
        }
        members.workers.push(worker.clone());
        drop(members);
        self.report_worker(worker);
        Ok(())
    }

    pub(crate) fn remove_worker(&self, worker: &Worker) {
        self.retire_worker(worker);
        lock(&self.members).workers.retain(|other| !other.is(worker));
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn workers(&self) -> Vec<Worker> {
        lock(&self.members).workers.clone()
    }

    pub(crate) fn outflows(&self) -> Vec<Arc<Outflow>> {
        lock(&self.members).outflows.iter().filter_map(Weak::upgrade).collect()
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn is_closed(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Closed(_))
    }

    pub(crate) fn add_reader(&self, reader: &Arc<Presence>) -> Result<(), Error> {
        let mut members = lock(&self.members);
        if members.workers_sealed {
            return Err(Error::ShutDown);
        }
        members.readers.retain(|other| other.strong_count() > 0);
        members.readers.push(Arc::downgrade(reader));
        Ok(())
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn add_relay(&self, relay: &Relay) -> Result<(), Error> {
        let mut members = lock(&self.members);
        (!members.workers_sealed).then(|| members.relays.push(relay.clone())).ok_or(Error::ShutDown)
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn remove_relay(&self, is_it: impl Fn(&Relay) -> bool) {
        lock(&self.members).relays.retain(|relay| !is_it(relay));
    }

    /// Whether it is a test broker, which has nothing to declare anything on.
    pub(crate) fn is_offline(&self) -> bool {
        #[cfg(feature = "testing")]
        return self.recorder.is_some();
        #[cfg(not(feature = "testing"))]
        false
    }

    pub(crate) fn add_outflow(&self, outflow: &Arc<Outflow>) -> Result<(), Error> {
        let mut members = lock(&self.members);
        if members.outflows_sealed {
            return Err(Error::ShutDown);
        }
        members.outflows.retain(|other| other.strong_count() > 0);
        members.outflows.push(Arc::downgrade(outflow));
        drop(members);
        self.report_publisher(outflow);
        Ok(())
    }
}

/// The tasks that keep topologies declared share the link, and must not keep it open.
impl Drop for Core {
    fn drop(&mut self) {
        self.consuming.abandon();
    }
}

async fn declare_on(
    connection: Connection,
    topology: &Topology,
) -> Result<(Connection, Vec<QueueInfo>), Error> {
    let queues = topology.apply(&connection).await?;
    Ok((connection, queues))
}

async fn keep_declared(link: Arc<Link>, topology: Topology, mut connection: Connection) {
    let mut backoff = Backoff::default();
    loop {
        let since = Instant::now();
        // Only the status is kept, so that this task does not hold the connection open.
        let mut status = connection.watch_status();
        drop(connection);
        let _ = status.wait_for(|status| matches!(status, amqp_engine::Status::Closed(_))).await;
        backoff.held_for(since.elapsed());
        match link
            .recover("topology", &mut backoff, |connection| declare_on(connection, &topology))
            .await
        {
            Ok((next, _)) => connection = next,
            Err(_shut_down) => return,
        }
    }
}
