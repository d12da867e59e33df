//! Publishing from plain threads.

use std::sync::Arc;
use std::time::Duration;

use super::Runtime;
use crate::{Error, Outgoing, Packing, PublishError, PublishStats, WhenFull, threads};

/// The settings of a [`Publisher`].
#[derive(Debug)]
#[must_use = "start it to get the publisher"]
pub struct PublisherBuilder {
    pub(super) builder: crate::PublisherBuilder,
    pub(super) runtime: Arc<Runtime>,
}

impl PublisherBuilder {
    settings! { PublisherBuilder:
        timeout(timeout: Duration);
        max_in_flight(messages: usize);
        max_bytes_in_flight(bytes: usize);
        max_body_size(bytes: usize);
        rate(per_second: u32);
        when_full(choice: WhenFull);
        packing(packing: Packing);
        attach();
    }

    /// Applies any other setting of the async [builder](crate::PublisherBuilder).
    pub fn configure(
        self,
        change: impl FnOnce(crate::PublisherBuilder) -> crate::PublisherBuilder,
    ) -> Self {
        Self { builder: change(self.builder), ..self }
    }

    /// Declares the exchange, and gives the publisher.
    pub fn start(self) -> Result<Publisher, Error> {
        let publisher = self.runtime.wait(self.builder.into_future())?;
        Ok(Publisher { publisher, runtime: self.runtime })
    }
}

/// A blocking [`Publisher`](crate::Publisher). Any number of threads can share it or its clones,
/// and their confirms are in flight together.
#[derive(Debug, Clone)]
pub struct Publisher {
    publisher: crate::Publisher,
    runtime: Arc<Runtime>,
}

impl Publisher {
    /// Publishes, and waits for the confirm.
    #[inline]
    pub fn publish<'a>(
        &self,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<(), PublishError> {
        self.send(routing_key, message)?.wait()
    }

    /// Waits only for room, so that a loop pipelines. The [`Receipt`] then gives the outcome.
    #[inline]
    pub fn send<'a>(
        &self,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<Receipt, PublishError> {
        self.runtime.wait(self.publisher.send(routing_key, message)).map(Receipt)
    }

    /// See [`Publisher::flush`](crate::Publisher::flush).
    pub fn flush(&self) {
        self.runtime.wait(self.publisher.flush());
    }

    /// See [`Publisher::stats`](crate::Publisher::stats).
    pub fn stats(&self) -> PublishStats {
        self.publisher.stats()
    }
}

/// A blocking [`Receipt`](crate::Receipt).
#[derive(Debug)]
#[must_use = "wait for it to learn whether the broker has the message"]
pub struct Receipt(pub(super) crate::Receipt);

impl Receipt {
    /// Waits for the confirm, or until the publish's deadline.
    #[inline]
    pub fn wait(self) -> Result<(), PublishError> {
        threads::wait(self.0)
    }
}
