//! Cleaning up even when no destructor runs: after `kill -9`, Ctrl-C, or for a value in a `static`.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::unique;

/// A shell that runs a script when its pipe from us closes: on drop, or when this process dies.
/// It leads a process group of its own, where a signal to our group does not reach it.
#[derive(Debug)]
pub(super) struct Guard(Child);

impl Guard {
    /// The script sees `argument` as `$1`.
    pub(super) fn new(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        Command::new("sh")
            .args([
                "-c",
                &format!("trap '' HUP INT QUIT TERM; read _; {script}"),
                "broker-kit-guard",
            ])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
            .context("cannot start sh")
    }

    fn run(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.run();
    }
}

/// A child that does not outlive its handle or this process.
#[derive(Debug)]
pub(super) struct Process {
    child: Child,
    guard: Guard,
}

impl Process {
    /// `farewell` is the signal that ends the child at once.
    pub(super) fn spawn(command: &mut Command, farewell: Signal) -> Result<Self> {
        // The child joins the guard's group, so the guard needs no process id, which could be reused.
        let guard = Guard::new(r#"kill "-$1" 0"#, farewell.as_raw().to_string())?;
        let child = command
            .stdin(Stdio::null())
            .process_group(guard.0.id().cast_signed())
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { child, guard })
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub(super) fn signal(&mut self, signal: Signal) -> Result<()> {
        anyhow::ensure!(self.is_running(), "the process has ended");
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.guard.run();
        let _ = self.child.wait();
    }
}

/// A temporary directory that only its owner can enter.
#[derive(Debug)]
pub(super) struct Scratch {
    path: PathBuf,
    _guard: Guard,
}

impl Scratch {
    pub(super) fn new(name: &str) -> Result<Self> {
        let path = std::env::temp_dir().join(unique(&format!("broker-kit-{name}")));
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        // A server that is dying at the same moment may still add a file.
        let script = r#"for _ in 1 2 3 4 5; do rm -rf "$1" && break; sleep 1; done"#;
        let _guard = Guard::new(script, &path)?;
        Ok(Self { path, _guard })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn write(&self, name: &str, content: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
