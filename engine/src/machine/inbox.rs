//! A consumer's settings, and the deliveries that wait for it.

use std::collections::VecDeque;
use std::task::Waker;

use amqp_codec::{Table, Value};

use super::Settlement;
use super::intake::Backlog;
use crate::wakes::Wakes;
use crate::{Error, Message};

/// How many bytes may wait for a consumer that no prefetch holds back, for each [`Backlog`].
const LONG_BYTES: usize = 32 << 20;
const OVERRUN_BYTES: usize = 128 << 20;
const FULL_BYTES: usize = 512 << 20;

/// How many unsettled deliveries the broker may send to one consumer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Prefetch(pub u16);

impl Prefetch {
    /// No limit on a classic queue; 2,000 on a quorum queue.
    pub const UNLIMITED: Self = Self(0);
}

impl Default for Prefetch {
    fn default() -> Self {
        Self(200)
    }
}

/// How to consume a queue. By default each delivery must be settled.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ConsumeOptions {
    /// `None` takes the channel's [`qos`](crate::Channel::qos), which starts at 200.
    pub prefetch: Option<Prefetch>,
    /// The consumer's tag; `None` generates one.
    pub tag: Option<String>,
    /// Whether the broker forgets each message as it sends it.
    pub no_ack: bool,
    /// Whether to be the queue's only consumer. Quorum queues ignore it.
    pub exclusive: bool,
    /// Arguments such as `x-priority` and `x-stream-offset`.
    pub arguments: Table,
}

impl ConsumeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the unsettled deliveries to `count`.
    #[must_use]
    pub fn prefetch(self, count: u16) -> Self {
        Self { prefetch: Some(Prefetch(count)), ..self }
    }

    /// Names the consumer.
    #[must_use]
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Needs no acks, and loses what is on its way when the connection fails.
    ///
    /// No prefetch holds such a consumer back. With 32 MiB waiting for it, the connection stops
    /// reading, unless it awaits a reply or a confirm; at 128 MiB the consumer then ends with
    /// [`Error::ConsumerOverrun`].
    #[must_use]
    pub fn no_ack(self) -> Self {
        Self { no_ack: true, ..self }
    }

    /// Keeps other consumers off the queue.
    #[must_use]
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    /// Sets an argument.
    #[must_use]
    pub fn argument<'a>(mut self, key: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.arguments.insert(key, value);
        self
    }

    /// What becomes of a delivery that is dropped unsettled; `None` if it needs no settling.
    pub(crate) fn when_dropped(&self) -> Option<Settlement> {
        if self.no_ack {
            None
        } else if self.arguments.get("x-stream-offset").is_some() {
            // On a stream an ack only grants credit, and older brokers take nothing else.
            Some(Settlement::Ack)
        } else {
            Some(Settlement::Requeue)
        }
    }
}

/// A delivery, as the machine hands it over.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// The message.
    pub message: Message,
    /// Its number on the channel.
    pub tag: u64,
    /// Whether the broker has delivered it before.
    pub redelivered: bool,
}

#[derive(Debug)]
pub(super) struct Inbox {
    pub(super) queue: String,
    pub(super) prefetch: Prefetch,
    pub(super) when_dropped: Option<Settlement>,
    pub(super) stage: Stage,
    /// Whether a handle may still come for deliveries.
    pub(super) attended: bool,
    /// Whether the broker cancelled it.
    pub(super) lost: bool,
    /// Why the deliveries stopped, unless we asked for it.
    pub(super) failure: Option<Error>,
    pub(super) waker: Option<Waker>,
    /// The tags that came for a handle that is gone. They go back once the cancel is confirmed;
    /// any sooner, and they would come straight back with another delivery counted.
    pub(super) unseen: Vec<u64>,
    deliveries: VecDeque<Received>,
    bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Live,
    Cancelling,
    Ended,
}

impl Inbox {
    pub(super) fn new(queue: &str, prefetch: Prefetch, options: &ConsumeOptions) -> Self {
        Self {
            queue: queue.to_owned(),
            prefetch: if options.no_ack { Prefetch::UNLIMITED } else { prefetch },
            when_dropped: options.when_dropped(),
            stage: Stage::Live,
            attended: true,
            lost: false,
            failure: None,
            waker: None,
            unseen: Vec::new(),
            deliveries: VecDeque::new(),
            bytes: 0,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, received: Received, wakes: &mut Wakes) {
        self.bytes += received.message.size() + size_of::<Received>();
        self.deliveries.push_back(received);
        wakes.tasks.extend(self.waker.take());
    }

    /// Moves all waiting deliveries to the empty `batch`, whose allocation it keeps for the next.
    pub(super) fn take(&mut self, batch: &mut VecDeque<Received>) {
        std::mem::swap(&mut self.deliveries, batch);
        self.bytes = 0;
    }

    #[inline]
    pub(super) fn backlog(&self) -> Backlog {
        match self.bytes {
            ..LONG_BYTES => Backlog::None,
            _ if self.deliveries.len() <= usize::from(self.prefetch.0) => Backlog::None,
            LONG_BYTES..OVERRUN_BYTES => Backlog::Long,
            OVERRUN_BYTES..FULL_BYTES => Backlog::Overrun,
            _ => Backlog::Full,
        }
    }

    /// How to give back a delivery that the consumer never saw.
    pub(super) fn when_unseen(&self) -> Option<Settlement> {
        self.when_dropped.map(|settlement| match settlement {
            Settlement::Requeue => Settlement::Release,
            other => other,
        })
    }

    pub(super) fn end(&mut self, wakes: &mut Wakes) {
        self.stage = Stage::Ended;
        wakes.tasks.extend(self.waker.take());
    }
}
