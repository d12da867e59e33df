//! Ending in order, under one deadline.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Broker, Core};
use crate::{Error, Event, after, lock, secs};

impl Broker {
    /// Waits for SIGTERM or SIGINT, or for a [`shutdown`](Self::shutdown) from elsewhere, and
    /// shuts down.
    pub async fn run_until_signal(&self) -> Result<ShutdownReport, Error> {
        tokio::select! {
            signalled = signal() => signalled.map_err(|cause| Error::Signal(Arc::new(cause)))?,
            () = self.0.shutdown_begun() => {}
        }
        Ok(self.shutdown().await)
    }

    /// Stops deliveries, lets running handlers finish, waits for confirms, makes the acks stick
    /// and closes, all within the [shutdown timeout](crate::BrokerBuilder::shutdown_timeout).
    /// What is cut off is redelivered, or ends with an error.
    ///
    /// It goes on if this future is dropped, and every caller gets the same report.
    pub async fn shutdown(&self) -> ShutdownReport {
        let mut phase = self.0.phase.subscribe();
        let is_first = self.0.phase.send_if_modified(|phase| {
            let was_running = matches!(phase, Phase::Running);
            if was_running {
                *phase = Phase::Draining;
            }
            was_running
        });
        if is_first {
            tokio::spawn(self.0.clone().shut_down());
        }
        match phase.wait_for(|phase| matches!(phase, Phase::Closed(_))).await.as_deref() {
            Ok(Phase::Closed(report)) => report.clone(),
            _ => ShutdownReport::default(),
        }
    }
}

/// What a shutdown, or the stop of one worker, did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Messages that were handled after it began.
    pub finished: u64,
    /// Deliveries that no handler had begun, which went back to their queues.
    pub released: u64,
    /// Handlers and retry copies that the deadline cut off. Their messages are redelivered.
    pub cut_off: u64,
    /// Publishes that the deadline ended as not sent or unknown.
    pub unconfirmed: u64,
    /// Why a close was not clean, so that the last acks may be lost and their messages repeat.
    pub close_error: Option<amqp_engine::Error>,
    /// How long it took.
    pub elapsed: Duration,
}

impl ShutdownReport {
    /// Whether nothing was cut off, so that nothing is lost or will be handled twice.
    pub fn is_clean(&self) -> bool {
        self.cut_off == 0 && self.unconfirmed == 0 && self.close_error.is_none()
    }

    fn add(&mut self, part: Self) {
        self.finished += part.finished;
        self.released += part.released;
        self.cut_off += part.cut_off;
        self.close_error = self.close_error.take().or(part.close_error);
    }
}

impl fmt::Display for ShutdownReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { finished, released, cut_off, unconfirmed, close_error, elapsed } = self;
        write!(
            f,
            "shut down in {elapsed:.1?}: {finished} finished, {released} released, {cut_off} cut off, {unconfirmed} unconfirmed"
        )?;
        close_error.iter().try_for_each(|cause| write!(f, "; the close failed: {cause}"))
    }
}

#[derive(Debug)]
pub(super) enum Phase {
    Running,
    Draining,
    Closed(ShutdownReport),
}

/// The one deadline, and the part of it that waiting for work may use.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Deadlines {
    pub(crate) work: Instant,
    /// A little later, so that a slow handler leaves the last publishes time for their confirms.
    pub(crate) confirms: Instant,
    pub(crate) close: Instant,
}

impl Deadlines {
    /// The end is kept for closing, so that one slow handler does not cost the others their acks.
    pub(crate) fn within(timeout: Duration) -> Self {
        let (now, reserve) = (Instant::now(), (timeout / 5).min(secs(2)));
        Self {
            work: after(now, timeout - reserve),
            confirms: after(now, timeout - reserve / 2),
            close: after(now, timeout),
        }
    }
}

impl Core {
    pub(crate) async fn shutdown_begun(&self) {
        let _ = self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Running)).await;
    }

    async fn shut_down(self: Arc<Self>) {
        let (began, deadlines) = (Instant::now(), Deadlines::within(self.shutdown_timeout));
        self.reporter.emit(Event::ShuttingDown);
        let mut report = ShutdownReport::default();

        // Publishers stay open meanwhile, since handlers publish.
        let workers = {
            let mut members = lock(&self.members);
            members.workers_sealed = true;
            members.workers.clone()
        };
        for part in join_all(workers.iter().map(|worker| worker.stop_by(deadlines))).await {
            report.add(part);
        }

        #[cfg(feature = "postgres")]
        {
            let relays = lock(&self.members).relays.clone();
            join_all(relays.iter().map(|relay| relay.stop_by(deadlines))).await;
        }

        lock(&self.members).outflows_sealed = true;
        let outflows = self.outflows();
        let unconfirmed =
            join_all(outflows.iter().map(|outflow| outflow.finish(deadlines.confirms))).await;
        report.unconfirmed = unconfirmed.into_iter().sum();

        for closed in join_all(self.links().map(|link| link.close(deadlines.close))).await {
            report.close_error = report.close_error.take().or(closed.err());
        }

        self.report_metrics();
        report.elapsed = began.elapsed();
        match report.is_clean() {
            true => tracing::info!("{report}"),
            false => tracing::warn!("{report}"),
        }
        self.phase.send_replace(Phase::Closed(report));
    }
}

#[cfg(unix)]
async fn signal() -> io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

#[cfg(not(unix))]
async fn signal() -> io::Result<()> {
    tokio::signal::ctrl_c().await
}
