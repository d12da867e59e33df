//! Where settings come from. No message here quotes a value, since any may be a misplaced secret.

use std::ffi::OsStr;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserializer;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::value::Raw;
use crate::Error;

/// Settings that can be set by name.
pub(super) trait Group: Default {
    const NAMES: &[&str];

    /// `name` is one of [`NAMES`](Self::NAMES). An error says what is wrong with the value.
    fn set(&mut self, name: &str, value: &Raw) -> Result<(), String>;

    /// The setting that `key` means, in any letter case and with `-` for `_`.
    fn find(key: &str) -> Option<&'static str> {
        let key = key.replace('-', "_");
        Self::NAMES.iter().copied().find(|name| name.eq_ignore_ascii_case(&key))
    }
}

/// Other variables with the prefix are no error: Kubernetes adds `AMQP_PORT` and more for a
/// service named `amqp`.
pub(super) fn read_variables<G: Group>(
    mut group: G,
    prefix: &str,
    variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
) -> Result<G, Error> {
    let prefix = match prefix.trim_end_matches('_') {
        "" => String::new(),
        prefix => format!("{}_", prefix.to_ascii_uppercase()),
    };
    for (variable, value) in variables {
        let variable = variable.as_ref().to_string_lossy().to_ascii_uppercase();
        let Some(name) = variable.strip_prefix(&prefix).and_then(G::find) else { continue };
        let result = match value.as_ref().to_str() {
            None => Err("it is not UTF-8".to_owned()),
            Some(text) if text.trim().is_empty() => Ok(()),
            Some(text) => group.set(name, &Raw::Text(text.to_owned())),
        };
        result.map_err(|problem| Error::setting(name, format!("{problem} (in {variable})")))?;
    }
    Ok(group)
}

pub(super) fn deserialize<'de, G: Group, D: Deserializer<'de>>(input: D) -> Result<G, D::Error> {
    // Asked for a map, a format words the complaint about anything else itself, and quotes it.
    input.deserialize_any(GroupVisitor(PhantomData))
}

struct GroupVisitor<G>(PhantomData<G>);

macro_rules! refuse_unquoted {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E: de::Error>(self, _: $type) -> Result<Self::Value, E> {
            Err(E::invalid_type(de::Unexpected::Other("a single value"), &self))
        }
    )*};
}

impl<'de, G: Group> Visitor<'de> for GroupVisitor<G> {
    type Value = G;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a table with any of {}", G::NAMES.join(", "))
    }

    refuse_unquoted!(visit_str: &str, visit_i64: i64, visit_u64: u64, visit_f64: f64);
    refuse_unquoted!(visit_i128: i128, visit_u128: u128);

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<G, A::Error> {
        let mut group = G::default();
        while let Some(key) = entries.next_key::<String>()? {
            let name = G::find(&key).ok_or_else(|| unknown_key::<G, _>(&key))?;
            entries.next_value_seed(Entry { group: &mut group, name })?;
        }
        Ok(group)
    }
}

/// A URL can land in a key's place too, so only what looks like a name is quoted.
fn unknown_key<G: Group, E: de::Error>(key: &str) -> E {
    let is_name = key.chars().all(|letter| letter.is_alphanumeric() || "_- ".contains(letter));
    E::unknown_field(if is_name { key } else { "***" }, G::NAMES)
}

/// Sets one setting while its value is being read, so that the format can tell the line.
struct Entry<'a, G> {
    group: &'a mut G,
    name: &'static str,
}

impl<'de, G: Group> DeserializeSeed<'de> for Entry<'_, G> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        let Self { group, name } = self;
        let Some(value) = RawVisitor(name).deserialize(input)? else { return Ok(()) };
        group.set(name, &value).map_err(|problem| de::Error::custom(Error::setting(name, problem)))
    }
}

/// Reads the named setting's value as text; `None` for a null.
#[derive(Clone, Copy)]
struct RawVisitor(&'static str);

impl<'de> DeserializeSeed<'de> for RawVisitor {
    type Value = Option<Raw>;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! visit_as_text {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Self::Value, E> {
            Ok(Some(Raw::Text(value.to_string())))
        }
    )*};
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Option<Raw>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a value for {}", self.0)
    }

    visit_as_text!(visit_str: &str, visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);
    visit_as_text!(visit_i128: i128, visit_u128: u128);

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = input.next_element_seed(self)? {
            let Some(Raw::Text(text)) = item else {
                return Err(de::Error::custom(Error::setting(self.0, "a list holds plain values")));
            };
            items.push(text);
        }
        Ok(Some(Raw::List(items)))
    }
}

#[cfg(test)]
mod tests {
    use crate::BrokerConfig;

    #[test]
    fn a_misplaced_secret_is_not_quoted() {
        for json in [r#""amqp://user:31337@host""#, "31337", r#"{"amqp://user:31337@host": 1}"#] {
            let error = serde_json::from_str::<BrokerConfig>(json).unwrap_err().to_string();
            assert!(error.contains("url") && !error.contains("31337"), "{error}");
        }
        let misspelt = serde_json::from_str::<BrokerConfig>(r#"{"ulr": 1}"#).unwrap_err();
        assert!(misspelt.to_string().contains("ulr"));
    }
}
