//! A read model, projected from a stream of events.
//!
//! The model stores the position of the last event together with its effect, as one transaction
//! would in a database. After a restart it goes on from there, and counts each event exactly once,
//! although the events travel in packs.

mod sandbox;

use std::collections::BTreeMap;

use broker_kit::stream::{Position, ReaderBuilder, Start};
use broker_kit::{BoxError, Broker, Exchange, Json, Packing, Queue, secs};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::sandbox::Sandbox;

const EVENTS: u64 = 10_000;

#[derive(Serialize, Deserialize)]
struct Deposited {
    account: u64,
    cents: u64,
}

#[derive(Debug, Default, PartialEq)]
struct Balances {
    cents: BTreeMap<u64, u64>,
    position: Option<Position>,
}

impl Balances {
    /// One life of the projector, which ends after this many `events`.
    async fn project(&mut self, log: ReaderBuilder, events: u64) -> Result<(), BoxError> {
        let mut reader = log.start(self.position.map_or(Start::First, Start::After)).await?;
        for _ in 0..events {
            let Some(record) = timeout(secs(30), reader.recv()).await?.transpose()? else { break };
            let Json(Deposited { account, cents }) =
                record.extract().map_err(|failure| failure.to_string())?;
            *self.cents.entry(account).or_default() += cents;
            self.position = Some(record.position());
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let broker = Broker::connect(&sandbox.url).await?;
    let exchange = Exchange::topic(sandbox.name("accounts.events"));
    let stream = Queue::stream(sandbox.name("accounts.log")).max_age(secs(7 * 24 * 3600));
    let log = || broker.stream(stream.clone()).bind(exchange.clone(), "#");

    // The first start declares the stream, so that the events have somewhere to go.
    let mut balances = Balances::default();
    balances.project(log(), 0).await?;

    let events = broker.publisher(exchange.clone()).packing(Packing::ordered()).await?;
    let mut receipts = Vec::new();
    for cents in 0..EVENTS {
        let event = Deposited { account: cents % 10, cents };
        receipts.push(events.send("account.deposited", Json(event)).await?);
    }
    for receipt in receipts {
        receipt.await?;
    }

    balances.project(log(), 4321).await?;
    println!("restarting after {:?}", balances.position);
    balances.project(log(), EVENTS - 4321).await?;

    // The stream keeps what was read, so a new model can be built at any time.
    let mut rebuilt = Balances::default();
    rebuilt.project(log(), EVENTS).await?;
    broker.shutdown().await;
    sandbox.clean_up().await?;

    assert_eq!(balances.cents.values().sum::<u64>(), (0..EVENTS).sum::<u64>());
    assert_eq!(balances, rebuilt);
    println!("{EVENTS} events were counted once each, and a rebuild gives the same balances");
    Ok(())
}
