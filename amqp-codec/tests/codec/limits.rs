//! What cannot be sent is an error, and leaves the buffer as it was.

use amqp_codec::method::{BasicPublish, QueueDeclare};
use amqp_codec::{
    Array, ContentHeader, EncodeError, Frame, FrameMax, MAX_NESTING, Payload, Properties, Table,
    TableFault, TableRef, Value, encode_body,
};
use bytes::BytesMut;

use crate::support::{CHANNEL, framed};

fn send(payload: Payload<'_>) -> Result<usize, EncodeError> {
    let mut out = BytesMut::from("earlier");
    let result = Frame { channel: 1, payload }.encode(FrameMax::MIN, &mut out);
    let added = out.strip_prefix(b"earlier").unwrap().len();
    assert_eq!(result.is_err(), added == 0);
    result.map(|()| added)
}

fn send_properties(properties: Properties<'_>) -> Result<usize, EncodeError> {
    send(Payload::Header(ContentHeader { body_size: 0, properties }))
}

/// Why the table can be sent neither as headers nor as arguments.
fn fault(table: &Table) -> Option<TableFault> {
    let headers = Properties { headers: Some(table.view()), ..Properties::default() };
    let declare = QueueDeclare { arguments: table.view(), ..QueueDeclare::default() };
    let fault = table.view().fault();
    let error = |field| fault.map(|fault| EncodeError::Table { field, fault });
    assert_eq!(send_properties(headers).err(), error("headers"));
    assert_eq!(send(Payload::Method(declare.into())).err(), error("arguments"));
    fault
}

#[test]
fn names_are_limited_to_255_bytes_and_not_characters() {
    let (fits, too_long) = ("é".repeat(127) + "e", "é".repeat(128));
    let publish = |key: &str| {
        let method = BasicPublish { routing_key: key.into(), ..BasicPublish::default() };
        send(Payload::Method(method.into()))
    };
    let error = |field| Err(EncodeError::TooLong { field, len: 256, limit: 255 });
    assert!(publish(&fits).is_ok());
    assert_eq!(publish(&too_long), error("routing_key"));

    let properties = Properties { app_id: Some((&too_long).into()), ..Properties::default() };
    assert_eq!(send_properties(properties), error("app_id"));
    let mut out = BytesMut::from("earlier");
    assert!(properties.encode(&mut out).is_err());
    assert_eq!(out, "earlier");

    assert_eq!(fault(&Table::new().with(&fits, 1)), None);
    assert_eq!(fault(&Table::new().with(&too_long, 1)), Some(TableFault::KeyTooLong));
}

#[test]
fn numbers_that_are_not_finite_are_refused_at_any_depth() {
    let values: [Value<'_>; 4] =
        [f32::NAN.into(), f64::NAN.into(), f32::INFINITY.into(), f64::NEG_INFINITY.into()];
    for value in values {
        let flat = Table::new().with("bad", value).with("good", 1);
        let in_table = Table::new().with("table", &flat);
        let in_array = Table::new().with("array", &Array::from_iter([value]));
        for table in [flat, in_table, in_array] {
            assert_eq!(fault(&table), Some(TableFault::NotFinite));
        }
    }
    assert_eq!(fault(&Table::new().with("large", f64::MAX)), None);
    assert_eq!(TableRef::validate(b"\x01kf\x7f\xc0\0\0"), Err(TableFault::NotFinite.into()));
}

#[test]
fn a_table_that_holds_only_a_fault_is_not_empty() {
    // Callers leave empty headers out, which would drop the error with them.
    assert!(!Table::new().with("bad", f32::NAN).is_empty());
}

#[test]
fn nesting_stops_at_the_stated_depth() {
    let mut table = Table::new();
    let mut array = Array::new();
    for _ in 1..MAX_NESTING {
        (table, array) = (Table::new().with("t", &table), Array::from_iter([&array]));
    }
    for deepest in [Table::new().with("t", &table), Table::new().with("a", &array)] {
        assert_eq!(fault(&deepest), None);
        assert!(TableRef::validate(deepest.view().as_bytes()).is_ok());
        assert_eq!(fault(&Table::new().with("t", &deepest)), Some(TableFault::TooDeep));
    }
}

#[test]
fn headers_must_fit_one_frame() {
    let send_padded = |len| {
        let table = Table::new().with("k", &vec![0; len][..]);
        send_properties(Properties { headers: Some(table.view()), ..Properties::default() })
    };
    let room = 4096 - send_padded(0).unwrap();
    assert_eq!(send_padded(room), Ok(4096));
    let too_large = Err(EncodeError::FrameTooLarge { size: 4089, limit: 4088 });
    assert_eq!(send_padded(room + 1), too_large);
    assert_eq!(send(Payload::Body(&[0; 4089])), too_large);
}

#[test]
fn a_body_takes_the_fewest_frames_that_fit() {
    let body: Vec<u8> = (0..9000_u32).map(|n| (n % 251) as u8).collect();
    let cases: [&[usize]; 6] = [&[], &[1], &[4088], &[4088, 1], &[4088, 4088], &[4088, 4088, 1]];
    for sizes in cases {
        let (mut expected, mut len) = (Vec::new(), 0);
        for size in sizes {
            expected.extend(framed(3, &body[len..len + size]));
            len += size;
        }
        let mut out = BytesMut::new();
        encode_body(&body[..len], CHANNEL, FrameMax::MIN, &mut out);
        assert_eq!(out, expected);
    }
}

#[test]
fn no_frame_size_is_under_the_protocols_minimum() {
    assert_eq!([0, 4095, 4096].map(FrameMax::new), [None, None, Some(FrameMax::MIN)]);
}
