//! lapin.

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, Connection, PublisherConfirm};

use crate::message::{self, CONTENT_TYPE, HEADERS, Id, PERSISTENT, RETRY_HEADERS, RETRY_KEY};
use crate::scenario::{Acks, Work};
use crate::workload::consume::{Handler, Source};
use crate::workload::publish::{Outgoing, Publisher};
use crate::workload::{Job, Library, Names};

const MANDATORY: BasicPublishOptions = BasicPublishOptions { mandatory: true, immediate: false };

pub struct Lapin {
    job: &'static Job,
    publishing: Option<Connection>,
    consuming: Option<Connection>,
    consumers: Vec<(Channel, ShortString)>,
}

impl Library for Lapin {
    type Publisher = LapinPublisher;

    async fn connect(job: &'static Job) -> Result<Self> {
        Ok(Self { job, publishing: None, consuming: None, consumers: Vec::new() })
    }

    async fn publisher(&mut self) -> Result<LapinPublisher> {
        let channel = open_channel(&mut self.publishing, self.job).await?;
        channel.confirm_select(Default::default()).await?;
        let mut properties = BasicProperties::default()
            .with_content_type(CONTENT_TYPE.into())
            .with_delivery_mode(PERSISTENT)
            .with_timestamp(message::timestamp());
        if self.job.shape.headers {
            properties = properties.with_headers(table(&HEADERS));
        }
        Ok(LapinPublisher { channel, exchange: &self.job.names.exchange, properties })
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
        channel.basic_qos(shape.prefetch, Default::default()).await?;
        let arguments = table(shape.queue_type.consumer_arguments());
        let consumer = channel
            .basic_consume(queue.into(), "bench".into(), Default::default(), arguments)
            .await?;
        self.consumers.push((channel.clone(), consumer.tag()));
        handler.spawn(LapinSource { channel, acks: shape.acks, retries }, consumer.err_into());
        Ok(())
    }

    async fn close(self) -> Result<()> {
        for (channel, tag) in &self.consumers {
            channel.basic_cancel(tag.clone(), Default::default()).await?;
        }
        for connection in self.consuming.iter().chain(&self.publishing) {
            connection.close(200, "".into()).await?;
        }
        Ok(())
    }
}

async fn open_channel(connection: &mut Option<Connection>, job: &Job) -> Result<Channel> {
    let connection = match connection {
        Some(connection) => connection,
        None => {
            let cert_chain = job.ca.as_ref().map(std::fs::read_to_string).transpose()?;
            let tls = OwnedTLSConfig { identity: None, cert_chain };
            let runtime = lapin::runtime::default_runtime()?;
            connection.insert(
                Connection::connect_with_config(&job.url, Default::default(), tls, runtime).await?,
            )
        }
    };
    Ok(connection.create_channel().await?)
}

pub struct LapinPublisher {
    channel: Channel,
    exchange: &'static str,
    properties: BasicProperties,
}

impl Publisher for LapinPublisher {
    type Receipt = PublisherConfirm;

    async fn send(&self, message: Outgoing) -> Result<PublisherConfirm> {
        let properties =
            self.properties.clone().with_message_id(Id::new(message.index).as_str().into());
        let (exchange, key) = (self.exchange.into(), message.key.into());
        Ok(self.channel.basic_publish(exchange, key, MANDATORY, &message.body, properties).await?)
    }

    fn check(outcome: lapin::Result<Confirmation>) -> Result<()> {
        ensure!(matches!(outcome?, Confirmation::Ack(None)), "a publish was returned or refused");
        Ok(())
    }
}

struct LapinSource {
    channel: Channel,
    acks: Acks,
    /// The channel and the exchange for copies of failed messages.
    retries: Option<(Channel, String)>,
}

impl Source for LapinSource {
    type Delivery = Delivery;

    fn body(delivery: &Delivery) -> &[u8] {
        &delivery.data
    }

    fn header<'a>(delivery: &'a Delivery, name: &str) -> Option<&'a [u8]> {
        let value = delivery.properties.headers().as_ref()?.inner().get(name)?;
        Some(value.as_long_string()?.as_bytes())
    }

    async fn republish(&self, delivery: &Delivery) -> Result<()> {
        let (channel, exchange) = self.retries.as_ref().context("no channel for retries")?;
        let properties = delivery.properties.clone().with_headers(table(&RETRY_HEADERS));
        let (exchange, key) = (exchange.as_str().into(), RETRY_KEY.into());
        let receipt =
            channel.basic_publish(exchange, key, MANDATORY, &delivery.data, properties).await?;
        LapinPublisher::check(receipt.await)
    }

    /// Through the channel, which is faster than the delivery's own acker.
    async fn ack(&self, delivery: Delivery) -> Result<()> {
        let tag = delivery.delivery_tag;
        drop(delivery);
        if let Some(multiple) = self.acks.multiple_flag(tag) {
            self.channel.basic_ack(tag, BasicAckOptions { multiple }).await?;
        }
        Ok(())
    }
}

pub(crate) fn table(entries: &[(&str, &str)]) -> FieldTable {
    let mut table = FieldTable::default();
    for &(name, value) in entries {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    table
}
