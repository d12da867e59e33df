//! The drill's handle on a service's process.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use broker_kit_tests::wait_until_within;
use rustix::process::{Pid, Signal, kill_process};

use crate::ledger::Ledger;
use crate::record::{Order, Record, Time, now};
use crate::service::Settings;

/// The kit's default deadline for a shutdown, and a moment to exit.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(31);

/// The ledger, and a log to explain a breach with.
#[derive(Default)]
pub struct Books {
    ledger: Mutex<Ledger>,
    log: Mutex<Vec<(Time, String)>>,
}

impl Books {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn log(&self) -> MutexGuard<'_, Vec<(Time, String)>> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs `line`, and gives its time.
    pub fn say(&self, line: impl Into<String>) -> Time {
        let at = now();
        self.log().push((at, line.into()));
        at
    }
}

/// A running service. Dropping it is `kill -9`.
pub struct Process {
    pub life: u32,
    child: Child,
    readers: Vec<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(settings: &Settings, books: &Arc<Books>) -> Result<Self> {
        let life = books.ledger().new_life();
        let Settings { url, name, body_size, retry_seconds, pack, no_worker, life: _ } = settings;
        let mut child = Command::new(std::env::current_exe()?)
            .args(["service", &format!("--name={name}"), &format!("--life={life}")])
            .arg(format!("--body-size={body_size}"))
            .args(url.iter().map(|url| format!("--url={url}")))
            .args(retry_seconds.map(|seconds| format!("--retry-seconds={seconds}")))
            .args(pack.then_some("--pack"))
            .args(no_worker.then_some("--no-worker"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start the service")?;
        let (records, lines) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
        let (for_records, for_lines) = (books.clone(), books.clone());
        let readers = vec![
            thread::spawn(move || read_records(records, life, &for_records)),
            thread::spawn(move || {
                for line in BufReader::new(lines).lines().map_while(Result::ok) {
                    for_lines.say(format!("service {life}: {line}"));
                }
            }),
        ];
        Ok(Self { life, child, readers })
    }

    /// An order to a service that has died is dropped: the drill sees the death by other means.
    pub fn order(&self, order: Order) {
        if let Some(mut input) = self.child.stdin.as_ref() {
            let _ = input.write_all(order.to_line().as_bytes());
        }
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// SIGTERM. Says whether the service reported a clean shutdown.
    pub fn terminate(mut self) -> Result<bool> {
        anyhow::ensure!(self.status().is_none(), "the service has died");
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        wait_until_within(SHUTDOWN_LIMIT, "the service has shut down", || self.status().is_some());
        Ok(self.status().is_some_and(|status| status.success()))
    }

    /// Resident memory, in MiB.
    pub fn memory(&self) -> Result<f64> {
        self.mebibytes("VmRSS:")
    }

    /// The most resident memory so far, in MiB.
    pub fn peak_memory(&self) -> Result<f64> {
        self.mebibytes("VmHWM:")
    }

    fn mebibytes(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))
            .context("measuring memory needs Linux's /proc")?;
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let kibibytes = line.context("the service has died")?.trim_end_matches("kB").trim();
        Ok(kibibytes.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        for reader in self.readers.drain(..) {
            let _ = reader.join();
        }
    }
}

fn read_records(mut pipe: ChildStdout, life: u32, books: &Books) {
    let mut buffer = vec![0; 64 << 10];
    let mut filled = 0;
    while let Ok(read @ 1..) = pipe.read(&mut buffer[filled..]) {
        filled += read;
        let (records, rest) = buffer[..filled].as_chunks();
        let mut ledger = books.ledger();
        records.iter().for_each(|record| ledger.enter(life, Record::decode(record)));
        drop(ledger);
        let rest = filled - rest.len()..filled;
        filled = rest.len();
        buffer.copy_within(rest, 0);
        // Waking for each record would cost the service more than its handler does.
        if read < 8 << 10 {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
