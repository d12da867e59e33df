//! This program again, in a child process, spoken to in lines of JSON.

use std::ffi::OsString;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

/// Killed when dropped.
pub struct Process {
    role: &'static str,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Process {
    /// The orders go through a pipe, where other users cannot read the broker's password.
    pub async fn start(
        wrapper: &[String],
        role: &'static str,
        orders: &impl Serialize,
    ) -> Result<Self> {
        let mut words: Vec<OsString> = wrapper.iter().map(Into::into).collect();
        words.extend([program()?, role.into()]);
        let mut child = Command::new(&words[0])
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {}", words[0].display()))?;
        let line = serde_json::to_string(orders)? + "\n";
        child.stdin.as_mut().context("no input")?.write_all(line.as_bytes()).await?;
        let answers = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Self { role, child, answers })
    }

    pub async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.answers.next_line().await?;
        Ok(serde_json::from_str(
            &line.with_context(|| format!("the {} process failed", self.role))?,
        )?)
    }

    /// Ends the child's input, and returns its last answer once it has exited.
    pub async fn finish<T: DeserializeOwned>(mut self) -> Result<T> {
        drop(self.child.stdin.take());
        let answer = self.answer().await?;
        let status = self.child.wait().await?;
        ensure!(status.success(), "the {} process ended with {status}", self.role);
        Ok(answer)
    }
}

/// On Linux, the very file that is running, even if a build has replaced it since.
fn program() -> Result<OsString> {
    if cfg!(target_os = "linux") {
        return Ok(format!("/proc/{}/exe", std::process::id()).into());
    }
    Ok(std::env::current_exe()?.into())
}
