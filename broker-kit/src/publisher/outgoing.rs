//! A message to publish.

use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{Body, Bytes, DeliveryMode, Error, Properties, Publish, ShortStr, Table, Value};
use serde::Serialize;

use crate::Json;

/// A body with properties. Where the defaults will do, pass the body alone.
///
/// | body | `content_type` |
/// |---|---|
/// | `&[u8]`, `Vec<u8>`, [`Bytes`] | `application/octet-stream` |
/// | `&str`, `String` | `text/plain` |
/// | [`Json`] | `application/json` |
///
/// ```
/// # use broker_kit::{Json, Outgoing};
/// let message = Outgoing::new(Json([1, 2, 3])).correlation_id("order-7").header("region", "eu");
/// ```
///
/// Whatever cannot be sent, such as a 256-byte id, fails that one publish as not sent.
#[derive(Debug, Clone)]
#[must_use]
pub struct Outgoing<'a> {
    pub(crate) body: Body<'a>,
    pub(crate) properties: Properties<'a>,
    pub(crate) timeout: Option<Duration>,
    mandatory: bool,
    /// What is rare and not borrowed. Messages without it stay small and allocate nothing.
    owned: Option<Box<Owned>>,
}

#[derive(Debug, Clone, Default)]
struct Owned {
    /// All the headers, once one has been added.
    headers: Option<Table>,
    expiration: Option<String>,
    fault: Option<Error>,
}

impl<'a> Outgoing<'a> {
    /// A message with this body and the default properties.
    #[inline]
    pub fn new(body: impl Into<Self>) -> Self {
        body.into()
    }

    /// Adds a header.
    pub fn header<'v>(mut self, key: &'v str, value: impl Into<Value<'v>>) -> Self {
        let borrowed = self.properties.headers.take().unwrap_or_default();
        self.owned().headers.get_or_insert_with(|| borrowed.into()).insert(key, value);
        self
    }

    /// Replaces all headers with a table that is kept for many messages.
    #[inline]
    pub fn headers(mut self, headers: &'a Table) -> Self {
        self.properties.headers = Some(headers.view());
        if let Some(owned) = &mut self.owned {
            owned.headers = None;
        }
        self
    }

    /// Replaces all properties and headers, for instance with those of a received message.
    /// A delivery mode, id and timestamp that are missing still get their defaults.
    pub fn properties(mut self, properties: Properties<'a>) -> Self {
        self.properties = properties;
        if let Some(owned) = &mut self.owned {
            (owned.headers, owned.expiration) = (None, None);
        }
        self
    }

    /// Gives the message a priority, on queues that have them.
    pub fn priority(mut self, priority: u8) -> Self {
        self.properties.priority = Some(priority);
        self
    }

    /// Has the broker dead-letter or drop the message if it waits in a queue for this long.
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.owned().expiration = Some(expiration(lifetime));
        self
    }

    /// Lets a classic queue lose the message at a restart.
    pub fn transient(mut self) -> Self {
        self.properties.delivery_mode = Some(DeliveryMode::TRANSIENT);
        self
    }

    /// Counts the message as confirmed even if no queue is bound for it, as suits a broadcast.
    pub fn allow_unroutable(mut self) -> Self {
        self.mandatory = false;
        self
    }

    /// Gives this publish a deadline other than its publisher's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    #[inline]
    pub(crate) fn to_publish<'s>(
        &'s self,
        exchange: &'s str,
        routing_key: &'s str,
    ) -> Result<Publish<'s>, Error> {
        let body = match &self.body {
            // Sharing costs two atomic operations, and pays only for what is not copied anyway.
            Body::Shared(bytes) if bytes.len() > 4096 => Body::Shared(bytes.clone()),
            body => Body::Borrowed(body),
        };
        let mut publish = Publish::new(exchange, routing_key, body).properties(self.properties);
        publish.mandatory = self.mandatory;
        if let Some(owned) = &self.owned {
            if let Some(fault) = &owned.fault {
                return Err(fault.clone());
            }
            let properties = &mut publish.properties;
            properties.headers = owned.headers.as_ref().map(Table::view).or(properties.headers);
            properties.expiration =
                owned.expiration.as_ref().map(Into::into).or(properties.expiration);
        }
        Ok(publish)
    }

    #[inline]
    fn typed(body: impl Into<Body<'a>>, content_type: &'static str) -> Self {
        let properties =
            Properties { content_type: Some(content_type.into()), ..Properties::default() };
        Self { body: body.into(), properties, timeout: None, mandatory: true, owned: None }
    }

    fn owned(&mut self) -> &mut Owned {
        self.owned.get_or_insert_default()
    }
}

/// A lifetime as the `expiration` property states it.
pub(crate) fn expiration(lifetime: Duration) -> String {
    lifetime.min(crate::worker::MAX_DELAY).as_millis().to_string()
}

macro_rules! text_properties {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        impl<'a> Outgoing<'a> {$(
            $(#[$doc])*
            #[inline]
            pub fn $name(mut self, value: impl Into<ShortStr<'a>>) -> Self {
                self.properties.$name = Some(value.into());
                self
            }
        )*}
    };
}

text_properties! {
    /// Sets the id, in place of a generated one.
    message_id,
    /// Ties the message to a request or a saga.
    correlation_id,
    /// Says where a reply should go.
    reply_to,
    /// Sets the MIME type, in place of the body's own.
    content_type,
    /// Says how the body is already compressed or encoded.
    content_encoding,
    /// Sets the protocol's `type`: the application's name for this kind of message.
    kind,
    /// Names the publishing application.
    app_id,
}

const OCTETS: &str = "application/octet-stream";

macro_rules! bodies {
    ($($content_type:expr => $($body:ty),*;)*) => {$($(
        impl<'a> From<$body> for Outgoing<'a> {
            #[inline]
            fn from(body: $body) -> Self {
                Self::typed(body, $content_type)
            }
        }
    )*)*};
}

bodies! {
    OCTETS => &'a [u8], &'a Vec<u8>, Vec<u8>, &'a Bytes, Bytes;
    "text/plain" => &'a str, &'a String, String;
}

impl<'a, const N: usize> From<&'a [u8; N]> for Outgoing<'a> {
    #[inline]
    fn from(body: &'a [u8; N]) -> Self {
        Self::typed(body, OCTETS)
    }
}

impl<T: Serialize> From<Json<T>> for Outgoing<'_> {
    fn from(Json(value): Json<T>) -> Self {
        let (body, fault) = match serde_json::to_vec(&value) {
            Ok(body) => (body, None),
            Err(cause) => (Vec::new(), Some(Error::InvalidMessage(Arc::new(cause)))),
        };
        let owned = fault.is_some().then(|| Box::new(Owned { fault, ..Owned::default() }));
        Self { owned, ..Self::typed(body, "application/json") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secs;

    #[test]
    fn properties_replace_all_that_was_set_before() {
        let message = Outgoing::new("body").header("key", 1).priority(3).expires_in(secs(1));
        let message = message.properties(Properties::default());
        let expected =
            Properties { delivery_mode: Some(DeliveryMode::PERSISTENT), ..Properties::default() };
        assert_eq!(message.to_publish("", "").unwrap().properties, expected);
    }
}
