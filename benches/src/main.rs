//! The harness, and the two kinds of process that it starts.

use std::io::{self, BufRead};
use std::process::ExitCode;

use anyhow::Result;
use broker_kit_benches::harness::{self, Options};
use broker_kit_benches::{clients, wire::Wire};
use clap::{Parser, Subcommand};
use serde::de::DeserializeOwned;

/// Runs broker-kit side by side with lapin, amqprs and a raw socket.
///
/// With AMQP_URL set, the rabbitmq scenarios use that broker instead of starting one.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench", disable_help_subcommand = true)]
struct Arguments {
    #[command(subcommand)]
    role: Option<Role>,
    #[command(flatten)]
    options: Options,
}

/// Each reads a line of JSON, and answers in lines of JSON.
#[derive(Subcommand)]
enum Role {
    /// Takes a job, and answers with a sample.
    #[command(hide = true)]
    Client,
    /// Takes a plan, and answers with its port and, once its input ends, with a tally.
    #[command(hide = true)]
    Wire,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    match arguments.role {
        None => harness::run(&arguments.options)?,
        Some(Role::Client) => println!("{}", serde_json::to_string(&clients::run(read()?)?)?),
        Some(Role::Wire) => {
            let server = Wire::start(read()?)?;
            println!("{}", server.port());
            io::copy(&mut io::stdin(), &mut io::sink())?;
            println!("{}", serde_json::to_string(&server.finish()?)?);
        }
    }
    Ok(())
}

fn read<T: DeserializeOwned>() -> Result<T> {
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
