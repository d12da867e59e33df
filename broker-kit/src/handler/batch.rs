//! What a batch handler takes.

use std::ops::Deref;

use super::context::Context;
use crate::{Failure, FromMessage, Message};

/// One message of a batch, with its body as a `T`. See
/// [`WorkerBuilder::start_batch`](crate::WorkerBuilder::start_batch).
#[derive(Debug)]
pub struct BatchItem<T> {
    /// The body, or any other [`FromMessage`](crate::FromMessage) argument.
    pub value: T,
    context: Context,
}

impl<T> BatchItem<T> {
    /// `None` if the message fails already, so that the handler never sees it.
    pub(crate) fn extract<S>(message: &Message, state: &S) -> Option<Self>
    where
        T: FromMessage<S>,
    {
        let value =
            T::from_message(message, state).map_err(|failure| message.leave_failure(failure));
        Some(Self { value: value.ok()?, context: Context(message.clone()) })
    }

    /// Retries or dead-letters this message alone, whatever the handler returns.
    pub fn fail(&self, failure: impl Into<Failure>) {
        self.context.leave_failure(failure.into());
    }
}

impl<T> Deref for BatchItem<T> {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}
