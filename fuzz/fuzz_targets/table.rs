//! Any bytes can be read as headers; those that validate survive being built anew and edited.

#![no_main]

use amqp_codec::{Array, Properties, ShortStr, Table, TableRef, Value};
use bytes::BytesMut;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // As a consumer gets them: unchecked.
    let wire = [&[0x20, 0], &(input.len() as u32).to_be_bytes()[..], input].concat();
    let properties = Properties::decode(&wire).expect("headers are read on demand");
    let received = properties.headers.expect("the flag is set");
    assert!(!format!("{received:?}").contains(char::is_control));
    let mut out = BytesMut::new();
    properties.encode(&mut out).expect("what was received passes through");
    assert_eq!(out, wire);

    let edited = Table::from(received).with("key", 1);
    let nested = Table::new().with("inner", received);
    let Ok(valid) = TableRef::validate(input) else {
        assert!(nested.view().fault().is_some(), "an invalid table was nested");
        return;
    };
    assert_eq!(edited.get("key"), Some(Value::I32(1)));
    assert_eq!(TableRef::validate(edited.view().as_bytes()), Ok(edited.view()));
    if nested.view().fault().is_none() {
        assert_eq!(TableRef::validate(nested.view().as_bytes()), Ok(nested.view()));
    }

    // Only a boolean's byte and the tag `L` change, so a second round changes nothing.
    let rebuilt = rebuild(valid);
    assert_eq!(rebuilt.view().fault(), None);
    assert_eq!(rebuilt.view().as_bytes().len(), input.len());
    assert!(same(valid.into(), rebuilt.view().into()));
    assert_eq!(rebuild(rebuilt.view()), rebuilt);

    let mut expected = entries(valid);
    if let Some(&(key, _)) = expected.get(expected.len() / 2) {
        let mut table = Table::from(valid);
        table.remove(key);
        expected.retain(|entry| entry.0 != key);
        assert_eq!(entries(table.view()), expected);
    }
});

fn entries(table: TableRef<'_>) -> Vec<(ShortStr<'_>, Value<'_>)> {
    table.iter().map(|entry| entry.expect("the table is valid")).collect()
}

fn rebuild(table: TableRef<'_>) -> Table {
    let mut rebuilt = Table::new();
    for (key, value) in entries(table) {
        with_rebuilt(value, &mut |value| rebuilt.extend([(key, value)]));
    }
    rebuilt
}

fn with_rebuilt(value: Value<'_>, take: &mut dyn FnMut(Value<'_>)) {
    match value {
        Value::Table(table) => take(rebuild(table).view().into()),
        Value::Array(array) => {
            let mut rebuilt = Array::new();
            for item in array.iter() {
                with_rebuilt(item.expect("the array is valid"), &mut |item| rebuilt.push(item));
            }
            take(rebuilt.view().into());
        }
        scalar => take(scalar),
    }
}

/// Equal in value, whatever the bytes.
fn same(left: Value<'_>, right: Value<'_>) -> bool {
    match (left, right) {
        (Value::Table(left), Value::Table(right)) => {
            let (left, right) = (entries(left), entries(right));
            left.len() == right.len()
                && left.iter().zip(right).all(|(l, r)| l.0 == r.0 && same(l.1, r.1))
        }
        (Value::Array(left), Value::Array(right)) => {
            left.iter().count() == right.iter().count()
                && left.iter().flatten().zip(right.iter().flatten()).all(|(l, r)| same(l, r))
        }
        _ => left == right,
    }
}
