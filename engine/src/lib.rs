//! A low-level AMQP 0-9-1 client for RabbitMQ: one connection, for one life.
//!
//! For recovery, workers and retry, use the `broker-kit` crate, which is built on this one.
//!
//! ```no_run
//! use amqp_engine::{Connection, ConsumeOptions, Publish, Queue};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let connection = Connection::connect(&"amqp://localhost".parse()?).await?;
//! let channel = connection.open_channel().await?;
//! channel.declare_queue(&Queue::quorum("jobs")).await?;
//!
//! // The first await waits for room, the second for the broker's confirm.
//! channel.publish(&Publish::new("", "jobs", "hello")).await?.await?;
//!
//! let mut consumer = channel.consume("jobs", &ConsumeOptions::new()).await?;
//! if let Some(delivery) = consumer.recv().await.transpose()? {
//!     assert_eq!(delivery.body(), "hello");
//!     delivery.ack()?;
//! }
//! connection.close().await?;
//! # Ok(()) }
//! ```
//!
//! # How it behaves
//!
//! - Every future is safe to drop. A late reply goes to nobody, and a channel, consumer or
//!   delivery that nobody came for is closed, cancelled or requeued.
//! - A connection dies once, with one cause, and every waiter gets that cause.
//! - Publishes and acks only record state. One task for each connection writes them in batches:
//!   at once if the socket is idle, with no flush timer on publishes.
//! - Handles keep what they need alive. Dropping the last one closes it cleanly in the
//!   background; call `close` to wait for that before the program ends.

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, missing_docs, unnameable_types, unreachable_pub)]

mod buffers;
mod client;
mod driver;
mod error;
// Public for the simulation, the fuzz targets and the benches, and no part of the promised API.
#[doc(hidden)]
pub mod machine;
mod message;
mod options;
mod publish;
mod queue_options;
mod topology;
mod transport;
mod wakes;

pub use amqp_codec as codec;
pub use amqp_codec::{
    Array, ArrayRef, Decimal, DeliveryMode, LongStr, Properties, ReplyCode, ShortStr, Table,
    TableRef, Value,
};
pub use bytes::Bytes;
pub use rustls;

pub use client::{Acker, Channel, Connection, Consumer, Delivery};
pub use error::{CloseReason, Error};
pub use machine::{ChannelMode, ConsumeOptions, Prefetch, QueueInfo, Settlement, Status, Tuning};
pub use message::Message;
pub use options::{ConnectOptions, Credentials, Heartbeat, Tls};
pub use publish::{
    Body, Confirm, Publish, PublishError, PublishLimits, PublishLog, PublishStats, Refusal,
};
pub use queue_options::{HeaderMatch, Overflow};
pub use topology::{
    Binding, DeleteCondition, Destination, Exchange, ExchangeKind, Lifetime, Queue, QueueKind,
};

/// Locks `mutex`, poisoned or not: no user code runs under these locks, and a destructor that
/// needs one must not panic.
#[inline]
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// `now + span`, with a span too long to represent (`Duration::MAX`) cut to decades.
fn after(now: std::time::Instant, span: std::time::Duration) -> std::time::Instant {
    now + span.min(std::time::Duration::from_secs(1 << 30))
}

/// The time by tokio's clock, which tests can pause.
#[inline]
fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
