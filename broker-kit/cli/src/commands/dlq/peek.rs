//! `broker-kit dlq peek`

use std::io::Write;
use std::time::SystemTime;

use broker_kit::Broker;
use broker_kit::admin::{Browser, DeadLetter, ErrorSummary};
use serde_json::json;

use super::Choice;
use crate::options::Global;
use crate::output::{self, Safe};

const DEFAULT_LIMIT: u64 = 20;
const BODY_PREVIEW: usize = 400;

#[derive(clap::Args)]
#[command(after_help = "Without --limit, --all or --summary, it shows the first 20.")]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
    /// Show every message
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Show only the summary by error, of every message
    #[arg(long)]
    summary: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Messages,
    Summary,
}

pub async fn run(global: &Global, broker: &Broker, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { mut choice, all, summary } = arguments;
    if !all && !summary {
        choice.limit.get_or_insert(DEFAULT_LIMIT);
    }
    let browser = choice.admin(broker)?.browse(choice.selection()).await?;
    let detail = if summary { Detail::Summary } else { Detail::Messages };
    list(global, browser, detail, if summary { "counted" } else { "shown" }).await
}

/// Prints what `browser` selects, and then the summary by error.
pub async fn list(
    global: &Global,
    mut browser: Browser,
    detail: Detail,
    verb: &str,
) -> anyhow::Result<()> {
    let (depth, mut selected, mut summary) = (browser.depth(), 0, ErrorSummary::default());
    let bar = output::progress(Some(depth));
    while let Some(letter) = browser.next().await? {
        selected += 1;
        summary.add(&letter);
        match (detail, global.json) {
            (Detail::Summary, _) => bar.inc(1),
            (Detail::Messages, true) => writeln!(std::io::stdout(), "{}", letter.to_json())?,
            (Detail::Messages, false) => writeln!(std::io::stdout(), "{}", describe(&letter))?,
        }
    }
    browser.close().await?;
    drop(bar);

    let (mut text, mut errors) = (format!("{selected} of {depth} dead letters {verb}"), Vec::new());
    for (error, count) in summary.counts() {
        text += &format!("\n{count:>8}  {}", Safe(error));
        errors.push(json!({ "error": error, "count": count }));
    }
    let json = json!({ "summary": { "selected": selected, "depth": depth, "errors": errors } });
    Ok(output::report(global, &json, text)?)
}

fn describe(letter: &DeadLetter) -> String {
    let time = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();
    let (first, last) = (letter.first_failed_at().map(time), letter.last_failed_at().map(time));
    let mut failed = last.clone().unwrap_or_else(|| "(no time recorded)".into());
    if let (count @ 2.., Some(first)) = (letter.failures(), first) {
        failed += &format!(" ({count} times since {first})");
    }
    let body = letter.body();
    let preview = String::from_utf8_lossy(&body[..body.len().min(BODY_PREVIEW)]);
    let body = match letter.items() {
        Some(items) => format!("(a pack of {} messages)", items.len()),
        None if body.len() > BODY_PREVIEW => format!("{preview}… ({} bytes)", body.len()),
        None => preview.into(),
    };
    let rows = [
        ("id", letter.id().map_or_else(|| "(none)".into(), |id| id.to_string())),
        ("route", format!("exchange {:?}, key {:?}", letter.exchange(), letter.routing_key())),
        ("failed", failed),
        ("error", letter.error().unwrap_or_else(|| "(none recorded)".into())),
        ("body", body),
    ];
    rows.map(|(name, value)| format!("{name:7} {}\n", Safe(value))).concat()
}
