//! The handle to a channel.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use amqp_codec::Method;
use amqp_codec::method::{
    BasicGet, BasicQos, ExchangeBind, ExchangeDeclare, ExchangeDelete, ExchangeUnbind, QueueBind,
    QueueDeclare, QueueDelete, QueuePurge, QueueUnbind, TxCommit, TxRollback,
};
use tokio::sync::mpsc;

use crate::machine::{ChannelEnd, ChannelKey, Machine, OpeningChannel, PendingReply, Reply};
use crate::{
    Binding, Confirm, Connection, ConsumeOptions, Consumer, DeleteCondition, Delivery, Destination,
    Error, Exchange, Lifetime, Message, Prefetch, Publish, PublishError, PublishLog, Queue,
    QueueInfo, Settlement,
};

/// One channel. Clones share it, and any number of tasks can use it at once.
///
/// When the broker refuses a call, it closes the channel: every waiter and every later call gets
/// [`Error::ChannelClosed`] with its reason. Declare on a spare channel what might be refused.
#[derive(Clone)]
pub struct Channel(Arc<Handle>);

struct Handle {
    connection: Connection,
    key: ChannelKey,
    number: u16,
    log: PublishLog,
    end: ChannelEnd,
}

impl Channel {
    pub(super) fn new(connection: Connection, opening: OpeningChannel) -> (Self, PendingReply) {
        let OpeningChannel { key, number, log, opened, end } = opening;
        let channel = Self(Arc::new(Handle { connection, key, number, log, end }));
        tokio::spawn(keep_deadlines(channel.0.log.clone(), channel.0.end.clone()));
        (channel, opened)
    }

    /// Waits for room within the [limits](crate::PublishLimits), then takes the message. Await
    /// the [`Confirm`] for its outcome, at once or after many more publishes.
    ///
    /// If this future is dropped, nothing was taken.
    #[inline]
    pub async fn publish(&self, publish: &Publish<'_>) -> Result<Confirm, PublishError> {
        self.0.log.append(publish).await
    }

    /// Like [`publish`](Self::publish), but fails with [`Error::Full`] instead of waiting.
    #[inline]
    pub fn try_publish(&self, publish: &Publish<'_>) -> Result<Confirm, PublishError> {
        self.0.log.try_append(publish)
    }

    /// Has this channel carry the messages of `log`, starting with all that are unconfirmed.
    /// The channel must not have published, and its own `publish` fails from here on.
    pub fn attach(&self, log: &PublishLog) -> Result<(), Error> {
        self.request(|machine, key| machine.attach(key, log))
    }

    /// The messages that come back unroutable, on a channel without confirms. Those that find
    /// 256 waiting here, or no listener, are logged and dropped.
    pub fn returns(&self) -> Result<mpsc::Receiver<Message>, Error> {
        self.request(Machine::returns)
    }

    /// Starts a consumer on `queue`.
    pub async fn consume(&self, queue: &str, options: &ConsumeOptions) -> Result<Consumer, Error> {
        let (tag, started) = self.request(|machine, key| machine.consume(key, queue, options))?;
        // The handle comes first, so that dropping this future cancels the consumer again.
        let consumer = Consumer::new(self.clone(), tag, options.when_dropped());
        self.0.connection.reply(started).await.map(|_| consumer)
    }

