//! A stream reader's settings.

use std::fmt;
use std::sync::Arc;

use amqp_engine::QueueKind;
use tokio::sync::mpsc;

use super::feed::{Feed, Source};
use super::{Reader, Start};
use crate::broker::Core;
use crate::error::require_positive;
use crate::handler::Origin;
use crate::{Binding, Broker, Error, Exchange, Queue, Topology};

impl Broker {
    /// A [reader](Reader) of `stream`, which is declared.
    pub fn stream(&self, stream: impl Into<StreamQueue>) -> ReaderBuilder {
        ReaderBuilder {
            core: self.0.clone(),
            queue: stream.into().0,
            topology: Topology::new(),
            prefetch: 200,
            declares: true,
        }
    }
}

/// A stream's name, or a [`Queue::stream`] with its retention.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StreamQueue(Queue);

impl From<Queue> for StreamQueue {
    fn from(queue: Queue) -> Self {
        Self(queue)
    }
}

impl From<String> for StreamQueue {
    fn from(name: String) -> Self {
        Self(Queue::stream(name))
    }
}

impl From<&str> for StreamQueue {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl From<&String> for StreamQueue {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

/// The settings of a [`Reader`].
#[must_use = "a reader does nothing until it is started"]
pub struct ReaderBuilder {
    core: Arc<Core>,
    queue: Queue,
    topology: Topology,
    prefetch: u16,
    declares: bool,
}

impl ReaderBuilder {
    /// Declares `exchange`, and appends what matches `key` there to the stream.
    pub fn bind(mut self, exchange: Exchange, key: impl Into<String>) -> Self {
        let binding = Binding::queue(&exchange.name, &self.queue.name, key);
        self.topology = self.topology.bound(exchange, binding);
        self
    }

    /// How many messages to fetch ahead of the reading; a pack is one. Default: 200.
    pub fn prefetch(self, prefetch: u16) -> Self {
        Self { prefetch, ..self }
    }

    /// Reads a stream that someone else declared, which needs only the read permission.
    pub fn attach(self) -> Self {
        Self { declares: false, ..self }
    }

    /// Declares the stream and begins to read it.
    pub async fn start(self, start: Start) -> Result<Reader, Error> {
        let Self { core, queue, topology, prefetch, declares } = self;
        require_positive("prefetch", prefetch)?;
        if !queue.is(QueueKind::Stream) || queue.name.is_empty() {
            return Err(Error::setting("stream", "give a name, or a named `Queue::stream`"));
        }
        let name = queue.name.clone();
        let origin = Origin::without_worker(core.clone(), &name);
        let topology = if declares { topology.queue(queue) } else { Topology::new() };

        // The broker's credit and the waiting line share the prefetch.
        let half = prefetch.div_ceil(2);
        let (sender, entries) = mpsc::channel(half.into());
        Feed::start(core, Source { name, topology, credit: half }, start, sender).await?;
        let read_up_to = if let Start::After(position) = start { Some(position) } else { None };
        Ok(Reader { entries, opening: None, pack: None, read_up_to, origin })
    }
}

impl fmt::Debug for ReaderBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReaderBuilder").field("stream", &self.queue).finish_non_exhaustive()
    }
}
