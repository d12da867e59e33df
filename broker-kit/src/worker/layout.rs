//! The queues around a work queue `Q`, and where a failed message goes next.
//!
//! ```text
//!  Q.dlx ── return ────────▶ Q ── dead-letters with `dead` ──▶ Q.dlx
//!        ── retry.<delay> ─▶ Q.retry.<delay> ── after its TTL, with `return` ──▶ Q.dlx
//!        ── dead ──────────▶ Q.dlq
//! ```
//!
//! These names and arguments are stored in users' brokers. Changing one needs a migration.

use std::time::Duration;

use amqp_engine::{Binding, Exchange, Queue, QueueKind};

use super::WorkQueue;
use crate::{Error, FailureKind, Topology, millis, secs};

/// The longest TTL that RabbitMQ takes: ten years.
pub(crate) const MAX_DELAY: Duration = secs(315_360_000);

/// The broker's own backstop for a message that keeps being redelivered.
const DELIVERY_LIMIT: i32 = 20;

#[derive(Debug, Clone)]
pub(crate) struct Layout {
    queue: WorkQueue,
    /// `Q.dlx`, unless the queue is too short-lived to have one.
    exchange: Option<String>,
    ladder: Vec<Duration>,
}

/// Where a copy goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Back into the work queue, at once.
    Return,
    Retry(Duration),
    Dead,
}

impl Layout {
    pub(crate) fn new(queue: WorkQueue, ladder: &[Duration]) -> Result<Self, Error> {
        if ladder.iter().any(|delay| !(millis(1)..=MAX_DELAY).contains(delay)) {
            return Err(Error::setting("retry", "each delay is from 1 ms to ten years"));
        }
        if queue.is(QueueKind::Stream) {
            return Err(Error::setting(
                "queue",
                "a stream cannot retry or dead-letter, so a worker cannot consume it",
            ));
        }
        if queue.is(QueueKind::Quorum) && queue.0.name.is_empty() {
            return Err(Error::setting("queue", "the name is empty"));
        }
        queue.check_options()?;
        let exchange = queue.is_durable().then(|| format!("{}.dlx", queue.0.name));
        let ladder = ladder.iter().map(|delay| millis(delay.as_millis() as u64)).collect();
        let layout = Self { queue, exchange, ladder };

        // The broker would strip line breaks, and so declare other names than those we publish to.
        for Queue { name, .. } in &layout.topology().queues {
            if name.len() > 255 || name.contains(['\r', '\n']) {
                return Err(Error::setting(
                    "queue",
                    format!("{name:?} is over 255 bytes or holds a line break"),
                ));
            }
        }
        Ok(layout)
    }

    /// A queue with nothing around it.
    pub(crate) fn bare(queue: &str) -> Self {
        Self { queue: queue.into(), exchange: None, ladder: Vec::new() }
    }

    pub(crate) fn queue(&self) -> &str {
        &self.queue.0.name
    }

    pub(super) fn work_queue(&self) -> &WorkQueue {
        &self.queue
    }

    /// The exchange that copies go to and retries come from.
    pub(super) fn exchange(&self) -> Option<&str> {
        self.exchange.as_deref()
    }

    /// What follows the failure of a message that has failed `earlier` times before.
    pub(super) fn after_failure(&self, kind: FailureKind, earlier: u32) -> Step {
        match (kind, self.ladder.get(earlier as usize)) {
            (FailureKind::Transient, Some(&delay)) => Step::Retry(delay),
            _ => Step::Dead,
        }
    }

    /// Everything to declare, the work queue first.
    pub(super) fn topology(&self) -> Topology {
        let Some(exchange) = self.exchange() else {
            return Topology::new().queue(self.queue.0.clone());
        };
        let mut steps = vec![Step::Return, Step::Dead];
        for delay in self.ladder.iter().copied().map(Step::Retry) {
            if !steps.contains(&delay) {
                steps.push(delay);
            }
        }
        steps.into_iter().fold(
            Topology::new().exchange(Exchange::direct(exchange)),
            |topology, step| {
                let queue = self.queue_for(step, exchange);
                topology
                    .binding(Binding::queue(exchange, &queue.name, step.routing_key()))
                    .queue(queue)
            },
        )
    }

    fn queue_for(&self, step: Step, exchange: &str) -> Queue {
        let dead_letters = |queue: Queue, to: Step| {
            queue
                .argument("x-dead-letter-exchange", exchange)
                .argument("x-dead-letter-routing-key", &to.routing_key())
        };
        // By default the broker's own hop can lose a message, and it is safe only without drop-head.
        let safely = |queue: Queue| {
            queue
                .argument("x-dead-letter-strategy", "at-least-once")
                .argument("x-overflow", "reject-publish")
        };
        match step {
            Step::Return if self.queue.is(QueueKind::Quorum) => {
                let limit =
                    self.queue.0.arguments.get("x-delivery-limit").unwrap_or(DELIVERY_LIMIT.into());
                safely(dead_letters(self.queue.0.clone(), Step::Dead))
                    .argument("x-delivery-limit", limit)
            }
            Step::Return => dead_letters(self.queue.0.clone(), Step::Dead),
            Step::Retry(delay) => {
                let queue = Queue::quorum(format!("{}.{}", self.queue(), step.routing_key()));
                safely(dead_letters(queue, Step::Return))
                    .argument("x-message-ttl", delay.as_millis() as i64)
            }
            // Without a limit of its own, RabbitMQ 4 drops a message that was peeked at 20 times.
            Step::Dead => Queue::quorum(format!("{}.dlq", self.queue()))
                .argument("x-delivery-limit", i32::MAX),
        }
    }
}

impl Step {
    /// Its key on `Q.dlx`.
    pub(super) fn routing_key(self) -> String {
        match self {
            Self::Return => "return".into(),
            Self::Retry(delay) if delay.subsec_millis() == 0 => {
                format!("retry.{}s", delay.as_secs())
            }
            Self::Retry(delay) => format!("retry.{}ms", delay.as_millis()),
            Self::Dead => "dead".into(),
        }
    }
}
