//! `broker-kit work`

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, ensure};
use broker_kit::admin::{Program, exchange_exists};
use broker_kit::{
    Binding, BrokerBuilder, Exchange, Message, Queue, QueueKind, Rabbitkit, Topology, Value,
    WorkQueue, secs,
};
use serde_json::json;
use tracing_subscriber::filter::LevelFilter;

use crate::options::{self, Global, Ladder, Layout, QueueType, Target};
use crate::output;

const AFTER_HELP: &str = "\
The body is the program's standard input. Its environment has AMQP_MESSAGE_ID, AMQP_EXCHANGE,
AMQP_ROUTING_KEY, AMQP_ATTEMPT, AMQP_HEADER_<NAME> and more. Exit status 0 acks the message and 75
retries it. Any other end sends it to QUEUE.dlq, with the tail of standard error as the reason.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Route messages to the queue; may be repeated. A missing exchange is declared as a topic exchange,
    /// or in rabbitkit's layout as a direct one unless one of its keys has a wildcard
    #[arg(long, value_name = "EXCHANGE:KEY", value_parser = binding)]
    bind: Vec<(String, String)>,
    /// The delays before each retry, or `none` [default: 5s,30s,2m,10m]
    #[arg(long, value_name = "DELAYS")]
    retry: Option<Ladder>,
    /// How many programs run at once
    #[arg(long, value_name = "N", default_value_t = 1)]
    concurrency: u16,
    /// How long one run may take, before it is killed and retried
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = options::duration)]
    timeout: Duration,
    /// How long running programs get to finish after SIGTERM [default: AMQP_SHUTDOWN_TIMEOUT, or 30s]
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    drain_timeout: Option<Duration>,
    /// The work queue's type [default: quorum, or classic in rabbitkit's layout]
    #[arg(long, value_name = "TYPE")]
    queue_type: Option<QueueType>,
    /// An argument of the work queue, such as x-max-length=100000; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = options::pair)]
    queue_argument: Vec<(String, String)>,
    /// Use the queues as they are, and declare nothing
    #[arg(long, conflicts_with_all = ["bind", "queue_argument"])]
    attach: bool,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    /// rabbitkit's delay_queue_type [default: classic]
    #[arg(long, value_name = "TYPE")]
    delay_queue_type: Option<QueueType>,
    /// rabbitkit's dlq_queue_type [default: that of the work queue]
    #[arg(long, value_name = "TYPE")]
    dlq_type: Option<QueueType>,
}

pub async fn run(global: &Global, arguments: Arguments) -> anyhow::Result<()> {
    let (name, rest) = arguments.command.split_first().context("name a program after --")?;
    let (program, queue) = (Program::new(name, rest)?, arguments.work_queue()?);
    output::log(LevelFilter::INFO);
    let broker = global.broker(secs(30))?;
    let broker = arguments.drain_timeout.into_iter().fold(broker, BrokerBuilder::shutdown_timeout);
    let broker = broker.connect().await?;

    let mut worker =
        broker.worker(queue).concurrency(arguments.concurrency).timeout(arguments.timeout);
    if let Some(Ladder(delays)) = arguments.retry {
        worker = worker.retry(delays);
    }
    if arguments.attach {
        worker = worker.attach();
    }
    for (exchange, key) in &arguments.bind {
        let mut keys = arguments.bind.iter().filter(|(other, _)| other == exchange);
        let has_wildcard = keys.any(|(_, key)| key.contains(['*', '#']));
        worker = match exchange_exists(&broker, exchange).await? && !exchange.is_empty() {
            // Its type is unknown, so declaring it could conflict.
            true => worker.declare(Topology::new().binding(Binding::queue(
                exchange,
                &arguments.target.queue,
                key,
            ))),
            // As rabbitkit would declare it, when it is given only the name.
            false if arguments.target.layout == Layout::Rabbitkit && !has_wildcard => {
                worker.bind(Exchange::direct(exchange), key)
            }
            false => worker.bind(Exchange::topic(exchange), key),
        };
    }

    let interruption = options::interruption()?;
    let worker =
        worker.start(|message: Message| async move { program.run(&message).await }).await?;
    interruption.await;
    let (report, stats) = (broker.shutdown().await, worker.stats());

    // Standard output is the program's, unless a report is asked for.
    if global.json {
        let json = json!({
            "handled": stats.handled,
            "retried": stats.retried,
            "dead_lettered": stats.dead_lettered,
            "cut_off": report.cut_off,
        });
        output::report(global, &json, "")?;
    }
    ensure!(
        report.is_clean(),
        "the drain was not clean, so some messages will be delivered again: {report}"
    );
    Ok(())
}

impl Arguments {
    fn work_queue(&self) -> anyhow::Result<WorkQueue> {
        let queue = |default: QueueKind| {
            let queue = Queue::new(&self.target.queue, self.queue_type.map_or(default, Into::into));
            self.queue_argument.iter().fold(queue, |queue, (name, text)| {
                let typed = text.parse().map(Value::I64).or(text.parse().map(Value::Bool));
                queue.argument(name, typed.unwrap_or(text.into()))
            })
        };
        if self.target.layout == Layout::BrokerKit {
            let has_none = self.delay_queue_type.or(self.dlq_type).is_none();
            ensure!(has_none, "--delay-queue-type and --dlq-type need --layout rabbitkit");
            return Ok(queue(QueueKind::Quorum).into());
        }
        let mut layout = Rabbitkit::from(queue(QueueKind::Classic));
        if let Some(kind) = self.delay_queue_type {
            layout = layout.delay_queue_kind(kind.into());
        }
        if let Some(kind) = self.dlq_type {
            layout = layout.dlq_kind(kind.into());
        }
        Ok(layout.into())
    }
}

pub(super) fn binding(text: &str) -> Result<(String, String), &'static str> {
    let (exchange, key) =
        text.split_once(':').ok_or("write it as EXCHANGE:KEY, such as orders.events:orders.#")?;
    Ok((exchange.into(), key.into()))
}
