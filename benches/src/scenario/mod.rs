//! What is measured, as data.

pub mod catalog;
mod style;
pub mod target;

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use self::style::{Pipeline, Runtime, Style};
use self::target::Goal;

/// One row of the table: a shape of work against one server.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: String,
    pub server: Server,
    pub group: Group,
    pub shape: Shape,
    pub clients: Vec<Client>,
    pub targets: Vec<(Client, Goal)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Server {
    /// Confirms and delivers at once, so that the client is the limit.
    Wire,
    Rabbitmq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Client {
    /// A blocking socket and pre-encoded bytes: the physical limit.
    Raw,
    Engine,
    Kit,
    /// The kit's blocking API.
    Blocking,
    Lapin,
    Amqprs,
    /// A worker inside a circuit breaker, a rate limit that it never reaches, and a time-out.
    Middleware,
    /// A strictly ordered worker.
    Ordered,
    /// A worker that deduplicates in memory.
    MemoryDedup,
    /// A worker that deduplicates in Redis.
    RedisDedup,
    /// A handler that records each message in a transaction of PostgreSQL.
    Inbox,
    /// A relay from an outbox in PostgreSQL.
    Outbox,
    /// The kit, recording its metrics for Prometheus.
    Metrics,
    /// The kit, recording every span for OpenTelemetry.
    Traces,
    Gzip,
    Zstd,
    /// The kit, with every body in a folder of the local disk.
    ClaimCheck,
}

impl Client {
    pub fn is_async(self) -> bool {
        !matches!(self, Self::Raw | Self::Blocking)
    }

    pub fn is_peer(self) -> bool {
        matches!(self, Self::Lapin | Self::Amqprs)
    }

    /// Whether it is the async kit, plain or with one of its optional parts.
    pub fn is_kit(self) -> bool {
        self.is_async() && !self.is_peer() && self != Self::Engine
    }

    /// Whether its rate on RabbitMQ is far from what the broker allows the other clients.
    pub fn sets_own_pace(self, shape: &Shape) -> bool {
        matches!(self, Self::Inbox | Self::Gzip | Self::Zstd | Self::ClaimCheck)
            || self == Self::Kit && shape.packed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Main,
    /// Shapes that nobody tuned for.
    Untuned,
    /// The kit's optional parts, each beside the plain kit.
    Parts,
    /// Further points for the chart of latency against load.
    Sweep,
}

/// The work itself, the same for every client.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub workload: Workload,
    pub body_size: usize,
    /// Publishes that may await their confirms at once.
    pub window: usize,
    pub prefetch: u16,
    /// Routing keys that publishes take in turn.
    pub keys: usize,
    pub queues: usize,
    pub queue_type: QueueType,
    /// Whether messages carry ten headers, of which a consumer reads one.
    pub headers: bool,
    pub tls: bool,
    /// Whether the kit packs. Every other client sends one message for each item.
    pub packed: bool,
    pub work: Work,
    pub acks: Acks,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Workload {
    /// Confirmed publishes, as fast as the window allows.
    Publish,
    /// As many tasks as the window is wide share one publisher, each awaiting its own confirms.
    SharedPublisher,
    /// One confirmed publish at a time, each timed.
    RoundTrip,
    /// Round trips beside a stream of 1 MiB publishes on another channel.
    Mixed,
    /// Publishes on a fixed schedule, timed from the scheduled moment to the confirm.
    Paced(Load),
    /// Draining a backlog.
    Consume,
    /// Publishes timed from the scheduled moment to the handler.
    EndToEnd(Load),
    /// Requests and their replies, as many at once as the window is wide. Lone ones are timed.
    Call,
    /// A consumer and a publisher with nothing to do.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Load {
    Unpaced,
    PerSecond(u64),
    /// A share of what the better peer carries end to end. The harness turns it into a rate.
    PercentOfPeerCeiling(u64),
}

impl Workload {
    pub fn load(self) -> Load {
        match self {
            Self::Paced(load) | Self::EndToEnd(load) => load,
            _ => Load::Unpaced,
        }
    }

    pub fn rate(self) -> Option<u64> {
        match self.load() {
            Load::PerSecond(rate) => Some(rate),
            Load::Unpaced | Load::PercentOfPeerCeiling(_) => None,
        }
    }

    pub fn measures_throughput(self) -> bool {
        matches!(
            self,
            Self::Publish | Self::SharedPublisher | Self::Consume | Self::EndToEnd(Load::Unpaced)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueType {
    Quorum,
    Classic,
    Stream,
}

impl QueueType {
    /// What a consumer must say to be given the backlog.
    pub fn consumer_arguments(self) -> &'static [(&'static str, &'static str)] {
        if self == Self::Stream { &[("x-stream-offset", "first")] } else { &[] }
    }
}

/// What a handler does after it has checked its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Nothing,
    /// Suspends one to four times, so that handlers finish out of order.
    Yield,
    /// Computes for 200 µs.
    Compute,
    /// Fails one call in five: the message is republished, and acked once the copy is confirmed.
    FailOneInFive,
}

/// How a peer acknowledges. The engine and the kit merge by themselves, and `raw` always does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Acks {
    Each,
    MergedByHand,
}

/// Deliveries that one ack merged by hand covers.
pub const ACK_BATCH: u64 = 50;

macro_rules! display_as_on_the_command_line {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )*};
}

display_as_on_the_command_line!(Server, Client, Runtime, Pipeline);
