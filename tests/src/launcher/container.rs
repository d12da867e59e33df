//! Servers in Docker, and the choice between that and a private process.
//!
//! testcontainers creates and starts a container. From then on the `docker` command controls it,
//! because the guard that removes it must work after this process has gone.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use super::guard::Guard;
use super::install::output;
use super::{say, variable};
use crate::unique;

/// A registry that can be reached answers within this time, however long the download then takes.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(5);
const PROGRESS_LIMIT: Duration = Duration::from_secs(300);

/// The image to run a server from, or `None` if it is to be a private process.
pub(super) fn choose_image(image_variable: &str, official: &str) -> Result<Option<String>> {
    /// Each image is tried, and its absence explained, once.
    static CHOSEN: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());

    let image = variable(image_variable).unwrap_or_else(|| official.to_owned());
    let mode = variable("BROKER_KIT_SERVERS").map(|mode| mode.to_lowercase());
    let usable = match mode.as_deref().unwrap_or("auto") {
        "private" => false,
        "container" => obtain(&image).map(|()| true)?,
        "auto" => {
            let mut chosen = CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
            *chosen.entry(image.clone()).or_insert_with(|| {
                obtain(&image)
                    .inspect_err(|why| say(&format!("{why:#}; using a private server")))
                    .is_ok()
            })
        }
        other => bail!("BROKER_KIT_SERVERS is {other:?}, but must be auto, container or private"),
    };
    Ok(usable.then_some(image))
}

fn docker<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Result<String> {
    output(Command::new("docker").args(arguments))
}

fn obtain(image: &str) -> Result<()> {
    ensure!(cfg!(feature = "containers"), "built without the feature `containers`");
    docker(["version"]).ok().context("Docker is not available")?;
    if docker(["image", "inspect", "--", image]).is_ok() {
        return Ok(());
    }
    say(&format!("pulling {image}"));
    pull(image).with_context(|| format!("cannot pull {image}"))
}

fn pull(image: &str) -> Result<()> {
    let mut child = Command::new("docker")
        .args(["pull", "--", &with_tag(image)])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let lines = BufReader::new(child.stdout.take().context("no pipe from docker")?).lines();
    let (progress, heard) = mpsc::channel();
    std::thread::spawn(move || {
        lines.map_while(Result::ok).try_for_each(|line| progress.send(line))
    });

    let mut limit = FIRST_ANSWER_LIMIT;
    loop {
        match heard.recv_timeout(limit) {
            Ok(_) => limit = PROGRESS_LIMIT,
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                child.kill()?;
                child.wait()?;
                bail!("the registry was silent for {limit:?}");
            }
        }
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Spells out Docker's default tag. A colon before the last slash belongs to a registry's port.
fn with_tag(image: &str) -> String {
    match image.rsplit_once(':') {
        Some((_, tag)) if !tag.contains('/') => image.to_owned(),
        _ => format!("{image}:latest"),
    }
}

/// What to run in a container.
#[derive(Debug, Default)]
#[cfg_attr(not(feature = "containers"), expect(dead_code))]
pub(super) struct Spec {
    pub(super) image: String,
    /// Replaces the image's command, unless empty.
    pub(super) command: Vec<String>,
    pub(super) environment: Vec<(&'static str, String)>,
    /// Copied to the same path inside.
    pub(super) files: Vec<PathBuf>,
    /// Published on loopback under the same number, so they survive a restart.
    pub(super) ports: Vec<u16>,
}

#[derive(Debug)]
pub(super) struct Container {
    name: String,
    _guard: Guard,
}

impl Container {
    pub(super) fn start(spec: &Spec) -> Result<Self> {
        let name = unique("broker-kit");
        // The second try catches a container that Docker was still creating when we died.
        let script = r#"for _ in 1 2; do docker rm --force --volumes "$1" | grep -q . && break; sleep 2; done"#;
        let _guard = Guard::new(script, &name)?;
        create(&name, spec)
            .with_context(|| format!("cannot start a container of {}", spec.image))?;
        Ok(Self { name, _guard })
    }

    pub(super) fn exec(&self, program: &str) -> Command {
        let mut command = Command::new("docker");
        command.args(["exec", &self.name, program]);
        command
    }

    pub(super) fn is_running(&self) -> bool {
        docker(["inspect", "--format", "{{.State.Running}}", &self.name])
            .is_ok_and(|state| state.trim() == "true")
    }

    pub(super) fn log(&self) -> String {
        let logs = Command::new("docker").args(["logs", &self.name]).output();
        let bytes = logs.map(|logs| [logs.stdout, logs.stderr].concat());
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        // A signal would reach only the container's first process, which may be a wrapper.
        match signal {
            Signal::STOP => docker(["pause", &self.name]),
            Signal::CONT => docker(["unpause", &self.name]),
            _ => docker(["kill", "--signal", &signal.as_raw().to_string(), &self.name]),
        }
        .map(drop)
    }

    pub(super) fn restart(&self) -> Result<()> {
        docker(["start", &self.name]).map(drop)
    }
}

#[cfg(not(feature = "containers"))]
fn create(_name: &str, _spec: &Spec) -> Result<()> {
    bail!("built without the feature `containers`")
}

#[cfg(feature = "containers")]
fn create(name: &str, spec: &Spec) -> Result<()> {
    use testcontainers::core::IntoContainerPort;
    use testcontainers::runners::AsyncRunner;
    use testcontainers::{GenericImage, ImageExt};

    let image = with_tag(&spec.image);
    let (repository, tag) = image.rsplit_once(':').context("the image has no tag")?;
    let mut request = GenericImage::new(repository, tag)
        .with_container_name(name)
        .with_cmd(&spec.command)
        .with_host_config_modifier(|host| {
            // Docker's default is every interface, and these servers have well-known passwords.
            host.publish_all_ports = Some(false);
            let bindings = host.port_bindings.iter_mut().flat_map(|ports| ports.values_mut());
            for binding in bindings.flatten().flatten() {
                binding.host_ip = Some("127.0.0.1".to_owned());
            }
        });
    for (key, value) in &spec.environment {
        request = request.with_env_var(*key, value);
    }
    for file in &spec.files {
        request = request.with_copy_to(file.display().to_string(), std::fs::read(file)?);
    }
    for &port in &spec.ports {
        request = request.with_mapped_port(port, port.tcp());
    }

    // On a thread of its own, since the caller may be inside a runtime.
    let start = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        // The guard removes the container; this handle would do so as soon as it is dropped.
        std::mem::forget(runtime.block_on(request.start())?);
        Ok(())
    };
    std::thread::spawn(start).join().ok().context("testcontainers panicked")?
}
