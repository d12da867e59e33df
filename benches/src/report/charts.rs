//! Two charts, as SVG.

use super::table::{label, rate};
use super::{Entry, Row};
use crate::scenario::{Client, Workload};

const WIDTH: f64 = 860.0;
const CLIENTS: [Client; 5] =
    [Client::Raw, Client::Engine, Client::Kit, Client::Lapin, Client::Amqprs];

/// Colours that colour-blind readers can tell apart.
fn colour(client: Client) -> &'static str {
    match client {
        Client::Raw => "#999999",
        Client::Engine => "#56b4e9",
        Client::Blocking => "#009e73",
        Client::Lapin => "#e69f00",
        Client::Amqprs => "#d55e00",
        _ => "#0072b2",
    }
}

/// A group of bars for each scenario. Each has a linear scale of its own, from zero.
pub fn throughput(rows: &[Row]) -> Option<String> {
    const BAR: f64 = 13.0;
    const CELL_HEIGHT: f64 = 118.0;
    let shown =
        |row: &&Row| row.scenario.shape.workload.measures_throughput() && !row.entries.is_empty();
    let rows: Vec<_> = rows.iter().filter(shown).collect();
    rows.first()?;

    let height = 64.0 + CELL_HEIGHT * rows.len().div_ceil(2) as f64;
    let mut svg =
        Svg::new(height, "Messages a second", "Longer is better. Each scenario has its own scale.");
    for (index, row) in rows.into_iter().enumerate() {
        let left = 20.0 + WIDTH / 2.0 * (index % 2) as f64;
        let top = 76.0 + CELL_HEIGHT * (index / 2) as f64;
        let note = if row.scenario.shape.packed { ", only the kit packs" } else { "" };
        svg.text((left, top), BOLD, &format!("{}{note}", label(&row.scenario)));
        let fastest = row.entries.iter().map(|entry| entry.figures.msgs_per_s).fold(0.0, f64::max);
        for (line, Entry { client, figures, .. }) in row.entries.iter().enumerate() {
            let (x, y) = (left + 54.0, top + 7.0 + (BAR + 2.0) * line as f64);
            let length = 280.0 * figures.msgs_per_s / fastest;
            svg.text((x - 6.0, y + 10.5), END, &client.to_string());
            svg.rectangle((x, y), (length, BAR), colour(*client));
            svg.text((x + length + 5.0, y + 10.5), "", &rate(figures.msgs_per_s));
        }
    }
    Some(svg.finish())
}

/// p99 from publish to handler against the offered rate, on logarithmic scales.
pub fn latency(rows: &[Row]) -> Option<String> {
    let series = CLIENTS.map(|client| {
        let paced =
            rows.iter().filter(|row| matches!(row.scenario.shape.workload, Workload::EndToEnd(_)));
        let mut points: Vec<_> = paced
            .filter_map(|row| {
                Some((row.scenario.shape.workload.rate()? as f64, row.figures(client)?.p99_us?))
            })
            .collect();
        points.sort_by(|one, other| one.0.total_cmp(&other.0));
        (client, points)
    });
    let points = || series.iter().flat_map(|(_, points)| points);
    let (left, right, top, bottom) = (80.0, WIDTH - 130.0, 66.0, 400.0);
    let (least, most) = range(points().map(|point| point.0))?;
    let x = log_scale((least / 1.2, most * 1.2), (left, right));
    let (least, most) = range(points().map(|point| point.1))?;
    let decades = least.log10().floor() as i32..=most.log10().floor() as i32 + 1;
    let y = log_scale((10f64.powi(*decades.start()), 10f64.powi(*decades.end())), (bottom, top));

    let subtitle =
        "p99 from the scheduled publish to the handler, through a quorum queue. Lower is better.";
    let mut svg = Svg::new(456.0, "Latency against load", subtitle);
    for decade in decades {
        let micros = 10f64.powi(decade);
        svg.rectangle((left, y(micros)), (right - left, 1.0), GRID);
        svg.text((left - 8.0, y(micros) + 4.0), END, &format!("{} ms", micros / 1e3));
    }
    let mut loads: Vec<_> = points().map(|point| point.0).collect();
    loads.sort_by(f64::total_cmp);
    loads.dedup();
    for load in loads {
        svg.rectangle((x(load), top), (1.0, bottom - top), GRID);
        svg.text((x(load), bottom + 18.0), MIDDLE, &rate(load));
    }
    svg.text((left.midpoint(right), bottom + 42.0), MIDDLE, "messages offered a second");

    for (line, (client, points)) in
        series.iter().filter(|(_, points)| !points.is_empty()).enumerate()
    {
        let points: Vec<_> = points.iter().map(|&(load, p99)| (x(load), y(p99))).collect();
        svg.curve(&points, colour(*client));
        let at = top + 20.0 * line as f64;
        svg.rectangle((right + 16.0, at), (12.0, 12.0), colour(*client));
        let note = if *client == Client::Kit { ", packing" } else { "" };
        svg.text((right + 34.0, at + 10.0), "", &format!("{client}{note}"));
    }
    Some(svg.finish())
}

fn range(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values.map(|value| (value, value)).reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)))
}

fn log_scale((low, high): (f64, f64), (from, to): (f64, f64)) -> impl Fn(f64) -> f64 {
    move |value| from + (to - from) * (value / low).ln() / (high / low).ln()
}

const BOLD: &str = r#" font-weight="bold""#;
const END: &str = r#" text-anchor="end""#;
const MIDDLE: &str = r#" text-anchor="middle""#;
const GRID: &str = "#e3e3e3";

/// A drawing. All its text is the harness's own, and none of it needs escaping.
struct Svg(Vec<String>);

impl Svg {
    fn new(height: f64, title: &str, subtitle: &str) -> Self {
        let mut svg = Self(vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
            ),
            format!("<title>{title}</title>"),
        ]);
        svg.rectangle((0.0, 0.0), (WIDTH, height), "white");
        svg.text((20.0, 28.0), &format!(r#"{BOLD} font-size="16""#), title);
        svg.text((20.0, 46.0), "", subtitle);
        svg
    }

    fn text(&mut self, (x, y): (f64, f64), attributes: &str, text: &str) {
        self.0.push(format!(r#"<text x="{x:.1}" y="{y:.1}"{attributes}>{text}</text>"#));
    }

    fn rectangle(&mut self, (x, y): (f64, f64), (width, height): (f64, f64), fill: &str) {
        self.0.push(format!(
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{fill}"/>"#
        ));
    }

    fn curve(&mut self, points: &[(f64, f64)], colour: &str) {
        let path: String = points.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        self.0.push(format!(
            r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
        let dots = points
            .iter()
            .map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#));
        self.0.extend(dots);
    }

    fn finish(self) -> String {
        self.0.join("\n") + "\n</svg>\n"
    }
}
