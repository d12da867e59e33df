//! Workers whose handlers are plain functions.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Plain, Runtime};
use crate::middleware::{Endpoint, Layer};
use crate::rpc::Replying;
use crate::{
    Error, Exchange, Failure, FailureKind, Handler, HeaderMatch, Outgoing, ShutdownReport,
    Topology, WorkerStats,
};

/// The settings of a [`Worker`]. Each of its [`concurrency`](Self::concurrency) handlers gets a thread.
#[must_use = "a worker does nothing until it is started"]
pub struct WorkerBuilder<S = (), L = ()> {
    pub(super) builder: crate::WorkerBuilder<S, L>,
    pub(super) runtime: Arc<Runtime>,
}

impl<S, L> WorkerBuilder<S, L> {
    settings! { WorkerBuilder:
        bind(exchange: Exchange, key: impl Into<String>);
        bind_headers(exchange: Exchange, headers: HeaderMatch);
        declare(topology: Topology);
        retry(delays: impl IntoIterator<Item = Duration>);
        classify(rule: impl Fn(&Failure) -> FailureKind + Send + Sync + 'static);
        concurrency(handlers: u16);
        prefetch(deliveries: u16);
        ordered();
        attach();
    }

    /// How long a handler may take. A thread cannot be interrupted, so one that takes longer
    /// runs on, and turns [liveness](crate::Health::is_live) false. Default: 5 min.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.configure(|builder| builder.timeout(timeout))
    }

    /// See [`WorkerBuilder::state`](crate::WorkerBuilder::state).
    pub fn state<T>(self, state: T) -> WorkerBuilder<T, L> {
        self.configure(|builder| builder.state(state))
    }

    /// See [`WorkerBuilder::layer`](crate::WorkerBuilder::layer).
    pub fn layer<M>(self, middleware: M) -> WorkerBuilder<S, (L, M)> {
        self.configure(|builder| builder.layer(middleware))
    }

    /// Applies any other setting of the async [builder](crate::WorkerBuilder).
    pub fn configure<T, M>(
        self,
        change: impl FnOnce(crate::WorkerBuilder<S, L>) -> crate::WorkerBuilder<T, M>,
    ) -> WorkerBuilder<T, M> {
        WorkerBuilder { builder: change(self.builder), runtime: self.runtime }
    }

    /// Declares the topology and starts consuming. The handler is a [plain](Plain) function or closure.
    pub fn start<F, Arguments>(self, handler: F) -> Result<Worker, Error>
    where
        Plain<F>: Handler<Arguments, S>,
        L: Layer<Endpoint<Plain<F>, Arguments, S>>,
    {
        Worker::start(self.runtime, async { self.builder.start(Plain(handler)).await })
    }

    /// See [`WorkerBuilder::serve`](crate::WorkerBuilder::serve).
    pub fn serve<F, Arguments, T>(self, handler: F) -> Result<Worker, Error>
    where
        Plain<F>: Handler<Arguments, S, T>,
        S: Send,
        T: Into<Outgoing<'static>> + 'static,
        L: Layer<Endpoint<Replying<Plain<F>, T>, Arguments, S>>,
    {
        Worker::start(self.runtime, async { self.builder.serve(Plain(handler)).await })
    }
}

impl<S, L> fmt::Debug for WorkerBuilder<S, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.builder.fmt(f)
    }
}

/// A blocking [`Worker`](crate::Worker). It goes on whether or not this handle is kept.
#[derive(Debug, Clone)]
pub struct Worker {
    worker: crate::Worker,
    runtime: Arc<Runtime>,
}

impl Worker {
    /// See [`Worker::stop`](crate::Worker::stop).
    pub fn stop(&self) -> ShutdownReport {
        self.runtime.wait(self.worker.stop())
    }

    /// See [`Worker::queue`](crate::Worker::queue).
    pub fn queue(&self) -> String {
        self.worker.queue()
    }

    /// See [`Worker::stats`](crate::Worker::stats).
    pub fn stats(&self) -> WorkerStats {
        self.worker.stats()
    }

    /// `starting` builds the middleware too, which may need the runtime.
    fn start(
        runtime: Arc<Runtime>,
        starting: impl Future<Output = Result<crate::Worker, Error>>,
    ) -> Result<Self, Error> {
        let started = Self { worker: runtime.wait(starting)?, runtime };
        // This clone keeps the background thread alive for as long as the worker runs.
        let kept = started.clone();
        started.runtime.handle.spawn(async move {
            kept.worker.stopped().await;
            drop(kept);
        });
        Ok(started)
    }
}
