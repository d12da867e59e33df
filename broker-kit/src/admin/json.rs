//! A dead letter as one line of JSON, which keeps every byte and every header's type.
//!
//! This format is stored in users' files. Changing it needs a migration.

use std::borrow::Cow;
use std::time::SystemTime;

use amqp_engine::{
    Array, Decimal, DeliveryMode, Message, Properties, ShortStr, Table, TableRef, Value,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use super::DeadLetter;

impl DeadLetter {
    /// The message as one line of JSON, without a line break, which
    /// [`QueueAdmin::import`](super::QueueAdmin::import) reads back. It holds no control character.
    pub fn to_json(&self) -> String {
        let (record, properties) = (self.record(), self.properties());
        let mut headers = Table::from(properties.headers.unwrap_or_default());
        // These count our own reads of the DLQ, and are no part of the message.
        headers.retain(|key| key != "x-delivery-count" && key != "x-acquired-count");
        let readable = TableRef::validate(headers.view().as_bytes())
            .ok()
            .filter(|_| headers.view().fault().is_none());
        let time = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();

        let line = Line {
            exchange: record.history.exchange.as_bytes().into(),
            routing_key: record.history.routing_key.as_bytes().into(),
            failure: Some(Failure {
                error: record.error().map(|error| error.replace(is_unescaped_control, "\u{fffd}")),
                count: record.failures(),
                first_at: record.first_failed_at().map(time),
                last_at: record.last_failed_at().map(time),
            }),
            properties: Plain::of(&properties),
            headers: readable.map(entries).unwrap_or_default(),
            raw_headers: properties
                .headers
                .filter(|_| readable.is_none())
                .map(|raw| raw.as_bytes().into()),
            body: self.body()[..].into(),
        };
        serde_json::to_string(&line).expect("a line has no map keys or fallible parts")
    }

    pub(super) fn from_json(line: &str) -> Result<Self, String> {
        let line: Line<'_> = serde_json::from_str(line).map_err(|error| {
            let problem = error.to_string();
            let problem =
                problem.rsplit_once(" at line ").map_or(&*problem, |(problem, _)| problem);
            format!("it is not a whole line of an export: {problem}, at column {}", error.column())
        })?;
        let headers = match &line.raw_headers {
            Some(raw) => TableRef::validate_at_any_depth(&raw.0)
                .map_err(|error| format!("raw_headers: {error}"))?
                .into(),
            None => table(&line.headers),
        };
        let properties = Properties { headers: Some(headers.view()), ..line.properties.view() };
        let message = Message::new(
            &line.exchange.0,
            &line.routing_key.0,
            &properties,
            line.body.0.into_owned().into(),
        );
        message.map(Self).map_err(|error| error.to_string())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a body")]
struct Line<'a> {
    #[serde(default)]
    exchange: Blob<'a>,
    #[serde(default)]
    routing_key: Blob<'a>,
    /// For people and their filters. An import goes by the headers.
    #[serde(default, deserialize_with = "ignore")]
    failure: Option<Failure>,
    #[serde(default)]
    properties: Plain<'a>,
    /// Pairs, since a table may repeat a name, and a name need not be text.
    #[serde(default)]
    headers: Entries<'a>,
    /// In place of `headers`, if they nest too deeply.
    #[serde(skip_serializing_if = "Option::is_none")]
    raw_headers: Option<Blob<'a>>,
    body: Blob<'a>,
}

fn ignore<'de, D: serde::Deserializer<'de>>(any: D) -> Result<Option<Failure>, D::Error> {
    serde::de::IgnoredAny::deserialize(any).map(|_| None)
}

#[derive(Serialize)]
struct Failure {
    error: Option<String>,
    count: u32,
    first_at: Option<String>,
    last_at: Option<String>,
}

macro_rules! plain_properties {
    ($($text:ident: $key:literal),*) => {
        /// The properties other than the headers.
        #[derive(Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Plain<'a> {
            $(#[serde(rename = $key, skip_serializing_if = "Option::is_none")] $text: Option<Blob<'a>>,)*
            #[serde(skip_serializing_if = "Option::is_none")]
            delivery_mode: Option<u8>,
            #[serde(skip_serializing_if = "Option::is_none")]
            priority: Option<u8>,
            #[serde(skip_serializing_if = "Option::is_none")]
            timestamp: Option<u64>,
        }

        impl<'a> Plain<'a> {
            fn of(properties: &Properties<'a>) -> Self {
                Self {
                    $($text: properties.$text.map(|text| text.as_bytes().into()),)*
                    delivery_mode: properties.delivery_mode.map(|mode| mode.0),
                    priority: properties.priority,
                    timestamp: properties.timestamp,
                }
            }

            fn view(&self) -> Properties<'_> {
                Properties {
                    $($text: self.$text.as_ref().map(|text| ShortStr::from(&text.0)),)*
                    delivery_mode: self.delivery_mode.map(DeliveryMode),
                    priority: self.priority,
                    timestamp: self.timestamp,
                    headers: None,
                }
            }
        }
    };
}

