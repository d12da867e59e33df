//! One module for each subcommand: its arguments, and how its results are printed.

mod completions;
mod dlq;
mod load;
mod publish;
mod status;
mod topology;
mod work;

use crate::options::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Publish each line of a file or of standard input, and wait for the confirms
    Publish(publish::Arguments),
    /// Run a program for each message of a queue, with retries and a dead-letter queue
    Work(work::Arguments),
    /// Show the depth and the consumers of a queue, its delay queues and its DLQ
    Status(status::Arguments),
    /// Look at, replay, export, import or purge a queue's dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Check, apply or write RabbitMQ's definitions.json
    #[command(subcommand)]
    Topology(topology::Command),
    /// Measure rates and latencies, on queues of its own
    Perf(load::Arguments),
    /// Check that nothing is lost while you restart nodes, on queues of its own
    Soak(load::Arguments),
    /// Print a completion script for a shell
    Completions(completions::Arguments),
}

impl Command {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Publish(arguments) => publish::run(global, arguments).await,
            Self::Work(arguments) => work::run(global, arguments).await,
            Self::Status(arguments) => status::run(global, arguments).await,
            Self::Dlq(command) => command.run(global).await,
            Self::Topology(command) => command.run(global).await,
            Self::Perf(arguments) => load::perf(global, &arguments).await,
            Self::Soak(arguments) => load::soak(global, &arguments).await,
            Self::Completions(arguments) => completions::run(&arguments),
        }
    }
}
