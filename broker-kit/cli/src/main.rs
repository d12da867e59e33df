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
        let result = runtime.block_on(async {
            tokio::select! {
                result = command.run(&global) => result.map(|()| ExitCode::SUCCESS),
                () = options::second_signal() => Ok(options::ABORTED.into()),
            }
        });
        // This drops the handlers, which kills the programs that they run. It needs a limit,
        // since a read of standard input cannot be cancelled.
        runtime.shutdown_timeout(broker_kit::secs(1));
        result
    });
    match result {
        Ok(code) => code,
        Err(error) => {
            output::print_error(&error);
            ExitCode::FAILURE
        }
    }
}
