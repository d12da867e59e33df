//! A message as it arrived: slices of the read buffer, decoded on demand.

use std::fmt;

use amqp_codec::method::BasicPublish;
use amqp_codec::{FrameHead, FrameMax, Method, Properties, ShortStr};
use bytes::{Bytes, BytesMut};

use crate::Error;

/// A message's route, properties and body. Cloning copies nothing.
#[derive(Clone)]
pub struct Message {
    /// The payload of the method that carried the message, known to decode.
    pub(crate) method: Bytes,
    /// The flags and properties of its header, known to decode.
    pub(crate) properties: Bytes,
    pub(crate) body: Bytes,
}

impl Message {
    /// Builds a message that no broker delivered.
    pub fn new<'a>(
        exchange: impl Into<ShortStr<'a>>,
        routing_key: impl Into<ShortStr<'a>>,
        properties: &Properties<'_>,
        body: Bytes,
    ) -> Result<Self, Error> {
        let (exchange, routing_key) = (exchange.into(), routing_key.into());
        let mut buffer = BytesMut::new();
        let method = BasicPublish { exchange, routing_key, ..BasicPublish::default() };
        method.encode(0, FrameMax::DEFAULT, &mut buffer)?;
        let frame = buffer.split().freeze();
        let method = frame.slice(FrameHead::LEN..frame.len() - 1);
        let route = Self { method, properties: Bytes::new(), body: Bytes::new() };
        route.with_content(properties, body, &mut buffer)
    }

    /// A message with this one's route and other content. The properties are split off the end
    /// of `arena`, so that many messages can share one allocation.
    pub fn with_content(
        &self,
        properties: &Properties<'_>,
        body: Bytes,
        arena: &mut BytesMut,
    ) -> Result<Self, Error> {
        arena.clear();
        properties.encode(arena)?;
        Ok(Self { method: self.method.clone(), properties: arena.split().freeze(), body })
    }

    /// The exchange that the message was published to; empty for the default exchange.
    pub fn exchange(&self) -> ShortStr<'_> {
        self.route().0
    }

    /// The routing key.
    pub fn routing_key(&self) -> ShortStr<'_> {
        self.route().1
    }

    /// The properties and headers.
    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        Properties::decode(&self.properties).unwrap_or_default()
    }

    /// The body.
    #[inline]
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// The body, without the rest.
    #[inline]
    pub fn into_body(self) -> Bytes {
        self.body
    }

    /// The bytes of route, properties and body together.
    #[inline]
    pub fn size(&self) -> usize {
        self.method.len() + self.properties.len() + self.body.len()
    }

    fn route(&self) -> (ShortStr<'_>, ShortStr<'_>) {
        match Method::decode(&self.method) {
            Ok(Method::BasicDeliver(method)) => (method.exchange, method.routing_key),
            Ok(Method::BasicGetOk(method)) => (method.exchange, method.routing_key),
            Ok(Method::BasicReturn(method)) => (method.exchange, method.routing_key),
            Ok(Method::BasicPublish(method)) => (method.exchange, method.routing_key),
            _ => Default::default(),
        }
    }
}

/// Leaves out the body and the headers, which may be large or private.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("message_id", &self.properties().message_id)
            .field("body_size", &self.body.len())
            .finish_non_exhaustive()
    }
}
