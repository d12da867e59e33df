//! A ledger that must apply its entries in order, through failures and a change of replica.

mod sandbox;

use broker_kit::{BoxError, Broker, Exchange, Failure, Json, Message, millis, secs};
use tokio::time::timeout;

use crate::sandbox::Sandbox;

const ENTRIES: u32 = 100;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let broker = Broker::connect(&sandbox.url).await?;
    let queue = sandbox.name("ledger.apply");

    let (ledger, mut applied) = tokio::sync::mpsc::unbounded_channel();
    let apply = async move |Json(entry): Json<u32>, message: Message| {
        if entry % 20 == 10 && message.attempt() == 1 {
            return Err(Failure::transient("the ledger is locked"));
        }
        Ok(ledger.send(entry)?)
    };
    let replica = || broker.worker(&queue).ordered().retry([millis(100)]).start(apply.clone());
    let (active, standby) = (replica().await?, replica().await?);

    let entries = broker.publisher(Exchange::default_exchange()).await?;
    for entry in 0..ENTRIES {
        entries.publish(&queue, Json(entry)).await?;
        if entry == ENTRIES / 2 {
            active.stop().await;
        }
    }

    let mut order = Vec::new();
    while order.len() < ENTRIES as usize {
        order.extend(timeout(secs(30), applied.recv()).await?);
    }
    broker.shutdown().await;
    sandbox.clean_up().await?;

    assert_eq!(order, Vec::from_iter(0..ENTRIES));
    let (first, second) = (active.stats().handled, standby.stats().handled);
    println!("all in order: {first} entries by the first replica, then {second} by its standby");
    Ok(())
}
