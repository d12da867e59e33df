//! The engine, through its public API and with its default settings.

use amqp_engine::{
    Channel, Confirm, ConnectOptions, Connection, ConsumeOptions, Delivery, Properties, Publish,
    PublishError, Table, Tls,
};
use anyhow::{Context, Result, anyhow};
use futures_util::TryStreamExt;

use super::engine_rpc::{EngineCaller, echo};
use crate::message::{self, CONTENT_TYPE, HEADERS, Id, RETRY_HEADERS, RETRY_KEY};
use crate::scenario::Work;
use crate::workload::consume::{Handler, Source};
use crate::workload::meter::Meter;
use crate::workload::publish::{Outgoing, Publisher};
use crate::workload::{Job, Library, Names, call};

pub struct Engine {
    job: &'static Job,
    publishing: Option<Connection>,
    consuming: Option<Connection>,
}

impl Library for Engine {
    type Publisher = EnginePublisher;

    async fn connect(job: &'static Job) -> Result<Self> {
        Ok(Self { job, publishing: None, consuming: None })
    }

    async fn publisher(&mut self) -> Result<EnginePublisher> {
        Ok(EnginePublisher {
            channel: open_channel(&mut self.publishing, self.job).await?,
            exchange: &self.job.names.exchange,
            headers: self.job.shape.headers.then(|| HEADERS.into_iter().collect()),
        })
    }

    async fn subscribe(&mut self, queue: &'static str, handler: &'static Handler) -> Result<()> {
        let shape = &self.job.shape;
        let retries = match shape.work {
            Work::FailOneInFive => {
                Some((self.publisher().await?.channel, Names::retry_exchange(queue)))
            }
            _ => None,
        };
        let channel = open_channel(&mut self.consuming, self.job).await?;
        let mut options = ConsumeOptions::new().prefetch(shape.prefetch);
        for &(name, value) in shape.queue_type.consumer_arguments() {
            options = options.argument(name, value);
        }
        let consumer = channel.consume(queue, &options).await?;
        handler.spawn(EngineSource { retries }, consumer.err_into());
        Ok(())
    }

    async fn call(&mut self, meter: &'static Meter) -> Result<()> {
        let (job, options) = (self.job, ConsumeOptions::new().prefetch(self.job.shape.prefetch));
        let channel = open_channel(&mut self.consuming, job).await?;
        let requests = channel.consume(&job.names.queues[0], &options).await?;
        let server = echo(requests, open_channel(&mut self.publishing, job).await?);
        let server = tokio::spawn(server);

        let channel = open_channel(&mut self.publishing, job).await?;
        let caller = EngineCaller::start(channel, &job.names.exchange).await?;
        tokio::select! {
            called = call::run(job, meter, caller) => called?,
            served = server => served?.and(Err(anyhow!("the server has ended")))?,
        }
        // The last requests are acked once their replies are confirmed.
        if let Some(publishing) = &self.publishing {
            publishing.close().await?;
        }
        Ok(())
    }

    async fn close(self) -> Result<()> {
        for connection in self.consuming.iter().chain(&self.publishing) {
            connection.close().await?;
        }
        Ok(())
    }
}

pub(super) fn options(job: &Job) -> Result<ConnectOptions> {
    let mut options: ConnectOptions = job.url.parse()?;
    options.tls = job.ca.as_ref().map(|ca| Tls::new().ca_file(ca));
    Ok(options)
}

async fn open_channel(connection: &mut Option<Connection>, job: &Job) -> Result<Channel> {
    let connection = match connection {
        Some(connection) => connection,
        None => connection.insert(Connection::connect(&options(job)?).await?),
    };
    Ok(connection.open_channel().await?)
}

pub struct EnginePublisher {
    channel: Channel,
    exchange: &'static str,
    headers: Option<Table>,
}

impl Publisher for EnginePublisher {
    type Receipt = Confirm;

    async fn send(&self, message: Outgoing) -> Result<Confirm> {
        let id = Id::new(message.index);
        let publish =
            Publish::new(self.exchange, message.key, message.body).properties(Properties {
                content_type: Some(CONTENT_TYPE.into()),
                headers: self.headers.as_ref().map(Table::view),
                message_id: Some(id.as_bytes().into()),
                timestamp: Some(message::timestamp()),
                ..Properties::default()
            });
        Ok(self.channel.publish(&publish).await?)
    }

    fn check(outcome: Result<(), PublishError>) -> Result<()> {
        Ok(outcome?)
    }
}

struct EngineSource {
    /// The channel and the exchange for copies of failed messages.
    retries: Option<(Channel, String)>,
}

impl Source for EngineSource {
    type Delivery = Delivery;

    fn body(delivery: &Delivery) -> &[u8] {
        delivery.body()
    }

    fn header<'a>(delivery: &'a Delivery, name: &str) -> Option<&'a [u8]> {
        delivery.properties().header(name)?.as_bytes()
    }

    async fn republish(&self, delivery: &Delivery) -> Result<()> {
        let (channel, exchange) = self.retries.as_ref().context("no channel for retries")?;
        let headers: Table = RETRY_HEADERS.into_iter().collect();
        let properties = Properties { headers: Some(headers.view()), ..delivery.properties() };
        let copy = Publish::new(exchange, RETRY_KEY, delivery.body()).properties(properties);
        Ok(channel.publish(&copy).await?.await?)
    }

    async fn ack(&self, delivery: Delivery) -> Result<()> {
        Ok(delivery.ack()?)
    }
}
