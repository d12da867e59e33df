//! The life of one server, be it a container or a private process.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use super::container::Container;
use super::guard::Process;
use crate::wait_until_within;

const START_LIMIT: Duration = Duration::from_secs(180);
const STOP_LIMIT: Duration = Duration::from_secs(90);

/// A greeting in the server's protocol, and how the answer of a server that is ready begins. An
/// open port alone proves nothing: Docker accepts connections before the server does.
#[derive(Debug)]
pub(super) struct Probe {
    pub(super) address: SocketAddr,
    pub(super) greeting: &'static [u8],
    pub(super) answer: &'static [u8],
}

impl Probe {
    fn succeeds(&self) -> bool {
        let exchange = || -> std::io::Result<bool> {
            let mut stream = TcpStream::connect(self.address)?;
            stream.set_read_timeout(Some(Duration::from_secs(2)))?;
            stream.write_all(self.greeting)?;
            let mut answer = vec![0; self.answer.len()];
            stream.read_exact(&mut answer)?;
            Ok(answer == self.answer)
        };
        exchange().unwrap_or(false)
    }
}

/// A server as a child process, which can be started again and again.
#[derive(Debug)]
pub(super) struct Private {
    command: Command,
    farewell: Signal,
    log: PathBuf,
    process: Option<Process>,
}

impl Private {
    pub(super) fn spawn(mut command: Command, farewell: Signal, log: PathBuf) -> Result<Self> {
        let file = File::options().create(true).append(true).open(&log)?;
        command.stdout(file.try_clone()?).stderr(file);
        let process = Some(Process::spawn(&mut command, farewell)?);
        Ok(Self { command, farewell, log, process })
    }
}

#[derive(Debug)]
pub(super) enum Host {
    Container(Container),
    Private(Box<Private>),
}

#[derive(Debug)]
pub(super) struct Server {
    host: Mutex<Host>,
    probe: Probe,
}

impl Server {
    pub(super) fn new(host: Host, probe: Probe) -> Self {
        Self { host: Mutex::new(host), probe }
    }

    fn host(&self) -> MutexGuard<'_, Host> {
        self.host.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_running(&self) -> bool {
        match &mut *self.host() {
            Host::Container(container) => container.is_running(),
            Host::Private(private) => private.process.as_mut().is_some_and(Process::is_running),
        }
    }

    pub(super) fn process_id(&self) -> Option<u32> {
        match &*self.host() {
            Host::Container(_) => None,
            Host::Private(private) => private.process.as_ref().map(Process::id),
        }
    }

    /// A command that runs a program that came with the server, beside it.
    pub(super) fn tool(&self, program: &str) -> Command {
        match &*self.host() {
            Host::Container(container) => container.exec(program),
            Host::Private(private) => {
                Command::new(Path::new(private.command.get_program()).with_file_name(program))
            }
        }
    }

    pub(super) fn log(&self) -> String {
        match &*self.host() {
            Host::Container(container) => container.log(),
            Host::Private(private) => {
                String::from_utf8_lossy(&fs::read(&private.log).unwrap_or_default()).into_owned()
            }
        }
    }

    /// Returns the instant at which the server first answered.
    pub(super) fn wait_until_ready(&self) -> Result<Instant> {
        let deadline = Instant::now() + START_LIMIT;
        // Probing is cheap and its precision matters; asking Docker about a container is neither.
        for attempt in 1_u32.. {
            if self.probe.succeeds() {
                return Ok(Instant::now());
            }
            if attempt % 50 == 0 && (Instant::now() > deadline || !self.is_running()) {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(40)..].join("\n");
        bail!("the server for {} did not come up; its log ends:\n{tail}", self.probe.address)
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        match &mut *self.host() {
            Host::Container(container) => container.signal(signal),
            Host::Private(private) => {
                private.process.as_mut().context("the server is not running")?.signal(signal)
            }
        }
    }

    /// Sends `signal` and waits for the server to end.
    pub(super) fn end(&self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        wait_until_within(STOP_LIMIT, "the server has ended", || !self.is_running());
        if let Host::Private(private) = &mut *self.host() {
            private.process = None;
        }
        Ok(())
    }

    /// Starts a server that has ended, on the same ports and data, and waits until it is ready.
    pub(super) fn start(&self) -> Result<Instant> {
        ensure!(!self.is_running(), "the server is running already");
        match &mut *self.host() {
            Host::Container(container) => container.restart()?,
            Host::Private(private) => {
                private.process = Some(Process::spawn(&mut private.command, private.farewell)?);
            }
        }
        self.wait_until_ready()
    }
}
