//! What the engine's tests share.

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use amqp_codec::method::{BasicAck, BasicDeliver};
use amqp_engine::{
    Channel, Confirm, ConnectOptions, Connection, ConsumeOptions, Consumer, Delivery, Error,
    Heartbeat, Properties, Publish, PublishError, Queue, QueueKind, ReplyCode,
};
use broker_kit_tests::launcher::QueueCounts;
use broker_kit_tests::scripted::{self, Peer};
use broker_kit_tests::{RabbitMq, eventually, unique};
pub use broker_kit_tests::{assert_matches, soon};
use tokio::time::{Instant, sleep, timeout};

pub const SECOND: Duration = Duration::from_secs(1);

/// The settings for the shared broker.
pub fn options() -> ConnectOptions {
    RabbitMq::shared().url().parse().unwrap()
}

pub const STRICT_BODY_LIMIT: usize = 1 << 20;

/// A broker with tight limits, for one test at a time, which may raise alarms on it.
pub async fn strict_broker() -> tokio::sync::MutexGuard<'static, RabbitMq> {
    static BROKER: LazyLock<tokio::sync::Mutex<RabbitMq>> = LazyLock::new(|| {
        let builder = RabbitMq::builder().private().mutual_tls().consumer_timeout(SECOND);
        builder.config(format!("max_message_size = {STRICT_BODY_LIMIT}")).launch().unwrap().into()
    });
    BROKER.lock().await
}

/// A connection to RabbitMQ, with a channel and a fresh queue.
pub struct Real {
    pub connection: Connection,
    pub channel: Channel,
    pub queue: String,
}

impl Real {
    pub async fn classic() -> Self {
        Self::with(&options(), QueueKind::Classic).await
    }

    pub async fn quorum() -> Self {
        Self::with(&options(), QueueKind::Quorum).await
    }

    pub async fn with(options: &ConnectOptions, kind: QueueKind) -> Self {
        let connection = Connection::connect(options).await.unwrap();
        let channel = connection.open_channel().await.unwrap();
        let queue = channel.declare_queue(&Queue::new(unique("engine"), kind)).await.unwrap().name;
        Self { connection, channel, queue }
    }

    /// Puts messages with the bodies `0`, `1` and so on into the queue.
    pub async fn fill(&self, count: usize) {
        let mut confirms = Vec::new();
        for index in 0..count {
            let publish = Publish::new("", &self.queue, index.to_string());
            confirms.push(self.channel.publish(&publish).await.unwrap());
        }
        all_confirmed(confirms).await;
    }

    pub async fn consume(&self, options: ConsumeOptions) -> Consumer {
        self.channel.consume(&self.queue, &options).await.unwrap()
    }

    /// Publishes to the queue, and takes the message out again.
    pub async fn round_trip(&self, properties: Properties<'_>, body: &[u8]) -> Delivery {
        let publish = Publish::new("", &self.queue, body).properties(properties);
        confirmed(&self.channel, &publish).await.unwrap();
        self.channel.get(&self.queue).await.unwrap().expect("the message is in the queue")
    }

    /// Shows that the channel, and so the connection, still works.
    pub async fn assert_usable(&self) {
        self.channel.inspect_queue(&self.queue).await.unwrap();
    }

    pub async fn until_ready(&self, messages: u32) {
        eventually(&format!("{messages} messages are ready"), async || {
            self.channel.inspect_queue(&self.queue).await.unwrap().messages == messages
        })
        .await;
    }
}

/// Waits until a queue of the shared broker has only these messages: no unacked one, no consumer.
pub async fn until_left(queue: &str, ready: u64) {
    let expected = Some(QueueCounts { ready, ..QueueCounts::default() });
    let what = format!("{queue} holds {ready} ready messages and nothing else");
    eventually(&what, async || RabbitMq::shared().queue(queue) == expected).await;
}

/// An in-memory connection without heartbeats, with channel 1 open.
pub struct Script {
    pub connection: Connection,
    pub channel: Channel,
    pub peer: Peer,
}

impl Script {
    pub async fn start() -> Self {
        Self::with(|_| {}).await
    }

    pub async fn with(adjust: impl FnOnce(&mut ConnectOptions)) -> Self {
        let mut options = scripted::options();
        options.heartbeat = Heartbeat::Off;
        adjust(&mut options);
        let (connection, mut peer) = scripted::connect(&options).await;
        let (channel, ()) = tokio::join!(connection.open_channel(), peer.accept_channel(1));
        Self { connection, channel: channel.unwrap(), peer }
    }

