//! Middleware wraps a handler. Add it with [`WorkerBuilder::layer`](crate::WorkerBuilder::layer);
//! the first one added is the outermost.
//!
//! The kit has a [`Timeout`], a [`RateLimit`] and a [`CircuitBreaker`]. Write your own with
//! [`from_fn`], or as a [`Layer`].

mod breaker;
mod control;
mod function;
mod rate_limit;
mod timeout;

pub use self::breaker::{CircuitBreaker, Guarded};
pub use self::control::{Control, Pause};
pub(crate) use self::control::{Deferred, Rule};
pub use self::function::{FromFn, Next, from_fn};
pub use self::rate_limit::{RateLimit, RateLimited};
pub use self::timeout::Timeout;
pub use crate::handler::Endpoint;
use crate::{Error, Failure, Message};

/// A handler with any middleware around it. It is cloned for each message.
pub trait Service: Clone + Send + 'static {
    /// Handles one message.
    fn run(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Wraps a [`Service`] in another.
pub trait Layer<Inner> {
    /// The service that it makes.
    type Service: Service;

    /// Puts this middleware around `inner`. It is called once, when the worker starts, and
    /// an error fails the start.
    fn wrap(self, inner: Inner, worker: &Control) -> Result<Self::Service, Error>;
}

/// No middleware.
impl<Inner: Service> Layer<Inner> for () {
    type Service = Inner;

    fn wrap(self, inner: Inner, _: &Control) -> Result<Inner, Error> {
        Ok(inner)
    }
}

/// The first around the second.
impl<Inner, First, Second> Layer<Inner> for (First, Second)
where
    First: Layer<Second::Service>,
    Second: Layer<Inner>,
{
    type Service = First::Service;

    fn wrap(self, inner: Inner, worker: &Control) -> Result<Self::Service, Error> {
        self.0.wrap(self.1.wrap(inner, worker)?, worker)
    }
}
