//! The kit's request and reply, written by hand on the engine: the same properties, confirms and
//! acks, without deadlines or recovery.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use amqp_engine::{Bytes, Channel, ConsumeOptions, Consumer, Delivery, Properties, Publish};
use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use tokio::sync::oneshot;

use crate::message::{self, CONTENT_TYPE, Id};
use crate::workload::call::Caller;
use crate::workload::forever;

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub struct EngineCaller {
    channel: Channel,
    exchange: &'static str,
    next_id: AtomicU64,
    waiting: Mutex<HashMap<Vec<u8>, oneshot::Sender<Bytes>>>,
}

impl EngineCaller {
    pub async fn start(channel: Channel, exchange: &'static str) -> Result<&'static Self> {
        let mut replies = channel.consume(REPLY_TO, &ConsumeOptions::new().no_ack()).await?;
        let caller =
            forever(Self { channel, exchange, next_id: 0.into(), waiting: Mutex::default() });
        tokio::spawn(async move {
            while let Some(Ok(reply)) = replies.recv().await {
                let id = reply.properties().correlation_id.unwrap_or_default();
                if let Some(waiting) = caller.waiting.lock().unwrap().remove(id.as_bytes()) {
                    let _ = waiting.send(reply.body().clone());
                }
            }
        });
        Ok(caller)
    }
}

impl Caller for EngineCaller {
    async fn call(&self, key: &str, body: Bytes) -> Result<Bytes> {
        let id = Id::new(self.next_id.fetch_add(1, Relaxed));
        let (waiting, reply) = oneshot::channel();
        self.waiting.lock().unwrap().insert(id.as_bytes().to_vec(), waiting);
        let request = Publish::new(self.exchange, key, body).properties(Properties {
            reply_to: Some(REPLY_TO.into()),
            expiration: Some("30000".into()),
            ..properties(id.as_bytes())
        });
        self.channel.publish(&request).await?.await?;
        Ok(reply.await?)
    }
}

/// Answers each request with its own body, and acks it once the reply is confirmed.
pub async fn echo(requests: Consumer, replies: Channel) -> Result<()> {
    let answer = async |request: Delivery| {
        let asked = request.properties();
        let id = asked.correlation_id.context("a request has no correlation id")?;
        let reply = Publish::new("", asked.reply_to.context("no reply_to")?, request.body());
        let reply = reply.properties(properties(id.as_bytes())).allow_unroutable();
        replies.publish(&reply).await?.await?;
        Ok(request.ack()?)
    };
    requests.err_into().try_for_each_concurrent(None, answer).await
}

fn properties(id: &[u8]) -> Properties<'_> {
    Properties {
        content_type: Some(CONTENT_TYPE.into()),
        correlation_id: Some(id.into()),
        message_id: Some(id.into()),
        timestamp: Some(message::timestamp()),
        ..Properties::default()
    }
}
