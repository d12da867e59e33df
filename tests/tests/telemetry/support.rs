use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use amqp_engine::{Channel, Connection, Delivery, Properties, Publish, Value};
use broker_kit::{
    Broker, BrokerBuilder, Exchange, Failure, Message, PublisherBuilder, WorkerBuilder,
};
use broker_kit_tests::{PATIENCE, RabbitMq, eventually, soon, unique};
use tokio::sync::mpsc;

/// A broker handle, a queue's name, and a bare channel to see what really travels.
pub struct Scene {
    pub broker: Broker,
    pub queue: String,
    pub channel: Channel,
}

impl Scene {
    pub async fn new() -> Self {
        Self::with(Broker::builder()).await
    }

    pub async fn with(builder: BrokerBuilder) -> Self {
        let url = RabbitMq::shared().url();
        let connection = Connection::connect(&url.parse().unwrap()).await.unwrap();
        Self {
            broker: builder.uri(url).connect().await.unwrap(),
            queue: unique("telemetry"),
            channel: connection.open_channel().await.unwrap(),
        }
    }

    /// It has the queue's name.
    pub fn exchange(&self) -> Exchange {
        Exchange::fanout(&self.queue)
    }

    pub fn worker(&self) -> WorkerBuilder {
        self.broker.worker(&self.queue).bind(self.exchange(), "").retry([])
    }

    pub fn publisher(&self) -> PublisherBuilder {
        self.broker.publisher(self.exchange())
    }

    pub async fn publish_raw(&self, properties: Properties<'_>, body: &[u8]) {
        let publish = Publish::new(&self.queue, "", body).properties(properties);
        self.channel.publish(&publish).await.unwrap().await.unwrap();
    }

    pub async fn take(&self, queue: &str) -> amqp_engine::Message {
        let mut delivery: Option<Delivery> = None;
        eventually("a message is in the queue", async || {
            delivery = self.channel.get(queue).await.unwrap();
            delivery.is_some()
        })
        .await;
        let (message, acker) = delivery.unwrap().into_parts();
        acker.ack().unwrap();
        message
    }

    /// The next message of the DLQ, and the reason that it records.
    pub async fn dead_letter(&self) -> (amqp_engine::Message, String) {
        let message = self.take(&format!("{}.dlq", self.queue)).await;
        let reason = message.properties().header("x-broker-kit-error").and_then(Value::as_str);
        let reason = reason.unwrap().to_owned();
        (message, reason)
    }
}

pub fn encoded(encoding: &str) -> Properties<'_> {
    Properties { content_encoding: Some(encoding.into()), ..Properties::default() }
}

pub fn encoding_of(properties: Properties<'_>) -> Option<String> {
    properties.content_encoding.map(|encoding| encoding.to_string())
}

/// What a handler has been given.
pub struct Seen(mpsc::UnboundedReceiver<Message>);

impl Seen {
    /// Starts a worker that notes each message, and then does as `verdict` says.
    pub async fn by(worker: WorkerBuilder, verdict: fn(&Message) -> Result<(), Failure>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let handler = move |message: Message| async move {
            let _ = sender.send(message.clone());
            verdict(&message)
        };
        worker.start(handler).await.unwrap();
        Self(receiver)
    }

    pub async fn next(&mut self) -> Message {
        soon(self.0.recv()).await.unwrap()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub fn accept(_: &Message) -> Result<(), Failure> {
    Ok(())
}

pub fn fail_for_now(_: &Message) -> Result<(), Failure> {
    Err(Failure::transient("not now"))
}

/// Bytes that do not compress.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// The status and the body. It blocks, so that it needs no runtime.
pub fn request(address: SocketAddr, method: &str, path: &str) -> (u16, String) {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = format!("{method} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n");
    socket.write_all(head.as_bytes()).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}
