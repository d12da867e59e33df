//! The ways to drive an asynchronous client, and which suits each client best.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Acks, Client, Scenario, Server, Shape, Work, Workload};
use crate::message::BULK_SIZE;

/// How an asynchronous client is driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Style {
    pub runtime: Runtime,
    pub pipeline: Pipeline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Runtime {
    /// tokio's current-thread runtime.
    Current,
    /// A task on the multi-thread runtime.
    Multi,
    /// The multi-thread runtime, from the main thread, as in the body of `#[tokio::main]`.
    Main,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Pipeline {
    /// A plain loop: one call after another, receipts awaited oldest first.
    Loop,
    /// Many futures polled by one task.
    Concurrent,
    /// Spawned tasks.
    Tasks,
}

impl Style {
    pub const PLAIN: Self = Self { runtime: Runtime::Current, pipeline: Pipeline::Loop };

    /// The style in which `client` did best when `scripts/bench --all-styles` last compared them.
    pub fn best(client: Client, scenario: &Scenario) -> Self {
        use Client::{Amqprs, Kit, Lapin};
        use Pipeline::{Concurrent, Loop, Tasks};
        use Runtime::{Current, Main, Multi};
        use Workload::{Consume, EndToEnd, Mixed, Paced, Publish, SharedPublisher};

        let shape = &scenario.shape;
        let is_small_on_wire =
            scenario.server == Server::Wire && shape.body_size <= 256 && shape.prefetch > 1;
        let (runtime, pipeline) = match (client, shape.workload, shape.work) {
            (Client::Raw | Client::Blocking, ..) => (Current, Loop),
            (_, SharedPublisher, _) => (Multi, Tasks),
            (Kit, Consume, Work::Compute) => (Multi, Loop),
            (Kit, Consume, _) => (Current, Loop),
            (_, Consume, Work::Compute) => (Multi, Tasks),
            (Lapin | Amqprs, Consume, Work::Yield) => (Multi, Concurrent),
            (_, Consume, Work::Yield | Work::FailOneInFive) => (Current, Concurrent),
            (Lapin | Amqprs, Mixed, _) => (Main, Loop),
            (_, Mixed, _) => (Multi, Loop),
            (Amqprs, Paced(_), _) => (Current, Concurrent),
            (Lapin, Publish, _) if shape.body_size >= 64 << 10 => (Main, Concurrent),
            (Amqprs, Publish, _) if shape.body_size >= BULK_SIZE => (Multi, Tasks),
            // Each of lapin's calls waits for its I/O thread, so they have to overlap.
            (Lapin, Publish, _) if scenario.server == Server::Wire => (Multi, Tasks),
            (Lapin | Amqprs, Consume, _) if is_small_on_wire && shape.acks == Acks::Each => {
                (Multi, Tasks)
            }
            (Lapin, Consume, _) if shape.acks == Acks::Each => (Current, Concurrent),
            (Lapin, Publish | EndToEnd(_), _) => (Current, Concurrent),
            (Lapin, Paced(_), _) => (Multi, Concurrent),
            _ => (Current, Loop),
        };
        Self { runtime, pipeline }
    }

    /// Every style in which `client` can do the work of `shape` without changing what is measured.
    pub fn candidates(client: Client, shape: &Shape) -> Vec<Self> {
        use Pipeline::{Concurrent, Loop, Tasks};

        let runtimes: &[Runtime] = match shape.workload {
            _ if !client.is_async() || client == Client::Outbox => &[Runtime::Current],
            Workload::SharedPublisher => &[Runtime::Multi],
            _ => Runtime::value_variants(),
        };
        let pipelines: &[Pipeline] = match shape.workload {
            _ if !client.is_async() || client == Client::Outbox => &[Loop],
            Workload::SharedPublisher => &[Tasks],
            Workload::RoundTrip | Workload::Call | Workload::Idle => &[Loop],
            Workload::Publish => &[Loop, Concurrent, Tasks],
            Workload::Mixed | Workload::Paced(_) | Workload::EndToEnd(_) => &[Loop, Concurrent],
            // A worker schedules its own handlers.
            Workload::Consume if client.is_kit() => &[Loop],
            // An ack that covers others is only right when they are handled in order.
            Workload::Consume if shape.acks == Acks::MergedByHand && client.is_peer() => &[Loop],
            // A loop would finish these in order.
            Workload::Consume if shape.work == Work::Yield => &[Concurrent, Tasks],
            Workload::Consume => &[Loop, Concurrent, Tasks],
        };
        runtimes
            .iter()
            .flat_map(|&runtime| pipelines.iter().map(move |&pipeline| Self { runtime, pipeline }))
            .collect()
    }
}

impl fmt::Display for Style {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.runtime, self.pipeline)
    }
}
