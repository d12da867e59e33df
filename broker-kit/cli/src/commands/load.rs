//! `broker-kit perf` and `broker-kit soak`

use std::time::Duration;

use anyhow::{Context, ensure};
use broker_kit::admin::{Latency, Load, LoadCounts, LoadReport};
use serde_json::json;

use crate::options::{self, Global, QueueType};
use crate::output;

/// How often a log hears of progress, where no bar is drawn.
const NOTE_INTERVAL: Duration = broker_kit::secs(10);

#[derive(clap::Args)]
pub struct Arguments {
    /// How long to publish; Ctrl-C ends it sooner [default: 10s for perf, 10m for soak]
    #[arg(long, value_parser = options::duration)]
    duration: Option<Duration>,
    /// Messages a second [default: no limit for perf, 1000 for soak]
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// The size of each body
    #[arg(long, value_name = "BYTES", default_value_t = 256)]
    size: usize,
    /// How many messages may be on their way to the handler [default: 1000, or 10000 with --pack]
    #[arg(long, value_name = "N")]
    in_flight: Option<usize>,
    /// Let messages travel in packs
    #[arg(long)]
    pack: bool,
    /// The work queue's type
    #[arg(long, value_name = "TYPE", default_value = "quorum")]
    queue_type: QueueType,
    /// How long confirmed messages get to arrive at the end [default: 1m for perf, 4m for soak]
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    drain_timeout: Option<Duration>,
}

pub async fn perf(global: &Global, arguments: &Arguments) -> anyhow::Result<()> {
    let failed = run(global, arguments.apply_to(Load::perf())).await?.failed;
    ensure!(failed == 0, "{failed} publishes failed, so these figures are not the broker's best");
    Ok(())
}

/// Publishes may fail while a node is down. They said so, and that is no loss.
pub async fn soak(global: &Global, arguments: &Arguments) -> anyhow::Result<()> {
    run(global, arguments.apply_to(Load::soak())).await.map(drop)
}

impl Arguments {
    fn apply_to(&self, load: Load) -> Load {
        let load = load.size(self.size).queue_kind(self.queue_type.into());
        let load = self.duration.into_iter().fold(load, Load::duration);
        let load = self.rate.into_iter().fold(load, Load::rate);
        let load = self.in_flight.into_iter().fold(load, Load::in_flight);
        let load = self.drain_timeout.into_iter().fold(load, Load::drain_timeout);
        if self.pack { load.packed() } else { load }
    }
}

async fn run(global: &Global, load: Load) -> anyhow::Result<LoadCounts> {
    let broker = global.connect().await?;
    let stop = options::interruption()?;
    output::note(format_args!("running on {}", load.queue()));

    let bar = output::progress(None);
    let mut next_note = NOTE_INTERVAL;
    let observe = |elapsed, LoadCounts { confirmed, failed, missing, disconnects, .. }| {
        let rest = format!(
            "confirmed, {missing} yet to arrive, {failed} failed, {disconnects} disconnects"
        );
        if bar.is_hidden() && elapsed >= next_note {
            next_note += NOTE_INTERVAL;
            output::note(format_args!("{elapsed:.0?}: {confirmed} {rest}"));
        }
        bar.set_message(rest);
        bar.set_position(confirmed);
    };
    let tell_events = async {
        let mut events = broker.events();
        while let Some(event) = events.recv().await {
            use broker_kit::Event::{Blocked, Connected, Disconnected, Unblocked};
            if matches!(
                event,
                Connected { .. } | Disconnected { .. } | Blocked { .. } | Unblocked { .. }
            ) {
                bar.suspend(|| output::note(event));
            }
        }
        std::future::pending().await
    };
    let report = tokio::select! {
        report = load.run(&broker, stop, observe) => report,
        never = tell_events => never,
    };
    bar.finish_and_clear();
    broker.shutdown().await;

    let report = report?;
    show(global, &report)?;
    let (passed, counts) = (report.passed(), report.counts);
    report
        .audit_error
        .map_or(Ok(()), Err)
        .context("cannot read the DLQ, so its messages count as lost")?;
    ensure!(counts.confirmed > 0, "the broker confirmed nothing");
    ensure!(
        passed,
        "{} confirmed messages never arrived, and {} arrived wrongly",
        counts.missing,
        counts.wrong
    );
    report
        .cleanup_error
        .map_or(Ok(counts), Err)
        .with_context(|| format!("cannot delete {}*", load.queue()))
}

fn show(global: &Global, report: &LoadReport) -> std::io::Result<()> {
    let LoadCounts {
        confirmed,
        failed,
        handled,
        dead_lettered,
        duplicates,
        missing,
        wrong,
        disconnects,
        ..
    } = report.counts;
    let percentiles = |Latency { p50, p90, p99, p999, max, .. }| [p50, p90, p99, p999, max];
    let micros = |latency| {
        let [p50, p90, p99, p999, max] = percentiles(latency).map(|time| time.as_micros() as u64);
        json!({ "p50": p50, "p90": p90, "p99": p99, "p99.9": p999, "max": max })
    };
    let row = |name: &str, rate: f64, latency| {
        let times = percentiles(latency).map(|time| format!("{time:>10.1?}")).concat();
        format!("{name:10}{rate:>10.0}{times}")
    };
    let verdict = if report.passed() { "pass" } else { "fail" };

    let json = json!({
        "verdict": verdict, "confirmed": confirmed, "failed": failed, "handled": handled,
        "dead_lettered": dead_lettered, "duplicates": duplicates, "lost": missing, "wrong": wrong,
        "disconnects": disconnects,
        "publish_rate": report.publish_rate.round(), "handle_rate": report.handle_rate.round(),
        "confirm_latency_us": micros(report.confirm_latency),
        "delivery_latency_us": micros(report.delivery_latency),
    });
    let text = [
        ["", "msg/s", "p50", "p90", "p99", "p99.9", "max"]
            .map(|title| format!("{title:>10}"))
            .concat(),
        row("confirmed", report.publish_rate, report.confirm_latency),
        row("handled", report.handle_rate, report.delivery_latency),
        format!("\n{confirmed} confirmed, {failed} failed to publish, {disconnects} disconnects"),
        format!("{handled} handled, {dead_lettered} dead-lettered, {duplicates} duplicates"),
        format!("verdict: {verdict} ({missing} lost, {wrong} wrong)"),
    ];
    output::report(global, &json, text.join("\n"))
}
