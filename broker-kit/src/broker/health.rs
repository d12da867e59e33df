//! Readiness and liveness.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Broker;
use super::shutdown::Phase;
use crate::{Role, lock};

impl Broker {
    /// The answer for readiness and liveness probes. It needs no runtime, so a thread of its own
    /// can still ask when the runtime is stuck.
    pub fn health(&self) -> Health {
        let core = &self.0;
        let mut problems: Vec<_> =
            core.links().into_iter().filter_map(|link| link.problem()).collect();
        if !matches!(*core.phase.borrow(), Phase::Running) {
            problems.push(Problem::Draining);
        }
        if core.pulse.is_stuck() {
            problems.push(Problem::RuntimeStuck);
        }
        let members = lock(&core.members);
        for worker in &members.workers {
            worker.problems(core.pulse.timeout, &mut problems);
        }
        problems.extend(members.readers.iter().filter_map(|reader| reader.upgrade()?.problem()));
        Health { problems }
    }
}

/// How the service stands, at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Health {
    problems: Vec<Problem>,
}

impl Health {
    /// Whether the service can do its work now: there is no problem at all.
    pub fn is_ready(&self) -> bool {
        self.problems.is_empty()
    }

    /// Whether the process makes progress. An absent broker never makes this false, since a
    /// restart would not help.
    pub fn is_live(&self) -> bool {
        !self
            .problems
            .iter()
            .any(|problem| matches!(problem, Problem::RuntimeStuck | Problem::WorkerStuck(_)))
    }

    /// All that is wrong.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

/// One reason not to be ready.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// This connection is down.
    Disconnected(Role),
    /// The broker has an alarm, and does not read this connection.
    Blocked(Role),
    /// Shutdown has begun.
    Draining,
    /// The worker or stream reader on this queue has no consumer.
    ConsumerMissing(String),
    /// See [`Event::WorkerStalled`](crate::Event::WorkerStalled).
    WorkerStalled(String),
    /// The runtime does not run its tasks. Not live.
    RuntimeStuck,
    /// A handler on this queue blocks its thread past its time-out. Not live.
    WorkerStuck(String),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disconnected(role) => write!(f, "the {role} connection is down"),
            Self::Blocked(role) => write!(f, "the {role} connection is blocked by a broker alarm"),
            Self::Draining => f.write_str("shutting down"),
            Self::ConsumerMissing(queue) => write!(f, "no consumer on {queue:?}"),
            Self::WorkerStalled(queue) => {
                write!(f, "{queue:?} waits for its retry copies to be taken")
            }
            Self::RuntimeStuck => f.write_str("the async runtime is stuck"),
            Self::WorkerStuck(queue) => write!(f, "a handler on {queue:?} is stuck"),
        }
    }
}

/// A task that shows the runtime to be turning.
pub(super) struct Pulse {
    last_beat: Arc<Mutex<Instant>>,
    timeout: Duration,
}

impl Pulse {
    pub(super) fn start(timeout: Duration) -> Self {
        let last_beat = Arc::new(Mutex::new(Instant::now()));
        let watched = Arc::downgrade(&last_beat);
        tokio::spawn(async move {
            while watched.upgrade().map(|last_beat| *lock(&last_beat) = Instant::now()).is_some() {
                tokio::time::sleep(timeout / 8).await;
            }
        });
        Self { last_beat, timeout }
    }

    fn is_stuck(&self) -> bool {
        lock(&self.last_beat).elapsed() > self.timeout
    }
}
