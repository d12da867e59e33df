//! Middleware from an async function.

use std::fmt;

use futures_util::future::BoxFuture;

use super::{Control, Layer, Service};
use crate::{Error, Failure, Message};

/// Makes middleware of an async function or closure, which decides whether to run what is [`Next`].
///
/// ```no_run
/// use broker_kit::middleware::{self, Next};
/// use broker_kit::{Failure, Message};
///
/// async fn require_tenant(message: Message, next: Next) -> Result<(), Failure> {
///     if message.header("tenant").is_none() {
///         return Err(Failure::permanent("no tenant header"));
///     }
///     next.run(message).await
/// }
///
/// # async fn run(broker: broker_kit::Broker) -> Result<(), broker_kit::Error> {
/// broker
///     .worker("invoices.send")
///     .layer(middleware::from_fn(require_tenant))
///     .start(|_: String| async { Ok(()) })
///     .await?;
/// # Ok(()) }
/// ```
///
/// This allocates for each message, so that [`Next`] has no type parameter. A [`Layer`] written by
/// hand need not.
pub fn from_fn<F, Fut>(function: F) -> FromFn<F>
where
    F: FnOnce(Message, Next) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    FromFn { function, inner: () }
}

/// The middleware that [`from_fn`] makes.
#[derive(Clone)]
pub struct FromFn<F, Inner = ()> {
    function: F,
    inner: Inner,
}

impl<F, Inner> Layer<Inner> for FromFn<F>
where
    FromFn<F, Inner>: Service,
{
    type Service = FromFn<F, Inner>;

    fn wrap(self, inner: Inner, _: &Control) -> Result<Self::Service, Error> {
        Ok(FromFn { function: self.function, inner })
    }
}

impl<F, Fut, Inner: Service> Service for FromFn<F, Inner>
where
    F: FnOnce(Message, Next) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    fn run(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send {
        let Self { function, inner } = self;
        function(message, Next(Box::new(move |message| Box::pin(inner.run(message)))))
    }
}

impl<F, Inner> fmt::Debug for FromFn<F, Inner> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFn").finish_non_exhaustive()
    }
}

type Running = BoxFuture<'static, Result<(), Failure>>;

/// The middleware further in, and the handler.
pub struct Next(Box<dyn FnOnce(Message) -> Running + Send>);

impl Next {
    /// Runs them.
    pub fn run(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send {
        (self.0)(message)
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}
