//! amqprs. It reports confirms to a callback, so matching them to publishes is done here.

use std::sync::{Arc, Mutex};

use amqprs::callbacks::ChannelCallback;
use amqprs::channel::{
    BasicAckArguments, BasicCancelArguments, BasicConsumeArguments, BasicPublishArguments,
    BasicQosArguments, Channel, ConfirmSelectArguments, ConsumerMessage,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::error::Error;
use amqprs::tls::TlsAdaptor;
use amqprs::{Ack, BasicProperties, Cancel, CloseChannel, FieldTable, Nack, Return};
use anyhow::{Context, Result};
use futures_util::stream;
use tokio::sync::oneshot;

use crate::message::{self, CONTENT_TYPE, HEADERS, Id, PERSISTENT, RETRY_HEADERS, RETRY_KEY};
use crate::protocol::ledger::{Cover, Ledger};
use crate::scenario::{Acks, Work};
use crate::workload::consume::{Handler, Source};
use crate::workload::publish::{Outgoing, Publisher};
use crate::workload::{Job, Library, Names};

pub struct Amqprs {
    job: &'static Job,
    publishing: Option<Connection>,
    consuming: Option<Connection>,
    consumers: Vec<(Channel, String)>,
}

impl Library for Amqprs {
    type Publisher = AmqprsPublisher;

    async fn connect(job: &'static Job) -> Result<Self> {
        Ok(Self { job, publishing: None, consuming: None, consumers: Vec::new() })
    }

    async fn publisher(&mut self) -> Result<AmqprsPublisher> {
        let channel = open_channel(&mut self.publishing, self.job).await?;
        let confirms = Confirms::default();
        channel.register_callback(confirms.clone()).await?;
        channel.confirm_select(ConfirmSelectArguments::default()).await?;
        let mut properties = BasicProperties::default();
        properties
            .with_content_type(CONTENT_TYPE)
            .with_delivery_mode(PERSISTENT)
            .with_timestamp(message::timestamp());
        if self.job.shape.headers {
            properties.with_headers(table(&HEADERS)?);
        }
        let exchange = self.job.names.exchange.clone();
        Ok(AmqprsPublisher { channel: channel.into(), confirms, exchange, properties })
    }

    async fn subscribe(&mut self, queue: &'static str, handler: &'static Handler) -> Result<()> {
        let shape = &self.job.shape;
        let retries = match shape.work {
            Work::FailOneInFive => Some(AmqprsPublisher {
                exchange: Names::retry_exchange(queue),
                ..self.publisher().await?
            }),
            _ => None,
        };
        let channel = open_channel(&mut self.consuming, self.job).await?;
        channel.basic_qos(BasicQosArguments::new(0, shape.prefetch, false)).await?;
        let mut consume = BasicConsumeArguments::new(queue, "bench");
        consume.arguments = table(shape.queue_type.consumer_arguments())?;
        let (tag, mut deliveries) = channel.basic_consume_rx(consume).await?;
        self.consumers.push((channel.clone(), tag));
        let deliveries =
            stream::poll_fn(move |cx| deliveries.poll_recv(cx).map(|next| next.map(Ok)));
        handler.spawn(AmqprsSource { channel, acks: shape.acks, retries }, deliveries);
        Ok(())
    }

    async fn close(self) -> Result<()> {
        for (channel, tag) in &self.consumers {
            channel.basic_cancel(BasicCancelArguments::new(tag)).await?;
        }
        for connection in self.consuming.into_iter().chain(self.publishing) {
            connection.close().await?;
        }
        Ok(())
    }
}

async fn open_channel(connection: &mut Option<Connection>, job: &Job) -> Result<Channel> {
    let connection = match connection {
        Some(connection) => connection,
        None => {
            let url = super::parse_url(&job.url)?;
            let (at, user) = (&url.authority, &url.authority.userinfo);
            let mut arguments =
                OpenConnectionArguments::new(&at.host, at.port, &user.username, &user.password);
            arguments.virtual_host(&url.vhost);
            if let Some(ca) = &job.ca {
                arguments.tls_adaptor(TlsAdaptor::without_client_auth(Some(ca), at.host.clone())?);
            }
            connection.insert(Connection::open(&arguments).await?)
        }
    };
    Ok(connection.open_channel(None).await?)
}

pub struct AmqprsPublisher {
    /// Locked while publishing, so that messages leave in the order of their sequence numbers.
    channel: tokio::sync::Mutex<Channel>,
    confirms: Confirms,
    exchange: String,
    properties: BasicProperties,
}

impl AmqprsPublisher {
    async fn enqueue(
        &self,
        key: &str,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Result<oneshot::Receiver<()>> {
        let arguments = BasicPublishArguments {
            exchange: self.exchange.clone(),
            routing_key: key.to_owned(),
            mandatory: true,
            immediate: false,
        };
        let (confirm, receipt) = oneshot::channel();
        let channel = self.channel.lock().await;
        self.confirms.0.lock().unwrap().push(confirm);
        channel.basic_publish(properties, body, arguments).await?;
        Ok(receipt)
    }
}

impl Publisher for AmqprsPublisher {
    type Receipt = oneshot::Receiver<()>;

    async fn send(&self, message: Outgoing) -> Result<Self::Receipt> {
        let mut properties = self.properties.clone();
        properties.with_message_id(Id::new(message.index).as_str());
        self.enqueue(message.key, properties, message.body.into()).await
    }

    fn check(outcome: Result<(), oneshot::error::RecvError>) -> Result<()> {
        outcome.context("a publish was returned or refused")
    }
}

#[derive(Clone, Default)]
struct Confirms(Arc<Mutex<Ledger<oneshot::Sender<()>>>>);

impl Confirms {
    /// Fails every outstanding publish, which ends the run.
    fn fail(&self) {
        *self.0.lock().unwrap() = Ledger::default();
    }
}

#[async_trait::async_trait]
impl ChannelCallback for Confirms {
    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        let cover = Cover::new(ack.delivery_tag(), ack.mutiple());
        let settled = self.0.lock().unwrap().settle(cover, |confirm| _ = confirm.send(()));
        settled.unwrap_or_else(|_| self.fail());
    }

    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        self.fail();
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {
        self.fail();
    }

    async fn close(&mut self, _: &Channel, _: CloseChannel) -> Result<(), Error> {
        self.fail();
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), Error> {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> Result<bool, Error> {
        Ok(active)
    }
}

struct AmqprsSource {
    channel: Channel,
    acks: Acks,
    retries: Option<AmqprsPublisher>,
}

impl Source for AmqprsSource {
    type Delivery = ConsumerMessage;

    fn body(delivery: &ConsumerMessage) -> &[u8] {
        delivery.content.as_deref().unwrap_or_default()
    }

    fn header<'a>(delivery: &'a ConsumerMessage, name: &str) -> Option<&'a [u8]> {
        let value = delivery.basic_properties.as_ref()?.headers()?.get(&name.try_into().ok()?)?;
        <&str>::try_from(value).ok().map(str::as_bytes)
    }

    async fn republish(&self, delivery: &ConsumerMessage) -> Result<()> {
        let retries = self.retries.as_ref().context("no channel for retries")?;
        let mut properties = delivery.basic_properties.clone().unwrap_or_default();
        properties.with_headers(table(&RETRY_HEADERS)?);
        let receipt = retries.enqueue(RETRY_KEY, properties, Self::body(delivery).to_vec()).await?;
        AmqprsPublisher::check(receipt.await)
    }

    async fn ack(&self, delivery: ConsumerMessage) -> Result<()> {
        let tag = delivery.deliver.context("a delivery has no tag")?.delivery_tag();
        if let Some(multiple) = self.acks.multiple_flag(tag) {
            self.channel.basic_ack(BasicAckArguments::new(tag, multiple)).await?;
        }
        Ok(())
    }
}

fn table(entries: &[(&str, &str)]) -> Result<FieldTable> {
    let mut table = FieldTable::new();
    for &(name, value) in entries {
        table.insert(name.try_into()?, value.into());
    }
    Ok(table)
}