    /// Takes one message from `queue`, if it has any. A consumer is far faster.
    pub async fn get(&self, queue: &str) -> Result<Option<Delivery>, Error> {
        /// Gives back a message that arrived just as the caller gave up.
        struct Unclaimed<'a>(&'a Channel, PendingReply);
        impl Drop for Unclaimed<'_> {
            fn drop(&mut self) {
                self.1.close();
                if let Ok(Ok(Reply::Message(received))) = self.1.try_recv() {
                    let _ = self.0.settle(received.tag, Settlement::Release);
                }
            }
        }

        let get = BasicGet { queue: queue.into(), no_ack: false };
        let mut pending =
            Unclaimed(self, self.request(|machine, key| machine.call(key, get.into()))?);
        Ok(match self.0.connection.reply(&mut pending.1).await? {
            Reply::Message(received) => {
                Some(Delivery::new(*received, self, Some(Settlement::Requeue)))
            }
            _ => None,
        })
    }

    /// Sets the prefetch of the consumers that start after this and name none themselves.
    pub async fn qos(&self, prefetch: Prefetch) -> Result<(), Error> {
        self.call(BasicQos { prefetch_count: prefetch.0, ..BasicQos::default() }).await.map(drop)
    }

    /// Creates the exchange, or checks that it exists with the same settings.
    pub async fn declare_exchange(&self, exchange: &Exchange) -> Result<(), Error> {
        let declare = ExchangeDeclare {
            exchange: (&exchange.name).into(),
            kind: exchange.kind.as_str().into(),
            durable: exchange.durable,
            auto_delete: exchange.auto_delete,
            internal: exchange.internal,
            arguments: exchange.arguments.view(),
            ..ExchangeDeclare::default()
        };
        self.call(declare).await.map(drop)
    }

    /// Checks that the exchange exists. If not, the broker closes the channel with 404.
    pub async fn inspect_exchange(&self, name: &str) -> Result<(), Error> {
        let declare =
            ExchangeDeclare { exchange: name.into(), passive: true, ..ExchangeDeclare::default() };
        self.call(declare).await.map(drop)
    }

    /// Deletes the exchange, if it exists.
    pub async fn delete_exchange(
        &self,
        name: &str,
        condition: DeleteCondition,
    ) -> Result<(), Error> {
        let delete = ExchangeDelete {
            exchange: name.into(),
            if_unused: condition.if_unused(),
            nowait: false,
        };
        self.call(delete).await.map(drop)
    }

    /// Creates the queue, or checks that it exists with the same settings.
    pub async fn declare_queue(&self, queue: &Queue) -> Result<QueueInfo, Error> {
        let declare = QueueDeclare {
            queue: (&queue.name).into(),
            durable: queue.lifetime == Lifetime::Durable,
            exclusive: queue.lifetime == Lifetime::Exclusive,
            auto_delete: queue.auto_delete,
            arguments: queue.arguments.view(),
            ..QueueDeclare::default()
        };
        self.call(declare).await.map(queue_info)
    }

    /// Counts the queue's messages and consumers. If it is missing, the broker closes the
    /// channel with 404.
    pub async fn inspect_queue(&self, name: &str) -> Result<QueueInfo, Error> {
        let declare = QueueDeclare { queue: name.into(), passive: true, ..QueueDeclare::default() };
        self.call(declare).await.map(queue_info)
    }

    /// Removes the queue's ready messages, and says how many there were.
    pub async fn purge_queue(&self, name: &str) -> Result<u32, Error> {
        self.call(QueuePurge { queue: name.into(), nowait: false }).await.map(removed)
    }

    /// Deletes the queue, if it exists, and says how many messages went with it.
    pub async fn delete_queue(&self, name: &str, condition: DeleteCondition) -> Result<u32, Error> {
        let (if_unused, if_empty) = (condition.if_unused(), condition.if_empty());
        self.call(QueueDelete { queue: name.into(), if_unused, if_empty, nowait: false })
            .await
            .map(removed)
    }

    /// Adds the binding, unless it exists.
    pub async fn bind(&self, binding: &Binding) -> Result<(), Error> {
        let (source, routing_key, arguments) =
            ((&binding.source).into(), (&binding.key).into(), binding.arguments.view());
        let method: Method<'_> = match &binding.destination {
            Destination::Queue(queue) => QueueBind {
                queue: queue.into(),
                exchange: source,
                routing_key,
                arguments,
                nowait: false,
            }
            .into(),
            Destination::Exchange(exchange) => ExchangeBind {
                destination: exchange.into(),
                source,
                routing_key,
                arguments,
                nowait: false,
            }
            .into(),
        };
        self.call(method).await.map(drop)
    }

    /// Removes the binding, if it exists.
    pub async fn unbind(&self, binding: &Binding) -> Result<(), Error> {
        let (source, routing_key, arguments) =
            ((&binding.source).into(), (&binding.key).into(), binding.arguments.view());
        let method: Method<'_> = match &binding.destination {
            Destination::Queue(queue) => {
                QueueUnbind { queue: queue.into(), exchange: source, routing_key, arguments }.into()
            }
            Destination::Exchange(exchange) => ExchangeUnbind {
                destination: exchange.into(),
                source,
                routing_key,
                arguments,
                nowait: false,
            }
            .into(),
        };
        self.call(method).await.map(drop)
    }

    /// Makes the publishes and acks since the last commit take effect, on a
    /// [transactional](crate::ChannelMode::Transactional) channel.
    pub async fn commit(&self) -> Result<(), Error> {
        self.call(TxCommit {}).await.map(drop)
    }

    /// Undoes the publishes and acks since the last commit. The deliveries stay unacked until
    /// the channel closes.
    pub async fn rollback(&self) -> Result<(), Error> {
        self.call(TxRollback {}).await.map(drop)
    }

    /// Waits for outstanding confirms, makes the acks so far stick, and closes the channel.
    /// Unsettled deliveries go back to their queues. Closing twice is harmless.
    ///
    /// An error says that the broker closed it first, or that
    /// [`close_timeout`](crate::ConnectOptions::close_timeout) passed.
    pub async fn close(&self) -> Result<(), Error> {
        self.request(|machine, key| machine.close_channel(key, crate::now()));
        self.ended().await
    }

    /// Begins a [`close`](Self::close) that cancels no consumer first, so that a queue takes back
    /// what is unsettled, in order, before its next single active consumer gets anything. Await
    /// `close` for the end.
    ///
    /// A quorum queue that is more than 32 acks behind loses the rest, and redelivers.
    #[doc(hidden)] // For the kit's ordered workers.
    pub fn hand_over(&self) {
        self.request(|machine, key| machine.hand_over_channel(key, crate::now()));
    }

    /// Waits for the channel to end, and gives the cause.
    pub async fn closed(&self) -> Error {
        self.ended().await.err().unwrap_or(Error::Closed)
    }

    /// Whether the channel has not ended yet.
    pub fn is_open(&self) -> bool {
        self.0.end.borrow().is_none()
    }

    /// The channel's number on the wire.
    pub fn number(&self) -> u16 {
        self.0.number
    }

    #[inline]
    pub(super) fn settle(&self, tag: u64, settlement: Settlement) -> Result<(), Error> {
        self.request(|machine, key| machine.settle(key, tag, settlement))
    }

    #[inline]
    pub(super) fn request<T>(&self, request: impl FnOnce(&mut Machine, ChannelKey) -> T) -> T {
        self.0.connection.request(|machine| request(machine, self.0.key))
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.0.connection
    }

    async fn call(&self, method: impl Into<Method<'_>>) -> Result<Reply, Error> {
        let reply = self.request(|machine, key| machine.call(key, method.into()))?;
        self.0.connection.reply(reply).await
    }

    async fn ended(&self) -> Result<(), Error> {
        let mut end = self.0.end.clone();
        let ended = end.wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        ended.unwrap_or(Err(Error::Closed))
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("number", &self.0.number).finish_non_exhaustive()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.connection.request(|machine| machine.release_channel(self.key, crate::now()));
    }
}

/// A task of its own, since deadlines matter most when the channel gets no turn on the socket.
async fn keep_deadlines(log: PublishLog, mut end: ChannelEnd) {
    let (mut keeping, mut ended) =
        (pin!(log.keep_deadlines()), pin!(end.wait_for(Option::is_some)));
    poll_fn(|cx| {
        let Poll::Pending = keeping.as_mut().poll(cx);
        ended.as_mut().poll(cx).map(drop)
    })
    .await;
}

fn queue_info(reply: Reply) -> QueueInfo {
    if let Reply::Queue(info) = reply { info } else { QueueInfo::default() }
}

fn removed(reply: Reply) -> u32 {
    if let Reply::Removed(count) = reply { count } else { 0 }
}
