//! Running programs to completion, `scripts/install` among them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Installs what `arguments` name, unless it is there already, and returns its prefix.
pub(super) fn install<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Result<PathBuf> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/install");
    let prefix = output(Command::new(script).args(arguments).stderr(Stdio::inherit()))?;
    Ok(prefix.trim_end().into())
}

/// A Python interpreter that can import `pika` and `rabbitkit`, from a cached virtual environment.
#[track_caller]
pub fn python() -> Command {
    Command::new(super::must(install(["python"])).join("bin/python"))
}

/// A `java` that runs source files, with RabbitMQ's Java client on its class path.
#[track_caller]
pub fn java() -> Command {
    Command::new(super::must(install(["java"])).join("bin/java"))
}

/// What a command prints. If it fails, the error holds what it said.
pub(super) fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} failed ({}): {}",
        output.status,
        (stdout + &stderr).trim()
    );
    Ok(stdout)
}
