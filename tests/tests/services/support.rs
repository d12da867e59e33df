//! What the topics share.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use broker_kit::{Broker, Exchange, Json, Publisher};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::{Proxy, RabbitMq, eventually, unique};

pub fn rabbitmq() -> &'static RabbitMq {
    RabbitMq::shared()
}

pub async fn connect() -> Broker {
    Broker::connect(rabbitmq().url()).await.unwrap()
}

pub fn proxy() -> (Proxy, String) {
    let proxy = Proxy::start(rabbitmq().address()).unwrap();
    let url = RabbitMq::url_at(proxy.address());
    (proxy, url)
}

pub async fn connect_by_proxy() -> (Broker, Proxy) {
    let (proxy, url) = proxy();
    (Broker::connect(url).await.unwrap(), proxy)
}

/// As a new user who may declare nothing.
pub async fn connect_restricted(write: &str, read: &str) -> Broker {
    let user = unique("user");
    rabbitmq().add_user(&user, "secret");
    rabbitmq().set_permissions(&user, "/", Permissions { configure: "^$", write, read });
    Broker::connect(rabbitmq().url_for(&user, "secret", "%2f")).await.unwrap()
}

/// A publisher whose routing key names a queue, on a connection of its own.
pub async fn to_queues() -> Publisher {
    connect().await.publisher(Exchange::default_exchange()).await.unwrap()
}

/// Pipelines the numbers, and waits for their confirms.
pub async fn publish(publisher: &Publisher, key: &str, numbers: impl IntoIterator<Item = u32>) {
    let mut receipts = Vec::new();
    for number in numbers {
        receipts.push(publisher.send(key, Json(number)).await.unwrap());
    }
    for receipt in receipts {
        receipt.await.unwrap();
    }
}

pub async fn holds(queue: &str, ready: u64) {
    let is_so = async || rabbitmq().queue(queue).is_some_and(|counts| counts.ready == ready);
    eventually(&format!("{queue} holds {ready}"), is_so).await;
}

/// What handlers saw, in order.
#[derive(Debug, Clone, Default)]
pub struct Seen<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Debug + PartialEq> Seen<T> {
    pub fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub async fn at_least(&self, count: usize) -> Vec<T> {
        eventually(&format!("{count} were seen"), async || self.all().len() >= count).await;
        self.all()
    }

    pub async fn includes(&self, item: T) -> Vec<T> {
        eventually(&format!("{item:?} was seen"), async || self.all().contains(&item)).await;
        self.all()
    }
}

/// Starts the worker with a handler that notes each number.
pub async fn noting(worker: broker_kit::WorkerBuilder) -> (broker_kit::Worker, Seen<u32>) {
    let seen = Seen::default();
    let noted = seen.clone();
    let note = async move |Json(number): Json<u32>| {
        noted.push(number);
        Ok(())
    };
    (worker.start(note).await.unwrap(), seen)
}
