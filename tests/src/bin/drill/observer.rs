//! Looking at the broker without the kit: plain connections that recover nothing.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amqp_engine::{Binding, Channel, Connection, ConsumeOptions, Message, Publish, Queue, Value};
use anyhow::{Context, Result};
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

use crate::ledger::Flow;
use crate::record::{Stamp, WITNESS_BODY, now};
use crate::service::ROUTING_KEY;

const PATIENCE: Duration = Duration::from_secs(30);

/// Takes `count` messages from `queue`, and gives each item's body to `found`.
pub fn read_queue(url: &str, queue: &str, count: u64, mut found: impl FnMut(&[u8])) -> Result<()> {
    runtime()?.block_on(async {
        let channel = open(url).await?;
        let mut consumer = channel.consume(queue, &ConsumeOptions::new().prefetch(1000)).await?;
        for _ in 0..count {
            let delivery = timeout(PATIENCE, consumer.recv()).await?.context("cancelled")??;
            let (message, acker) = delivery.into_parts();
            items(&message).into_iter().for_each(&mut found);
            acker.ack()?;
        }
        Ok(())
    })
}

/// Of the next `count` items published to `exchange`, the share that travels in packs.
pub fn packed_share(url: &str, exchange: &str, count: usize) -> Result<f64> {
    runtime()?.block_on(async {
        let channel = open(url).await?;
        let tap = channel.declare_queue(&Queue::server_named()).await?.name;
        let binding = Binding::queue(exchange, &tap, ROUTING_KEY);
        channel.bind(&binding).await?;
        let mut consumer = channel.consume(&tap, &ConsumeOptions::new().prefetch(1000)).await?;
        let (mut seen, mut packed) = (0, 0);
        while seen < count {
            let delivery = timeout(PATIENCE, consumer.recv()).await?.context("cancelled")??;
            let (message, acker) = delivery.into_parts();
            let size = items(&message).len();
            seen += size;
            packed += if size > 1 { size } else { 0 };
            acker.ack()?;
        }
        channel.unbind(&binding).await?;
        Ok(packed as f64 / seen as f64)
    })
}

/// Shows when the broker itself could take a message for the work queue. Ten times a second it
/// opens a new connection, to each node in turn, and publishes one.
pub struct Witness {
    confirms: Arc<Mutex<Flow>>,
    runtime: Runtime,
}

impl Witness {
    pub fn start(urls: Vec<String>, exchange: &str) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let confirms = Arc::new(Mutex::new(Flow::default()));
        let (flow, exchange) = (confirms.clone(), exchange.to_owned());
        runtime.spawn(async move {
            for url in urls.into_iter().cycle() {
                let (flow, exchange) = (flow.clone(), exchange.clone());
                tokio::spawn(timeout(Duration::from_secs(5), async move {
                    let stamp = Stamp { offered: now(), ..Stamp::default() };
                    let publish = Publish::new(&exchange, ROUTING_KEY, WITNESS_BODY);
                    let channel = open(&url).await?;
                    channel.publish(&publish).await?.await?;
                    flow.lock().expect("no holder panics").note(now(), stamp);
                    anyhow::Ok(())
                }));
                sleep(Duration::from_millis(100)).await;
            }
        });
        Ok(Self { confirms, runtime })
    }

    pub fn stop(self) -> Flow {
        drop(self.runtime);
        std::mem::take(&mut self.confirms.lock().expect("no holder panics"))
    }
}

fn runtime() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

async fn open(url: &str) -> Result<Channel> {
    Ok(Connection::connect(&url.parse()?).await?.open_channel().await?)
}

/// The bodies in a message, by the documented pack format.
fn items(message: &Message) -> Vec<&[u8]> {
    let mut rest = &message.body()[..];
    if message.properties().header("springBatchFormat").and_then(Value::as_str).is_none() {
        return vec![rest];
    }
    std::iter::from_fn(|| {
        let (length, tail) = rest.split_first_chunk()?;
        let item;
        (item, rest) = tail.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        Some(item)
    })
    .collect()
}
