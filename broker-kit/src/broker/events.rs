//! What happens to connections and consumers, for logs and for whoever listens.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::broadcast;

use crate::{Error, Role};

/// How many events a slow listener may fall behind.
const BACKLOG: usize = 256;

/// Something that happened. None of it needs action: the kit recovers by itself.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// A connection opened.
    #[non_exhaustive]
    Connected {
        /// Which one.
        role: Role,
        /// The host and port.
        node: String,
    },
    /// A connection ended.
    #[non_exhaustive]
    Disconnected {
        /// Which one.
        role: Role,
        /// Why.
        cause: amqp_engine::Error,
    },
    /// One attempt to connect failed; more follow.
    #[non_exhaustive]
    ConnectFailed {
        /// Which connection.
        role: Role,
        /// Why.
        cause: Error,
    },
    /// The broker has an alarm, and takes no publishes.
    #[non_exhaustive]
    Blocked {
        /// Which connection.
        role: Role,
        /// The broker's words.
        reason: Arc<str>,
    },
    /// The broker takes publishes again.
    #[non_exhaustive]
    Unblocked {
        /// Which connection.
        role: Role,
    },
    /// A worker began, or went back, to consuming.
    #[non_exhaustive]
    ConsumerStarted {
        /// Its queue.
        queue: String,
    },
    /// A worker lost its consumer.
    #[non_exhaustive]
    ConsumerLost {
        /// Its queue.
        queue: String,
        /// Why.
        cause: amqp_engine::Error,
    },
    /// One attempt to restore something failed; more follow.
    #[non_exhaustive]
    RecoveryFailed {
        /// The publisher, worker, topology or credentials.
        what: String,
        /// Why.
        cause: Error,
    },
    /// A worker holds all the failed messages that it may, waiting for their retry copies to be
    /// taken, and gets no new ones.
    #[non_exhaustive]
    WorkerStalled {
        /// Its queue.
        queue: String,
    },
    /// A stalled worker goes on.
    #[non_exhaustive]
    WorkerResumed {
        /// Its queue.
        queue: String,
    },
    /// Middleware, such as a circuit breaker, has a worker take nothing but probes.
    #[non_exhaustive]
    WorkerPaused {
        /// Its queue.
        queue: String,
    },
    /// A paused worker goes on.
    #[non_exhaustive]
    WorkerUnpaused {
        /// Its queue.
        queue: String,
    },
    /// Shutdown began.
    ShuttingDown,
    /// This listener fell behind, and missed this many events.
    Missed(u64),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connected { role, node } => write!(f, "{role} connection open to {node}"),
            Self::Disconnected { role, cause } => write!(f, "{role} connection ended: {cause}"),
            Self::ConnectFailed { role, cause } => {
                write!(f, "{role} connection failed to open: {cause}")
            }
            Self::Blocked { role, reason } => write!(f, "{role} connection blocked: {reason}"),
            Self::Unblocked { role } => write!(f, "{role} connection unblocked"),
            Self::ConsumerStarted { queue } => write!(f, "consuming {queue:?}"),
            Self::ConsumerLost { queue, cause } => {
                write!(f, "lost the consumer of {queue:?}: {cause}")
            }
            Self::RecoveryFailed { what, cause } => write!(f, "cannot restore {what} yet: {cause}"),
            Self::WorkerStalled { queue } => {
                write!(f, "{queue:?} is stalled: retry copies are not being taken")
            }
            Self::WorkerResumed { queue } => write!(f, "{queue:?} is no longer stalled"),
            Self::WorkerPaused { queue } => write!(f, "{queue:?} is paused, but for probes"),
            Self::WorkerUnpaused { queue } => write!(f, "{queue:?} is no longer paused"),
            Self::ShuttingDown => f.write_str("shutting down"),
            Self::Missed(count) => write!(f, "missed {count} events"),
        }
    }
}

/// A [`Stream`] of [`Event`]s, from [`Broker::events`](crate::Broker::events).
pub struct Events(BoxStream<'static, Event>);

impl Events {
    /// The next event; `None` once the broker handle and all made from it are gone.
    pub async fn recv(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Reporter(broadcast::Sender<Event>);

impl Reporter {
    pub(super) fn new() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }

    pub(crate) fn emit(&self, event: Event) {
        match event {
            Event::Connected { .. }
            | Event::Unblocked { .. }
            | Event::ConsumerStarted { .. }
            | Event::WorkerResumed { .. }
            | Event::WorkerUnpaused { .. }
            | Event::ShuttingDown => tracing::info!("{event}"),
            _ => tracing::warn!("{event}"),
        }
        let _nobody_listens = self.0.send(event);
    }

    pub(super) fn subscribe(&self) -> Events {
        let events = stream::unfold(self.0.subscribe(), |mut receiver| async move {
            match receiver.recv().await {
                Ok(event) => Some((event, receiver)),
                Err(broadcast::error::RecvError::Lagged(count)) => {
                    Some((Event::Missed(count), receiver))
                }
                Err(broadcast::error::RecvError::Closed) => None,
            }
        });
        Events(events.fuse().boxed())
    }
}
