//! Load on queues of its own: rates, latencies, and a verdict on whether anything was lost.

mod ledger;
mod report;
mod run;

use std::time::Duration;

use amqp_engine::{DeleteCondition, Queue, QueueKind};

pub use self::ledger::LoadCounts;
pub use self::report::{Latency, LoadReport};
use super::{AdminError, spare_channel};
use crate::error::require_positive;
use crate::worker::Layout;
use crate::{Broker, Error, WorkQueue, secs};

/// A publisher and a worker on queues of their own, which are deleted at the end. Every message is
/// numbered, and every confirmed one must arrive.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is run"]
pub struct Load {
    queue: String,
    kind: QueueKind,
    duration: Duration,
    drain_timeout: Duration,
    rate: Option<u32>,
    size: usize,
    in_flight: Option<usize>,
    packs: bool,
    /// Whether some messages fail on purpose, so that the ladder and the DLQ carry load too.
    fails: bool,
}

impl Load {
    /// Measures: 256-byte messages through a quorum queue, as fast as they go, for 10 s.
    pub fn perf() -> Self {
        Self {
            queue: own_name("perf"),
            kind: QueueKind::Quorum,
            duration: secs(10),
            drain_timeout: secs(60),
            rate: None,
            size: 256,
            in_flight: None,
            packs: false,
            fails: false,
        }
    }

    /// Endures: 1,000 messages a second for 10 min, while nodes are restarted. One in a hundred
    /// is retried, and one in a thousand dead-lettered.
    pub fn soak() -> Self {
        Self {
            queue: own_name("soak"),
            duration: secs(600),
            // The broker repeats a failed hop out of a delay queue only after three minutes.
            drain_timeout: secs(240),
            rate: Some(1000),
            fails: true,
            ..Self::perf()
        }
    }

    /// How long to publish.
    pub fn duration(self, duration: Duration) -> Self {
        Self { duration, ..self }
    }

    /// How long to wait afterwards for confirmed messages, before they count as lost.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// Publishes on a fixed schedule.
    pub fn rate(self, per_second: u32) -> Self {
        Self { rate: Some(per_second), ..self }
    }

    /// The size of each body, from 16 bytes to 16 MiB.
    pub fn size(self, bytes: usize) -> Self {
        Self { size: bytes, ..self }
    }

    /// How many messages may be on their way to the handler. Default: 1,000, or 10,000 if packed.
    pub fn in_flight(self, messages: usize) -> Self {
        Self { in_flight: Some(messages), ..self }
    }

    /// The work queue's type.
    pub fn queue_kind(self, kind: QueueKind) -> Self {
        Self { kind, ..self }
    }

    /// Lets messages travel in [packs](crate::Packing).
    pub fn packed(self) -> Self {
        Self { packs: true, ..self }
    }

    /// The work queue's name, which the names of all else that it declares begin with.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Publishes for the duration or until `stop` resolves, waits for the rest to arrive, and
    /// deletes its queues. `observe` hears the time and the counts four times a second.
    pub async fn run(
        &self,
        broker: &Broker,
        stop: impl Future<Output = ()>,
        observe: impl FnMut(Duration, LoadCounts),
    ) -> Result<LoadReport, AdminError> {
        require_positive("duration", self.duration)?;
        self.rate.map_or(Ok(()), |rate| require_positive("rate", rate))?;
        self.in_flight.map_or(Ok(()), |messages| require_positive("in_flight", messages))?;
        if !(run::STAMP_BYTES..=16 << 20).contains(&self.size) {
            return Err(Error::setting("size", "a body is from 16 bytes to 16 MiB").into());
        }
        let report = run::run(self, broker, stop, observe).await;
        let cleanup_error = self.clean_up(broker).await.err();
        report.map(|report| LoadReport { cleanup_error, ..report })
    }

    fn work_queue(&self) -> WorkQueue {
        Queue::new(&self.queue, self.kind).into()
    }

    fn ladder(&self) -> Vec<Duration> {
        self.fails.then_some(secs(1)).into_iter().collect()
    }

    async fn clean_up(&self, broker: &Broker) -> Result<(), AdminError> {
        let topology = Layout::new(self.work_queue(), &self.ladder())?.topology();
        let channel = spare_channel(broker).await?;
        for queue in &topology.queues {
            channel.delete_queue(&queue.name, DeleteCondition::Always).await?;
        }
        for exchange in
            topology.exchanges.iter().map(|exchange| &exchange.name).chain([&self.queue])
        {
            channel.delete_exchange(exchange, DeleteCondition::Always).await?;
        }
        Ok(())
    }
}

fn own_name(purpose: &str) -> String {
    format!("broker-kit.{purpose}.{:012x}", fastrand::u64(..1 << 48))
}
