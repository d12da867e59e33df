//! Arguments as JSON and as AMQP tables.

use amqp_engine::{Array, Table, TableRef, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

/// The arguments of an exchange, a queue or a binding, or the definition of a policy.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Written")]
pub(super) struct Arguments(pub(super) Map<String, Json>);

/// RabbitMQ writes some of these as lists of pairs, and so an empty one as `[]`.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected arguments as an object")]
enum Written {
    Object(Map<String, Json>),
    Pairs(Vec<(String, Json)>),
    Null(()),
}

impl From<Written> for Arguments {
    fn from(written: Written) -> Self {
        match written {
            Written::Object(object) => Self(object),
            Written::Pairs(pairs) => Self(pairs.into_iter().collect()),
            Written::Null(()) => Self::default(),
        }
    }
}

impl Arguments {
    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    /// With the types that RabbitMQ's own import gives them.
    pub(super) fn to_table(&self) -> Table {
        table(&self.0)
    }

    /// `None` if a value has no counterpart in JSON.
    pub(super) fn of(table: TableRef<'_>) -> Option<Self> {
        let entries = table.iter().map(|entry| {
            let (key, value) = entry.ok()?;
            Some((std::str::from_utf8(key.as_bytes()).ok()?.to_owned(), json(value)?))
        });
        entries.collect::<Option<_>>().filter(|_| table.fault().is_none()).map(Self)
    }
}

fn table(object: &Map<String, Json>) -> Table {
    let mut table = Table::new();
    for (key, json) in object {
        with_value(json, &mut |value| table.extend([(key, value)]));
    }
    table
}

/// A [`Value`] borrows, so it is handed on and not returned. The JSON parser bounds the depth.
fn with_value(json: &Json, take: &mut dyn FnMut(Value<'_>)) {
    match json {
        Json::Null => take(Value::Void),
        &Json::Bool(truth) => take(truth.into()),
        Json::Number(number) => take(match number.as_i64() {
            Some(integer) => integer.into(),
            None => number.as_f64().unwrap_or(f64::NAN).into(),
        }),
        Json::String(text) => take(text.into()),
        Json::Object(object) => take((&table(object)).into()),
        Json::Array(items) => {
            let mut array = Array::new();
            items.iter().for_each(|item| with_value(item, &mut |value| array.push(value)));
            take((&array).into());
        }
    }
}

fn json(value: Value<'_>) -> Option<Json> {
    Some(match value {
        Value::Void => Json::Null,
        Value::Bool(truth) => truth.into(),
        Value::F64(number) => number.into(),
        Value::String(_) => value.as_str()?.into(),
        Value::Table(table) => Arguments::of(table)?.0.into(),
        Value::Array(items) => items.iter().map(|item| json(item.ok()?)).collect::<Option<_>>()?,
        _ => value.as_i64()?.into(),
    })
}