    /// Opens another channel, which must get `number`.
    pub async fn open(&mut self, number: u16) -> Channel {
        tokio::join!(self.connection.open_channel(), self.peer.accept_channel(number)).0.unwrap()
    }

    /// Starts a consumer with the tag `c` on the queue `q`.
    pub async fn consume(&mut self, options: ConsumeOptions) -> Consumer {
        let options = options.tag("c");
        tokio::join!(self.channel.consume("q", &options), self.peer.accept_consumer(1)).0.unwrap()
    }

    /// Sends deliveries for the consumer `c`, in one write.
    pub async fn deliver(&mut self, tags: std::ops::RangeInclusive<u64>) {
        let encode = |delivery_tag| {
            let deliver =
                BasicDeliver { consumer_tag: "c".into(), delivery_tag, ..Default::default() };
            self.peer.encode_message(1, deliver, &Properties::default(), b"body")
        };
        let frames: Vec<u8> = tags.flat_map(encode).collect();
        self.peer.send_bytes(&frames).await;
    }

    pub async fn publish(&self, body: &str) -> Confirm {
        self.channel.publish(&Publish::new("", "q", body)).await.unwrap()
    }

    /// Fills the pipe, so that the client can write nothing more until the peer reads.
    pub async fn stall_writes(&self) -> Confirm {
        let publish = Publish::new("", "q", vec![0; 16 * scripted::PIPE_CAPACITY]);
        let confirm = self.channel.publish(&publish).await.unwrap();
        idle().await;
        confirm
    }
}

pub fn ack(delivery_tag: u64) -> BasicAck {
    BasicAck { delivery_tag, multiple: false }
}

pub fn ack_up_to(delivery_tag: u64) -> BasicAck {
    BasicAck { delivery_tag, multiple: true }
}

/// On a paused clock, returns once every other task has nothing left to do.
pub async fn idle() {
    sleep(Duration::from_millis(1)).await;
}

/// On a paused clock, runs `future` as far as it gets, and asserts that it is still waiting.
pub async fn still_waits<T: std::fmt::Debug>(future: impl Future<Output = T>) {
    assert_matches!(timeout(SECOND, future).await, Err(_));
}

/// Asserts that the paused clock has moved by `span` since `start`, give or take the timer's ticks.
#[track_caller]
pub fn assert_elapsed(start: Instant, span: Duration) {
    let elapsed = start.elapsed();
    assert!(elapsed.abs_diff(span) < Duration::from_millis(10), "{elapsed:?}, not {span:?}");
}

/// The publish, with a deadline `span` from now.
pub fn within(span: Duration, mut publish: Publish<'_>) -> Publish<'_> {
    publish.deadline = Some((Instant::now() + span).into_std());
    publish
}

pub async fn confirmed(channel: &Channel, publish: &Publish<'_>) -> Result<(), PublishError> {
    soon(channel.publish(publish).await?).await
}

pub async fn all_confirmed(confirms: impl IntoIterator<Item = Confirm>) {
    for confirm in confirms {
        soon(confirm).await.unwrap();
    }
}

pub async fn next(consumer: &mut Consumer) -> Delivery {
    soon(consumer.recv()).await.expect("the consumer goes on").unwrap()
}

pub async fn take(consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while deliveries.len() < count {
        deliveries.push(next(consumer).await);
    }
    deliveries
}

/// The code with which the broker closed the channel.
#[track_caller]
pub fn channel_code<T: std::fmt::Debug>(result: Result<T, Error>) -> ReplyCode {
    match result {
        Err(Error::ChannelClosed(reason)) => reason.code,
        other => panic!("expected the broker to close the channel, got {other:?}"),
    }
}

/// Bytes in which a lost, repeated or misplaced piece shows.
pub fn patterned(size: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(size / 251 + 1);
    bytes.truncate(size);
    bytes
}

/// All that this thread logs, at every level, while the value lives.
pub struct Logs {
    text: Arc<Mutex<Vec<u8>>>,
    _default: tracing::subscriber::DefaultGuard,
    /// With only one subscriber in the process, tracing lets other threads switch call sites off.
    _second: tracing::Dispatch,
}

impl Logs {
    pub fn capture() -> Self {
        struct Writer(Arc<Mutex<Vec<u8>>>);
        impl io::Write for Writer {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.lock().unwrap().write(bytes)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        let text = Arc::<Mutex<Vec<u8>>>::default();
        let shared = text.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_writer(move || Writer(shared.clone()));
        let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::default());
        Self { text, _default: tracing::subscriber::set_default(subscriber.finish()), _second }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.text.lock().unwrap()).into_owned()
    }
}
