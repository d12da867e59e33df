//! The handle to a consumer.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::Stream;
use tokio::task::coop;

use crate::machine::{Received, Reply};
use crate::{Channel, Delivery, Error, Settlement, ShortStr};

/// The deliveries from one queue, as a [`Stream`].
///
/// It ends after a [`cancel`](Self::cancel) or a clean close. Any other end, such as
/// [`Error::ConsumerCancelled`], is its last item. Dropping it cancels the consumer and requeues
/// what it had not yet handed out.
pub struct Consumer {
    channel: Channel,
    tag: Bytes,
    when_dropped: Option<Settlement>,
    /// What the last read brought, taken under one lock.
    batch: VecDeque<Received>,
}

impl Consumer {
    pub(super) fn new(channel: Channel, tag: Bytes, when_dropped: Option<Settlement>) -> Self {
        Self { channel, tag, when_dropped, batch: VecDeque::new() }
    }

    /// The next delivery. If this future is dropped, none is lost.
    #[inline]
    pub async fn recv(&mut self) -> Option<Result<Delivery, Error>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// The deliveries that came with the last one, without waiting or locking.
    #[inline]
    pub fn ready(&mut self) -> impl ExactSizeIterator<Item = Delivery> {
        let (channel, when_dropped) = (&self.channel, self.when_dropped);
        let batch = &mut self.batch;
        // Not `drain`, which would lose what the caller leaves unread.
        Ready { batch, wrap: move |received| Delivery::new(received, channel, when_dropped) }
    }

    /// Asks the broker to stop, and waits until it has. What arrived before that can still be
    /// received and settled; then the stream ends.
    pub async fn cancel(&mut self) -> Result<(), Error> {
        let stopped = poll_fn(|cx| {
            self.channel.request(|machine, key| machine.poll_cancel(key, &self.tag, cx.waker()))
        });
        let reply = async { Ok(stopped.await.map(|()| Reply::Done)) };
        self.channel.connection().reply(reply).await.map(drop)
    }

    /// The consumer's tag.
    pub fn tag(&self) -> ShortStr<'_> {
        (&self.tag).into()
    }

    /// The channel that it consumes on.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        // A loop that never waits must still let the driver send its acks.
        let budget = ready!(coop::poll_proceed(cx));
        if this.batch.is_empty() {
            ready!(this.channel.request(|machine, key| machine.poll_deliveries(
                key,
                &this.tag,
                &mut this.batch,
                cx.waker()
            )))?;
        }
        budget.made_progress();
        Poll::Ready(this.ready().next().map(Ok))
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("tag", &self.tag()).finish_non_exhaustive()
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let unseen = std::mem::take(&mut self.batch);
        self.channel.request(|machine, key| machine.release_consumer(key, &self.tag, unseen));
    }
}

struct Ready<'a, F> {
    batch: &'a mut VecDeque<Received>,
    wrap: F,
}

impl<F: Fn(Received) -> Delivery> Iterator for Ready<'_, F> {
    type Item = Delivery;

    #[inline]
    fn next(&mut self) -> Option<Delivery> {
        self.batch.pop_front().map(&self.wrap)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.batch.len(), Some(self.batch.len()))
    }
}

impl<F: Fn(Received) -> Delivery> ExactSizeIterator for Ready<'_, F> {}
