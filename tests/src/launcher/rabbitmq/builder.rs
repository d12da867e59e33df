//! Configuring and launching a node.

use std::ffi::OsString;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::{Cluster, Control, Permissions, RabbitMq, Tls};
use crate::launcher::container::{Container, Spec, choose_image};
use crate::launcher::guard::{Process, Scratch};
use crate::launcher::install::install;
use crate::launcher::server::{Host, Private, Probe, Server};
use crate::launcher::{Port, variable};
use crate::{unique, wait_until};

/// The image's tag. For a private server the default is that of `scripts/install`.
const DEFAULT_VERSION: &str = "4.2.5";

/// How to set up a [`RabbitMq`] or each node of a [`Cluster`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Builder {
    private: bool,
    tls: bool,
    config: Vec<String>,
    settings: Vec<String>,
}

impl Builder {
    /// Never uses a container. A private server restarts sooner and is cheaper to inspect.
    pub fn private(mut self) -> Self {
        self.private = true;
        self
    }

    /// Adds a TLS listener. It verifies a client's certificate if there is one, and then accepts
    /// `EXTERNAL` as the user [`Tls::CLIENT_NAME`].
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Adds a TLS listener that turns away clients without a certificate.
    pub fn mutual_tls(self) -> Self {
        self.tls().config("ssl_options.fail_if_no_peer_cert = true")
    }

    /// Adds a line to `rabbitmq.conf`, such as `max_message_size = 1024`.
    pub fn config(mut self, line: impl Into<String>) -> Self {
        self.config.push(line.into());
        self
    }

    /// Sets a key of the `rabbit` application that `rabbitmq.conf` has no name for to an Erlang term.
    pub fn setting(mut self, key: &str, term: impl std::fmt::Display) -> Self {
        self.settings.push(format!("{{{key}, {term}}}"));
        self
    }

    /// How often channels check for consumer time-outs; once a minute unless set.
    pub fn channel_tick(self, interval: Duration) -> Self {
        self.setting("channel_tick_interval", interval.as_millis())
    }

    /// Times out deliveries that stay unacknowledged for `timeout`, and checks for them often.
    pub fn consumer_timeout(self, timeout: Duration) -> Self {
        self.config(format!("consumer_timeout = {}", timeout.as_millis())).channel_tick(timeout / 4)
    }

    /// Starts a single node and waits until it accepts AMQP connections.
    pub fn launch(self) -> Result<RabbitMq> {
        let version = variable("RABBITMQ_VERSION");
        let official = format!("rabbitmq:{}", version.as_deref().unwrap_or(DEFAULT_VERSION));
        let image = if self.private { None } else { choose_image("RABBITMQ_IMAGE", &official)? };
        let place = match image {
            Some(image) => Place::Container(image),
            None => Place::Private(Erlang::start()?),
        };
        let node = self.spawn("rabbit@localhost", place)?;
        self.complete(&node)?;
        Ok(node)
    }

    /// Starts three private nodes and waits until they have formed a cluster.
    pub fn launch_cluster(mut self) -> Result<Cluster> {
        let erlang = Erlang::start()?;
        let names = [0, 1, 2].map(|index| format!("rabbit{index}@localhost"));
        self.config.push("cluster_partition_handling = pause_minority".into());
        self.config.push("cluster_formation.peer_discovery_backend = classic_config".into());
        for (index, name) in names.iter().enumerate() {
            self.config.push(format!("cluster_formation.classic_config.nodes.{index} = {name}"));
        }
        let spawn = |name: &String| self.spawn(name, Place::Private(erlang.clone()));
        let nodes = names.iter().map(spawn).collect::<Result<Vec<_>>>()?;
        nodes.iter().try_for_each(|node| self.complete(node))?;
        Ok(Cluster::once_formed(nodes))
    }

    fn complete(&self, node: &RabbitMq) -> Result<()> {
        node.server.wait_until_ready()?;
        node.wait_until_booted();
        if self.tls {
            node.add_user(Tls::CLIENT_NAME, &unique("unused"));
            node.set_permissions(Tls::CLIENT_NAME, "/", Permissions::ALL);
        }
        Ok(())
    }

    fn spawn(&self, name: &str, place: Place) -> Result<RabbitMq> {
        let directory = Scratch::new("rabbitmq")?;
        let port = Port::reserve()?;
        let tls = if self.tls { Some((Port::reserve()?, Tls::generate()?)) } else { None };
        let interface = match place {
            Place::Container(_) => "0.0.0.0",
            Place::Private(_) => "127.0.0.1",
        };
        let files = self.write_config(&directory, interface, &port, tls.as_ref())?;
        let mut environment: Vec<_> =
            files.iter().map(|(key, path)| (*key, path.display().to_string())).collect();
        environment.push(("RABBITMQ_NODENAME", name.to_owned()));

        let (host, control) = match place {
            Place::Container(image) => {
                let files = files.into_iter().map(|(_, path)| path).collect();
                let mut spec = Spec {
                    image,
                    environment,
                    files,
                    ports: vec![port.number()],
                    ..Spec::default()
                };
                if let Some((port, tls)) = &tls {
                    spec.ports.push(port.number());
                    spec.files.extend(
                        [&tls.ca, &tls.server_certificate, &tls.server_key].map(Clone::clone),
                    );
                }
                (Host::Container(Container::start(&spec)?), Control::Container)
            }
            Place::Private(erlang) => {
                let distribution = Port::reserve()?;
                let mut command = erlang.server(directory.path(), &distribution);
                command.envs(environment);
                let private = Private::spawn(command, Signal::KILL, directory.path().join("log"))?;
                (Host::Private(Box::new(private)), Control::Private { erlang, distribution })
            }
        };
        // The answer is the start of a method frame on channel 0.
        let probe =
            Probe { address: port.address(), greeting: b"AMQP\0\0\x09\x01", answer: &[1, 0, 0] };
        let server = Server::new(host, probe);
        Ok(RabbitMq { server, control, name: name.to_owned(), port, tls, _directory: directory })
    }

