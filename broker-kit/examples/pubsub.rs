//! One event, two ways of receiving it. Replicas that share a queue get each event once between
//! them; replicas that subscribe get a copy each.

mod sandbox;

use broker_kit::{BoxError, Broker, Exchange, Failure, Json, State, millis, secs};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use crate::sandbox::Sandbox;

const EVENTS: usize = 100;
const REPLICAS: usize = 3;

#[derive(Debug, PartialEq)]
enum Effect {
    Indexed(usize),
    Evicted(usize),
}

type Effects = UnboundedSender<Effect>;

async fn index(Json(id): Json<usize>, State(effects): State<Effects>) -> Result<(), Failure> {
    Ok(effects.send(Effect::Indexed(id))?)
}

async fn evict(Json(id): Json<usize>, State(effects): State<Effects>) -> Result<(), Failure> {
    Ok(effects.send(Effect::Evicted(id))?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let broker = Broker::connect(&sandbox.url).await?;
    let catalog = Exchange::topic(sandbox.name("catalog.events"));
    let index_queue = sandbox.name("search.index");
    let (effects, mut seen) = unbounded_channel();

    for _ in 0..REPLICAS {
        // The search index is shared, and must miss nothing: one durable queue for all replicas.
        let indexer = broker.worker(&index_queue).bind(catalog.clone(), "article.*");
        indexer.retry([millis(100)]).state(effects.clone()).start(index).await?;

        // Each replica has its own cache, which is gone when the replica is.
        let cache = broker.subscribe(catalog.clone(), "article.changed");
        cache.state(effects.clone()).start(evict).await?;
    }

    let events = broker.publisher(catalog).await?;
    for id in 0..EVENTS {
        events.publish("article.changed", Json(id)).await?;
    }

    let mut all = Vec::new();
    while all.len() < EVENTS * (1 + REPLICAS) {
        all.extend(timeout(secs(30), seen.recv()).await?);
    }
    broker.shutdown().await;
    sandbox.clean_up().await?;

    let count = |effect: Effect| all.iter().filter(|seen| **seen == effect).count();
    for id in 0..EVENTS {
        assert_eq!((count(Effect::Indexed(id)), count(Effect::Evicted(id))), (1, REPLICAS));
    }
    println!("each of {EVENTS} events was indexed once, and evicted from {REPLICAS} caches");
    Ok(())
}
