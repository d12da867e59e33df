//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use crate::scenario::{Client, Group, Pipeline, Runtime, Scenario, Server, Style, catalog};

#[derive(Args)]
pub struct Options {
    /// One short run of each client: about a minute, where the default takes about six
    #[arg(long)]
    pub quick: bool,
    /// Write the medians as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the table as Markdown
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Draw throughput.svg and latency.svg, which takes three more loads of paced-end-to-end
    #[arg(long, value_name = "DIR")]
    pub charts: Option<PathBuf>,
    /// Run the shapes that nobody tuned for, instead of the main scenarios
    #[arg(long)]
    pub untuned: bool,
    /// Run the kit's optional parts beside the plain kit, instead of the main scenarios. This starts Redis and PostgreSQL
    #[arg(long, conflicts_with = "untuned")]
    pub parts: bool,
    /// Name the chosen scenarios, and run nothing
    #[arg(long)]
    pub list: bool,
    /// Only these scenarios. A name's first words, such as `publish`, match all that begin so
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub scenario: Vec<String>,
    /// Only this server
    #[arg(long)]
    pub server: Option<Server>,
    /// Only these clients
    #[arg(long, value_delimiter = ',')]
    pub client: Vec<Client>,
    /// Runs of each client [default: 5]
    #[arg(long, value_name = "N")]
    pub runs: Option<NonZeroUsize>,
    /// The length that each run aims at
    #[arg(long, value_parser = seconds)]
    pub seconds: Option<Duration>,
    /// Try every runtime and way to pipeline, show each, and keep each client's best
    #[arg(long)]
    pub all_styles: bool,
    /// Use this runtime, not each client's best
    #[arg(long)]
    pub runtime: Option<Runtime>,
    /// Pipeline this way, not in each client's best
    #[arg(long)]
    pub pipeline: Option<Pipeline>,
    /// Run the measured client process under a command, such as "perf record -g --"
    #[arg(long, value_name = "COMMAND", value_parser = command)]
    pub under: Option<Wrapper>,
}

#[derive(Clone)]
pub struct Wrapper(pub Vec<String>);

impl Options {
    pub fn runs(&self) -> usize {
        self.runs.map_or(if self.quick || self.under.is_some() { 1 } else { 5 }, NonZeroUsize::get)
    }

    pub fn run_time(&self, server: Server) -> Duration {
        self.seconds.unwrap_or(Duration::from_millis(match (server, self.quick) {
            (Server::Wire, true) => 150,
            (Server::Wire, false) => 300,
            (Server::Rabbitmq, true) => 300,
            (Server::Rabbitmq, false) => 600,
        }))
    }

    /// The chosen scenarios, with the chosen clients, in the table's order.
    pub fn scenarios(&self) -> Result<Vec<Scenario>> {
        let all = catalog::all();
        let matches = |wanted: &str, name: &str| {
            let exact = all.iter().any(|scenario| scenario.name == wanted);
            name == wanted || !exact && name.starts_with(&format!("{wanted}-"))
        };
        for wanted in &self.scenario {
            let known = all.iter().any(|scenario| matches(wanted, &scenario.name));
            ensure!(
                known,
                "there is no scenario {wanted:?}: see --list, alone or with --untuned or --parts"
            );
        }
        let is_wanted = |scenario: &&Scenario| match scenario.group {
            _ if self.server.is_some_and(|server| server != scenario.server) => false,
            _ if !self.scenario.is_empty() => {
                self.scenario.iter().any(|wanted| matches(wanted, &scenario.name))
            }
            Group::Untuned => self.untuned,
            Group::Parts => self.parts,
            _ if self.untuned || self.parts => false,
            Group::Main => true,
            Group::Sweep => self.charts.is_some(),
        };
        let mut chosen: Vec<_> = all.iter().filter(is_wanted).cloned().collect();
        chosen.retain_mut(|scenario| {
            scenario
                .clients
                .retain(|client| self.client.is_empty() || self.client.contains(client));
            !scenario.clients.is_empty()
        });
        ensure!(!chosen.is_empty(), "no scenario has that server and those clients: see --list");
        chosen.sort_by_key(|scenario| {
            (scenario.group == Group::Untuned, scenario.shape.packed, scenario.server)
        });
        Ok(chosen)
    }

    /// A wish that the client cannot follow in this scenario is ignored. The table shows what ran.
    pub fn styles(&self, client: Client, scenario: &Scenario) -> Vec<Style> {
        let best = Style::best(client, scenario);
        let open = |best| (!self.all_styles).then_some(best);
        let runtime = self.runtime.or(open(best).map(|best| best.runtime));
        let pipeline = self.pipeline.or(open(best).map(|best| best.pipeline));
        let mut styles = Style::candidates(client, &scenario.shape);
        styles.retain(|style| {
            runtime.is_none_or(|it| it == style.runtime)
                && pipeline.is_none_or(|it| it == style.pipeline)
        });
        if styles.is_empty() { vec![best] } else { styles }
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.001..=600.0).contains(&seconds), "a run lasts from 0.001 to 600 seconds");
    Ok(Duration::from_secs_f64(seconds))
}

fn command(text: &str) -> Result<Wrapper> {
    let words = shlex::split(text).unwrap_or_default();
    ensure!(!words.is_empty(), "the command is empty, or lacks a closing quote");
    Ok(Wrapper(words))
}
