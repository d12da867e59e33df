//! A real broker, with fresh queues for each run.

use anyhow::{Result, ensure};
use broker_kit_tests::launcher::Target;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ExchangeKind};

use crate::clients::lapin::table;
use crate::message::RETRY_KEY;
use crate::scenario::{QueueType, Shape, Work};
use crate::workload::Names;

/// What a worker of the kit declares beside its queue, with the default retry ladder.
const COMPANIONS: [&str; 5] = ["dlq", RETRY_KEY, "retry.30s", "retry.120s", "retry.600s"];

pub struct Rabbitmq {
    connection: Connection,
    /// What has been declared and not yet deleted.
    in_use: Option<Names>,
    target: Target,
}

impl Rabbitmq {
    pub async fn start() -> Result<Self> {
        let target = Target::from_env()?;
        ensure!(target.url().starts_with("amqp://"), "AMQP_URL must begin with amqp://");
        let url = crate::clients::parse_url(&target.url())?;
        let connection = Connection::connect_uri(url, Default::default()).await?;
        Ok(Self { connection, in_use: None, target })
    }

    pub fn url(&self) -> String {
        self.target.url()
    }

    /// Declares the queues as a worker of the kit does, so that every client meets the same ones.
    pub async fn declare(&mut self, names: &Names, shape: &Shape) -> Result<()> {
        self.in_use = Some(names.clone());
        let channel = self.connection.create_channel().await?;
        declare_exchange(&channel, &names.exchange).await?;
        for queue in &names.queues {
            let dlx = Names::retry_exchange(queue);
            let arguments = match shape.queue_type {
                QueueType::Quorum => quorum(&dlx, "dead", ("x-delivery-limit", 20)),
                QueueType::Stream => table(&[("x-queue-type", "stream")]),
                QueueType::Classic => table(&[
                    ("x-queue-type", "classic"),
                    ("x-dead-letter-exchange", &dlx),
                    ("x-dead-letter-routing-key", "dead"),
                ]),
            };
            declare_queue(&channel, queue, arguments).await?;
            if shape.work == Work::FailOneInFive {
                let delay = format!("{queue}.{RETRY_KEY}");
                declare_exchange(&channel, &dlx).await?;
                declare_queue(&channel, &delay, quorum(&dlx, "return", ("x-message-ttl", 5000)))
                    .await?;
                bind(&channel, &delay, &dlx, RETRY_KEY).await?;
                bind(&channel, queue, &dlx, "return").await?;
            }
        }
        for (key, queue) in names.keys.iter().zip(names.queues.iter().cycle()) {
            bind(&channel, queue, &names.exchange, key).await?;
        }
        Ok(channel.close(200, "".into()).await?)
    }

    /// The messages that are ready in these queues.
    pub async fn depth(&self, queues: &[String]) -> Result<u64> {
        let channel = self.connection.create_channel().await?;
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let mut depth = 0;
        for queue in queues {
            let found =
                channel.queue_declare(queue.as_str().into(), passive, Default::default()).await?;
            depth += u64::from(found.message_count());
        }
        channel.close(200, "".into()).await?;
        Ok(depth)
    }

    /// Deletes what the latest run declared, itself or through the kit.
    pub async fn clean(&mut self) -> Result<()> {
        let Some(names) = &self.in_use else {
            return Ok(());
        };
        let channel = self.connection.create_channel().await?;
        for queue in &names.queues {
            let companions = COMPANIONS.map(|suffix| format!("{queue}.{suffix}"));
            for queue in [queue].into_iter().chain(&companions) {
                channel.queue_delete(queue.as_str().into(), Default::default()).await?;
            }
            channel
                .exchange_delete(Names::retry_exchange(queue).into(), Default::default())
                .await?;
        }
        channel.exchange_delete(names.exchange.as_str().into(), Default::default()).await?;
        self.in_use = None;
        Ok(channel.close(200, "".into()).await?)
    }
}

async fn declare_exchange(channel: &Channel, name: &str) -> lapin::Result<()> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name.into(), ExchangeKind::Direct, durable, Default::default()).await
}

async fn declare_queue(channel: &Channel, name: &str, arguments: FieldTable) -> lapin::Result<()> {
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(name.into(), durable, arguments).await.map(drop)
}

async fn bind(channel: &Channel, queue: &str, exchange: &str, key: &str) -> lapin::Result<()> {
    channel
        .queue_bind(
            queue.into(),
            exchange.into(),
            key.into(),
            Default::default(),
            Default::default(),
        )
        .await
}

fn quorum(dead_letter_exchange: &str, key: &str, (limit, value): (&str, i64)) -> FieldTable {
    let mut arguments = table(&[
        ("x-queue-type", "quorum"),
        ("x-dead-letter-exchange", dead_letter_exchange),
        ("x-dead-letter-routing-key", key),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ]);
    arguments.insert(limit.into(), AMQPValue::LongLongInt(value));
    arguments
}
