//! A report that is compressed, and a scan too large for the broker that waits in a store. The
//! handler sees both as they were published.

mod sandbox;

use std::sync::Arc;

use broker_kit::object_store::ObjectStore;
use broker_kit::object_store::memory::InMemory;
use broker_kit::{BoxError, Broker, Bytes, ClaimCheck, Compression, Exchange, secs};
use sandbox::Sandbox;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    // Between processes, this is S3, GCS, Azure or a shared volume.
    let store = Arc::new(InMemory::new());
    let claim_check = ClaimCheck::new(store.clone(), "bodies");
    let broker = Broker::builder().uri(&sandbox.url).claim_check(claim_check).connect().await?;

    let queue = sandbox.name("documents.index");
    let (sender, mut received) = tokio::sync::mpsc::channel(2);
    let index = move |body: Bytes| async move { Ok(sender.send(body).await?) };
    broker.worker(&queue).retry([]).start(index).await?;

    let documents =
        broker.publisher(Exchange::default_exchange()).compress(Compression::zstd()).await?;
    let report = "all is well\n".repeat(500_000).into_bytes();
    let mut scan = vec![0; 20 << 20];
    fastrand::fill(&mut scan);
    let mut arrived_whole = true;
    for body in [report, scan] {
        documents.publish(&queue, &body).await?;
        let arrived = tokio::time::timeout(secs(30), received.recv()).await;
        arrived_whole &= arrived.ok().flatten().is_some_and(|arrived| arrived == body);
    }
    broker.shutdown().await;
    sandbox.clean_up().await?;

    let stored = store.list_with_delimiter(Some(&"bodies".into())).await?.objects;
    stored.iter().for_each(|object| println!("{} holds {} bytes", object.location, object.size));
    assert!(arrived_whole);
    assert_eq!(stored.len(), 1, "the report is small once it is compressed");
    Ok(())
}
