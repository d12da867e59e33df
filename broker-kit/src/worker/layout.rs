//! The queues around a work queue `Q`, and where a failed message goes next.
//!
//! ```text
//!  Q.dlx ── return ────────▶ Q ── dead-letters with `dead` ──▶ Q.dlx
//!        ── retry.<delay> ─▶ Q.retry.<delay> ── after its TTL, with `return` ──▶ Q.dlx
//!        ── dead ──────────▶ Q.dlq
//! ```
//!
//! These names and arguments are stored in users' brokers. Changing one needs a migration.
//! The other layout is in [`rabbitkit`].

use std::time::Duration;

use amqp_engine::{Binding, Exchange, Message, Queue, QueueKind, Table};

use super::history::{self, Failed, Names};
use super::queue::Scheme;
use super::{History, WorkQueue, rabbitkit};
use crate::{Error, FailureKind, Topology, millis, secs};

/// The longest TTL that RabbitMQ takes: ten years.
pub(crate) const MAX_DELAY: Duration = secs(315_360_000);

/// The broker's own backstop for a message that keeps being redelivered.
const DELIVERY_LIMIT: i32 = 20;

/// No one reads a DLQ this often, so a delivery limit from here up is as good as none.
#[cfg(any(feature = "admin", feature = "definitions"))]
pub(crate) const HARMLESS_DELIVERY_LIMIT: i64 = 1_000_000;

#[derive(Debug, Clone)]
pub(crate) struct Layout {
    queue: WorkQueue,
    /// `Q.dlx` or rabbitkit's default exchange, unless the queue is too short-lived to have one.
    exchange: Option<String>,
    ladder: Vec<Duration>,
}

/// Where a copy goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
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
        let exchange = match queue.1 {
            Scheme::Own => queue.is_durable().then(|| format!("{}.dlx", queue.0.name)),
            Scheme::Rabbitkit(_) if queue.is_durable() => Some(String::new()),
            Scheme::Rabbitkit(_) => {
                return Err(Error::setting(
                    "queue",
                    "rabbitkit's layout needs a named, durable queue",
                ));
            }
        };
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

    pub(crate) fn work_queue(&self) -> &WorkQueue {
        &self.queue
    }

    /// The exchange that copies go to and retries come from.
    pub(crate) fn exchange(&self) -> Option<&str> {
        self.exchange.as_deref()
    }

    /// What follows the failure of a message that has failed `earlier` times before.
    pub(super) fn after_failure(&self, kind: FailureKind, earlier: u32) -> Step {
        match (kind, self.ladder.get(earlier as usize)) {
            (FailureKind::Transient, Some(&delay)) => Step::Retry(delay),
            _ => Step::Dead,
        }
    }

    /// The headers that copies keep their record in.
    pub(crate) fn names(&self) -> &'static Names {
        match self.queue.1 {
            Scheme::Own => &history::NAMES,
            Scheme::Rabbitkit(_) => &rabbitkit::NAMES,
        }
    }

    /// The key on [`exchange`](Self::exchange) for `step`, after `earlier` failures.
    pub(crate) fn routing_key(&self, step: Step, earlier: u32) -> String {
        match self.queue.1 {
            Scheme::Own => step.routing_key(),
            Scheme::Rabbitkit(_) => rabbitkit::queue_name(self.queue(), step, earlier),
        }
    }

    /// The routing key and the headers of a copy of `message`.
    pub(super) fn copy_of(
        &self,
        message: &Message,
        step: Step,
        failed: Option<&Failed>,
    ) -> (String, Table) {
        let (history, original) = (History::of(message, self), message.properties());
        let routing_key = self.routing_key(step, history.failures);
        if self.queue.1 == Scheme::Own {
            return (routing_key, history.copy_headers(&original, failed));
        }
        let mut headers = history.carried_headers(&original);
        self.names().record_route(&mut headers, history.exchange, history.routing_key);
        if let Some(failed) = failed {
            rabbitkit::record_failure(
                &mut headers,
                self.queue(),
                &self.ladder,
                step,
                history.failures,
                failed,
            );
        }
        (routing_key, headers)
    }

    /// Everything to declare: the work queue, the DLQ, and then the delay queues.
    pub(crate) fn topology(&self) -> Topology {
        if let Scheme::Rabbitkit(kinds) = self.queue.1 {
            return rabbitkit::topology(&self.queue.0, kinds, &self.ladder);
        }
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

    pub(super) fn queue_for(&self, step: Step, exchange: &str) -> Queue {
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
            Step::Dead => dead_letter_queue(self.queue()),
        }
    }
}

/// Without a limit of its own, RabbitMQ 4 drops a message that was peeked at 20 times.
pub(crate) fn dead_letter_queue(queue: &str) -> Queue {
    Queue::quorum(format!("{queue}.dlq")).argument("x-delivery-limit", i32::MAX)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn names(layout: &Layout) -> Vec<String> {
        layout.topology().queues.into_iter().map(|queue| queue.name).collect()
    }

    #[test]
    fn each_distinct_delay_has_one_queue_named_after_it() {
        let ladder =
            [millis(500), secs(30), secs(30), millis(1500), Duration::from_micros(500_900)];
        let layout = Layout::new("q".into(), &ladder).unwrap();
        assert_eq!(
            names(&layout),
            ["q", "q.dlq", "q.retry.500ms", "q.retry.30s", "q.retry.1500ms"]
        );
    }

    #[test]
    fn only_a_transient_failure_climbs_the_ladder_and_only_to_its_end() {
        let layout = Layout::new("q".into(), &[secs(5), secs(30)]).unwrap();
        let transient =
            [0, 1, 2, u32::MAX].map(|n| layout.after_failure(FailureKind::Transient, n));
        assert_eq!(
            transient,
            [Step::Retry(secs(5)), Step::Retry(secs(30)), Step::Dead, Step::Dead]
        );
        assert_eq!(layout.after_failure(FailureKind::Permanent, 0), Step::Dead);
    }

    #[test]
    fn the_users_own_arguments_are_kept() {
        let queue = Queue::quorum("q").argument("x-delivery-limit", 5).argument("x-max-length", 9);
        let declared = Layout::new(queue.into(), &[]).unwrap().topology().queues.remove(0);
        assert_eq!(declared.arguments.get("x-delivery-limit"), Some(5.into()));
        assert_eq!(declared.arguments.get("x-max-length"), Some(9.into()));
    }

    #[test]
    fn a_short_lived_queue_has_nothing_beside_it() {
        let layout = Layout::new(Queue::exclusive("q").into(), &[secs(5)]).unwrap();
        assert_eq!((names(&layout), layout.exchange()), (vec!["q".to_owned()], None));
    }

    #[test]
    fn what_the_broker_would_refuse_or_alter_is_refused_first() {
        let longest = "q".repeat(255 - ".retry.5s".len());
        assert!(Layout::new((&longest).into(), &[secs(5)]).is_ok());
        for (queue, delay) in [
            (Queue::quorum(longest), secs(30)),
            (Queue::quorum("line\nbreak"), secs(5)),
            (Queue::quorum(""), secs(5)),
            (Queue::stream("q"), secs(5)),
            (Queue::quorum("q"), Duration::from_micros(999)),
            (Queue::quorum("q"), MAX_DELAY + millis(1)),
        ] {
            assert!(Layout::new(queue.clone().into(), &[delay]).is_err(), "{queue:?} {delay:?}");
        }
    }
}
