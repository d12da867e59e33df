//! A worker with a rate limit, a time-out and a circuit breaker, whose downstream is out at first.
//!
//! It has no retry ladder, so without the breaker every message would end in the DLQ.

mod sandbox;

use std::sync::atomic::{AtomicU32, Ordering};

use broker_kit::middleware::{CircuitBreaker, Next, RateLimit, Timeout, from_fn};
use broker_kit::{BoxError, Broker, Exchange, Failure, Message, millis, secs};
use sandbox::Sandbox;

const MAILS: u64 = 200;

/// The mail server does not answer its first calls.
async fn send_mail(_: String) -> Result<(), Failure> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    if CALLS.fetch_add(1, Ordering::Relaxed) < 7 {
        std::future::pending().await
    }
    Ok(())
}

async fn report_failures(message: Message, next: Next) -> Result<(), Failure> {
    next.run(message).await.inspect_err(|failure| println!("failed: {failure}"))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let (broker, queue) = (Broker::connect(&sandbox.url).await?, sandbox.name("mail.send"));

    let worker = broker
        .worker(&queue)
        .retry([])
        .concurrency(4)
        .layer(CircuitBreaker::new().threshold(1).cool_down(millis(100)))
        .layer(from_fn(report_failures))
        .layer(RateLimit::per_second(500))
        .layer(Timeout::new(millis(50)))
        .start(send_mail)
        .await?;

    let mails = broker.publisher(Exchange::default_exchange()).await?;
    for _ in 0..MAILS {
        mails.publish(&queue, "Your order has shipped.").await?;
    }
    let all_sent = async {
        while worker.stats().handled < MAILS {
            tokio::time::sleep(millis(20)).await;
        }
    };
    let in_time = tokio::time::timeout(secs(30), all_sent).await;
    broker.shutdown().await;
    sandbox.clean_up().await?;

    in_time?;
    println!("all {MAILS} mails were sent, and {} are in the DLQ", worker.stats().dead_lettered);
    Ok(())
}
