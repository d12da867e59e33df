//! `broker-kit dlq purge`

use std::io::{self, Write};

use anyhow::ensure;
use broker_kit::Broker;
use serde_json::json;

use crate::options::{Global, Target};
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(global: &Global, broker: &Broker, arguments: Arguments) -> anyhow::Result<()> {
    let admin = arguments.target.admin(broker)?;
    let depth = admin.dead_letters().await?;
    if depth > 0 && !arguments.yes {
        write!(io::stderr(), "Delete the {depth} messages in {:?} for good? [y/N] ", admin.dlq())?;
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
        let answer = answer.transpose()?.unwrap_or_default().trim().to_lowercase();
        ensure!(answer == "y" || answer == "yes", "nothing was deleted; answer y, or pass --yes");
        let now = admin.dead_letters().await?;
        ensure!(now <= depth, "nothing was deleted: {} more arrived meanwhile", now - depth);
    }
    let purged = if depth > 0 { admin.purge().await? } else { 0 };
    Ok(output::report(global, &json!({ "purged": purged }), format_args!("{purged} purged"))?)
}
