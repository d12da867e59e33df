//! What the tests, drills, benchmarks and demo of broker-kit stand on: real servers that leave
//! nothing behind ([`launcher`]) and a few small helpers.

pub mod launcher;
mod support;

pub use launcher::{Cluster, RabbitMq};
pub use support::{PATIENCE, eventually, eventually_within, unique, wait_until, wait_until_within};
