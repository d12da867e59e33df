//! The `broker-kit` command. It parses arguments and prints; the logic is `broker_kit::admin`.

mod commands;
mod options;
mod output;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;
use crate::options::Global;

/// Operate RabbitMQ from a shell.
#[derive(Parser)]
#[command(name = "broker-kit", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let Cli { global, command } =
        Cli::try_parse().unwrap_or_else(|error| output::exit_with_usage(&error));
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(command.run(&global));
        // A read of standard input cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::print_error(&error);
            ExitCode::FAILURE
        }
    }
}
