//! A message as a row, and back.
//!
//! Rows are in users' databases. A change to what a column means takes a new [`VERSION`], and
//! relays must go on reading the old one.

use std::fmt::Display;

use amqp_engine::PublishLimits;
use bytes::BytesMut;
use sqlx::Row;
use sqlx::postgres::PgRow;

use super::EnqueueError;
use crate::{BoxError, Outgoing, Properties};

pub(super) const VERSION: i16 = 1;

/// What [`Stored::read`] takes, in its order.
pub(super) const SELECTION: &str = "id, version, exchange, routing_key, mandatory, message_id, \
    properties, body, CASE WHEN isfinite(created_at) THEN floor(extract(epoch FROM created_at))::bigint ELSE 0 END";

/// Properties travel in one frame, and this fits RabbitMQ's default with what a relay adds.
const MAX_PROPERTY_BYTES: usize = 127 << 10;

/// The columns that are not the caller's arguments as they stand.
pub(super) struct Draft<'a> {
    pub(super) mandatory: bool,
    pub(super) message_id: Option<&'a str>,
    /// In AMQP's own encoding, which keeps every header's type.
    pub(super) properties: BytesMut,
}

impl<'a> Draft<'a> {
    pub(super) fn new(
        message: &'a Outgoing<'_>,
        exchange: &'a str,
        routing_key: &'a str,
    ) -> Result<Self, EnqueueError> {
        let mut publish = message.to_publish(exchange, routing_key).map_err(invalid)?;
        let message_id = publish.properties.message_id.take();
        let message_id = message_id.map(|id| short_text("id", id.as_bytes())).transpose()?;
        short_text("exchange", exchange.as_bytes())?;
        short_text("routing key", routing_key.as_bytes())?;

        let mut properties = BytesMut::new();
        publish.properties.encode(&mut properties).map_err(invalid)?;
        fits("properties", properties.len(), MAX_PROPERTY_BYTES)?;
        fits("body", message.body.len(), PublishLimits::default().body_size)?;
        Ok(Self { mandatory: publish.mandatory, message_id, properties })
    }
}

/// A row's message, borrowed from it.
pub(super) struct Stored<'r> {
    pub(super) exchange: &'r str,
    pub(super) routing_key: &'r str,
    pub(super) message: Outgoing<'r>,
}

impl<'r> Stored<'r> {
    pub(super) fn read(row: &'r PgRow) -> Result<Self, BoxError> {
        let version: i16 = row.try_get(1)?;
        if version != VERSION {
            return Err(
                format!("the row has version {version}, and this relay reads {VERSION}").into()
            );
        }
        let mut properties = Properties::decode(row.try_get(6)?)
            .map_err(|cause| format!("the row's properties do not decode: {cause}"))?;
        properties.message_id = Some(row.try_get::<&str, _>(5)?.into());
        properties.timestamp.get_or_insert(row.try_get::<i64, _>(8)?.try_into().unwrap_or(0));

        let message = Outgoing::new(row.try_get::<&[u8], _>(7)?).properties(properties);
        let message = if row.try_get(4)? { message } else { message.allow_unroutable() };
        Ok(Self { exchange: row.try_get(2)?, routing_key: row.try_get(3)?, message })
    }
}

/// What both AMQP and a `text` column can hold.
fn short_text<'t>(what: &str, bytes: &'t [u8]) -> Result<&'t str, EnqueueError> {
    fits(what, bytes.len(), 255)?;
    let text = std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| invalid(format_args!("its {what} must be UTF-8 without NUL")))
}

fn fits(what: &str, bytes: usize, limit: usize) -> Result<(), EnqueueError> {
    match bytes <= limit {
        true => Ok(()),
        false => {
            Err(invalid(format_args!("{bytes} bytes of {what} are over the limit of {limit}")))
        }
    }
}

fn invalid(problem: impl Display) -> EnqueueError {
    EnqueueError::Invalid(problem.to_string())
}
