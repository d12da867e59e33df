//! The answering side.

use std::fmt;
use std::marker::PhantomData;

use super::FAILURE_HEADER;
use crate::{Failure, Handler, Message, Outgoing, PublishError};

/// A handler whose return value is sent as the reply. See
/// [`WorkerBuilder::serve`](crate::WorkerBuilder::serve).
pub struct Replying<H, T>(H, PhantomData<fn() -> T>);

impl<H, T> Replying<H, T> {
    pub(crate) fn new(handler: H) -> Self {
        Self(handler, PhantomData)
    }
}

impl<H: Clone, T> Clone for Replying<H, T> {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl<H, T> fmt::Debug for Replying<H, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replying").finish_non_exhaustive()
    }
}

impl<H, Arguments, S, T> Handler<Arguments, S> for Replying<H, T>
where
    H: Handler<Arguments, S, T>,
    S: Send,
    T: Into<Outgoing<'static>> + 'static,
{
    async fn call(self, request: Message, state: S) -> Result<(), Failure> {
        let reply = self.0.call(request.clone(), state).await?.into();
        // The caller must not hear of a success that can still turn into a failure.
        request.confirm_publishes().await?;
        Ok(send(&request, reply).await?)
    }
}

/// Tells the caller that its request has failed for good. If that cannot be done, its deadline does.
pub(crate) async fn report_failure(request: Message, reason: String) {
    if let Err(error) = send(&request, Outgoing::new("").header(FAILURE_HEADER, &reason)).await {
        tracing::warn!(queue = request.queue(), %error, "cannot tell a caller that its request failed");
    }
}

/// A message that asks for no reply gets none.
async fn send(request: &Message, reply: Outgoing<'_>) -> Result<(), PublishError> {
    let asked = request.properties();
    let Some(reply_to) = asked.reply_to.filter(|address| !address.is_empty()) else {
        return Ok(());
    };
    let reply_to = reply_to.to_string_lossy();
    // The caller may be gone, and older brokers return a direct reply even when it arrives.
    let mut reply = reply.allow_unroutable();
    reply.properties.correlation_id = asked.correlation_id.or(asked.message_id);
    request.0.origin.outlet.outflow()?.send("", &reply_to, reply).await?.await
}
