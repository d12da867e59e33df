//! The options, inputs and signals that several subcommands share.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use broker_kit::admin::{AdminError, QueueAdmin};
use broker_kit::{
    BoxError, Broker, BrokerBuilder, BrokerConfig, Error, QueueKind, Rabbitkit, secs,
};
use tokio::fs::File;
use tokio::io::AsyncRead;
use tokio::sync::Notify;

/// Has no `Debug`, since the URL holds a password.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The broker, as amqp[s]://USER:PASSWORD@HOST:PORT/VHOST. Repeat it for the nodes of a cluster
    /// [default: AMQP_URL and the other AMQP_ settings, or amqp://localhost]
    #[arg(long, global = true)]
    url: Vec<String>,
    /// How long to keep trying to reach the broker [default: 5s, and 30s for `work`]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    connect_timeout: Option<Duration>,
    /// Report in JSON, one object on each line
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    /// Connects, and gives up soon enough for a person who waits.
    pub async fn connect(&self) -> anyhow::Result<Broker> {
        Ok(self.broker(secs(5))?.connect().await?)
    }

    /// The virtual host that the URL names.
    pub fn virtual_host(&self) -> anyhow::Result<String> {
        let node = self.config(BrokerConfig::default())?.nodes()?.into_iter().next();
        Ok(node.context("name the broker with --url or AMQP_URL")?.virtual_host)
    }

    /// The broker's settings, which try to connect for `patience` unless told otherwise.
    pub fn broker(&self, patience: Duration) -> Result<BrokerBuilder, Error> {
        let patience = [("connect_timeout", format!("{patience:?}"))];
        let broker = self.config(BrokerConfig::default().with_vars("", patience)?)?.builder()?;
        Ok(self.connect_timeout.into_iter().fold(broker, BrokerBuilder::connect_timeout))
    }

    /// `--url` stands in for the whole environment, whose password may be another broker's.
    fn config(&self, defaults: BrokerConfig) -> Result<BrokerConfig, Error> {
        match self.url.is_empty() {
            true => defaults.with_vars("", [("url", "amqp://localhost")])?.with_env("AMQP"),
            false => defaults.with_vars("", [("url", self.url.join(" "))]),
        }
    }
}

/// Parses `500ms`, `30s`, `2m` and the like.
pub fn duration(text: &str) -> Result<Duration, BoxError> {
    match text.contains('M') {
        true => Err("M would mean months; write minutes as m".into()),
        false => Ok(humantime::parse_duration(text.trim())?),
    }
}

/// The work queue that a subcommand is about.
#[derive(clap::Args)]
pub struct Target {
    /// The work queue's name, never that of its DLQ
    pub queue: String,
    /// Whose queue names, arguments and headers surround it
    #[arg(long, value_enum, ignore_case = true, default_value_t = Layout::BrokerKit)]
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    BrokerKit,
    Rabbitkit,
}

impl Target {
    pub fn admin(&self, broker: &Broker) -> Result<QueueAdmin, AdminError> {
        match self.layout {
            Layout::BrokerKit => QueueAdmin::new(broker, &self.queue),
            Layout::Rabbitkit => QueueAdmin::new(broker, Rabbitkit::queue(&self.queue)),
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum QueueType {
    Quorum,
    Classic,
}

impl From<QueueType> for QueueKind {
    fn from(choice: QueueType) -> Self {
        match choice {
            QueueType::Quorum => Self::Quorum,
            QueueType::Classic => Self::Classic,
        }
    }
}

/// The delays before each retry.
#[derive(Clone)]
pub struct Ladder(pub Vec<Duration>);

impl FromStr for Ladder {
    type Err = BoxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" | "none" => Ok(Self(Vec::new())),
            delays => delays.split(',').map(duration).collect::<Result<_, _>>().map(Self),
        }
    }
}

/// Parses `NAME=VALUE`.
pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// Opens a file, or standard input for none or `-`.
pub async fn input(path: Option<&Path>) -> anyhow::Result<Box<dyn AsyncRead + Unpin>> {
    Ok(match path.filter(|path| *path != Path::new("-")) {
        Some(path) => {
            Box::new(File::open(path).await.with_context(|| format!("cannot open {path:?}"))?)
        }
        None => Box::new(tokio::io::stdin()),
    })
}

/// The exit status after a second signal.
pub const ABORTED: u8 = 130;

static SECOND_SIGNAL: Notify = Notify::const_new();

/// Resolves at the second signal that [`interruption`] hears.
pub async fn second_signal() {
    SECOND_SIGNAL.notified().await;
}

/// Listens for Ctrl-C and SIGTERM from now on. The first resolves the future, and a second one
/// ends the program.
pub fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut signalled = {
        use tokio::signal::unix::{SignalKind, signal};
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        async move || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    };
    #[cfg(not(unix))]
    let signalled = async || _ = tokio::signal::ctrl_c().await;

    let (first, heard) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        signalled().await;
        let _ = first.send(());
        signalled().await;
        SECOND_SIGNAL.notify_one();
        // The main thread cannot act on that while it writes to a full pipe.
        std::thread::spawn(|| {
            std::thread::sleep(secs(5));
            std::process::exit(ABORTED.into())
        });
    });
    Ok(async { _ = heard.await })
}
