//! A saga: inventory reserves, payments charges, and a declined payment has inventory release
//! what it reserved.
//!
//! ```text
//! order.placed ─▶ stock.reserved ─▶ payment.taken
//!                                └▶ payment.declined ─▶ stock.released
//! ```
//!
//! Only the first event is given a correlation id. What a handler publishes inherits it, and is
//! confirmed before its input is acked, so no step is lost. A step can repeat, so each is idempotent.

mod sandbox;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use broker_kit::{
    BoxError, Broker, Context, Exchange, Failure, Json, Message, Outgoing, State, millis, secs,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::sandbox::Sandbox;

const ORDERS: u32 = 20;
const CREDIT_LIMIT: u32 = 150;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Order {
    id: u32,
    price: u32,
}

#[derive(Clone)]
struct Shop {
    exchange: String,
    reserved: Arc<Mutex<BTreeSet<u32>>>,
}

async fn inventory(order: Json<Order>, context: Context, shop: State<Shop>) -> Result<(), Failure> {
    let State(Shop { exchange, reserved }) = shop;
    let event = if context.routing_key() == "order.placed" {
        reserved.lock().unwrap().insert(order.id);
        "stock.reserved"
    } else {
        // The compensation.
        reserved.lock().unwrap().remove(&order.id);
        "stock.released"
    };
    Ok(context.publish(&exchange, event, order).await?)
}

async fn payments(order: Json<Order>, context: Context, shop: State<Shop>) -> Result<(), Failure> {
    // An outage is a failure, and is retried. A refusal is an answer, and is published.
    if order.id.is_multiple_of(7) && context.attempt() == 1 {
        return Err(Failure::transient("the card network is busy"));
    }
    let event = if order.price <= CREDIT_LIMIT { "payment.taken" } else { "payment.declined" };
    Ok(context.publish(&shop.0.exchange, event, order).await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let broker = Broker::connect(&sandbox.url).await?;
    let events = Exchange::topic(sandbox.name("shop.events"));
    let shop = Shop { exchange: events.name.clone(), reserved: Arc::default() };

    let mut step = |name, on| {
        let worker = broker.worker(sandbox.name(name)).bind(events.clone(), on);
        worker.retry([millis(100)]).state(shop.clone())
    };
    step("inventory", "order.placed")
        .bind(events.clone(), "payment.declined")
        .start(inventory)
        .await?;
    step("payments", "stock.reserved").start(payments).await?;

    // An observer, which tells the sagas apart by their correlation ids alone.
    let (observed, mut observations) = tokio::sync::mpsc::unbounded_channel();
    let observe = async move |event: Message| {
        let saga = event.properties().correlation_id.ok_or("no correlation id")?;
        Ok(observed.send((saga.to_string(), event.routing_key().to_string()))?)
    };
    broker.subscribe(events.clone(), "#").start(observe).await?;

    let publisher = broker.publisher(events).await?;
    let mut expected = BTreeMap::new();
    for order in (0..ORDERS).map(|id| Order { id, price: id * 10 }) {
        let saga = format!("order-{:02}", order.id);
        publisher.publish("order.placed", Outgoing::new(Json(order)).correlation_id(&saga)).await?;
        let ending: &[&str] = match order.price <= CREDIT_LIMIT {
            true => &["payment.taken"],
            false => &["payment.declined", "stock.released"],
        };
        let steps = ["order.placed", "stock.reserved"].iter().chain(ending);
        expected.insert(saga, steps.map(ToString::to_string).collect::<BTreeSet<_>>());
    }

    let mut sagas = BTreeMap::<String, BTreeSet<String>>::new();
    while sagas != expected {
        let (saga, event) = timeout(secs(30), observations.recv()).await?.ok_or("no observer")?;
        sagas.entry(saga).or_default().insert(event);
    }
    broker.shutdown().await;
    sandbox.clean_up().await?;

    let reserved = shop.reserved.lock().unwrap();
    assert!(reserved.iter().copied().eq(0..=CREDIT_LIMIT / 10));
    println!("{ORDERS} sagas ended; stock stays reserved for the {} that paid", reserved.len());
    Ok(())
}
