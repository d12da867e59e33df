//! Redis.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::Result;
use rustix::process::Signal;

use super::container::{Container, Spec, choose_image};
use super::guard::Scratch;
use super::install::{install, output};
use super::server::{Host, Private, Probe, Server};
use super::{Port, launch_once, must};

/// A Redis without a password, whose writes survive [`Redis::kill`].
#[derive(Debug)]
pub struct Redis {
    server: Server,
    port: Port,
    _directory: Scratch,
}

impl Redis {
    /// Starts a server and waits until it answers.
    pub fn launch() -> Result<Self> {
        let (directory, port) = (Scratch::new("redis")?, Port::reserve()?);
        let number = port.number().to_string();
        let options =
            ["--port", &number, "--appendonly", "yes", "--save", "", "--protected-mode", "no"];
        let host = if let Some(image) = choose_image("REDIS_IMAGE", "redis:8")? {
            let command = ["redis-server"].into_iter().chain(options).map(String::from).collect();
            Host::Container(Container::start(&Spec {
                image,
                command,
                ports: vec![port.number()],
                ..Spec::default()
            })?)
        } else {
            let mut command = Command::new(install(["redis"])?.join("bin/redis-server"));
            command.args(options).args(["--bind", "127.0.0.1"]).current_dir(directory.path());
            Host::Private(Box::new(Private::spawn(
                command,
                Signal::KILL,
                directory.path().join("log"),
            )?))
        };
        let server = Server::new(
            host,
            Probe { address: port.address(), greeting: b"PING\r\n", answer: b"+PONG" },
        );
        server.wait_until_ready()?;
        Ok(Self { server, port, _directory: directory })
    }

    /// The one server that the tests of a process share. A test that kills it launches its own.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Result<Redis>> = OnceLock::new();
        launch_once(&SHARED, Self::launch)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Its `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// Runs one command with `redis-cli` and returns the reply.
    #[track_caller]
    pub fn command(&self, arguments: &[&str]) -> String {
        let mut cli = self.server.tool("redis-cli");
        cli.args(["-e", "-p", &self.port.number().to_string()]).args(arguments);
        must(output(&mut cli)).trim_end().to_owned()
    }

    /// `kill -9`. Returns when the process is gone.
    #[track_caller]
    pub fn kill(&self) {
        must(self.server.end(Signal::KILL));
    }

    /// Starts it again on the same port and data. Returns the instant from which it answers.
    #[track_caller]
    pub fn start(&self) -> Instant {
        must(self.server.start())
    }
}
