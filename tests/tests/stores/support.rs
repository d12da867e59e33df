//! A queue to test on, and ways to watch handlers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use broker_kit::sqlx::PgPool;
use broker_kit::sqlx::postgres::PgPoolOptions;
use broker_kit::{
    Broker, Exchange, Failure, Handler, Message, Outgoing, Publisher, Worker, WorkerBuilder, millis,
};
use broker_kit_tests::launcher::QueueCounts;
use broker_kit_tests::{Postgres, RabbitMq, eventually, unique};

/// A queue name of one test's own on the shared broker.
pub struct Rig {
    pub broker: Broker,
    pub queue: String,
    pub publisher: Publisher,
}

impl Rig {
    pub async fn new() -> Self {
        let broker = Broker::connect(RabbitMq::shared().url()).await.unwrap();
        let publisher = broker.publisher(Exchange::default_exchange()).await.unwrap();
        Self { broker, queue: unique("stores"), publisher }
    }

    /// Without a ladder, so that any failure that counts shows in the DLQ.
    pub fn worker(&self) -> WorkerBuilder {
        self.broker.worker(&self.queue).retry([])
    }

    /// Publishes one message for each of `ids`, with that as its id and its body.
    pub async fn publish(&self, ids: impl IntoIterator<Item = impl ToString>) {
        let mut receipts = Vec::new();
        for id in ids.into_iter().map(|id| id.to_string()) {
            let message = Outgoing::new(&id).message_id(&id);
            receipts.push(self.publisher.send(&self.queue, message).await.unwrap());
        }
        for receipt in receipts {
            receipt.await.unwrap();
        }
    }

    pub fn counts(&self) -> QueueCounts {
        RabbitMq::shared().queue(&self.queue).unwrap()
    }
}

/// The messages that a handler was run with.
#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<Vec<Message>>>);

impl Seen {
    /// Says how many there are with this one.
    pub fn add(&self, message: &Message) -> usize {
        let mut messages = self.0.lock().unwrap();
        messages.push(message.clone());
        messages.len()
    }

    /// A handler that only takes note.
    pub fn handler(&self) -> impl Handler<(Message,)> {
        let seen = self.clone();
        move |message: Message| async move {
            seen.add(&message);
            Ok::<_, Failure>(())
        }
    }

    pub fn messages(&self) -> Vec<Message> {
        self.0.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn bodies(&self) -> Vec<String> {
        self.messages()
            .iter()
            .map(|message| String::from_utf8_lossy(message.body()).into())
            .collect()
    }

    pub fn sorted_bodies(&self) -> Vec<String> {
        let mut bodies = self.bodies();
        bodies.sort();
        bodies
    }

    pub async fn reaches(&self, count: usize) {
        eventually(&format!("the handler ran {count} times"), async || self.count() >= count).await;
    }
}

/// Something that a test turns on, and handlers look at.
#[derive(Clone, Default)]
pub struct Switch(Arc<AtomicBool>);

impl Switch {
    pub fn turn_on(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn is_on(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    pub async fn turned_on(&self) {
        while !self.is_on() {
            tokio::time::sleep(millis(5)).await;
        }
    }
}

pub async fn handled(worker: &Worker, count: u64) {
    eventually(&format!("{count} are handled"), async || worker.stats().handled >= count).await;
}

pub async fn dead_lettered(worker: &Worker, count: u64) {
    eventually(&format!("{count} are in the DLQ"), async || worker.stats().dead_lettered >= count)
        .await;
}

/// Small, since all tests share the server's hundred connections.
pub async fn pool() -> PgPool {
    PgPoolOptions::new().max_connections(5).connect(&Postgres::shared().url()).await.unwrap()
}
