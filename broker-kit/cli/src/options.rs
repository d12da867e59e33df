//! The options that several subcommands share.

use std::time::Duration;

use broker_kit::{Broker, BrokerBuilder, secs};

/// Has no `Debug`, since the URL holds a password.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The broker, as amqp[s]://USER:PASSWORD@HOST:PORT/VHOST. Repeat it for the nodes of a cluster
    #[arg(
        long,
        global = true,
        env = "AMQP_URL",
        hide_env_values = true,
        default_value = "amqp://localhost"
    )]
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
        Ok(self.broker(secs(5)).connect().await?)
    }

    /// The broker's settings, which try to connect for `patience` unless told otherwise.
    pub fn broker(&self, patience: Duration) -> BrokerBuilder {
        let broker = Broker::builder().connect_timeout(self.connect_timeout.unwrap_or(patience));
        self.url.iter().fold(broker, BrokerBuilder::uri)
    }
}

/// Parses `500ms`, `30s`, `2m` and the like.
pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(text.trim())
}
