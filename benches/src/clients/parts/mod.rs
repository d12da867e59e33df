//! The kit with one of its optional parts turned on.

pub mod outbox;

use std::sync::Arc;

use anyhow::{Context, Result};
use broker_kit::dedup::{Dedup, Inbox, RedisStore};
use broker_kit::middleware::{CircuitBreaker, RateLimit, Timeout};
use broker_kit::sqlx::PgPool;
use broker_kit::{Broker, ClaimCheck, Compression, Message, Probes, secs};
use object_store::local::LocalFileSystem;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tempfile::TempDir;
use tracing_subscriber::prelude::*;

use super::kit::{Kit, KitPublisher, handle};
use crate::scenario::Client;
use crate::workload::consume::Handler;
use crate::workload::{Job, Library};

pub struct WithPart {
    job: &'static Job,
    kit: Kit,
    /// Where a claim check keeps its bodies.
    _folder: TempDir,
}

impl Library for WithPart {
    type Publisher = KitPublisher;

    async fn connect(job: &'static Job) -> Result<Self> {
        let (mut builder, folder) = (Broker::builder(), TempDir::new()?);
        if job.client == Client::ClaimCheck {
            let store = Arc::new(LocalFileSystem::new_with_prefix(&folder)?);
            builder = builder.claim_check(ClaimCheck::new(store, "bodies").threshold(0));
        }
        let kit = Kit::connect_with(job, builder).await?;
        match job.client {
            Client::Metrics => drop(Probes::new(&kit.broker)?),
            Client::Traces => {
                // Every span is sampled and recorded, and none is exported.
                let tracer = SdkTracerProvider::builder().build().tracer("bench");
                let layer = tracing_opentelemetry::layer().with_tracer(tracer);
                tracing_subscriber::registry().with(layer).try_init()?;
            }
            _ => {}
        }
        Ok(Self { job, kit, _folder: folder })
    }

    async fn publisher(&mut self) -> Result<KitPublisher> {
        let publisher = self.kit.publisher_with(|builder| match self.job.client {
            Client::Gzip => builder.compress(Compression::gzip()),
            Client::Zstd => builder.compress(Compression::zstd()),
            _ => builder,
        });
        publisher.await
    }

    async fn subscribe(&mut self, queue: &'static str, handler: &'static Handler) -> Result<()> {
        let (worker, plain) = (self.kit.worker(queue), move |message| handle(handler, message));
        let store_url = || self.job.store_url.as_deref().context("there is no store");
        let start = match self.job.client {
            Client::Ordered => worker.ordered().start(plain),
            Client::Middleware => worker
                .layer(CircuitBreaker::new())
                .layer(RateLimit::per_second(u32::MAX))
                .layer(Timeout::new(secs(10)))
                .start(plain),
            Client::MemoryDedup => worker.layer(Dedup::in_memory(100_000)).start(plain),
            Client::RedisDedup => {
                worker.layer(Dedup::in_redis(RedisStore::connect(store_url()?).await?)).start(plain)
            }
            Client::Inbox => {
                let pool = PgPool::connect(store_url()?).await?;
                let inbox = Inbox::builder(pool.clone()).await?;
                worker.start(move |message: Message| async move {
                    let mut transaction = pool.begin().await?;
                    let _ = inbox.record(&mut transaction, &message).await?;
                    transaction.commit().await?;
                    plain(message).await
                })
            }
            _ => worker.start(plain),
        };
        Ok(start.await.map(drop)?)
    }

    async fn close(self) -> Result<()> {
        self.kit.close().await
    }
}
