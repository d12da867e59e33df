//! PostgreSQL.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::Result;
use rustix::process::{Signal, geteuid};

use super::container::{Container, Spec, choose_image};
use super::guard::Scratch;
use super::install::{install, output};
use super::server::{Host, Private, Probe, Server};
use super::{Port, launch_once, must};

/// PostgreSQL refuses to run as root, so root runs it as this user and group.
const NOBODY: u32 = 65_534;

/// The immediate shutdown: no checkpoint, and crash recovery at the next start. Unlike `kill -9` it
/// also ends the backends and frees their shared memory.
const CRASH: Signal = Signal::QUIT;

/// A PostgreSQL with the superuser and database `postgres`, which asks for no password.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    port: Port,
    _directory: Scratch,
}

impl Postgres {
    /// Starts a server and waits until it accepts logins.
    pub fn launch() -> Result<Self> {
        let (directory, port) = (Scratch::new("postgres")?, Port::reserve()?);
        // Without fsync, commits still survive a crash of the server, if not of the machine.
        let number = port.number().to_string();
        let options = ["-p", &number, "-c", "fsync=off"];
        let host = if let Some(image) = choose_image("POSTGRES_IMAGE", "postgres:17")? {
            Host::Container(Container::start(&Spec {
                image,
                command: ["postgres"].into_iter().chain(options).map(String::from).collect(),
                environment: vec![
                    ("POSTGRES_HOST_AUTH_METHOD", "trust".into()),
                    ("PGPORT", number),
                ],
                ports: vec![port.number()],
                ..Spec::default()
            })?)
        } else {
            let mut command = initialise(directory.path())?;
            command.args(options);
            Host::Private(Box::new(Private::spawn(command, CRASH, directory.path().join("log"))?))
        };
        // A startup message, answered by an authentication message.
        let greeting = b"\0\0\0\x17\0\x03\0\0user\0postgres\0\0";
        let server = Server::new(host, Probe { address: port.address(), greeting, answer: b"R" });
        server.wait_until_ready()?;
        Ok(Self { server, port, _directory: directory })
    }

    /// The one server that the tests of a process share. A test that kills it launches its own.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Result<Postgres>> = OnceLock::new();
        launch_once(&SHARED, Self::launch)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Its `postgres://` URL.
    pub fn url(&self) -> String {
        format!("postgres://postgres@{}/postgres", self.address())
    }

    /// Runs SQL with `psql` and returns the rows, one to a line, with `|` between columns.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        let mut psql = self.server.tool("psql");
        psql.args(["--no-psqlrc", "--quiet", "--tuples-only", "--no-align"]);
        psql.args(["--dbname", &self.url(), "--command", sql]);
        must(output(&mut psql)).trim_end().to_owned()
    }

    /// Crashes the server. Returns when its process is gone.
    #[track_caller]
    pub fn kill(&self) {
        must(self.server.end(CRASH));
    }

    /// Starts it again on the same port and data. Returns the instant from which it accepts logins.
    #[track_caller]
    pub fn start(&self) -> Instant {
        must(self.server.start())
    }
}

/// Creates a database in `directory`, and returns the command that serves it.
fn initialise(directory: &Path) -> Result<Command> {
    let programs = install(["postgres"])?.join("bin");
    let as_root = geteuid().is_root();
    if as_root {
        std::os::unix::fs::chown(directory, Some(NOBODY), Some(NOBODY))?;
    }
    let command = |program: &str| {
        let mut command = Command::new(programs.join(program));
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .current_dir(directory)
            .args(["-D", "data"]);
        if as_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    output(command("initdb").args([
        "--username=postgres",
        "--auth=trust",
        "--encoding=UTF8",
        "--no-locale",
        "--no-sync",
    ]))?;
    let mut server = command("postgres");
    server.args(["-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories="]);
    Ok(server)
}
