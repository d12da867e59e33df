//! `broker-kit topology`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use broker_kit::definitions::{Definitions, Export, Outcome, Rule, Scope, Severity, Step};
use broker_kit::{Exchange, Queue};
use clap::builder::PossibleValuesParser;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::options::{self, Global, Ladder};
use crate::output::{self, Safe};

/// Far over the export of a very large cluster.
const MAX_FILE_MIB: u64 = 256;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find what can lose messages; needs no broker
    Check(Check),
    /// Declare the file's exchanges, queues and bindings; safe to repeat
    Apply(Apply),
    /// Print the definitions of a work queue, its delay queues and its DLQ; needs no broker
    Export(ExportArguments),
}

impl Command {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Check(check) => check.run(global).await,
            Self::Apply(apply) => apply.run(global).await,
            Self::Export(export) => export.run(global),
        }
    }
}

#[derive(clap::Args)]
pub struct Check {
    /// A definitions.json, or - for standard input
    file: PathBuf,
    /// Leave out a rule whose risk is accepted; may be repeated
    #[arg(long, value_name = "RULE", value_parser = PossibleValuesParser::new(Rule::ALL.iter().map(|rule| rule.as_str())))]
    allow: Vec<String>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

impl Check {
    async fn run(self, global: &Global) -> anyhow::Result<()> {
        let mut findings = read(&self.file).await?.check();
        findings.retain(|finding| !self.allow.iter().any(|rule| rule == finding.rule.as_str()));
        for finding in &findings {
            let json = json!({
                "severity": finding.severity.as_str(),
                "rule": finding.rule.as_str(),
                "kind": finding.subject.kind,
                "name": finding.subject.name,
                "vhost": finding.subject.vhost,
                "problem": finding.problem,
                "fix": finding.fix,
            });
            output::report(
                global,
                &json,
                format_args!("{}\n  fix: {}", Safe(finding), finding.fix),
            )?;
        }
        let errors = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
        let warnings = findings.len() - errors;
        let json = json!({ "errors": errors, "warnings": warnings });
        output::report(global, &json, format_args!("errors: {errors}, warnings: {warnings}"))?;
        ensure!(errors == 0, "this topology can lose messages; --allow RULE accepts a risk");
        ensure!(!self.strict || warnings == 0, "there are warnings, and --strict allows none");
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Apply {
    /// A definitions.json, or - for standard input
    file: PathBuf,
    /// Apply every virtual host of the file, and not only the URL's
    #[arg(long)]
    all_vhosts: bool,
}

impl Apply {
    async fn run(self, global: &Global) -> anyhow::Result<()> {
        const OTHER_VHOSTS: &str = "name it in the URL, or pass --all-vhosts";
        let definitions = read(&self.file).await?;
        let broker = global.connect().await?;
        let scope = if self.all_vhosts { Scope::AllVirtualHosts } else { Scope::Connected };
        let bar = output::progress(None);
        let applied = definitions.apply(&broker, scope, |_| bar.inc(1)).await;
        drop(bar);
        broker.shutdown().await;
        let report = applied.map_err(|error| anyhow::anyhow!("{error}; {OTHER_VHOSTS}"))?;

        report.steps.iter().try_for_each(|step| show(global, step))?;
        let failed = report.failures().count();
        let applied = report.steps.len() - failed;
        let mut text = format!("in place: {applied}, failed: {failed}");
        let mut not_set = serde_json::Map::new();
        for part in &report.unsettable {
            text += &format!("\nAMQP cannot set {}: {}", part.section, Safe(part.names.join(", ")));
            not_set.insert(part.section.replace(' ', "_"), part.names.clone().into());
        }
        if !not_set.is_empty() {
            text += "\n`rabbitmqctl import_definitions` sets those";
        }
        for vhost in &report.other_vhosts {
            text += &format!("\nleft out: the virtual host {vhost:?}; {OTHER_VHOSTS}");
        }
        let json = json!({
            "applied": applied,
            "failed": failed,
            "not_set": not_set,
            "other_vhosts": report.other_vhosts,
        });
        output::report(global, &json, text)?;

        let mut outcomes = report.steps.iter().map(|step| &step.outcome);
        let advice = match outcomes.any(|outcome| matches!(outcome, Outcome::Conflict { .. })) {
            true => "RabbitMQ cannot change an argument: match it in the file, or use a new name",
            false => "correct what the broker names, and apply it again",
        };
        ensure!(failed == 0, "part of the file was not applied; {advice}");
        Ok(())
    }
}

fn show(global: &Global, Step { subject, outcome, .. }: &Step) -> io::Result<()> {
    let (word, argument, cause) = match outcome {
        Outcome::Created => ("created", None, None),
        Outcome::Unchanged => ("unchanged", None, None),
        Outcome::Bound => ("bound", None, None),
        Outcome::Conflict { argument, cause } => ("conflict", Some(argument), Some(cause)),
        Outcome::Failed(cause) => ("failed", None, Some(cause)),
        _ => ("skipped", None, None),
    };
    let cause = cause.map(ToString::to_string);
    let mut text = format!("{word:9} {subject}");
    text.extend(argument.map(|argument| format!(" differs in {argument}")));
    text.extend(cause.as_ref().map(|cause| format!(": {cause}")));
    let json = json!({
        "outcome": word,
        "kind": subject.kind,
        "name": subject.name,
        "vhost": subject.vhost,
        "argument": argument,
        "cause": cause,
    });
    output::report(global, &json, Safe(text))
}

#[derive(clap::Args)]
pub struct ExportArguments {
    /// The work queue's name
    queue: String,
    /// The worker's delays, or `none` [default: 5s,30s,2m,10m]
    #[arg(long, value_name = "DELAYS")]
    retry: Option<Ladder>,
    /// Add a topic exchange, and route messages from it to the queue; may be repeated
    #[arg(long, value_name = "EXCHANGE:KEY", value_parser = super::work::binding)]
    bind: Vec<(String, String)>,
    /// Refuse publishes while this many messages wait; the worker must set the same
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,
    /// The virtual host to import into [default: the URL's]
    #[arg(long, value_name = "NAME")]
    vhost: Option<String>,
}

impl ExportArguments {
    fn run(self, global: &Global) -> anyhow::Result<()> {
        let queue = self.max_length.into_iter().fold(Queue::quorum(self.queue), Queue::max_length);
        let vhost = self.vhost.map_or_else(|| global.virtual_host(), Ok)?;
        let mut export = Export::new(queue).vhost(vhost);
        if let Some(Ladder(delays)) = self.retry {
            export = export.retry(delays);
        }
        for (exchange, key) in self.bind {
            export = export.bind(Exchange::topic(exchange), key);
        }
        Ok(writeln!(io::stdout(), "{}", export.to_json()?)?)
    }
}

async fn read(path: &Path) -> anyhow::Result<Definitions> {
    let (mut bytes, limit) = (Vec::new(), MAX_FILE_MIB << 20);
    let unreadable = || format!("cannot read {path:?}");
    let mut input = options::input(Some(path)).await?.take(limit);
    input.read_to_end(&mut bytes).await.with_context(unreadable)?;
    ensure!(input.limit() > 0, "{path:?} is over {MAX_FILE_MIB} MiB");
    Definitions::parse(&bytes).with_context(unreadable)
}
