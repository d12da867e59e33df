//! Where a test broker's publishes end.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Mutex;

use amqp_engine::{Message, Publish};
use serde::de::DeserializeOwned;

use crate::{BoxError, PublishError, Receipt, lock};

/// A message as the broker would have got it: its route, properties and body.
#[derive(Debug, Clone)]
pub struct Published(Message);

impl Published {
    /// The body, read as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, BoxError> {
        Ok(serde_json::from_slice(self.body())?)
    }
}

impl Deref for Published {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.0
    }
}

#[derive(Debug, Default)]
pub(crate) struct Recorder {
    published: Mutex<Vec<Published>>,
    failures: Mutex<VecDeque<PublishError>>,
}

impl Recorder {
    pub(crate) fn record(&self, publish: &Publish<'_>) -> Result<Receipt, PublishError> {
        let message = as_delivered(publish).map_err(PublishError::NotSent)?;
        let failure = lock(&self.failures).pop_front();
        if failure.is_none() {
            lock(&self.published).push(Published(message));
        }
        Ok(Receipt::settled(failure.map_or(Ok(()), Err)))
    }

    pub(super) fn fail_next(&self, error: PublishError) {
        lock(&self.failures).push_back(error);
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.published).len()
    }

    pub(super) fn take_from(&self, first: usize) -> Vec<Published> {
        let mut published = lock(&self.published);
        let first = first.min(published.len());
        published.split_off(first)
    }
}

pub(super) fn as_delivered(publish: &Publish<'_>) -> Result<Message, amqp_engine::Error> {
    Message::new(
        publish.exchange,
        publish.routing_key,
        &publish.properties,
        publish.body.to_bytes(),
    )
}