plain_properties! {
    message_id: "message_id", correlation_id: "correlation_id", content_type: "content_type",
    content_encoding: "content_encoding", reply_to: "reply_to", expiration: "expiration",
    kind: "type", user_id: "user_id", app_id: "app_id", cluster_id: "cluster_id"
}

type Entries<'a> = Vec<(Blob<'a>, Field<'a>)>;

/// A header's value, under the name of its type.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Field<'a> {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    Decimal { value: i32, scale: u8 },
    String(Blob<'a>),
    Bytes(Blob<'a>),
    Timestamp(u64),
    Table(Entries<'a>),
    Array(Vec<Field<'a>>),
    Void,
}

macro_rules! fields {
    ($($same:ident)*) => {
        impl<'a> Field<'a> {
            /// `value` must have been validated, which bounds the recursion.
            fn of(value: Value<'a>) -> Self {
                match value {
                    $(Value::$same(value) => Self::$same(value),)*
                    Value::Decimal(Decimal { value, scale }) => Self::Decimal { value, scale },
                    Value::String(text) => Self::String(text.as_bytes().into()),
                    Value::Bytes(bytes) => Self::Bytes(bytes.into()),
                    Value::Table(table) => Self::Table(entries(table)),
                    Value::Array(array) => Self::Array(array.iter().flatten().map(Self::of).collect()),
                    Value::Void => Self::Void,
                }
            }

            fn put(&self, put: &mut dyn FnMut(Value<'_>)) {
                match self {
                    $(&Self::$same(value) => put(Value::$same(value)),)*
                    &Self::Decimal { value, scale } => put(Decimal { value, scale }.into()),
                    Self::String(text) => put(Value::String((&text.0).into())),
                    Self::Bytes(bytes) => put(Value::Bytes(&bytes.0)),
                    Self::Table(entries) => put((&table(entries)).into()),
                    Self::Array(fields) => {
                        let mut array = Array::new();
                        fields.iter().for_each(|field| field.put(&mut |value| array.push(value)));
                        put((&array).into());
                    }
                    Self::Void => put(Value::Void),
                }
            }
        }
    };
}

fields!(Bool I8 U8 I16 U16 I32 U32 I64 F32 F64 Timestamp);

fn entries(table: TableRef<'_>) -> Entries<'_> {
    table.iter().flatten().map(|(key, value)| (key.as_bytes().into(), Field::of(value))).collect()
}

fn table(entries: &Entries<'_>) -> Table {
    let mut table = Table::new();
    for (key, field) in entries {
        field.put(&mut |value| table.extend([(ShortStr::from(&key.0), value)]));
    }
    table
}

/// Bytes, written as a string if they are text, and otherwise as `{"base64": "..."}`.
#[derive(Default, Deserialize)]
#[serde(try_from = "Written")]
struct Blob<'a>(Cow<'a, [u8]>);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string or {\"base64\": \"...\"}")]
enum Written {
    Text(String),
    Binary { base64: String },
}

impl<'a> From<&'a [u8]> for Blob<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(bytes.into())
    }
}

impl TryFrom<Written> for Blob<'_> {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        Ok(Self(Cow::Owned(match written {
            Written::Text(text) => text.into_bytes(),
            Written::Binary { base64 } => {
                BASE64.decode(base64).map_err(|error| format!("base64: {error}"))?
            }
        })))
    }
}

impl Serialize for Blob<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match std::str::from_utf8(&self.0) {
            Ok(text) if !text.contains(|c| c == '\0' || is_unescaped_control(c)) => {
                serializer.serialize_str(text)
            }
            _ => Written::Binary { base64: BASE64.encode(&self.0) }.serialize(serializer),
        }
    }
}

/// JSON leaves these as they are, and a terminal may act on them.
fn is_unescaped_control(character: char) -> bool {
    ('\u{7f}'..='\u{9f}').contains(&character)
}
