//! Where to connect, as whom, and within which limits.

mod uri;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::PublishLimits;

/// The settings of one connection. Parse a URI, or start from [`ConnectOptions::new`].
///
/// ```
/// use amqp_engine::{ConnectOptions, Credentials};
///
/// let mut options: ConnectOptions = "amqps://mq.example.com/orders?heartbeat=10".parse()?;
/// options.credentials = Credentials::plain("orders", "p@ss/word");
/// # Ok::<(), amqp_engine::Error>(())
/// ```
///
/// A URI is `amqp[s]://[user[:password]@]host[:port][/vhost][?query]`, each part
/// percent-encoded. Without a path the virtual host is `/`; a bare trailing slash is the
/// *empty* virtual host. The query takes `heartbeat` (seconds), `connection_timeout`
/// (milliseconds), `channel_max`, `frame_max`, `auth_mechanism` (`plain` or `external`),
/// `cacertfile`, `certfile`, `keyfile`, `verify` and `server_name_indication`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// A name or an address. A name is resolved at each connect, and every address is tried.
    pub host: String,
    /// The port.
    pub port: u16,
    /// The virtual host. Default: `/`.
    pub virtual_host: String,
    /// How to log in. Default: `guest`, which RabbitMQ accepts on loopback only.
    pub credentials: Credentials,
    /// TLS settings, or `None` for plain TCP.
    pub tls: Option<Tls>,
    /// The name that the broker's management tools show.
    pub name: Option<String>,
    /// Default: every 30 s.
    pub heartbeat: Heartbeat,
    /// One deadline for resolving, connecting, TLS and logging in. Default: 30 s.
    pub connect_timeout: Duration,
    /// How long a call such as a declaration waits for its reply. Default: 60 s.
    pub call_timeout: Duration,
    /// How long a clean close may take before it gives up. Default: 10 s.
    pub close_timeout: Duration,
    /// The most channels to ask for; 0 takes the broker's limit. Default: 0.
    pub channel_max: u16,
    /// The largest frame to ask for, at least 8,192; 0 takes the broker's limit. Default: 131,072.
    pub frame_max: u32,
    /// What each channel may have in flight.
    pub publish_limits: PublishLimits,
}

impl ConnectOptions {
    /// The default settings for plain TCP to `host` and `port`.
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self {
            host: host.into(),
            port,
            virtual_host: "/".into(),
            credentials: Credentials::plain("guest", "guest"),
            tls: None,
            name: None,
            heartbeat: Heartbeat::Every(Duration::from_secs(30)),
            connect_timeout: Duration::from_secs(30),
            call_timeout: Duration::from_secs(60),
            close_timeout: Duration::from_secs(10),
            channel_max: 0,
            frame_max: amqp_codec::FrameMax::DEFAULT.get(),
            publish_limits: PublishLimits::default(),
        }
    }

    /// The host and port, for messages.
    pub fn address(&self) -> String {
        match self.host.contains(':') {
            true => format!("[{}]:{}", self.host.escape_debug(), self.port),
            false => format!("{}:{}", self.host.escape_debug(), self.port),
        }
    }
}

/// How to log in. `Debug` leaves the password out.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Credentials {
    /// SASL PLAIN.
    Plain {
        /// The user.
        user: String,
        /// The password, or a token.
        password: String,
    },
    /// SASL EXTERNAL: the client's TLS certificate says who it is.
    External,
}

impl Credentials {
    /// A user and a password or token.
    pub fn plain(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self::Plain { user: user.into(), password: password.into() }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain { user, .. } => {
                f.debug_struct("Plain").field("user", user).finish_non_exhaustive()
            }
            Self::External => f.write_str("External"),
        }
    }
}

/// How often each side proves that it is alive. Two silent intervals end the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Heartbeat {
    /// At this interval, rounded up to seconds, or at the broker's if that is shorter.
    Every(Duration),
    /// At the interval that the broker proposes.
    BrokerDefault,
    /// Never: a dead link goes unnoticed until a write fails.
    Off,
}

/// TLS settings. By default the broker's chain and name are verified against the system's roots.
///
/// Files are read at each connect, so renewed certificates are picked up.
#[derive(Clone, Default)]
pub struct Tls {
    pub(crate) trust: Trust,
    /// The certificate chain and the private key.
    pub(crate) identity: Option<(PathBuf, PathBuf)>,
    pub(crate) server_name: Option<String>,
    pub(crate) config: Option<Arc<rustls::ClientConfig>>,
}

#[derive(Debug, Clone, Default)]
pub(crate) enum Trust {
    #[default]
    SystemRoots,
    CaFile(PathBuf),
    Anyone,
}

impl Tls {
    /// Verifies the broker against the system's roots.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses the caller's own configuration, in place of any files.
    pub fn from_config(config: Arc<rustls::ClientConfig>) -> Self {
        Self { config: Some(config), ..Self::default() }
    }

    /// Trusts only the certificates in this PEM file.
    #[must_use]
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { trust: Trust::CaFile(path.into()), ..self }
    }

    /// Presents this certificate chain and unencrypted private key, from PEM files.
    #[must_use]
    pub fn identity(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { identity: Some((certificate.into(), key.into())), ..self }
    }

    /// Sends and verifies this name instead of the host's.
    #[must_use]
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    /// Accepts any certificate, so that anyone on the path can read the password.
    #[must_use]
    pub fn danger_accept_any_certificate(self) -> Self {
        Self { trust: Trust::Anyone, ..self }
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls")
            .field("trust", &self.trust)
            .field("identity", &self.identity)
            .field("server_name", &self.server_name)
            .field("own_config", &self.config.is_some())
            .finish()
    }
}
