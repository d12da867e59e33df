//! Runs broker-kit side by side with other AMQP clients. Start it with `scripts/bench`.
//!
//! The [`harness`] takes each [`scenario`] in turn, and runs its [`clients`] interleaved, each in a
//! process of its own, against the [`wire`] server or RabbitMQ. The clients share one [`workload`]
//! and one [`message`]. The medians go into a [`report`].

pub mod clients;
pub mod harness;
pub mod message;
pub mod protocol;
pub mod report;
pub mod scenario;
pub mod wire;
pub mod workload;
