//! What middleware knows of its worker, and can ask of it.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::broker::Reporter;
use crate::handler::Clock;
use crate::{Event, Failure, FailureKind, Message, lock, millis};

/// A worker's rule for which failures are retried.
pub(crate) type Rule = Arc<dyn Fn(&Failure) -> FailureKind + Send + Sync>;

/// Middleware's handle on the worker that it runs in. Clones share it.
#[derive(Clone)]
pub struct Control(Arc<Shared>);

struct Shared {
    queue: String,
    rule: Rule,
    reporter: Option<Reporter>,
    /// The probe interval of each [`Pause`] that is held.
    pauses: watch::Sender<Vec<Duration>>,
    stopping: watch::Sender<bool>,
    last_tasks: Mutex<Vec<BoxFuture<'static, ()>>>,
    duplicates: AtomicU64,
    replies: AtomicBool,
}

impl Control {
    /// A handle that no worker listens to.
    pub(crate) fn new(queue: &str) -> Self {
        Self::for_worker(queue, Arc::new(Failure::kind), None)
    }

    pub(crate) fn for_worker(queue: &str, rule: Rule, reporter: Option<Reporter>) -> Self {
        Self(Arc::new(Shared {
            queue: queue.to_owned(),
            rule,
            reporter,
            pauses: watch::Sender::default(),
            stopping: watch::Sender::default(),
            last_tasks: Mutex::default(),
            duplicates: AtomicU64::new(0),
            replies: AtomicBool::new(false),
        }))
    }

    /// The worker's queue; empty if the broker names it.
    pub fn queue(&self) -> &str {
        &self.0.queue
    }

    /// What the worker's [rule](crate::WorkerBuilder::classify) makes of `failure`.
    pub fn classify(&self, failure: &Failure) -> FailureKind {
        (self.0.rule)(failure)
    }

    /// Has the worker take only one delivery each `probe_interval`, until the [`Pause`] is dropped.
    ///
    /// What it had prefetched goes back to the queue. So does a message that fails transiently
    /// meanwhile, without using a step of the ladder. A worker that cannot give up its consumer,
    /// such as an ordered one, keeps such a message and runs it again each `probe_interval`.
    pub fn pause(&self, probe_interval: Duration) -> Pause {
        let probe_interval = probe_interval.max(millis(1));
        self.change_pauses(|pauses| pauses.push(probe_interval));
        Pause { worker: self.clone(), probe_interval }
    }

    /// Awaits `future` outside the handler's time-out, which starts afresh afterwards.
    ///
    /// If the worker stops first, this fails. Return that failure, and `message` goes back to its
    /// queue without using a step of the ladder.
    pub async fn wait<T>(
        &self,
        message: &Message,
        future: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        struct Restart<'a>(&'a Message);
        impl Drop for Restart<'_> {
            fn drop(&mut self) {
                self.0.set_clock(Clock::Restarted(Instant::now()));
            }
        }

        message.set_clock(Clock::Stopped);
        let _restart = Restart(message);
        let mut stopping = self.0.stopping.subscribe();
        tokio::select! {
            biased;
            output = future => Ok(output),
            _ = stopping.wait_for(|stopping| *stopping) => Err(Deferred::because("the worker stops")),
        }
    }

    /// Has the worker run `task` when it stops, after the last handler and within the deadline.
    pub fn before_stop(&self, task: impl Future<Output = ()> + Send + 'static) {
        lock(&self.0.last_tasks).push(Box::pin(task));
    }

    /// `None` unless the worker is paused.
    pub(crate) fn probe_interval(&self) -> Option<Duration> {
        self.0.pauses.borrow().iter().max().copied()
    }

    pub(crate) async fn paused(&self) {
        let _ = self.0.pauses.subscribe().wait_for(|pauses| !pauses.is_empty()).await;
    }

    pub(crate) async fn unpaused(&self) {
        let _ = self.0.pauses.subscribe().wait_for(Vec::is_empty).await;
    }

    /// Ends every [`wait`](Self::wait).
    pub(crate) fn begin_stop(&self) {
        self.0.stopping.send_replace(true);
    }

    pub(crate) async fn run_last_tasks(&self) {
        let tasks = std::mem::take(&mut *lock(&self.0.last_tasks));
        join_all(tasks).await;
    }

    /// Notes that the worker [serves](crate::WorkerBuilder::serve) callers, who wait for a reply.
    pub(crate) fn replying(self) -> Self {
        self.0.replies.store(true, Ordering::Relaxed);
        self
    }

    pub(crate) fn replies(&self) -> bool {
        self.0.replies.load(Ordering::Relaxed)
    }

    pub(crate) fn count_duplicate(&self) {
        self.0.duplicates.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn duplicates(&self) -> u64 {
        self.0.duplicates.load(Ordering::Relaxed)
    }

    fn change_pauses(&self, change: impl FnOnce(&mut Vec<Duration>)) {
        let mut event = None;
        self.0.pauses.send_modify(|pauses| {
            let was_running = pauses.is_empty();
            change(pauses);
            let queue = self.queue().to_owned();
            event = match (was_running, pauses.is_empty()) {
                (true, false) => Some(Event::WorkerPaused { queue }),
                (false, true) if !*self.0.stopping.borrow() => {
                    Some(Event::WorkerUnpaused { queue })
                }
                _ => None,
            };
        });
        if let Some((reporter, event)) = self.0.reporter.as_ref().zip(event) {
            reporter.emit(event);
        }
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("queue", &self.queue()).finish_non_exhaustive()
    }
}

/// Keeps a worker [paused](Control::pause) until it is dropped.
#[derive(Debug)]
#[must_use = "the worker goes on as soon as this is dropped"]
pub struct Pause {
    worker: Control,
    probe_interval: Duration,
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.worker.change_pauses(|pauses| {
            let own = pauses.iter().position(|interval| *interval == self.probe_interval);
            own.map(|index| pauses.swap_remove(index));
        });
    }
}

/// The failure of a message that was never tried, and so is put back whatever the worker's rule.
/// Only a paused or stopping worker may see one, or the message would go round without rest.
#[derive(Debug, thiserror::Error)]
#[error("the message was not tried: {0}")]
pub(crate) struct Deferred(String);

impl Deferred {
    pub(crate) fn because(reason: impl fmt::Display) -> Failure {
        Failure::transient(Self(reason.to_string()))
    }

    pub(crate) fn is(failure: &Failure) -> bool {
        failure.find::<Self>().is_some()
    }
}
