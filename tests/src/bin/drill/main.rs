//! Failure drills: a service under load, a fault, and a ledger that says what became of each
//! message. `docs/drills.md` describes the method.

mod drills;
mod heap;
mod ledger;
mod observer;
mod process;
mod record;
mod report;
mod run;
mod service;
mod stage;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use self::drills::{DRILLS, Drill, InQuickSet};
use self::process::Books;
use self::record::now;
use self::run::{Length, Load, Run};
use self::stage::Stage;

/// Runs the failure drills against RabbitMQ servers of their own, and fails on any breach.
#[derive(Parser)]
#[command(name = "drill", args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Options {
    /// Each kind of fault once and briefly, and a few of them again with packs
    #[arg(long)]
    quick: bool,
    /// Publish with `Packing::ordered()`
    #[arg(long)]
    pack: bool,
    /// Fixes the offsets at which the proxy strikes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Show each drill's log, and not only after a breach
    #[arg(long)]
    verbose: bool,
    /// Only these drills
    #[arg(value_name = "NAME", value_parser = PossibleValuesParser::new(DRILLS.iter().map(|drill| drill.name)))]
    names: Vec<String>,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(clap::Subcommand)]
enum Role {
    #[command(hide = true)]
    Service(service::Settings),
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(Role::Service(settings)) = options.role {
        return service::run(settings);
    }

    let (began, plan) = (now(), options.plan());
    let mut stage = Stage::default();
    let mut breaches = 0;
    println!("{}", report::HEADER);
    for &(drill, load) in &plan {
        if !perform(drill, load, &options, &mut stage)? {
            breaches += 1;
            // The drill may have left its brokers stopped, frozen or under an alarm.
            stage = Stage::default();
        }
    }
    println!("\n{} drills in {:.0?}, {breaches} with a breach", plan.len(), now() - began);
    Ok(if breaches == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Options {
    fn plan(&self) -> Vec<(&'static Drill, Load)> {
        let load = if self.pack { Load::Packed } else { Load::Plain };
        let loads = |drill: &Drill| match (self.names.is_empty(), drill.quick) {
            (false, _) if !self.names.iter().any(|name| name == drill.name) => vec![],
            (true, InQuickSet::No) if self.quick => vec![],
            (true, InQuickSet::AlsoPacked) if self.quick && !self.pack => vec![load, Load::Packed],
            _ => vec![load],
        };
        let runs = |drill| loads(drill).into_iter().map(move |load| (drill, load));
        DRILLS.iter().flat_map(runs).collect()
    }
}

/// Runs one drill, prints its row, and says whether it passed.
fn perform(drill: &Drill, load: Load, options: &Options, stage: &mut Stage) -> Result<bool> {
    let length = if options.quick { Length::Quick } else { Length::Full };
    let books = Arc::new(Books::default());
    let mut run = Run::new(stage.site(drill.brokers)?, length, load, options.seed, books.clone());
    let began = now();
    // The launcher's operations panic when a broker does not do as it is told.
    let ended = catch_unwind(AssertUnwindSafe(|| (drill.run)(&mut run).map(|()| run.clean_up())));
    if let Err(error) = ended.unwrap_or_else(|_| Err(anyhow!("the drill could not go on"))) {
        run.report.breaches.push(format!("{error:#}"));
    }
    books.say("the drill is over");
    run.report.judge_resumes();

    let passed = run.report.breaches.is_empty();
    if options.verbose || !passed {
        for (at, line) in books.log().iter() {
            eprintln!("{:8.3} {line}", at.saturating_sub(began).as_secs_f64());
        }
    }
    let suffix = if load == Load::Packed { ", packed" } else { "" };
    println!("{}", run.report.row(&format!("{}{suffix}", drill.name)));
    Ok(passed)
}
