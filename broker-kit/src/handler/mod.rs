//! Handlers: async functions whose result settles a message.

mod batch;
mod context;
mod extract;
mod failure;
mod message;

pub use batch::BatchItem;
pub use context::Context;
pub(crate) use context::Outlet;
pub use extract::{FromMessage, Json, State};
pub use failure::{Classify, Failure, FailureKind};
pub use message::Message;
pub(crate) use message::{Clock, Origin};

use std::fmt;
use std::marker::PhantomData;

use crate::middleware::Service;

/// An async function or closure that handles one message.
///
/// It takes up to four arguments that are [`FromMessage`], and returns `Result<(), Failure>`.
/// `Ok` acks the message. A [`Failure`], which `?` makes from any error, sends it up the retry
/// ladder or to the dead-letter queue. A closure is cloned for each message, with what it captures.
///
/// ```no_run
/// # use broker_kit::{Broker, Context, Json};
/// # #[derive(Clone)] struct Pool;
/// # impl Pool { async fn insert(&self, _: u64) -> std::io::Result<()> { Ok(()) } }
/// # async fn run(broker: Broker, pool: Pool) -> Result<(), broker_kit::Error> {
/// broker
///     .worker("orders.store")
///     .start(move |Json(id): Json<u64>, context: Context| async move {
///         pool.insert(id).await?;
///         context.publish("orders.events", "orders.order.stored", Json(id)).await?;
///         Ok(())
///     })
///     .await?;
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a message handler",
    note = "a handler is an async function or closure that is `Clone + Send`, and returns `Result<(), Failure>`",
    note = "its arguments, up to four and with their types written out, are `Json<T>`, `String`, `Bytes`, `Vec<u8>`, `Message`, `Context` or `State<S>`"
)]
pub trait Handler<Arguments, S = (), T = ()>: Clone + Send + 'static {
    /// Takes the arguments from `message`, and runs.
    fn call(self, message: Message, state: S) -> impl Future<Output = Result<T, Failure>> + Send;
}

macro_rules! handler_with {
    ($($argument:ident)*) => {
        impl<F, Fut, S, T, $($argument),*> Handler<($($argument,)*), S, T> for F
        where
            F: FnOnce($($argument),*) -> Fut + Clone + Send + 'static,
            Fut: Future<Output = Result<T, Failure>> + Send,
            S: Send,
            $($argument: FromMessage<S>,)*
        {
            #[inline]
            async fn call(self, message: Message, state: S) -> Result<T, Failure> {
                let handling = self($($argument::from_message(&message, &state)?),*);
                handling.await
            }
        }
    };
}

handler_with!(A);
handler_with!(A B);
handler_with!(A B C);
handler_with!(A B C D);

/// A handler with its state: the innermost [`Service`].
pub struct Endpoint<H, Arguments, S> {
    handler: H,
    state: S,
    arguments: PhantomData<fn(Arguments)>,
}

impl<H, Arguments, S> Endpoint<H, Arguments, S> {
    pub(crate) fn new(handler: H, state: S) -> Self {
        Self { handler, state, arguments: PhantomData }
    }
}

impl<H: Clone, Arguments, S: Clone> Clone for Endpoint<H, Arguments, S> {
    fn clone(&self) -> Self {
        Self::new(self.handler.clone(), self.state.clone())
    }
}

impl<H, Arguments, S> fmt::Debug for Endpoint<H, Arguments, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}

impl<H, Arguments, S> Service for Endpoint<H, Arguments, S>
where
    H: Handler<Arguments, S>,
    Arguments: 'static,
    S: Clone + Send + 'static,
{
    #[inline]
    fn run(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send {
        self.handler.call(message, self.state)
    }
}
