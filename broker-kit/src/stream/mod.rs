//! Reading a stream: an append-only log that keeps what is read.
//!
//! ```no_run
//! # use broker_kit::stream::Start;
//! # use broker_kit::{Broker, Exchange, Json};
//! # async fn run(broker: Broker) -> Result<(), broker_kit::BoxError> {
//! let mut reader =
//!     broker.stream("orders.log").bind(Exchange::topic("orders.events"), "#").start(Start::First).await?;
//! while let Some(record) = reader.recv().await {
//!     let record = record?;
//!     println!("{:?} holds {} bytes", record.position(), record.body().len());
//! }
//! # Ok(()) }
//! ```

mod builder;
mod feed;
mod position;

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::mpsc;

pub use self::builder::{ReaderBuilder, StreamQueue};
use self::feed::Entry;
pub(crate) use self::feed::Presence;
pub use self::position::{Position, Start};
use crate::backoff::Backoff;
use crate::body::{Bodies, BodyError};
use crate::handler::Origin;
use crate::{Message, Unpacker};

/// The records of one stream, in order, as a [`Stream`](futures_util::Stream).
///
/// After a reconnect it goes on with the next record, without gap or repeat. It ends when its
/// broker begins to shut down. Dropping it stops the reading.
pub struct Reader {
    entries: mpsc::Receiver<Entry>,
    /// The next entry, while its body is claimed or inflated.
    opening: Option<(Entry, Opening)>,
    /// The rest of the pack being read, and the position of its next item.
    pack: Option<(Unpacker, Position)>,
    /// What stands at or before it was read in an earlier life.
    read_up_to: Option<Position>,
    origin: Arc<Origin>,
}

type Fault = Arc<dyn std::error::Error + Send + Sync>;

/// Shared only so that a reader stays `Sync`.
type Opening = Shared<BoxFuture<'static, Result<amqp_engine::Message, Fault>>>;

impl Reader {
    /// The next record; `None` once the broker shuts down. If this future is dropped, none is lost.
    ///
    /// An error concerns one message of the stream, or says that the stream has [`Diverged`].
    /// Reading can go on after it. While the claim-check store is out, this waits.
    pub async fn recv(&mut self) -> Option<Result<Record, Unreadable>> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Record, Unreadable>>> {
        loop {
            // The feed ends only at a shutdown, which should not wait for all that it has fetched.
            if self.entries.is_closed() {
                return Poll::Ready(None);
            }
            let (position, message, fault) = match self.next_in_pack() {
                Some((position, item)) => (position, item, None),
                None => {
                    let Some((Entry { offset, message, diverged }, fault)) =
                        ready!(self.poll_entry(cx))
                    else {
                        return Poll::Ready(None);
                    };
                    let position = Position { offset, item: 0 };
                    if let Some(diverged) = diverged {
                        let record = self.record(position, message);
                        let cause = Arc::new(diverged);
                        return Poll::Ready(Some(Err(Unreadable { record, cause })));
                    }
                    let is_pack = fault.is_none() && Unpacker::is_pack(&message);
                    match is_pack.then(|| Unpacker::new(&message)).transpose() {
                        Ok(Some(items)) => {
                            self.pack = Some((items, position));
                            continue;
                        }
                        Ok(None) => (position, message, fault),
                        Err(malformed) => (position, message, Some(Arc::new(malformed) as Fault)),
                    }
                }
            };
            if Some(position) > self.read_up_to {
                let record = self.record(position, message);
                return Poll::Ready(Some(match fault {
                    None => Ok(record),
                    Some(cause) => Err(Unreadable { record, cause }),
                }));
            }
        }
    }

    fn record(&self, position: Position, message: amqp_engine::Message) -> Record {
        Record { position, message: Message::new(message, false, 0, self.origin.clone()) }
    }

