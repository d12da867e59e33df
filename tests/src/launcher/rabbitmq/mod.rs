//! RabbitMQ: single nodes and clusters.

mod admin;
mod builder;
mod cluster;
mod eval;
mod tls;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::Signal;

pub use admin::{Alarm, ConnectionInfo, Permissions, QueueCounts};
pub use builder::Builder;
pub use cluster::Cluster;
pub use tls::Tls;

use super::guard::Scratch;
use super::server::Server;
use super::{Port, launch_once, must, say, variable};

/// A RabbitMQ node with the user `guest` (password `guest`) and the virtual host `/`.
#[derive(Debug)]
pub struct RabbitMq {
    // First, so that it has ended before its files and ports are given up.
    server: Server,
    control: Control,
    name: String,
    port: Port,
    tls: Option<(Port, Tls)>,
    _directory: Scratch,
}

/// The way to a node's Erlang VM.
#[derive(Debug)]
enum Control {
    Container,
    Private { erlang: Arc<builder::Erlang>, distribution: Port },
}

impl RabbitMq {
    /// Starts a node with RabbitMQ's defaults.
    pub fn launch() -> Result<Self> {
        Self::builder().launch()
    }

    /// Begins to describe a node or a cluster.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The one node that the tests of a process share, started on first use. It has a TLS listener,
    /// and notices a queue's `x-consumer-timeout` within half a second. A test that raises an alarm
    /// or stops the node launches its own.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Result<RabbitMq>> = OnceLock::new();
        let launch = || Self::builder().tls().channel_tick(Duration::from_millis(500)).launch();
        launch_once(&SHARED, launch)
    }

    /// The URL for `guest` and `/`.
    pub fn url(&self) -> String {
        Self::url_at(self.address())
    }

    /// The URL for `guest` and `/` at another address, such as a proxy's.
    pub fn url_at(address: SocketAddr) -> String {
        format!("amqp://guest:guest@{address}/%2f")
    }

    /// The URL for another user or virtual host. The parts must be percent-encoded already.
    pub fn url_for(&self, user: &str, password: &str, vhost: &str) -> String {
        format!("amqp://{user}:{password}@{}/{vhost}", self.address())
    }

    /// The address of the plain listener.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The certificates. Panics without [`Builder::tls`], as the other TLS methods do.
    pub fn tls(&self) -> &Tls {
        &self.tls_listener().1
    }

    /// The address of the TLS listener.
    pub fn tls_address(&self) -> SocketAddr {
        self.tls_listener().0.address()
    }

    /// The `amqps` URL for `guest` and `/`, with a query that names the authority in `cacertfile`.
    pub fn tls_url(&self) -> String {
        self.tls_url_at(self.tls_address())
    }

    /// [`Self::tls_url`] at another address, such as a proxy's.
    pub fn tls_url_at(&self, address: SocketAddr) -> String {
        format!("amqps://guest:guest@{address}/%2f?cacertfile={}", self.tls().ca.display())
    }

    fn tls_listener(&self) -> &(Port, Tls) {
        self.tls.as_ref().expect("the broker was launched without TLS")
    }

    /// The id of the VM's process while a private node runs.
    pub fn process_id(&self) -> Option<u32> {
        self.server.process_id()
    }

    /// All that the node has logged, over all of its lives.
    pub fn log(&self) -> String {
        self.server.log()
    }

    /// Whether the node's process exists, frozen or not.
    pub fn is_running(&self) -> bool {
        self.server.is_running()
    }

    /// `kill -9`. Returns when the process is gone.
    #[track_caller]
    pub fn kill(&self) {
        must(self.server.end(Signal::KILL));
    }

    /// Shuts down cleanly, as a service manager would. Returns when the process is gone.
    #[track_caller]
    pub fn stop(&self) {
        must(self.server.end(Signal::TERM));
    }

    /// Starts the node again on the same ports and data. Returns the instant, to within about
    /// 10 ms, from which it accepts AMQP connections.
    #[track_caller]
    pub fn start(&self) -> Instant {
        let accepting = must(self.server.start());
        self.wait_until_booted();
        accepting
    }

    /// The listeners open a moment before the node counts as running and can be administered.
    fn wait_until_booted(&self) {
        crate::wait_until("the node has booted", || self.eval("rabbit:is_running()") == "true");
    }

    /// `SIGSTOP`: sockets stay open and fall silent.
    #[track_caller]
    pub fn freeze(&self) {
        must(self.server.signal(Signal::STOP));
    }

    /// `SIGCONT`.
    #[track_caller]
    pub fn thaw(&self) {
        must(self.server.signal(Signal::CONT));
    }
}

/// The broker for the demo and the benchmarks. Tests never use this, so that they cannot harm a
/// broker that someone cares about.
pub enum Target {
    /// The value of `AMQP_URL`.
    Existing(String),
    /// A node that ends with this value.
    Launched(Box<RabbitMq>),
}

impl Target {
    /// Takes the broker at `AMQP_URL` if that is set, else launches one. Says which.
    pub fn from_env() -> Result<Self> {
        if let Some(url) = variable("AMQP_URL") {
            say("using the broker at AMQP_URL");
            return Ok(Self::Existing(url));
        }
        let began = Instant::now();
        let node = RabbitMq::launch()?;
        let took = began.elapsed();
        let place = match node.control {
            Control::Container => "in a container",
            Control::Private { .. } => "as a private server",
        };
        say(&format!(
            "started RabbitMQ {} {place} on {} in {took:.1?}",
            node.version(),
            node.address()
        ));
        Ok(Self::Launched(Box::new(node)))
    }

    /// Where to connect.
    pub fn url(&self) -> String {
        match self {
            Self::Existing(url) => url.clone(),
            Self::Launched(node) => node.url(),
        }
    }
}
