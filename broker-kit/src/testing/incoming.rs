//! A message for a handler under test.

use std::sync::Arc;

use super::recorder::as_delivered;
use crate::handler::Origin;
use crate::{Message, Outgoing};

/// A message with the circumstances of its delivery. Where the defaults will do, pass the body alone.
///
/// ```
/// # use broker_kit::{Json, Outgoing, testing::Incoming};
/// let message = Outgoing::new(Json(7)).message_id("order-7");
/// let third_try = Incoming::new(message).route("orders.events", "orders.order.created").attempt(3);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Incoming<'a> {
    message: Outgoing<'a>,
    route: Option<(&'a str, &'a str)>,
    attempt: u32,
    redelivered: bool,
}

impl<'a> Incoming<'a> {
    /// A first delivery, sent straight to the worker's queue. It has no id unless it is given one.
    pub fn new(message: impl Into<Outgoing<'a>>) -> Self {
        Self { message: message.into(), route: None, attempt: 1, redelivered: false }
    }

    /// Sets the exchange and the routing key that it was published with.
    pub fn route(self, exchange: &'a str, routing_key: &'a str) -> Self {
        Self { route: Some((exchange, routing_key)), ..self }
    }

    /// Sets which [try](Message::attempt) this is, from 1.
    pub fn attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// Marks it as [delivered before](Message::redelivered).
    pub fn redelivered(self) -> Self {
        Self { redelivered: true, ..self }
    }

    pub(super) fn deliver(self, origin: &Arc<Origin>) -> Result<Message, amqp_engine::Error> {
        let (exchange, routing_key) = self.route.unwrap_or(("", origin.layout.queue()));
        let raw = as_delivered(&self.message.to_publish(exchange, routing_key)?)?;
        Ok(Message::new(raw, self.redelivered, self.attempt.saturating_sub(1), origin.clone()))
    }
}

impl<'a, T: Into<Outgoing<'a>>> From<T> for Incoming<'a> {
    fn from(message: T) -> Self {
        Self::new(message)
    }
}
