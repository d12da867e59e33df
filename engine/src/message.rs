//! A message as it arrived: slices of the read buffer, decoded on demand.

use std::fmt;

use amqp_codec::method::BasicPublish;
use amqp_codec::{FrameHead, FrameMax, Method, Properties, ShortStr};
use bytes::{Bytes, BytesMut};

use crate::Error;

/// A message's route, properties and body. Cloning copies nothing.
#[derive(Clone)]
pub struct Message {
    /// The payload of the method that carried the message, then the flags and properties of its
    /// header, both known to decode. One slice holds them, since each costs two atomic operations.
    pub(crate) head: Bytes,
    pub(crate) method_len: u32,
    pub(crate) properties_at: u32,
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
        let route = Self::of_method(frame.slice(FrameHead::LEN..frame.len() - 1));
        route.with_content(properties, body, &mut buffer)
    }

    /// A message with this one's route and other content. Its route and properties are split off
    /// `arena`, so that many messages can share one allocation.
    #[doc(hidden)] // For the kit's packs and compressed bodies.
    pub fn with_content(
        &self,
        properties: &Properties<'_>,
        body: Bytes,
        arena: &mut BytesMut,
    ) -> Result<Self, Error> {
        arena.clear();
        arena.extend_from_slice(self.method());
        properties.encode(arena)?;
        let method_len = self.method_len;
        Ok(Self { head: arena.split().freeze(), method_len, properties_at: method_len, body })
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
        Properties::decode(&self.head[self.properties_at as usize..]).unwrap_or_default()
    }

    /// Whether it has a `content_encoding`, without the cost of reading the properties.
    #[doc(hidden)] // For the kit, which asks it of every delivery.
    #[inline]
    pub fn has_content_encoding(&self) -> bool {
        Properties::announces_content_encoding(&self.head[self.properties_at as usize..])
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
        self.head.len() + self.body.len()
    }

    /// A method without content.
    #[inline]
    pub(crate) fn of_method(payload: Bytes) -> Self {
        let len = payload.len() as u32;
        Self { head: payload, method_len: len, properties_at: len, body: Bytes::new() }
    }

    #[inline]
    pub(crate) fn method(&self) -> &[u8] {
        &self.head[..self.method_len as usize]
    }

    /// The first field of the `basic.deliver` that carried this message.
    #[inline]
    pub(crate) fn consumer_tag(&self) -> &[u8] {
        match self.method() {
            [_, _, _, _, len, fields @ ..] => fields.get(..usize::from(*len)).unwrap_or_default(),
            _ => &[],
        }
    }

    fn route(&self) -> (ShortStr<'_>, ShortStr<'_>) {
        match Method::decode(self.method()) {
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
