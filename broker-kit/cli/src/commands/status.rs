//! `broker-kit status`

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, ensure};
use broker_kit::admin::{QueueRole, QueueStatus};
use serde_json::json;

use crate::options::{self, Global, Ladder, Target};
use crate::output::{self, Safe};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// The worker's delays, which name its delay queues, or `none` [default: 5s,30s,2m,10m]
    #[arg(long, value_name = "DELAYS")]
    retry: Option<Ladder>,
    /// Keep showing it, until interrupted
    #[arg(long)]
    watch: bool,
    /// How often --watch looks
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = options::duration, requires = "watch")]
    interval: Duration,
}

pub async fn run(global: &Global, arguments: Arguments) -> anyhow::Result<()> {
    ensure!(!arguments.interval.is_zero(), "--interval must be more than zero");
    let broker = global.connect().await?;
    let mut admin = arguments.target.admin(&broker)?;
    if let Some(Ladder(delays)) = &arguments.retry {
        admin = admin.retry(delays.iter().copied())?;
    }
    let queues = admin.status().await?;
    show(global, &queues)?;

    if arguments.watch {
        let watch = async {
            loop {
                tokio::time::sleep(arguments.interval).await;
                match admin.status().await {
                    Ok(queues) => clear(global).and_then(|()| show(global, &queues))?,
                    // Restarts are what one watches.
                    Err(error) => output::note(error),
                }
            }
        };
        let watched: io::Result<()> = tokio::select! {
            () = options::interruption()? => Ok(()),
            failed = watch => failed,
        };
        broker.shutdown().await;
        return watched.context("cannot print");
    }

    broker.shutdown().await;
    if let Some(missing) = queues.iter().find(|queue| queue.counts.is_none()) {
        let is_guess = missing.role == QueueRole::Delay && arguments.retry.is_none();
        let advice = "name the worker's delays with --retry, and its layout with --layout";
        ensure!(is_guess, "there is no queue {:?}; {advice}", missing.name);
        output::note(format_args!("hint: {advice}"));
    }
    Ok(())
}

fn clear(global: &Global) -> io::Result<()> {
    match (global.json, io::stdout().is_terminal()) {
        (true, _) => Ok(()),
        (false, true) => write!(io::stdout(), "\x1b[H\x1b[J"),
        (false, false) => writeln!(io::stdout()),
    }
}

fn show(global: &Global, queues: &[QueueStatus]) -> io::Result<()> {
    let width =
        queues.iter().map(|queue| queue.name.chars().count()).fold("QUEUE".len(), usize::max);
    let mut text = format!("{:width$}  {:>10}  CONSUMERS", "QUEUE", "READY");
    let mut json = Vec::new();
    for QueueStatus { name, role, counts, .. } in queues {
        let (ready, consumers) =
            counts.as_ref().map(|counts| (counts.messages, counts.consumers)).unzip();
        text += &match ready.zip(consumers) {
            Some((ready, consumers)) => {
                format!("\n{:width$}  {ready:>10}  {consumers:>9}", Safe(name))
            }
            None => format!("\n{:width$}  {:>10}", Safe(name), "missing"),
        };
        let role = role.as_str();
        json.push(json!({ "name": name, "role": role, "ready": ready, "consumers": consumers }));
    }
    output::report(global, &json!({ "queues": json }), text)
}