    /// Returns each file with the variable that tells RabbitMQ of it.
    fn write_config(
        &self,
        directory: &Scratch,
        interface: &str,
        port: &Port,
        tls: Option<&(Port, Tls)>,
    ) -> Result<[(&'static str, PathBuf); 3]> {
        let mut lines = vec![
            format!("listeners.tcp.default = {interface}:{}", port.number()),
            // Seen from inside a container, its clients are not on loopback.
            "loopback_users.guest = false".into(),
            "log.console = true".into(),
            "log.console.use_colors = off".into(),
            "log.file = false".into(),
        ];
        let mut plugins = "[].";
        if let Some((port, tls)) = tls {
            plugins = "[rabbitmq_auth_mechanism_ssl].";
            lines.extend([
                format!("listeners.ssl.default = {interface}:{}", port.number()),
                format!("ssl_options.cacertfile = {}", tls.ca.display()),
                format!("ssl_options.certfile = {}", tls.server_certificate.display()),
                format!("ssl_options.keyfile = {}", tls.server_key.display()),
                "ssl_options.verify = verify_peer".into(),
                "ssl_options.fail_if_no_peer_cert = false".into(),
                "ssl_cert_login_from = common_name".into(),
                "auth_mechanisms.1 = PLAIN".into(),
                "auth_mechanisms.2 = AMQPLAIN".into(),
                "auth_mechanisms.3 = EXTERNAL".into(),
            ]);
        }
        // Of two lines with the same key, the later one counts.
        lines.extend_from_slice(&self.config);
        let advanced = format!("[{{rabbit, [{}]}}].", self.settings.join(", "));
        Ok([
            ("RABBITMQ_CONFIG_FILE", directory.write("rabbitmq.conf", &(lines.join("\n") + "\n"))?),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", directory.write("advanced.config", &advanced)?),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", directory.write("enabled_plugins", plugins)?),
        ])
    }
}

enum Place {
    Container(String),
    Private(Arc<Erlang>),
}

/// What the private nodes of one cluster share: an installation, a port mapper and a cookie.
#[derive(Debug)]
pub(super) struct Erlang {
    prefix: PathBuf,
    pub(super) cookie: String,
    _epmd: Process,
    epmd_port: Port,
    home: Scratch,
}

impl Erlang {
    fn start() -> Result<Arc<Self>> {
        let version = variable("RABBITMQ_VERSION");
        let prefix = install(["rabbitmq"].into_iter().chain(version.as_deref()))?;
        let home = Scratch::new("erlang")?;
        let cookie = format!("c{:032x}", fastrand::u128(..));
        let cookie_file = home.write(".erlang.cookie", &cookie)?;
        std::fs::set_permissions(cookie_file, std::os::unix::fs::PermissionsExt::from_mode(0o400))?;

        let epmd_port = Port::reserve()?;
        let mut epmd = Command::new(prefix.join("bin/epmd"));
        epmd.args(["-address", "127.0.0.1", "-port", &epmd_port.number().to_string()]);
        let _epmd = Process::spawn(epmd.stdout(Stdio::null()).stderr(Stdio::null()), Signal::KILL)?;
        wait_until("epmd listens", || TcpStream::connect(epmd_port.address()).is_ok());
        Ok(Arc::new(Self { prefix, cookie, _epmd, epmd_port, home }))
    }

    /// A program of the installation, cut off from the user's own RabbitMQ and Erlang settings.
    pub(super) fn command(&self, program: &str) -> Command {
        let mut path = OsString::from(self.prefix.join("bin"));
        path.push(":");
        path.push(std::env::var_os("PATH").unwrap_or_default());
        let mut command = Command::new(self.prefix.join(program));
        command
            .env_clear()
            .current_dir(self.home.path())
            .env("PATH", path)
            .env("HOME", self.home.path())
            .env("LANG", "C.UTF-8")
            .env("ERL_EPMD_PORT", self.epmd_port.number().to_string())
            .env("ERL_CRASH_DUMP_SECONDS", "0")
            .env("RABBITMQ_CONF_ENV_FILE", self.home.path().join("absent"))
            // For every VM, also those that RabbitMQ starts: no epmd daemon, loopback only, no spinning.
            .env(
                "ERL_AFLAGS",
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} \
                 +sbwt none +sbwtdcpu none +sbwtdio none",
            );
        command
    }

    fn server(&self, directory: &Path, distribution: &Port) -> Command {
        let mut command = self.command("lib/rabbitmq/sbin/rabbitmq-server");
        command
            // This makes the script replace itself with the VM, so that our signals reach the VM.
            .env("RABBITMQ_ALLOW_INPUT", "true")
            .arg("-noinput")
            .env("RABBITMQ_DIST_PORT", distribution.number().to_string())
            .env("RABBITMQ_MNESIA_BASE", directory.join("data"))
            .env("RABBITMQ_LOG_BASE", directory)
            .env("RABBITMQ_PLUGINS_DIR", self.prefix.join("lib/rabbitmq/plugins"));
        command
    }
}
