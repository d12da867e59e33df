//! One run: set a server up, start the client, and check the server's side of the story.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use broker_kit_tests::launcher::Tls;
use broker_kit_tests::{Postgres, Redis};
use tokio::time::{Instant, sleep, timeout};

use super::process::Process;
use super::rabbitmq::Rabbitmq;
use crate::clients::raw;
use crate::scenario::{Client, QueueType, Server, Shape, Style, Work, Workload, catalog};
use crate::wire::{Identity, Plan, Tally};
use crate::workload::meter::Sample;
use crate::workload::{Job, Names};

pub struct Run<'a> {
    pub server: Server,
    pub shape: Shape,
    pub client: Client,
    pub style: Style,
    pub count: u64,
    /// The command under which the client runs, if any.
    pub wrapper: &'a [String],
}

/// The servers, and what they need.
pub struct Stage {
    rabbitmq: Option<Rabbitmq>,
    tls: Tls,
    /// How long a run may take before it counts as hung.
    patience: Duration,
}

impl Stage {
    pub fn new(patience: Duration) -> Result<Self> {
        Ok(Self { rabbitmq: None, tls: Tls::generate()?, patience })
    }

    /// RabbitMQ starts only when its turn comes, so that it takes no CPU from other scenarios.
    pub async fn prepare(&mut self, server: Server) -> Result<()> {
        if server == Server::Rabbitmq && self.rabbitmq.is_none() {
            self.rabbitmq = Some(Rabbitmq::start().await.context("cannot reach RabbitMQ")?);
            // A broker that has just started is slow at first, which would count against one client.
            let (client, style, shape) = (Client::Raw, Style::PLAIN, catalog::CONSUME);
            self.run(Run { server, shape, client, style, count: 40_000, wrapper: &[] }).await?;
        }
        Ok(())
    }

    pub async fn run(&mut self, run: Run<'_>) -> Result<Sample> {
        let patience = self.patience;
        let outcome = match run.server {
            Server::Wire => timeout(patience, self.on_wire(&run)).await,
            Server::Rabbitmq => timeout(patience, self.on_rabbitmq(&run)).await,
        };
        self.clean().await?;
        outcome.with_context(|| format!("the run did not end within {patience:?}"))?
    }

    pub async fn clean(&mut self) -> Result<()> {
        match &mut self.rabbitmq {
            Some(rabbitmq) => rabbitmq.clean().await,
            None => Ok(()),
        }
    }

    async fn on_wire(&self, run: &Run<'_>) -> Result<Sample> {
        let shape = run.shape;
        let consumes = shape.workload == Workload::Consume;
        let plan = Plan {
            shape,
            backlog: if consumes { run.count / shape.queues as u64 } else { 0 },
            identity: shape.tls.then(|| Identity {
                certificate: self.tls.server_certificate.clone(),
                key: self.tls.server_key.clone(),
            }),
        };
        let mut server = Process::start(&[], "wire", &plan).await?;
        let port: u16 = server.answer().await?;
        let scheme = if shape.tls { "amqps" } else { "amqp" };
        let mut job = run.job(format!("{scheme}://guest:guest@127.0.0.1:{port}/%2f"));
        job.ca = shape.tls.then(|| self.tls.ca.clone());

        let sample = run_client(run.wrapper, &job).await;
        let (tally, sample) = (server.finish::<Tally>().await?, sample?);
        let expected = Tally {
            published: match shape.workload {
                Workload::Consume => 0,
                Workload::Idle => run.count,
                _ => sample.messages,
            },
            bulk: sample.bulk_messages,
            retried: if shape.work == Work::FailOneInFive { run.count / 5 } else { 0 },
            acked: if consumes { run.count } else { 0 },
            refused: 0,
        };
        ensure!(tally == expected, "the wire server saw {tally:?}, and not {expected:?}");
        Ok(sample)
    }

    async fn on_rabbitmq(&mut self, run: &Run<'_>) -> Result<Sample> {
        let rabbitmq = self.rabbitmq.as_mut().context("RabbitMQ is not running")?;
        let mut job = run.job(rabbitmq.url());
        // Each lives for one run, so that it takes no CPU from another client.
        let redis = (job.client == Client::RedisDedup).then(Redis::launch).transpose()?;
        let postgres = matches!(job.client, Client::Inbox | Client::Outbox)
            .then(Postgres::launch)
            .transpose()?;
        job.store_url = redis.as_ref().map(Redis::url).or(postgres.as_ref().map(Postgres::url));
        let packs = job.shape.packed && job.client == Client::Kit;
        rabbitmq.declare(&job.names, &job.shape).await?;
        if job.shape.workload == Workload::Consume {
            // A client that packs fills the queue itself, in another process than the measured one.
            let client = if packs { job.client } else { Client::Raw };
            let shape = Shape { workload: Workload::Publish, ..job.shape };
            run_client(&[], &Job { client, shape, ..job.clone() }).await?;
        }

        let sample = run_client(run.wrapper, &job).await?;

        let queues = &job.names.queues;
        match job.shape.workload {
            // Copies of failed messages may have come back.
            _ if job.shape.work == Work::FailOneInFive => {}
            // Reading removes nothing from a stream.
            _ if job.shape.queue_type == QueueType::Stream => {}
            Workload::Consume | Workload::EndToEnd(_) | Workload::Call => {
                await_depth(rabbitmq, queues, 0).await?
            }
            _ if packs => {
                let messages = rabbitmq.depth(queues).await?;
                let items =
                    tokio::task::spawn_blocking(move || raw::count_items(&job, messages)).await??;
                ensure!(
                    items == sample.messages,
                    "the queue held {items} items of {}",
                    sample.messages
                );
            }
            _ => await_depth(rabbitmq, queues, sample.messages).await?,
        }
        Ok(sample)
    }
}

impl Run<'_> {
    fn job(&self, url: String) -> Job {
        let Self { client, style, shape, count, .. } = *self;
        let names = Names::new(broker_kit_tests::unique("bench"), &shape);
        Job { client, style, shape, count, url, ca: None, names, store_url: None }
    }
}

async fn run_client(wrapper: &[String], job: &Job) -> Result<Sample> {
    Process::start(wrapper, "client", job).await?.finish().await
}

/// The count that a queue reports can lag a little behind its confirms.
async fn await_depth(rabbitmq: &Rabbitmq, queues: &[String], expected: u64) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        let depth = rabbitmq.depth(queues).await?;
        if depth == expected {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "{depth} messages are queued, and not {expected}");
        sleep(Duration::from_millis(20)).await;
    }
}
