//! `broker-kit dlq`

mod files;
mod peek;
mod purge;
mod replay;

use broker_kit::Broker;
use broker_kit::admin::{AdminError, QueueAdmin, Selection};

use crate::options::{Global, Target};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show dead letters, with why and when they failed; removes nothing
    Peek(peek::Arguments),
    /// Return dead letters to the work queue
    Replay(replay::Arguments),
    /// Write dead letters as JSON Lines; removes nothing
    Export(files::Export),
    /// Add the messages of an export to the DLQ
    Import(files::Import),
    /// Delete all dead letters, after asking
    Purge(purge::Arguments),
}

impl Command {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        let broker = global.connect().await?;
        let result = match self {
            Self::Peek(arguments) => peek::run(global, &broker, arguments).await,
            Self::Replay(arguments) => replay::run(global, &broker, arguments).await,
            Self::Export(arguments) => files::export(global, &broker, arguments).await,
            Self::Import(arguments) => files::import(global, &broker, arguments).await,
            Self::Purge(arguments) => purge::run(global, &broker, arguments).await,
        };
        broker.shutdown().await;
        result
    }
}

/// Which dead letters a subcommand reads.
#[derive(clap::Args)]
struct Choice {
    #[command(flatten)]
    target: Target,
    /// At most this many
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<u64>,
    /// Only the message with this id; may be repeated
    #[arg(long)]
    id: Vec<String>,
    /// Only messages whose error contains this, in any letter case
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
    /// Read the DLQ even if that brings its messages closer to being dropped
    #[arg(long)]
    ignore_delivery_limit: bool,
}

impl Choice {
    fn admin(&self, broker: &Broker) -> Result<QueueAdmin, AdminError> {
        let admin = self.target.admin(broker)?;
        Ok(if self.ignore_delivery_limit { admin.danger_ignore_delivery_limit() } else { admin })
    }

    fn selection(&self) -> Selection {
        let selection = self.id.iter().fold(Selection::all(), Selection::id);
        let selection =
            self.error.as_deref().into_iter().fold(selection, Selection::error_containing);
        self.limit.into_iter().fold(selection, Selection::limit)
    }

    /// How many of `depth` messages will be examined, at most.
    fn reach(&self, depth: u64) -> u64 {
        self.limit
            .filter(|_| self.id.is_empty() && self.error.is_none())
            .map_or(depth, |limit| limit.min(depth))
    }
}
