//! The task that keeps a reader subscribed, whether or not the application is reading.
//!
//! A message that is in the reader's channel is safe from a reconnect, so the feed resumes after
//! the last one that it put there, and a half-read pack is never fetched again.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use amqp_engine::{
    ChannelMode, Connection, ConsumeOptions, Consumer, Error as AmqpError, Message, Value,
};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Start;
use crate::backoff::Backoff;
use crate::broker::Core;
use crate::{Error, Event, Problem, Topology};

const OFFSET: &str = "x-stream-offset";

/// One message of the stream.
pub(super) struct Entry {
    pub(super) offset: u64,
    pub(super) message: Message,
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

        let feed = Self { core: core.clone(), source, resume, presence };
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
        let mut has_warned = false;
        loop {
            let room = tokio::select! {
                biased;
                Ok(room) = reader.reserve() => room,
                cause = consumer.channel().closed() => return Err(cause),
            };
            // The acker gives the broker its credit back when it is dropped.
            let delivery = consumer.recv().await.unwrap_or(Err(AmqpError::Closed))?;
            let (message, _credit) = delivery.into_parts();
            let offset = offset_of(&message)
                .ok_or(AmqpError::Misuse("a delivery has no offset: the queue is not a stream"))?;

            // Asked for more than it has, as a lagging replica is, the broker begins at its end.
            match self.resume.offset().filter(|wanted| offset < *wanted) {
                None => {
                    room.send(Entry { offset, message });
                    self.resume = Start::Offset(offset + 1);
                }
                Some(wanted) if !std::mem::replace(&mut has_warned, true) => {
                    let stream = &self.source.name;
                    tracing::warn!(
                        ?stream,
                        offset,
                        wanted,
                        "skipping until the stream reaches its reader"
                    );
                }
                Some(_) => {}
            }
        }
    }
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
