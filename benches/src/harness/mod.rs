//! Sizes the runs, interleaves them, and takes the medians.

mod options;
mod process;
mod rabbitmq;
mod stage;

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

pub use self::options::Options;
use self::stage::{Run, Stage};
use crate::report::{self, Entry, Figures, Row, table};
use crate::scenario::{
    ACK_BATCH, Acks, Client, Load, Scenario, Server, Shape, Style, Workload, catalog,
};
use crate::workload::meter::Sample;

/// A missed target is a result. Only a run that breaks is an error.
#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    let scenarios = options.scenarios()?;
    if options.list {
        for Scenario { name, server, clients, .. } in &scenarios {
            let clients: Vec<_> = clients.iter().map(Client::to_string).collect();
            println!("{name:26} {server:9} {}", clients.join(" "));
        }
        return Ok(());
    }
    // Better to hear of a mistyped path now than after the runs.
    for path in options.json.iter().chain(&options.markdown) {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))?;
    }

    let patience = Duration::from_secs(30) + 20 * options.run_time(Server::Rabbitmq);
    let mut suite =
        Suite { options, stage: Stage::new(patience)?, peer_ceiling: None, rows: Vec::new() };
    let outcome = tokio::select! {
        outcome = suite.run(scenarios) => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    println!("\n{}", table::summary(&suite.rows));
    report::write_files(&suite.rows, options)?;
    outcome.and(suite.stage.clean().await)?;

    let failures: usize = suite.rows.iter().map(|row| row.failed.len()).sum();
    ensure!(failures == 0, "{failures} clients failed");
    Ok(())
}

struct Suite<'a> {
    options: &'a Options,
    stage: Stage,
    peer_ceiling: Option<f64>,
    rows: Vec<Row>,
}

/// One client in one style, and its runs so far.
struct Contender {
    client: Client,
    style: Style,
    count: Option<u64>,
    samples: Result<Vec<Sample>>,
}

impl Suite<'_> {
    async fn run(&mut self, scenarios: Vec<Scenario>) -> Result<()> {
        for mut scenario in scenarios {
            self.stage.prepare(scenario.server).await?;
            if let Load::PercentOfPeerCeiling(percent) = scenario.shape.workload.load() {
                let rate = self.peer_ceiling().await? * percent as f64 / 100.0;
                scenario.shape.workload = Workload::EndToEnd(Load::PerSecond(rate.ceil() as u64));
            }
            let row = self.measure(scenario).await;
            self.add(row);
        }
        Ok(())
    }

    fn add(&mut self, row: Row) {
        print!("{}", table::text(&row, self.rows.last()));
        self.rows.push(row);
    }

    async fn peer_ceiling(&mut self) -> Result<f64> {
        if self.peer_ceiling.is_none() {
            let row = self.measure(catalog::peer_ceiling()).await;
            self.peer_ceiling = row.best_peer_rate();
            self.add(row);
        }
        self.peer_ceiling.context("neither peer ran end to end")
    }

    async fn measure(&mut self, scenario: Scenario) -> Row {
        let mut contenders = Vec::new();
        for &client in &scenario.clients {
            let contender =
                |style| Contender { client, style, count: None, samples: Ok(Vec::new()) };
            contenders.extend(self.options.styles(client, &scenario).into_iter().map(contender));
        }
        let runs = if scenario.shape.workload == Workload::Idle { 1 } else { self.options.runs() };
        let mut broker_count = None;
        let mut order: Vec<_> = (0..contenders.len()).collect();
        for _ in 0..runs {
            // In a fixed order, the broker's periodic work on its log would keep hitting one client.
            fastrand::shuffle(&mut order);
            for &index in &order {
                let contender = &mut contenders[index];
                if contender.samples.is_err() {
                    continue;
                }
                let sample = self.run_once(&scenario, contender, &mut broker_count).await;
                match (sample, &mut contender.samples) {
                    (Ok(sample), Ok(samples)) => samples.push(sample),
                    (Err(error), samples) => *samples = Err(error),
                    (Ok(_), Err(_)) => {}
                }
            }
        }

        let mut row = Row { scenario, entries: Vec::new(), failed: Vec::new() };
        for Contender { client, style, samples, .. } in contenders {
            match samples {
                Ok(samples) => {
                    let entry = Entry { client, style, figures: Figures::median(&samples) };
                    if self.options.all_styles {
                        eprintln!("{}", table::trial(&row.scenario, &entry));
                    }
                    row.keep_if_best(entry);
                }
                Err(error) => row.failed.push((client, format!("{error:#}"))),
            }
        }
        row
    }

    /// Where the broker sets the pace, all clients get the same count and so meet the same backlog.
    async fn run_once(
        &mut self,
        scenario: &Scenario,
        contender: &mut Contender,
        broker_count: &mut Option<u64>,
    ) -> Result<Sample> {
        let Contender { client, style, .. } = *contender;
        let (server, shape) = (scenario.server, scenario.shape_for(client));
        let run = |count| Run { server, shape, client, style, count, wrapper: &[] };
        let broker_sets_pace = server == Server::Rabbitmq && !client.sets_own_pace(&shape);
        let count = if broker_sets_pace { broker_count } else { &mut contender.count };
        let count = match *count {
            Some(count) => count,
            None => *count.insert(self.calibrate(run).await?),
        };
        let wrapper = self.options.under.as_ref().map_or(&[][..], |wrapper| &wrapper.0);
        self.stage.run(Run { wrapper, ..run(count) }).await
    }

    /// The count that fills a run, found by ever longer trials.
    async fn calibrate(&mut self, run: impl Fn(u64) -> Run<'static>) -> Result<u64> {
        let Run { server, shape, .. } = run(0);
        let time = self.options.run_time(server);
        match (shape.workload, shape.workload.rate()) {
            (Workload::Idle, _) => return Ok(1),
            (_, Some(rate)) => return Ok(count_for(rate as f64, time, &shape)),
            (_, None) => {}
        }
        let mut count = count_for(1000.0, time / 4, &shape);
        loop {
            let trial = self.stage.run(run(count)).await?;
            if trial.elapsed > time / 8 {
                return Ok(count_for(trial.rate(), time, &shape));
            }
            count = count_for(trial.rate(), time / 4, &shape).min(count * 100);
        }
    }
}

/// Enough to fill the window or the prefetch a few times. It is rounded up so that every queue
/// gets the same share, and merged acks come out even.
fn count_for(rate: f64, time: Duration, shape: &Shape) -> u64 {
    let in_flight = match shape.workload {
        Workload::Consume => usize::from(shape.prefetch) * shape.queues,
        workload if workload.measures_throughput() => shape.window,
        _ => 1,
    };
    let batch = if shape.acks == Acks::MergedByHand { ACK_BATCH } else { 1 };
    let count = (rate * time.as_secs_f64()) as u64;
    count.max(3 * in_flight as u64).next_multiple_of(batch * shape.queues as u64)
}