    /// The next entry with its body opened, or else as it came and with the reason.
    fn poll_entry(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Entry, Option<Fault>)>> {
        let (entry, mut opening) = match self.opening.take() {
            Some(under_way) => under_way,
            None => match ready!(self.entries.poll_recv(cx)) {
                Some(entry) if entry.diverged.is_none() && Bodies::is_sealed(&entry.message) => {
                    let (bodies, sealed) =
                        (self.origin.outlet.bodies().clone(), entry.message.clone());
                    let open = async move {
                        let opened = outlast_store_outage(|| bodies.open(&sealed)).await;
                        opened.map_err(|cause| Arc::new(cause) as Fault)
                    };
                    (entry, open.boxed().shared())
                }
                plain => return Poll::Ready(plain.map(|entry| (entry, None))),
            },
        };
        match opening.poll_unpin(cx) {
            Poll::Ready(Ok(message)) => Poll::Ready(Some((Entry { message, ..entry }, None))),
            Poll::Ready(Err(fault)) => Poll::Ready(Some((entry, Some(fault)))),
            Poll::Pending => {
                self.opening = Some((entry, opening));
                Poll::Pending
            }
        }
    }

    fn next_in_pack(&mut self) -> Option<(Position, amqp_engine::Message)> {
        let (mut items, position) = self.pack.take()?;
        let item = items.next()?;
        self.pack = Some((items, Position { item: position.item.saturating_add(1), ..position }));
        Some((position, item))
    }
}

/// A stream has no retry, so giving up on a body that is still in the store would leave a gap.
async fn outlast_store_outage<T, F>(open: impl Fn() -> F) -> Result<T, BodyError>
where
    F: Future<Output = Result<T, BodyError>>,
{
    let mut backoff = Backoff::default();
    loop {
        match open().await {
            Err(error @ BodyError::Store(_)) => tracing::warn!(%error, "a stream reader waits"),
            outcome => return outcome,
        }
        backoff.wait().await;
    }
}

impl futures_util::Stream for Reader {
    type Item = Result<Record, Unreadable>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_recv(cx)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("stream", &self.origin.layout.queue())
            .finish_non_exhaustive()
    }
}

/// A [`Message`] and its place in the stream. It needs no ack.
#[derive(Debug, Clone)]
pub struct Record {
    position: Position,
    message: Message,
}

impl Record {
    /// Store it with the record's effect, and start [after](Start::After) it the next time.
    pub fn position(&self) -> Position {
        self.position
    }
}

impl Deref for Record {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

/// A malformed pack, a body that cannot be inflated or is not in the store, or the first sign
/// that the stream has [`Diverged`].
#[derive(Debug, Clone, thiserror::Error)]
#[error("at offset {}: {cause}", record.position.offset)]
#[non_exhaustive]
pub struct Unreadable {
    /// The whole message.
    pub record: Record,
    /// What is wrong with it.
    pub cause: Arc<dyn std::error::Error + Send + Sync>,
}

/// The [cause](Unreadable::cause) when the stream no longer has what was read from it.
///
/// A reader that goes on skips all up to [`reached`](Self::reached), which is right for a replica
/// that lags. To read a new stream whole, start a new reader at [`Start::First`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "the stream lacks the message that was read at offset {reached}: it was deleted and declared again, or this replica lags"
)]
#[non_exhaustive]
pub struct Diverged {
    /// The offset that the reader had come to.
    pub reached: u64,
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_an_outage_of_the_store_is_waited_out() {
        let tries = Cell::new(0);
        let open = || async {
            match tries.replace(tries.get() + 1) {
                0..20 => Err(BodyError::Store("it is out".into())),
                20 => Ok("body"),
                _ => Err(BodyError::Missing("object".into())),
            }
        };
        assert_eq!(outlast_store_outage(open).await.unwrap(), "body");
        assert!(matches!(outlast_store_outage(open).await, Err(BodyError::Missing(_))));
        assert_eq!(tries.get(), 22);
    }
}
