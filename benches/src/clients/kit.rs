//! The kit, as a service would use it: default settings, apart from a scenario's prefetch and packing.

use anyhow::{Result, ensure};
use broker_kit::stream::Start;
use broker_kit::{
    Broker, BrokerBuilder, Bytes, Exchange, Failure, Message, Packing, PublishError,
    PublisherBuilder, Queue, Receipt, Table, WorkerBuilder, rpc,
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
    pub(super) broker: Broker,
}

impl Kit {
    pub(super) async fn connect_with(job: &'static Job, builder: BrokerBuilder) -> Result<Self> {
        Ok(Self { job, broker: builder.node(super::engine::options(job)?).connect().await? })
    }

    pub(super) async fn publisher_with(
        &self,
        adjust: impl FnOnce(PublisherBuilder) -> PublisherBuilder,
    ) -> Result<KitPublisher> {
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
        Ok(KitPublisher { publisher: adjust(builder).await?, headers })
    }

    pub(super) fn worker(&self, queue: &str) -> WorkerBuilder {
        let worker = match self.job.shape.queue_type {
            QueueType::Classic => self.broker.worker(Queue::classic(queue)),
            _ => self.broker.worker(queue),
        };
        worker.prefetch(self.job.shape.prefetch)
    }

    async fn read_stream(&self, stream: &str, handler: &'static Handler) -> Result<()> {
        let reader = self.broker.stream(stream).prefetch(self.job.shape.prefetch);
        let mut reader = reader.start(Start::First).await?;
        tokio::spawn(async move {
            while let Some(record) = reader.recv().await {
                let record = record.map_err(Into::into);
                handler.done(record.and_then(|record| handler.check(record.body(), || None)));
            }
        });
        Ok(())
    }
}

impl Library for Kit {
    type Publisher = KitPublisher;

    async fn connect(job: &'static Job) -> Result<Self> {
        Self::connect_with(job, Broker::builder()).await
    }

    async fn publisher(&mut self) -> Result<KitPublisher> {
        self.publisher_with(|builder| builder).await
    }

    async fn subscribe(&mut self, queue: &'static str, handler: &'static Handler) -> Result<()> {
        if self.job.shape.queue_type == QueueType::Stream {
            return self.read_stream(queue, handler).await;
        }
        self.worker(queue).start(move |message: Message| handle(handler, message)).await?;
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

pub(super) async fn handle(handler: &Handler, message: Message) -> Result<(), Failure> {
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
