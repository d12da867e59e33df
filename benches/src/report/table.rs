//! The table, for a terminal and as Markdown.

use std::fmt::Write;

use super::{Entry, Row};
use crate::scenario::{Client, Group, Scenario, Workload};

const LEGEND: &str = "Ratios compare messages a second or, where latency is measured, p99. \
Over 1 is better. The peer is the better of lapin and amqprs in the same run.";

/// Each column's title and its width in a terminal. Columns 2 to 8 hold numbers.
const COLUMNS: [(&str, usize); 11] = [
    ("scenario", 35),
    ("client", 12),
    ("msg/s", 8),
    ("CPU µs/msg", 10),
    ("p50 µs", 8),
    ("p99 µs", 8),
    ("RSS MiB", 7),
    ("vs peer", 7),
    ("vs raw", 6),
    ("style", 18),
    ("target, notes", 0),
];

type Cells = [String; COLUMNS.len()];

fn holds_numbers(column: usize) -> bool {
    (2..=8).contains(&column)
}

/// One scenario's lines, under a heading if it opens a section.
pub fn text(row: &Row, previous: Option<&Row>) -> String {
    let line = |cells: Cells| {
        let padded = cells.iter().zip(COLUMNS).enumerate().map(|(column, (cell, (_, width)))| {
            if holds_numbers(column) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    let mut text = String::new();
    if previous.is_none() {
        text += &format!("{LEGEND}\n");
    }
    if previous.is_none_or(|previous| section(previous) != section(row)) {
        text +=
            &format!("\n{}\n{}", section(row), line(COLUMNS.map(|(title, _)| title.to_owned())));
    }
    text.extend(lines(row).map(line));
    for (client, error) in &row.failed {
        text += &format!("{}: {client} FAILED: {error}\n", label(&row.scenario));
    }
    text
}

pub fn markdown(rows: &[Row]) -> String {
    let line = |cells: Cells| format!("| {} |\n", cells.join(" | "));
    let mut text = format!("{LEGEND}\n");
    for rows in rows.chunk_by(|one, next| section(one) == section(next)) {
        text += &format!("\n### {}\n\n", section(&rows[0]));
        text += &line(COLUMNS.map(|(title, _)| title.to_owned()));
        text += &line(std::array::from_fn(|column| {
            if holds_numbers(column) { "--:" } else { "---" }.into()
        }));
        text.extend(rows.iter().flat_map(lines).map(line));
    }
    text
}

/// The count of targets met, and a line for each one missed.
pub fn summary(rows: &[Row]) -> String {
    let (mut met, mut missed, mut unmeasured, mut details) = (0, 0, 0, String::new());
    for row in rows {
        for (client, goal, verdict) in row.verdicts() {
            match verdict {
                Some(true) => met += 1,
                None => unmeasured += 1,
                Some(false) => {
                    missed += 1;
                    let _ =
                        write!(details, "\n  missed: {}, {client}: {goal}", label(&row.scenario));
                }
            }
        }
    }
    format!("Targets: {met} met, {missed} missed, {unmeasured} not measured{details}")
}

/// How one of the styles that were tried did.
pub fn trial(scenario: &Scenario, Entry { client, style, figures }: &Entry) -> String {
    let p99 = figures.p99_us.map(|p99| format!(", p99 {} µs", number(p99))).unwrap_or_default();
    format!("  tried {} {client} {style}: {}/s{p99}", label(scenario), rate(figures.msgs_per_s))
}

fn section(row: &Row) -> &'static str {
    let packs =
        row.scenario.shape.packed || matches!(row.scenario.shape.workload, Workload::EndToEnd(_));
    match (row.scenario.group, packs) {
        (Group::Main | Group::Sweep, false) => "One message for each item",
        (Group::Main | Group::Sweep, true) => {
            "Packs: the kit packs items, and the other clients send one message each"
        }
        (Group::Untuned, false) => "Untuned shapes",
        (Group::Untuned, true) => {
            "Untuned shapes with packs: the other clients send one message each"
        }
        (Group::Parts, _) => "Optional parts",
    }
}

pub(super) fn label(scenario: &Scenario) -> String {
    format!("{} ({})", scenario.name, scenario.server)
}

fn lines(row: &Row) -> impl Iterator<Item = Cells> {
    let workload = row.scenario.shape.workload;
    let idle = workload == Workload::Idle;
    let peer = row.peers().map(|peer| peer.merit(workload)).reduce(f64::max);
    let raw = row.figures(Client::Raw).map(|raw| raw.merit(workload));
    row.entries.iter().enumerate().map(move |(index, Entry { client, style, figures })| {
        let known = |figure: Option<f64>| figure.map(number).unwrap_or_default();
        let against = |other: Option<f64>| match other {
            Some(other) if !idle => format!("{:.2}x", figures.merit(workload) / other),
            _ => String::new(),
        };
        let verdicts = row.verdicts().filter(|(of, ..)| of == client).map(|(_, goal, verdict)| {
            format!(
                "{goal}: {}",
                verdict.map_or("not measured", |met| if met { "met" } else { "MISSED" })
            )
        });
        let first = &row.entries[0];
        let beside = (peer.is_none() && raw.is_none() && index > 0 && !idle).then(|| {
            format!("{:.2}x {}", figures.msgs_per_s / first.figures.msgs_per_s, first.client)
        });
        let bulk = figures.bulk_per_s.map(|bulk| format!("beside {bulk:.0} MiB/s"));
        [
            if index == 0 { label(&row.scenario) } else { String::new() },
            client.to_string(),
            if idle { String::new() } else { rate(figures.msgs_per_s) },
            if idle {
                format!("{:.0} µs/s", figures.cpu_us_per_s)
            } else {
                known(figures.cpu_us_per_msg)
            },
            known(figures.p50_us),
            known(figures.p99_us),
            known(figures.peak_rss_mb),
            against(peer),
            against(raw),
            if client.is_async() { style.to_string() } else { String::new() },
            beside.into_iter().chain(verdicts).chain(bulk).collect::<Vec<_>>().join("; "),
        ]
    })
}

pub(super) fn rate(per_second: f64) -> String {
    match per_second {
        1e6.. => format!("{} M", number(per_second / 1e6)),
        1e3.. => format!("{} k", number(per_second / 1e3)),
        _ => number(per_second),
    }
}

fn number(value: f64) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}
