//! Starts real servers on free loopback ports, and leaves nothing running.
//!
//! A server runs in a container, through testcontainers, where Docker has or can pull its image
//! (feature `containers`). Otherwise it is a private process, which `scripts/install` fetches if
//! need be. It ends when its handle is dropped or this process ends, even by `kill -9`.
//!
//! Every call blocks and needs no runtime, so it also works inside one; other tasks of a
//! single-threaded runtime wait meanwhile. Launching returns an error. Operations on a launched
//! server panic instead, as an assertion does.
//!
//! | variable | meaning |
//! |---|---|
//! | `BROKER_KIT_SERVERS` | `auto` (default), `container` or `private` |
//! | `RABBITMQ_VERSION` | `4.2.5` (default), `3.13.7`, `3.10.8` |
//! | `RABBITMQ_IMAGE`, `REDIS_IMAGE`, `POSTGRES_IMAGE` | another image than the official one |
//! | `AMQP_URL` | an existing broker, for [`Target`] alone |
//! | `BROKER_KIT_CACHE` | where servers are installed (default `~/.cache/broker-kit`) |

mod container;
mod guard;
mod install;
mod port;
mod postgres;
mod rabbitmq;
mod redis;
mod server;

pub use install::{java, python};
pub(crate) use port::Port;
pub use postgres::Postgres;
pub use rabbitmq::{
    Alarm, Builder, Cluster, ConnectionInfo, Permissions, QueueCounts, RabbitMq, Target, Tls,
};
pub use redis::Redis;

/// The value of an environment variable, unless it is unset or blank.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Tells the user what the launcher does. Bypasses the test harness's capture, since it explains
/// a wait that would otherwise look like a hang.
fn say(message: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "broker-kit: {message}");
}

/// Unwraps the result of an operation, showing the chain of causes without a backtrace.
#[track_caller]
fn must<T>(result: anyhow::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error:#}"),
    }
}

/// The server in `cell`, launched on first use. A failed launch is not repeated for every test.
#[track_caller]
fn launch_once<T>(
    cell: &'static std::sync::OnceLock<anyhow::Result<T>>,
    launch: impl FnOnce() -> anyhow::Result<T>,
) -> &'static T {
    match cell.get_or_init(launch) {
        Ok(server) => server,
        Err(error) => panic!("cannot launch a shared server: {error:#}"),
    }
}
