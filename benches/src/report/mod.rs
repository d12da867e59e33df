//! The results, as a table, JSON and charts.

mod charts;
pub mod table;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::harness::Options;
use crate::scenario::target::Goal;
use crate::scenario::{Client, Scenario, Server, Style, Workload};
use crate::workload::meter::Sample;

/// A scenario, and how each client did in it.
pub struct Row {
    pub scenario: Scenario,
    pub entries: Vec<Entry>,
    /// Clients whose run broke, and why.
    pub failed: Vec<(Client, String)>,
}

pub struct Entry {
    pub client: Client,
    pub style: Style,
    pub figures: Figures,
}

/// Medians. What a scenario does not measure is `None`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub msgs_per_s: f64,
    pub cpu_us_per_msg: Option<f64>,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub peak_rss_mb: Option<f64>,
    #[serde(skip)]
    pub cpu_us_per_s: f64,
    /// The 1 MiB messages that went beside the measured ones.
    #[serde(skip)]
    pub bulk_per_s: Option<f64>,
}

impl Figures {
    pub fn median(samples: &[Sample]) -> Self {
        let median = |figure: fn(&Sample) -> Option<f64>| {
            let mut values: Vec<_> = samples.iter().filter_map(figure).collect();
            values.sort_by(f64::total_cmp);
            let last = values.len().checked_sub(1)?;
            let middle = values[last / 2].midpoint(values[last.div_ceil(2)]);
            Some((middle * 1e3).round() / 1e3)
        };
        Self {
            msgs_per_s: median(|run| Some(run.rate())).unwrap_or_default(),
            cpu_us_per_msg: median(|run| {
                (run.messages > 0).then(|| micros(run.cpu) / run.messages as f64)
            }),
            p50_us: median(|run| run.p50.map(micros)),
            p99_us: median(|run| run.p99.map(micros)),
            peak_rss_mb: median(|run| run.peak_rss_kib.map(|kib| kib as f64 / 1024.0)),
            cpu_us_per_s: median(|run| Some(micros(run.cpu) / run.elapsed.as_secs_f64()))
                .unwrap_or_default(),
            bulk_per_s: median(|run| {
                (run.bulk_messages > 0)
                    .then(|| run.bulk_messages as f64 / run.elapsed.as_secs_f64())
            }),
        }
    }

    /// The figure by which clients compare in this workload, turned so that more is better.
    pub fn merit(&self, workload: Workload) -> f64 {
        match self.p99_us {
            Some(p99) => 1.0 / p99,
            None if workload == Workload::Idle => 1.0 / self.cpu_us_per_s,
            None => self.msgs_per_s,
        }
    }
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

impl Row {
    /// Keeps one entry for each client: that of its best style.
    pub fn keep_if_best(&mut self, entry: Entry) {
        let merit = |entry: &Entry| entry.figures.merit(self.scenario.shape.workload);
        match self.entries.iter_mut().find(|kept| kept.client == entry.client) {
            Some(kept) if merit(&entry) > merit(kept) => *kept = entry,
            Some(_) => {}
            None => self.entries.push(entry),
        }
    }

    pub fn figures(&self, client: Client) -> Option<&Figures> {
        self.entries.iter().find(|entry| entry.client == client).map(|entry| &entry.figures)
    }

    pub fn peers(&self) -> impl Iterator<Item = &Figures> {
        self.entries.iter().filter(|entry| entry.client.is_peer()).map(|entry| &entry.figures)
    }

    pub fn best_peer_rate(&self) -> Option<f64> {
        self.peers().map(|peer| peer.msgs_per_s).reduce(f64::max)
    }

    pub fn lowest_of_peers(&self, figure: impl Fn(&Figures) -> Option<f64>) -> Option<f64> {
        self.peers().filter_map(figure).reduce(f64::min)
    }

    /// Each target, and whether it was met, if this run can tell.
    pub fn verdicts(&self) -> impl Iterator<Item = (Client, Goal, Option<bool>)> {
        self.scenario.targets.iter().map(|&(client, goal)| {
            (client, goal, self.figures(client).and_then(|own| goal.is_met(own, self)))
        })
    }
}

pub fn write_files(rows: &[Row], options: &Options) -> Result<()> {
    let write = |path: &Path, text: String| {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &options.json {
        write(path, json(rows)?)?;
    }
    if let Some(path) = &options.markdown {
        write(path, table::markdown(rows))?;
    }
    if let Some(directory) = &options.charts {
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        for (name, chart) in
            [("throughput.svg", charts::throughput(rows)), ("latency.svg", charts::latency(rows))]
        {
            chart.map(|svg| write(&directory.join(name), svg)).transpose()?;
        }
    }
    Ok(())
}

fn json(rows: &[Row]) -> Result<String> {
    #[derive(Serialize)]
    struct Record<'a> {
        scenario: &'a str,
        server: Server,
        client: Client,
        #[serde(flatten)]
        figures: Figures,
    }

    let mut records = Vec::new();
    for Row { scenario, entries, .. } in rows {
        records.extend(entries.iter().map(|&Entry { client, figures, .. }| Record {
            scenario: &scenario.name,
            server: scenario.server,
            client,
            figures,
        }));
    }
    Ok(serde_json::to_string_pretty(&records)? + "\n")
}
