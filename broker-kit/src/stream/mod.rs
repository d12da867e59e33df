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
use crate::body::Bodies;
use crate::handler::Origin;
use crate::{Failure, FromMessage, Message, Unpacker};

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
    /// An error concerns one message of the stream, and reading can go on after it.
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
                    let Some((Entry { offset, message }, fault)) = ready!(self.poll_entry(cx))
                    else {
                        return Poll::Ready(None);
                    };
                    let position = Position { offset, item: 0 };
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
                let message = Message::new(message, false, 0, self.origin.clone());
                let record = Record { position, message };
                return Poll::Ready(Some(match fault {
                    None => Ok(record),
                    Some(cause) => Err(Unreadable { record, cause }),
                }));
            }
        }
    }

    /// The next entry with its body opened, or else as it came and with the reason.
    fn poll_entry(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Entry, Option<Fault>)>> {
        let (entry, mut opening) = match self.opening.take() {
            Some(under_way) => under_way,
            None => match ready!(self.entries.poll_recv(cx)) {
                Some(entry) if Bodies::is_sealed(&entry.message) => {
                    let (bodies, sealed) =
                        (self.origin.outlet.bodies().clone(), entry.message.clone());
                    let open = async move {
                        bodies.open(&sealed).await.map_err(|cause| Arc::new(cause) as Fault)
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

impl Message {
    /// Reads it as a handler's argument would be read: `let Json(order) = message.extract()?`.
    pub fn extract<T: FromMessage>(&self) -> Result<T, Failure> {
        T::from_message(self, &())
    }
}

/// A malformed pack, or a body that cannot be inflated or claimed from the store.
#[derive(Debug, Clone, thiserror::Error)]
#[error("at offset {}: {cause}", record.position.offset)]
#[non_exhaustive]
pub struct Unreadable {
    /// The whole message.
    pub record: Record,
    /// What is wrong with it.
    pub cause: Arc<dyn std::error::Error + Send + Sync>,
}
