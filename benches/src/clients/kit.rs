//! The kit, as a service would use it: default settings, apart from a scenario's prefetch and packing.

use anyhow::{Result, ensure};
use broker_kit::{
    Broker, Bytes, Exchange, Failure, Message, Packing, PublishError, Queue, Receipt, Table, rpc,
};

use crate::message::{FAILURE, HEADERS, READ_HEADER};
use crate::scenario::QueueType;
use crate::workload::call::{self, Caller};
use crate::workload::consume::{Handler, Verdict};
use crate::workload::meter::Meter;
use crate::workload::publish::{Outgoing, Publisher};
use crate::workload::{Job, Library, forever};

pub struct Kit {
    job: &'static Job,
    broker: Broker,
}

impl Library for Kit {
    type Publisher = KitPublisher;

    async fn connect(job: &'static Job) -> Result<Self> {
        let broker = Broker::builder().node(super::engine::options(job)?).connect().await?;
        #[cfg(feature = "metrics")]
        if job.client == crate::scenario::Client::Metrics {
            broker_kit::Probes::new(&broker)?;
        }
        Ok(Self { job, broker })
    }

    async fn publisher(&mut self) -> Result<KitPublisher> {
        let shape = &self.job.shape;
        let mut builder = self.broker.publisher(Exchange::direct(&self.job.names.exchange));
        if shape.packed {
            builder = builder.packing(if shape.keys > 1 {
                Packing::ordered_by_key()
            } else {
                Packing::ordered()
            });
        }
        let headers = shape.headers.then(|| HEADERS.into_iter().collect());
        Ok(KitPublisher { publisher: builder.await?, headers })
    }

    async fn subscribe(&mut self, queue: &'static str, handler: &'static Handler) -> Result<()> {
        let worker = match self.job.shape.queue_type {
            QueueType::Quorum => self.broker.worker(queue),
            QueueType::Classic => self.broker.worker(Queue::classic(queue)),
        };
        let worker = worker.prefetch(self.job.shape.prefetch);
        let handler = move |message: Message| handle(handler, message);
        #[cfg(feature = "stores")]
        if let Some(url) = &self.job.store_url {
            use broker_kit::dedup::{Dedup, RedisStore};
            let dedup = Dedup::in_redis(RedisStore::connect(url.as_str()).await?);
            return Ok(worker.layer(dedup).start(handler).await.map(drop)?);
        }
        worker.start(handler).await?;
        Ok(())
    }

    async fn call(&mut self, meter: &'static Meter) -> Result<()> {
        let names = &self.job.names;
        let server = self.broker.worker(&names.queues[0]).prefetch(self.job.shape.prefetch);
        server.serve(async |body: Bytes| Ok(body)).await?;
        let client = self.broker.rpc(Exchange::direct(&names.exchange)).await?;
        call::run(self.job, meter, forever(client)).await
    }

    async fn close(self) -> Result<()> {
        let report = self.broker.shutdown().await;
        ensure!(report.is_clean(), "{report}");
        Ok(())
    }
}

async fn handle(handler: &Handler, message: Message) -> Result<(), Failure> {
    let checked = handler.check(message.body(), || message.header(READ_HEADER.0)?.as_bytes());
    let verdict = handler.work().await;
    handler.done(checked);
    match verdict {
        Verdict::Ack => Ok(()),
        Verdict::Retry => Err(Failure::transient(FAILURE)),
    }
}

impl Caller for rpc::Client {
    async fn call(&self, key: &str, body: Bytes) -> Result<Bytes> {
        Ok(self.call(key, body).await?)
    }
}

pub struct KitPublisher {
    publisher: broker_kit::Publisher,
    headers: Option<Table>,
}

impl Publisher for KitPublisher {
    type Receipt = Receipt;

    async fn send(&self, message: Outgoing) -> Result<Receipt> {
        let mut outgoing = broker_kit::Outgoing::new(message.body);
        if let Some(headers) = &self.headers {
            outgoing = outgoing.headers(headers);
        }
        Ok(self.publisher.send(message.key, outgoing).await?)
    }

    fn check(outcome: Result<(), PublishError>) -> Result<()> {
        Ok(outcome?)
    }
}
