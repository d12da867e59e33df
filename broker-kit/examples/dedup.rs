//! Two replicas that share a Redis (`REDIS_URL`), and so send each mail once although it is
//! published three times.

mod sandbox;

use std::sync::atomic::{AtomicU64, Ordering};

use broker_kit::dedup::{Dedup, RedisStore};
use broker_kit::{BoxError, Broker, Exchange, Failure, Outgoing, Worker, millis, secs};
use sandbox::Sandbox;

const MAILS: u64 = 100;

static SENT: AtomicU64 = AtomicU64::new(0);

async fn send_mail(_: String) -> Result<(), Failure> {
    SENT.fetch_add(1, Ordering::Relaxed);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let redis_url = std::env::var("REDIS_URL").unwrap_or_else(|_| "redis://localhost".into());
    let (broker, queue) = (Broker::connect(&sandbox.url).await?, sandbox.name("mail.send"));

    // With so short a TTL, the keys clean up after themselves.
    let dedup = Dedup::in_redis(RedisStore::connect(redis_url).await?).ttl(secs(60));
    let replica = || broker.worker(&queue).retry([]).layer(dedup.clone()).start(send_mail);
    let replicas = [replica().await?, replica().await?];

    let mails = broker.publisher(Exchange::default_exchange()).await?;
    for id in (0..3 * MAILS).map(|copy| format!("mail-{}", copy / 3)) {
        mails.publish(&queue, Outgoing::new("Your order has shipped.").message_id(&id)).await?;
    }
    let all_acked = async {
        while replicas.iter().map(Worker::stats).map(|stats| stats.handled).sum::<u64>() < 3 * MAILS
        {
            tokio::time::sleep(millis(20)).await;
        }
    };
    let in_time = tokio::time::timeout(secs(30), all_acked).await;
    broker.shutdown().await;
    sandbox.clean_up().await?;

    in_time?;
    let sent = SENT.load(Ordering::Relaxed);
    println!("{} messages arrived, and {sent} mails were sent", 3 * MAILS);
    assert_eq!(sent, MAILS);
    Ok(())
}
