//! `broker-kit dlq replay`

use anyhow::{Context, ensure};
use broker_kit::Broker;
use broker_kit::admin::{ReplayEvent, ReplayReport};
use serde_json::json;

use super::Choice;
use super::peek::{self, Detail};
use crate::options::{self, Global};
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
    /// Say what would be replayed, and move nothing
    #[arg(long)]
    dry_run: bool,
    /// At most this many messages a second
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// Keep each message's attempt count, in place of giving it all its retries again
    #[arg(long)]
    keep_attempts: bool,
}

pub async fn run(global: &Global, broker: &Broker, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { choice, dry_run, rate, keep_attempts } = arguments;
    let admin = choice.admin(broker)?;
    if dry_run {
        let browser = admin.browse(choice.selection()).await?;
        return peek::list(global, browser, Detail::Summary, "would be replayed").await;
    }
    let mut replay = admin.replay(choice.selection());
    if let Some(rate) = rate {
        replay = replay.rate(rate);
    }
    if keep_attempts {
        replay = replay.keep_attempts();
    }

    let bar = output::progress(Some(choice.reach(admin.dead_letters().await?)));
    let (mut moved, mut unseen) = (0, choice.id.clone());
    let observe = |ReplayEvent { id, selected_ids, error, position, .. }: ReplayEvent<'_>| {
        bar.set_position(position);
        unseen.retain(|wanted| !selected_ids.contains(wanted));
        let Some(error) = error else { return moved += 1 };
        let json = json!({ "id": id.map(|id| id.to_string_lossy()), "error": error.to_string() });
        output::report_failure(
            global,
            &bar,
            &json,
            format_args!("message {:?}: {error}", id.unwrap_or_default()),
        );
    };
    let report = replay.run_until(options::interruption()?, observe).await;
    bar.finish_and_clear();
    let ReplayReport { replayed, failed, finished, .. } = match moved {
        0 => report?,
        _ => report.with_context(|| {
            format!("stopped after {moved} messages, some of which may be in the DLQ too")
        })?,
    };

    let json = json!({ "replayed": replayed, "failed": failed, "finished": finished });
    output::report(global, &json, format_args!("{replayed} replayed, {failed} failed"))?;
    ensure!(failed == 0, "{failed} messages were not confirmed, and stay in {:?}", admin.dlq());
    ensure!(finished, "stopped early; the rest stay in {:?}", admin.dlq());
    let is_cut_short = choice.limit == Some(replayed);
    ensure!(
        unseen.is_empty() || is_cut_short,
        "no message in {:?} matches {unseen:?}",
        admin.dlq()
    );
    Ok(())
}
