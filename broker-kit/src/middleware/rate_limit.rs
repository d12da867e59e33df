//! Spacing the starts of handlers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{Control, Layer, Service};
use crate::error::require_positive;
use crate::rate::Rate;
use crate::{Error, Failure, Message, after, secs};

/// Starts handlers evenly spaced, at no more than a rate. Clones share the rate, so several
/// workers can keep to one limit.
///
/// Waiting for a turn does not count against the handler's time-out, nor hold up a shutdown.
#[derive(Debug, Clone)]
pub struct RateLimit(Result<Arc<Rate>, Error>);

impl RateLimit {
    /// At most `count` messages a second.
    pub fn per_second(count: u32) -> Self {
        Self::new(count, secs(1))
    }

    /// At most `count` messages in each `period`.
    pub fn new(count: u32, period: Duration) -> Self {
        let checked = require_positive("rate", count).and(require_positive("period", period));
        Self(checked.map(|()| Arc::new(Rate::new(count, period))))
    }
}

impl<Inner: Service> Layer<Inner> for RateLimit {
    type Service = RateLimited<Inner>;

    fn wrap(self, inner: Inner, worker: &Control) -> Result<Self::Service, Error> {
        Ok(RateLimited { rate: self.0?, worker: worker.clone(), inner })
    }
}

/// A service inside a [`RateLimit`].
#[derive(Debug, Clone)]
pub struct RateLimited<Inner> {
    rate: Arc<Rate>,
    worker: Control,
    inner: Inner,
}

impl<Inner: Service> Service for RateLimited<Inner> {
    async fn run(self, message: Message) -> Result<(), Failure> {
        let now = Instant::now();
        let never = after(now, Duration::MAX);
        let turn = self.rate.book(now, never).unwrap_or(never);
        if turn > now {
            self.worker.wait(&message, sleep_until(turn)).await?;
        }
        self.inner.run(message).await
    }
}
