//! What the tests, drills, benchmarks and demo of broker-kit stand on: real servers that leave
//! nothing behind ([`launcher`]), a [`proxy`] that damages connections, and a few small helpers.

pub mod launcher;
pub mod proxy;
pub mod scripted;
mod support;

pub use launcher::{Cluster, Postgres, RabbitMq, Redis, java, python};
pub use proxy::Proxy;
pub use support::{
    PATIENCE, eventually, eventually_within, soon, unique, wait_until, wait_until_within,
};
