//! The queues and headers of rabbitkit, the Python kit, so that its services and ours can share
//! a queue.
//!
//! ```text
//!  default exchange ── Q ─────────▶ Q ── dead-letters with `Q.dlq` ──▶ default exchange
//!                   ── Q.retry.N ─▶ Q.retry.N ── after its TTL, with `Q` ──▶ default exchange
//!                   ── Q.dlq ─────▶ Q.dlq
//! ```

use std::time::{Duration, UNIX_EPOCH};

use amqp_engine::{Queue, QueueKind, Table};

use super::WorkQueue;
use super::history::{Failed, Names};
use super::layout::{Step, dead_letter_queue};
use super::queue::Scheme;
use crate::{Topology, secs};

pub(super) const NAMES: Names = Names {
    failures: "x-rabbitkit-retry-count",
    exchange: "x-rabbitkit-original-exchange",
    routing_key: "x-rabbitkit-original-routing-key",
    error: "x-rabbitkit-error-message",
    first_failed_at: "x-rabbitkit-first-failed-at",
    last_failed_at: "x-rabbitkit-last-failed-at",
    others: &[QUEUE, ERROR_CATEGORY, ERROR_TYPE],
};
const QUEUE: &str = "x-rabbitkit-original-queue";
const ERROR_CATEGORY: &str = "x-rabbitkit-error-category";
pub(super) const ERROR_TYPE: &str = "x-rabbitkit-error-type";

/// Stands where rabbitkit puts the class of an exception.
pub(super) const OUR_ERROR_TYPE: &str = "Failure";

/// A work queue in the layout of rabbitkit, the Python kit. A worker on it runs beside a rabbitkit
/// service, and each continues the other's retry count.
///
/// The queue's arguments and the worker's [ladder](crate::WorkerBuilder::retry) must be those of
/// the service; the defaults are. This layout's delay queues can lose messages when the broker
/// restarts, so it is a step on the way to the default one.
///
/// ```no_run
/// # use broker_kit::{Broker, Rabbitkit};
/// # async fn run(broker: Broker) -> Result<(), broker_kit::Error> {
/// broker.worker(Rabbitkit::queue("orders")).start(|_: String| async { Ok(()) }).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Rabbitkit {
    queue: Queue,
    kinds: Kinds,
}

/// The types of the queues around the work queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Kinds {
    delay: QueueKind,
    dlq: QueueKind,
}

impl Rabbitkit {
    /// A classic queue, which is what rabbitkit makes of a name.
    pub fn queue(name: impl Into<String>) -> Self {
        Queue::classic(name).into()
    }

    /// The service's `delay_queue_type`. Default: classic.
    pub fn delay_queue_kind(mut self, kind: QueueKind) -> Self {
        self.kinds.delay = kind;
        self
    }

    /// The service's `dlq_queue_type`. Default: that of the work queue.
    pub fn dlq_kind(mut self, kind: QueueKind) -> Self {
        self.kinds.dlq = kind;
        self
    }
}

/// A queue of another type or with arguments, other than those for dead-lettering.
impl From<Queue> for Rabbitkit {
    fn from(queue: Queue) -> Self {
        let work = WorkQueue::from(queue);
        let dlq = if work.is(QueueKind::Quorum) { QueueKind::Quorum } else { QueueKind::Classic };
        Self { queue: work.0, kinds: Kinds { delay: QueueKind::Classic, dlq } }
    }
}

impl From<Rabbitkit> for WorkQueue {
    fn from(Rabbitkit { queue, kinds }: Rabbitkit) -> Self {
        Self(queue, Scheme::Rabbitkit(kinds))
    }
}

/// The queue that `step` leads to, for a message that has been retried `retries` times.
pub(super) fn queue_name(queue: &str, step: Step, retries: u32) -> String {
    match step {
        Step::Return => queue.to_owned(),
        Step::Retry(_) => format!("{queue}.retry.{}", retries + 1),
        Step::Dead => format!("{queue}.dlq"),
    }
}

pub(super) fn topology(work: &Queue, kinds: Kinds, ladder: &[Duration]) -> Topology {
    let dead_letters = |queue: Queue, to: &str| {
        queue.argument("x-dead-letter-exchange", "").argument("x-dead-letter-routing-key", to)
    };
    let dlq = queue_name(&work.name, Step::Dead, 0);
    let mut topology = Topology::new().queue(dead_letters(work.clone(), &dlq));
    topology = match kinds.dlq {
        // Its delivery limit depends on who made it and on which broker, and rabbitkit too takes
        // an existing one as it is.
        QueueKind::Quorum => topology.queue_unless_present(dead_letter_queue(&work.name)),
        kind => topology.queue(Queue::new(dlq, kind)),
    };
    (0..).zip(ladder).fold(topology, |topology, (retries, &delay)| {
        let queue = Queue::new(queue_name(&work.name, Step::Retry(delay), retries), kinds.delay);
        let queue = queue.argument("x-message-ttl", delay.as_millis() as i64);
        topology.queue(dead_letters(queue, &work.name))
    })
}

/// Adds to `headers` what rabbitkit records of a failure that follows `earlier` ones.
pub(super) fn record_failure(
    headers: &mut Table,
    queue: &str,
    ladder: &[Duration],
    step: Step,
    earlier: u32,
    failed: &Failed,
) {
    // It counts retries, and the last failure is not one.
    let failures = earlier.saturating_add(failed.tries);
    let (retries, category) = match step {
        Step::Dead if failures as usize > ladder.len() => (failures - 1, "unknown"),
        Step::Dead => (failures.saturating_sub(1), "permanent"),
        _ => (failures, "transient"),
    };
    let at = humantime::format_rfc3339_seconds(UNIX_EPOCH + secs(failed.at)).to_string();
    let at = at.replace('Z', "+00:00");

    headers.insert(NAMES.failures, i64::from(retries));
    headers.insert(QUEUE, queue);
    headers.insert(ERROR_CATEGORY, category);
    headers.insert(ERROR_TYPE, OUR_ERROR_TYPE);
    headers.insert(NAMES.error, &failed.reason);
    headers.insert(NAMES.last_failed_at, &at);
    if headers.get(NAMES.first_failed_at).is_none() {
        headers.insert(NAMES.first_failed_at, &at);
    }
}
