//! `broker-kit publish`

use std::path::PathBuf;

use anyhow::{Context, ensure};
use broker_kit::PublishError;
use broker_kit::admin::{Feed, FeedReport, Outcome};
use indicatif::ProgressBar;
use serde_json::json;

use crate::options::{self, Global};
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// An exchange that exists [default: the nameless one, which routes to the queue that KEY names]
    #[arg(long, short, default_value = "", hide_default_value = true)]
    exchange: String,
    /// The routing key
    #[arg(long, short)]
    key: String,
    /// A text header for every message; may be repeated
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = options::pair)]
    header: Vec<(String, String)>,
    /// The MIME type [default: text/plain, or application/octet-stream with --whole]
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Let lines travel in packs, which every consumer must be able to read
    #[arg(long, conflicts_with = "whole")]
    pack: bool,
    /// Send the whole input, byte for byte, as one message
    #[arg(long)]
    whole: bool,
    /// UTF-8 text with a message on each line that is not blank [default: standard input]
    file: Option<PathBuf>,
}

pub async fn run(global: &Global, arguments: Arguments) -> anyhow::Result<()> {
    let input = options::input(arguments.file.as_deref()).await?;
    let broker = global.connect().await?;
    let headers = arguments
        .header
        .iter()
        .fold(broker_kit::Table::new(), |table, (name, value)| table.with(name, value));
    let mut feed = Feed::new(&broker, arguments.exchange, arguments.key).headers(headers);
    if let Some(content_type) = arguments.content_type {
        feed = feed.content_type(content_type);
    }
    if arguments.pack {
        feed = feed.packed();
    }

    let mut tally = Tally::new(global, None);
    let report = match arguments.whole {
        true => feed.whole(input, |outcome| tally.add(outcome)).await,
        false => feed.lines(input, |outcome| tally.add(outcome)).await,
    };
    broker.shutdown().await;
    tally.finish(report?, "published")
}

/// Shows progress through an input, and names the lines that fail.
pub struct Tally<'a> {
    global: &'a Global,
    bar: ProgressBar,
    last_line: u64,
    /// Neighbouring lines that failed alike, which are reported together.
    run: Option<FailedLines>,
}

struct FailedLines {
    first: u64,
    last: u64,
    outcome: &'static str,
    error: String,
}

impl<'a> Tally<'a> {
    pub fn new(global: &'a Global, total: Option<u64>) -> Self {
        Self {
            global,
            bar: output::progress(total).with_message("messages"),
            last_line: 0,
            run: None,
        }
    }

    pub fn add(&mut self, Outcome { line, error, .. }: Outcome<'_>) {
        self.bar.inc(1);
        self.last_line = line;
        let Some(cause) = error else { return self.report_run() };
        let error = cause.to_string();
        if let Some(run) = self.run.as_mut().filter(|run| run.error == error) {
            run.last = line;
            return;
        }
        self.report_run();
        let outcome = match cause {
            PublishError::Unroutable { .. } => "unroutable",
            PublishError::Refused(_) => "refused",
            PublishError::NotSent(_) => "not_sent",
            PublishError::Unknown(_) => "unknown",
        };
        self.run = Some(FailedLines { first: line, last: line, outcome, error });
    }

    /// Prints the totals, and fails unless all of the input arrived.
    pub fn finish(mut self, report: FeedReport, verb: &str) -> anyhow::Result<()> {
        self.report_run();
        self.bar.finish_and_clear();
        let (confirmed, failed, last_line) = (report.confirmed, report.failed, self.last_line);
        let json = json!({ "confirmed": confirmed, "failed": failed, "last_line": last_line, "complete": report.is_complete() });
        output::report(self.global, &json, format_args!("{confirmed} {verb}, {failed} failed"))?;
        report.cut_short.map_or(Ok(()), Err).with_context(|| match last_line {
            0 => "nothing was sent".into(),
            line => format!("nothing after line {line} was sent"),
        })?;
        ensure!(
            failed == 0,
            "{failed} of {} messages were not confirmed and routed",
            confirmed + failed
        );
        Ok(())
    }

    fn report_run(&mut self) {
        let Some(FailedLines { first, last, outcome, error }) = self.run.take() else { return };
        let json =
            json!({ "first_line": first, "last_line": last, "outcome": outcome, "error": error });
        let lines =
            if first == last { format!("line {first}") } else { format!("lines {first}-{last}") };
        output::report_failure(self.global, &self.bar, &json, format_args!("{lines}: {error}"));
    }
}
