//! A time-out for part of the stack.

use std::time::Duration;

use super::{Control, Layer, Service};
use crate::error::require_positive;
use crate::{Error, Failure, Message};

/// Drops what is inside it after a time, as a transient failure.
///
/// The worker's own [time-out](crate::WorkerBuilder::timeout) drops the middleware too. This one
/// is a failure that the middleware around it gets to see.
#[derive(Debug, Clone)]
pub struct Timeout<Inner = ()> {
    limit: Duration,
    inner: Inner,
}

impl Timeout {
    /// Allows each message `limit`.
    pub fn new(limit: Duration) -> Self {
        Self { limit, inner: () }
    }
}

impl<Inner: Service> Layer<Inner> for Timeout {
    type Service = Timeout<Inner>;

    fn wrap(self, inner: Inner, _: &Control) -> Result<Self::Service, Error> {
        require_positive("timeout", self.limit)?;
        Ok(Timeout { limit: self.limit, inner })
    }
}

impl<Inner: Service> Service for Timeout<Inner> {
    async fn run(self, message: Message) -> Result<(), Failure> {
        let Self { limit, inner } = self;
        tokio::time::timeout(limit, inner.run(message)).await.map_err(|elapsed| {
            let context = format!("the handler timed out after {limit:?}");
            Failure::transient(anyhow::Error::new(elapsed).context(context))
        })?
    }
}
