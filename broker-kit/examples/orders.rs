//! A service that publishes orders, and a worker that reserves stock for them.
//!
//! Some orders fail once and go up the retry ladder; some fail for good and land in the DLQ.
//! `scripts/demo` runs this against a broker of its own; `AMQP_URL` names another.

use std::time::Duration;

use broker_kit::engine::{Connection, DeleteCondition};
use broker_kit::{BoxError, Broker, Exchange, Failure, Json, Message, millis, secs};
use serde::{Deserialize, Serialize};

const ORDERS: u64 = 10_000;

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
}

impl Order {
    fn is_for_an_unknown_article(&self) -> bool {
        self.id.is_multiple_of(100)
    }

    fn meets_a_busy_warehouse(&self) -> bool {
        self.id % 10 == 5
    }
}

async fn reserve(Json(order): Json<Order>, message: Message) -> Result<(), Failure> {
    if order.is_for_an_unknown_article() {
        return Err(Failure::permanent("no such article"));
    }
    if order.meets_a_busy_warehouse() && message.attempt() == 1 {
        // An I/O error counts as transient without being marked.
        Err(std::io::Error::from(std::io::ErrorKind::TimedOut))?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("AMQP_URL").unwrap_or_else(|_| "amqp://localhost".into());
    let broker = Broker::connect(&url).await?;

    // Names of this run's own, so that it disturbs nothing on a shared broker.
    let prefix = format!("demo-{}", std::process::id());
    let exchange = Exchange::topic(format!("{prefix}.orders.events"));
    let queue = format!("{prefix}.inventory.reserve");

    let worker = broker
        .worker(&queue)
        .bind(exchange.clone(), "orders.order.created")
        .retry([millis(500)])
        .start(reserve)
        .await?;

    let events = broker.publisher(exchange.clone()).await?;
    let mut receipts = Vec::new();
    for id in 0..ORDERS {
        receipts.push(events.send("orders.order.created", Json(Order { id })).await?);
    }
    for receipt in receipts {
        receipt.await?;
    }

    let all_settled = async {
        while worker.stats().handled + worker.stats().dead_lettered < ORDERS {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(secs(60), all_settled).await?;
    let report = broker.shutdown().await;
    let (confirmed, stats) = (events.stats().confirmed, worker.stats());
    let (left, in_dlq) = count_and_clean_up(&url, &exchange.name, &queue).await?;

    println!("confirmed      {confirmed:>6}");
    println!("handled        {:>6}", stats.handled);
    println!("retried        {:>6}", stats.retried);
    println!("dead-lettered  {:>6}  ({in_dlq} in {queue}.dlq)", stats.dead_lettered);
    println!("{report}");

    let count = |is: fn(&Order) -> bool| (0..ORDERS).filter(|&id| is(&Order { id })).count() as u64;
    let adds_up = confirmed == ORDERS
        && stats.handled + stats.dead_lettered == confirmed
        && stats.retried == count(Order::meets_a_busy_warehouse)
        && stats.dead_lettered == count(Order::is_for_an_unknown_article)
        && (left, in_dlq) == (0, stats.dead_lettered);
    if !adds_up {
        return Err("the counts do not add up".into());
    }
    println!("the counts add up: every confirmed order was handled or is in the DLQ");
    Ok(())
}

/// Deletes what the run declared, and gives the broker's own counts: left over, and in the DLQ.
async fn count_and_clean_up(
    url: &str,
    exchange: &str,
    queue: &str,
) -> Result<(u64, u64), BoxError> {
    let connection = Connection::connect(&url.parse()?).await?;
    let channel = connection.open_channel().await?;
    let mut depths = Vec::new();
    for suffix in ["", ".retry.500ms", ".dlq"] {
        depths.push(u64::from(
            channel.delete_queue(&format!("{queue}{suffix}"), DeleteCondition::Always).await?,
        ));
    }
    for name in [exchange, &format!("{queue}.dlx")] {
        channel.delete_exchange(name, DeleteCondition::Always).await?;
    }
    connection.close().await?;
    Ok((depths[0] + depths[1], depths[2]))
}
