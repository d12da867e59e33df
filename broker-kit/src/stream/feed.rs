//! The task that keeps a reader subscribed, whether or not the application is reading.
//!
//! A message that is in the reader's channel is safe from a reconnect, so the feed goes on after
//! the last one that it put there. It fetches that one again, only to see that the stream is still
//! the same.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use amqp_engine::{
    ChannelMode, Connection, ConsumeOptions, Consumer, Error as AmqpError, Message, Value,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::{Diverged, Start};
use crate::backoff::Backoff;
use crate::broker::Core;
use crate::{Error, Event, Problem, Topology, secs};

const OFFSET: &str = "x-stream-offset";

/// How long the broker may take to deliver a message that was read before.
const OVERDUE: Duration = secs(2);

/// One message of the stream.
pub(super) struct Entry {
    pub(super) offset: u64,
    pub(super) message: Message,
    /// Set if the message is no record to read, but shows that the stream has changed.
    pub(super) diverged: Option<Diverged>,
}

pub(super) struct Source {
    pub(super) name: String,
    pub(super) topology: Topology,
    pub(super) credit: u16,
}

/// A reader, as the broker's health sees it.
pub(crate) struct Presence {
    stream: String,
    consuming: AtomicBool,
}

impl Presence {
    pub(crate) fn problem(&self) -> Option<Problem> {
        let is_missing = !self.consuming.load(Ordering::Relaxed);
        is_missing.then(|| Problem::ConsumerMissing(self.stream.clone()))
    }
}

pub(super) struct Feed {
    core: Arc<Core>,
    source: Source,
    /// Where the next subscription begins.
    resume: Start,
    /// The message at `resume`, if the reader was given it.
    last: Option<Message>,
    /// Whether the reader was told of a divergence since its last record.
    has_told: bool,
    presence: Arc<Presence>,
}

impl Feed {
    pub(super) async fn start(
        core: Arc<Core>,
        source: Source,
        start: Start,
        reader: mpsc::Sender<Entry>,
    ) -> Result<(), Error> {
        let resume = start.pinned(SystemTime::now());
        let consumer =
            core.consuming.establish(|connection| source.subscribe(connection, start)).await?;
        let presence = Arc::new(Presence { stream: source.name.clone(), consuming: true.into() });
        core.add_reader(&presence)?;

        let feed =
            Self { core: core.clone(), source, resume, last: None, has_told: false, presence };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = core.shutdown_begun() => {}
                () = reader.closed() => {}
                () = feed.stay_subscribed(consumer, &reader) => {}
            }
        });
        Ok(())
    }

    async fn stay_subscribed(mut self, mut consumer: Consumer, reader: &mpsc::Sender<Entry>) {
        let (core, name) = (self.core.clone(), self.source.name.clone());
        let what = format!("the reader of {name:?}");
        let mut backoff = Backoff::default();
        loop {
            let since = Instant::now();
            self.presence.consuming.store(true, Ordering::Relaxed);
            core.reporter.emit(Event::ConsumerStarted { queue: name.clone() });
            let Err(cause) = self.forward(consumer, reader).await;
            self.presence.consuming.store(false, Ordering::Relaxed);
            core.reporter.emit(Event::ConsumerLost { queue: name.clone(), cause });
            backoff.held_for(since.elapsed());

            let subscribe = |connection| self.source.subscribe(connection, self.resume);
            match core.consuming.recover(&what, &mut backoff, subscribe).await {
                Ok(next) => consumer = next,
                Err(_shut_down) => return,
            }
        }
    }

    async fn forward(
        &mut self,
        mut consumer: Consumer,
        reader: &mpsc::Sender<Entry>,
    ) -> Result<Infallible, AmqpError> {
        let mut is_due = self.last.is_some() || matches!(self.resume, Start::After(_));
        loop {
            let room = tokio::select! {
                biased;
                Ok(room) = reader.reserve() => room,
                cause = consumer.channel().closed() => return Err(cause),
            };
            let message = tokio::select! {
                biased;
                // The acker gives the broker its credit back when it is dropped.
                next = consumer.recv() => next.unwrap_or(Err(AmqpError::Closed))?.into_parts().0,
                Some(message) = self.earlier_end(), if is_due => message,
            };
            is_due = false;
            let offset = offset_of(&message)
                .ok_or(AmqpError::Misuse("a delivery has no offset: the queue is not a stream"))?;

            let Some(reached) = self.resume.offset().filter(|at| self.is_behind(offset, *at))
            else {
                (self.resume, self.last) = (Start::Offset(offset), Some(message.clone()));
                self.has_told = false;
                room.send(Entry { offset, message, diverged: None });
                continue;
            };
            let is_expected = match &self.last {
                Some(last) => offset == reached && is_same(last, &message),
                None => matches!(self.resume, Start::Offset(_)),
            };
            if !is_expected && !std::mem::replace(&mut self.has_told, true) {
                room.send(Entry { offset, message, diverged: Some(Diverged { reached }) });
            }
        }
    }

    /// A message from the stream's end, if that lies before `resume`. Asked for more than it has,
    /// the broker delivers nothing until the stream gets there, so only a second look can tell.
    async fn earlier_end(&self) -> Option<Message> {
        sleep(OVERDUE).await;
        let subscribe = |connection| self.source.subscribe(connection, Start::Last);
        let mut end = self.core.consuming.establish(subscribe).await.ok()?;
        let (message, _credit) = end.recv().await?.ok()?.into_parts();
        (offset_of(&message)? < self.resume.offset()?).then_some(message)
    }

    fn is_behind(&self, offset: u64, resume: u64) -> bool {
        offset < resume || (offset == resume && self.last.is_some())
    }
}

fn is_same(one: &Message, other: &Message) -> bool {
    one.properties().message_id == other.properties().message_id && one.body() == other.body()
}

impl Source {
    async fn subscribe(&self, connection: Connection, start: Start) -> Result<Consumer, Error> {
        self.topology.apply(&connection).await?;
        let channel = connection.open_channel_with(ChannelMode::Unconfirmed).await?;
        let options =
            ConsumeOptions::new().prefetch(self.credit).argument(OFFSET, start.argument());
        Ok(channel.consume(&self.name, &options).await?)
    }
}

fn offset_of(message: &Message) -> Option<u64> {
    message.properties().header(OFFSET).and_then(Value::as_i64)?.try_into().ok()
}
