//! RabbitMQ for Rust services: confirmed publishing, workers with retry and a dead-letter queue,
//! and recovery from every broker failure, all on by default.
//!
//! ```no_run
//! use broker_kit::{Broker, Classify, Exchange, Json};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Order { id: u64 }
//! # async fn reserve(_: Order) -> std::io::Result<()> { Ok(()) }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let broker = Broker::connect("amqp://localhost").await?;
//!
//!     broker
//!         .worker("inventory.reserve")
//!         .bind(Exchange::topic("orders.events"), "orders.order.created")
//!         .start(|Json(order): Json<Order>| async move { reserve(order).await.transient() })
//!         .await?;
//!
//!     // Persistent, routed and confirmed, or an error.
//!     let events = broker.publisher(Exchange::topic("orders.events")).await?;
//!     events.publish("orders.order.created", Json(Order { id: 7 })).await?;
//!
//!     broker.run_until_signal().await?;
//!     Ok(())
//! }
//! ```
//!
//! Start at [`Broker`], then [`Publisher`] and [`WorkerBuilder`]. The low-level client beneath
//! is re-exported as [`engine`].

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, missing_docs, unnameable_types, unreachable_pub)]

#[cfg(feature = "admin")]
pub mod admin;
mod backoff;
#[cfg(feature = "blocking")]
pub mod blocking;
mod body;
mod broker;
mod config;
pub mod dedup;
#[cfg(feature = "definitions")]
pub mod definitions;
mod error;
mod handler;
mod link;
#[cfg(doctest)]
mod manual;
pub mod middleware;
#[cfg(feature = "postgres")]
pub mod outbox;
mod pack;
#[cfg(feature = "postgres")]
mod postgres;
mod publisher;
mod rate;
pub mod rpc;
pub mod stream;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod threads;
mod topology;
mod worker;

pub use amqp_engine as engine;
pub use amqp_engine::{
    Array, Binding, Bytes, ConnectOptions, Credentials, Exchange, ExchangeKind, HeaderMatch,
    Heartbeat, Overflow, Properties, PublishError, PublishStats, Queue, QueueInfo, QueueKind,
    Refusal, ShortStr, Table, Tls, Value,
};
/// The version of `axum` that [`Probes::router`] is for.
#[cfg(feature = "axum")]
pub use axum;
/// The version of `object_store` that a [`ClaimCheck`] takes.
#[cfg(feature = "claim-check")]
pub use object_store;
/// The version of `redis` that the kit uses.
#[cfg(feature = "redis")]
pub use redis;
/// The version of `sqlx` that the outbox and the inbox use.
#[cfg(feature = "postgres")]
pub use sqlx;

#[cfg(feature = "claim-check")]
pub use body::ClaimCheck;
pub use body::Compression;
pub use broker::{Broker, BrokerBuilder, Event, Events, Health, Problem, ShutdownReport};
pub use config::{BrokerConfig, PublisherConfig, WorkerConfig};
pub use error::{BoxError, Error};
pub use handler::{
    BatchItem, Classify, Context, Failure, FailureKind, FromMessage, Handler, Json, Message, State,
};
pub use link::{Login, Role};
pub use pack::{MalformedPack, Unpacker};
pub use publisher::{Outgoing, Packing, Publisher, PublisherBuilder, Receipt, WhenFull};
#[cfg(feature = "http")]
pub use telemetry::{ProbeServer, Probes};
pub use topology::Topology;
pub use worker::{Rabbitkit, WorkQueue, Worker, WorkerBuilder, WorkerStats};

use std::time::Duration;

use tokio::time::Instant;

/// `Duration::from_secs`, for a ladder that reads well: `[secs(5), secs(30)]`.
pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// `Duration::from_millis`, to go with [`secs`].
pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Locks `mutex`, poisoned or not: no user code runs under these locks.
#[inline]
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// `start + span`, with a span too long to represent (`Duration::MAX`) cut to decades.
#[inline]
fn after(start: Instant, span: Duration) -> Instant {
    start + span.min(secs(1 << 30))
}

/// Seconds since 1970.
#[inline]
fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
