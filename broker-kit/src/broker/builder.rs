//! A broker's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::health::Pulse;
use super::shutdown::Phase;
use super::{Broker, Core, Reporter};
use crate::body::Bodies;
use crate::error::require_positive;
use crate::link::{Dialer, Link, Provider};
use crate::telemetry::BrokerMetrics;
use crate::{BoxError, ConnectOptions, Error, Login, Role, secs};

/// The settings of a [`Broker`].
///
/// ```no_run
/// # use broker_kit::{Broker, Login, secs};
/// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
/// # async fn run() -> Result<(), broker_kit::Error> {
/// let broker = Broker::builder()
///     .uri("amqps://mq-1.example.com")
///     .uri("amqps://mq-2.example.com")
///     .name("inventory")
///     .credentials_provider(|| async { Ok(Login::new("", fetch_token().await?).valid_for(secs(3600))) })
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct BrokerBuilder {
    nodes: Vec<Result<ConnectOptions, amqp_engine::Error>>,
    name: Option<String>,
    provider: Option<Provider>,
    connect_timeout: Option<Duration>,
    blocked_timeout: Duration,
    shutdown_timeout: Duration,
    liveness_timeout: Duration,
    bodies: Bodies,
}

impl BrokerBuilder {
    /// Adds a node by its URI. Nodes are tried in shuffled order, and resolved afresh each time.
    pub fn uri(mut self, uri: impl AsRef<str>) -> Self {
        self.nodes.push(uri.as_ref().parse());
        self
    }

    /// Adds a node, with settings that a URI cannot hold.
    pub fn node(mut self, options: ConnectOptions) -> Self {
        self.nodes.push(Ok(options));
        self
    }

    /// Names the connections in the broker's management tools.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Asks `provider` for credentials at each connect, and again before they
    /// [expire](Login::valid_for). They replace those of the URIs.
    pub fn credentials_provider<F>(
        mut self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Login, BoxError>> + Send + 'static,
    {
        self.provider = Some(Arc::new(move || Box::pin(provider())));
        self
    }

    /// How long the first connect, and the start of a publisher or worker, keep trying.
    /// Default: the first node's `connection_timeout`, or 30 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    /// How long the publishing connection may stay blocked before it is replaced. Default: 60 s.
    pub fn blocked_timeout(mut self, timeout: Duration) -> Self {
        self.blocked_timeout = timeout;
        self
    }

    /// The one deadline for all of [`Broker::shutdown`]. Default: 30 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = timeout;
        self
    }

    /// How long the runtime may stand still, or a handler outlive its time-out, before
    /// [liveness](crate::Health::is_live) is false. Default: 30 s.
    pub fn liveness_timeout(mut self, timeout: Duration) -> Self {
        self.liveness_timeout = timeout;
        self
    }

    /// The largest that a body may be once it is inflated or claimed from the store. A larger one
    /// is dead-lettered unopened, and a publisher will not compress or store one. Default: 64 MiB.
    pub fn max_inflated_size(mut self, bytes: usize) -> Self {
        self.bodies.max_inflated_size = bytes;
        self
    }

    /// Has large bodies wait in a store while a reference travels, and lets workers claim them.
    /// Every consumer of such messages needs the same store.
    #[cfg(feature = "claim-check")]
    pub fn claim_check(mut self, store: crate::ClaimCheck) -> Self {
        self.bodies.claim_check = Some(store);
        self
    }

    /// Connects, as [`Broker::connect`] does.
    pub async fn connect(mut self) -> Result<Broker, Error> {
        let mut nodes = self.nodes.drain(..).collect::<Result<Vec<_>, _>>()?;
        let first = nodes.first().ok_or_else(|| Error::setting("uri", "no node was given"))?;
        let timeout = self.connect_timeout.unwrap_or(first.connect_timeout);
        require_positive("connect_timeout", timeout)?;
        require_positive("blocked_timeout", self.blocked_timeout)?;
        require_positive("liveness_timeout", self.liveness_timeout)?;
        require_positive("max_inflated_size", self.bodies.max_inflated_size)?;
        for node in &mut nodes {
            node.name = self.name.clone().or(node.name.take());
        }

        let core = self.into_core(nodes, timeout);
        core.consuming.connect().await?;
        Ok(Broker(Arc::new(core)))
    }

    /// A broker whose links never open, and whose publishes go to `recorder`.
    #[cfg(feature = "testing")]
    pub(crate) fn offline(self, recorder: Arc<crate::testing::Recorder>) -> Broker {
        let mut core = self.into_core(Vec::new(), secs(1));
        core.recorder = Some(recorder);
        core.links().into_iter().for_each(Link::abandon);
        Broker(Arc::new(core))
    }

    fn into_core(self, nodes: Vec<ConnectOptions>, timeout: Duration) -> Core {
        let dialer = Arc::new(Dialer {
            nodes,
            provider: self.provider,
            timeout,
            blocked_timeout: self.blocked_timeout,
        });
        let reporter = Reporter::new();
        let link = |role| Link::new(role, dialer.clone(), reporter.clone());
        Core {
            consuming: Arc::new(link(Role::Consume)),
            publishing: link(Role::Publish),
            retrying: link(Role::Retry),
            reporter,
            shutdown_timeout: self.shutdown_timeout,
            bodies: Arc::new(self.bodies),
            metrics: BrokerMetrics::new(),
            members: Default::default(),
            phase: watch::Sender::new(Phase::Running),
            pulse: Pulse::start(self.liveness_timeout),
            #[cfg(feature = "testing")]
            recorder: None,
        }
    }
}

impl Default for BrokerBuilder {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            name: None,
            provider: None,
            connect_timeout: None,
            blocked_timeout: secs(60),
            shutdown_timeout: secs(30),
            liveness_timeout: secs(30),
            bodies: Bodies::default(),
        }
    }
}

impl fmt::Debug for BrokerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerBuilder").field("nodes", &self.nodes).finish_non_exhaustive()
    }
}
