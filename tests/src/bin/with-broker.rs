//! `with-broker COMMAND...` runs a command with `AMQP_URL` set to a RabbitMQ that lives as long as
//! the command does, and passes on its exit code. If `AMQP_URL` is set already, that broker is used.
//!
//! `with-broker --and-stores COMMAND...` also starts Redis and PostgreSQL, at `REDIS_URL` and
//! `DATABASE_URL`.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use broker_kit_tests::launcher::Target;
use broker_kit_tests::{Postgres, Redis};

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("with-broker: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(1).peekable();
    let wants_stores = arguments.next_if(|argument| argument == "--and-stores").is_some();
    let program = arguments.next().context("usage: with-broker [--and-stores] COMMAND...")?;
    let broker = Target::from_env()?;
    let stores = if wants_stores { Some((Redis::launch()?, Postgres::launch()?)) } else { None };

    let mut command = Command::new(&program);
    command.args(arguments).env("AMQP_URL", broker.url());
    if let Some((redis, postgres)) = &stores {
        command.env("REDIS_URL", redis.url()).env("DATABASE_URL", postgres.url());
    }
    let status = command.status().with_context(|| format!("cannot run {}", program.display()))?;
    // As in a shell, death by a signal is 128 plus its number.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
