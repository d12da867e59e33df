//! What a caller hands over to be published.

use std::ops::Deref;
use std::time::Instant;

use amqp_codec::{DeliveryMode, Properties, ShortStr};
use bytes::Bytes;

/// One message to publish, borrowed: it is encoded straight from these fields.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Publish<'a> {
    /// The exchange; empty for the default exchange.
    pub exchange: ShortStr<'a>,
    /// The routing key.
    pub routing_key: ShortStr<'a>,
    /// The properties.
    pub properties: Properties<'a>,
    /// The body.
    pub body: Body<'a>,
    /// Whether reaching no queue is an error. If not, such a message is confirmed and dropped.
    pub mandatory: bool,
    /// When to give up waiting for room, for a turn on the socket or for the confirm; a message
    /// that is not written by then never is. A log of the caller's own needs
    /// [`keep_deadlines`](crate::PublishLog::keep_deadlines) for this.
    pub deadline: Option<Instant>,
}

impl<'a> Publish<'a> {
    /// A persistent, mandatory message.
    #[inline]
    pub fn new(
        exchange: impl Into<ShortStr<'a>>,
        routing_key: impl Into<ShortStr<'a>>,
        body: impl Into<Body<'a>>,
    ) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            properties: Properties {
                delivery_mode: Some(DeliveryMode::PERSISTENT),
                ..Properties::default()
            },
            body: body.into(),
            mandatory: true,
            deadline: None,
        }
    }

    /// Sets the properties. The message stays persistent unless they name a delivery mode.
    #[inline]
    #[must_use]
    pub fn properties(mut self, properties: Properties<'a>) -> Self {
        let delivery_mode = properties.delivery_mode.or(self.properties.delivery_mode);
        self.properties = Properties { delivery_mode, ..properties };
        self
    }

    /// Lets the broker drop the message if no queue is bound for it.
    #[must_use]
    pub fn allow_unroutable(mut self) -> Self {
        self.mandatory = false;
        self
    }
}

/// A body to publish. A borrowed one is copied once; a large shared one is never copied.
#[derive(Clone)]
#[non_exhaustive]
pub enum Body<'a> {
    /// Bytes that the caller keeps.
    Borrowed(&'a [u8]),
    /// Bytes that can be held until the confirm.
    Shared(Bytes),
}

impl Body<'_> {
    /// The bytes, copied only if they were borrowed.
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Self::Shared(bytes) => bytes.clone(),
        }
    }
}

impl Deref for Body<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl std::fmt::Debug for Body<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

macro_rules! body_from {
    ($($source:ty: |$value:ident| $body:expr;)*) => {$(
        impl<'a> From<$source> for Body<'a> {
            #[inline]
            fn from($value: $source) -> Self {
                $body
            }
        }
    )*};
}

body_from! {
    &'a [u8]: |bytes| Self::Borrowed(bytes);
    &'a Vec<u8>: |bytes| Self::Borrowed(bytes);
    &'a str: |text| Self::Borrowed(text.as_bytes());
    &'a String: |text| Self::Borrowed(text.as_bytes());
    Bytes: |bytes| Self::Shared(bytes);
    &'a Bytes: |bytes| Self::Shared(bytes.clone());
    Vec<u8>: |bytes| Self::Shared(bytes.into());
    String: |text| Self::Shared(text.into());
}

impl<'a, const N: usize> From<&'a [u8; N]> for Body<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self::Borrowed(bytes)
    }
}
