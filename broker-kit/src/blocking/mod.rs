//! The kit for programs without async.
//!
//! ```no_run
//! use broker_kit::{Exchange, Json, blocking};
//!
//! fn main() -> Result<(), broker_kit::BoxError> {
//!     let broker = blocking::Broker::connect("amqp://localhost")?;
//!     broker
//!         .worker("images.resize")
//!         .bind(Exchange::topic("images"), "uploaded")
//!         .start(|Json(id): Json<u64>| Ok(println!("resizing {id}")))?;
//!
//!     broker.publisher(Exchange::topic("images")).start()?.publish("uploaded", Json(7))?;
//!     broker.run_until_signal()?;
//!     Ok(())
//! }
//! ```
//!
//! One background thread owns the sockets, so heartbeats and recovery never depend on the caller.
//! Everything else is the async kit's own code, run on the calling thread: a publish is encoded
//! where it is made, and a thread sleeps only when it has to wait.

/// Passes settings on to the async builder in `self.builder`.
macro_rules! settings {
    ($builder:ident: $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`", stringify!($builder), "::", stringify!($name), "`](crate::",
            stringify!($builder), "::", stringify!($name), ").")]
        pub fn $name(self, $($argument: $type),*) -> Self {
            Self { builder: self.builder.$name($($argument),*), ..self }
        }
    )*};
}

mod handler;
mod publisher;
mod runtime;
mod worker;

use std::sync::Arc;

pub use self::handler::{Context, Plain};
pub use self::publisher::{Publisher, PublisherBuilder, Receipt};
use self::runtime::Runtime;
pub use self::worker::{Worker, WorkerBuilder};
use crate::{
    BrokerBuilder, Error, Exchange, Health, QueueInfo, ShutdownReport, Topology, WorkQueue,
};

/// A blocking [`Broker`](crate::Broker). Clones share it.
///
/// When it and all that was made from it are dropped and no worker runs, it shuts down, which
/// waits for what is in flight.
#[derive(Debug, Clone)]
pub struct Broker(Arc<Runtime>);

impl Broker {
    /// See [`Broker::connect`](crate::Broker::connect).
    pub fn connect(uri: impl AsRef<str>) -> Result<Self, Error> {
        Self::connect_with(crate::Broker::builder().uri(uri))
    }

    /// Connects with the settings of a [`Broker::builder`](crate::Broker::builder).
    pub fn connect_with(settings: BrokerBuilder) -> Result<Self, Error> {
        Runtime::connect(settings).map(|runtime| Self(Arc::new(runtime)))
    }

    /// See [`Broker::publisher`](crate::Broker::publisher).
    pub fn publisher(&self, exchange: Exchange) -> PublisherBuilder {
        PublisherBuilder { builder: self.as_async().publisher(exchange), runtime: self.0.clone() }
    }

    /// See [`Broker::worker`](crate::Broker::worker).
    pub fn worker(&self, queue: impl Into<WorkQueue>) -> WorkerBuilder {
        let builder = self.as_async().worker(queue).own_threads();
        WorkerBuilder { builder, runtime: self.0.clone() }
    }

    /// See [`Broker::subscribe`](crate::Broker::subscribe).
    pub fn subscribe(&self, exchange: Exchange, key: impl Into<String>) -> WorkerBuilder {
        self.worker(WorkQueue::temporary()).bind(exchange, key)
    }

    /// See [`Broker::declare`](crate::Broker::declare).
    pub fn declare(&self, topology: Topology) -> Result<Vec<QueueInfo>, Error> {
        self.wait(self.as_async().declare(topology))
    }

    /// See [`Broker::health`](crate::Broker::health).
    pub fn health(&self) -> Health {
        self.as_async().health()
    }

    /// See [`Broker::run_until_signal`](crate::Broker::run_until_signal).
    pub fn run_until_signal(&self) -> Result<ShutdownReport, Error> {
        self.wait(self.as_async().run_until_signal())
    }

    /// See [`Broker::shutdown`](crate::Broker::shutdown).
    pub fn shutdown(&self) -> ShutdownReport {
        self.wait(self.as_async().shutdown())
    }

    /// The async broker beneath, for calls, streams and all else that has no blocking twin.
    /// [`wait`](Self::wait) runs its futures.
    pub fn as_async(&self) -> &crate::Broker {
        &self.0.broker
    }

    /// Runs a future of the async kit on this thread, to its end.
    ///
    /// ```no_run
    /// # use broker_kit::{Exchange, blocking};
    /// # fn run(broker: blocking::Broker) -> Result<(), broker_kit::BoxError> {
    /// let client = broker.wait(broker.as_async().rpc(Exchange::default_exchange()))?;
    /// let reply: String = broker.wait(client.call("greeter", "hello"))?;
    /// # Ok(()) }
    /// ```
    pub fn wait<F: IntoFuture>(&self, future: F) -> F::Output {
        self.0.wait(future.into_future())
    }
}
