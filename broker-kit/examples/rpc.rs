//! Request and reply: a price service, and a caller with many calls at once.

mod sandbox;

use broker_kit::rpc::CallError;
use broker_kit::{BoxError, Broker, Exchange, Failure, Json, secs};
use futures_util::future::try_join_all;

use crate::sandbox::Sandbox;

async fn quote(Json(units): Json<u64>) -> Result<Json<u64>, Failure> {
    units.checked_mul(3).map(Json).ok_or_else(|| Failure::permanent("too many units"))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let broker = Broker::connect(&sandbox.url).await?;
    let queue = sandbox.name("prices.quote");
    broker.worker(&queue).serve(quote).await?;

    let prices = broker.rpc(Exchange::default_exchange()).timeout(secs(20)).await?;
    let ask = |units: u64| prices.call::<Json<u64>>(&queue, Json(units));
    let quotes = try_join_all((0..1000).map(ask)).await?;
    let refused = ask(u64::MAX).await;
    broker.shutdown().await;
    sandbox.clean_up().await?;

    assert!(quotes.into_iter().eq((0..1000).map(|units| Json(units * 3))));
    assert!(matches!(&refused, Err(CallError::Handler(reason)) if reason == "too many units"));
    println!("1000 calls got their own replies, and one got its handler's error");
    Ok(())
}
