//! Handlers that are not async.

use std::ops::Deref;

use tokio::runtime::Handle;

use super::Receipt;
use crate::{Failure, FromMessage, Handler, Message, Outgoing, PublishError, threads};

/// A function or closure that is not async, as a [`Handler`]. It takes up to four arguments that
/// are [`FromMessage`], and returns `Result<(), Failure>`.
///
/// A blocking worker wraps its handler itself. Name this only to test one, or to give one to an
/// async worker with its [own threads](crate::WorkerBuilder::own_threads).
#[derive(Debug, Clone, Copy)]
pub struct Plain<F>(pub F);

macro_rules! handler_with {
    ($($argument:ident)*) => {
        impl<F, S, T, $($argument),*> Handler<($($argument,)*), S, T> for Plain<F>
        where
            F: FnOnce($($argument),*) -> Result<T, Failure> + Clone + Send + 'static,
            S: Send,
            $($argument: FromMessage<S>,)*
        {
            #[inline]
            async fn call(self, message: Message, state: S) -> Result<T, Failure> {
                self.0($($argument::from_message(&message, &state)?),*)
            }
        }
    };
}

handler_with!(A);
handler_with!(A B);
handler_with!(A B C);
handler_with!(A B C D);

/// A blocking [`Context`](crate::Context): a handler's message, and a publisher tied to it.
#[derive(Debug, Clone)]
pub struct Context {
    context: crate::Context,
    runtime: Handle,
}

impl Context {
    /// Publishes to an exchange that exists already, and waits for the confirm.
    pub fn publish<'a>(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<(), PublishError> {
        self.send(exchange, routing_key, message)?.wait()
    }

    /// Waits only for room. The receipt may be dropped: the worker waits for the confirm.
    pub fn send<'a>(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<Receipt, PublishError> {
        let sending = self.context.send(exchange, routing_key, message);
        threads::wait_on(&self.runtime, sending).map(Receipt)
    }
}

impl Deref for Context {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.context
    }
}

impl<S> FromMessage<S> for Context {
    fn from_message(message: &Message, state: &S) -> Result<Self, Failure> {
        let context = crate::Context::from_message(message, state)?;
        Ok(Self { context, runtime: Handle::try_current()? })
    }
}
