//! Each field type and each property against its bytes.

use amqp_codec::{
    Array, ContentHeader, Decimal, DeliveryMode, LongStr, Payload, Properties, ShortStr, Table,
    TableRef, Value,
};

use crate::support::{decode, encode, framed, with_headers};

#[test]
fn every_field_type_has_the_tag_and_layout_that_rabbitmq_uses() {
    let (table, array) = (Table::new().with("in", true), Array::from_iter([1_u8, 2]));
    let cases: [(Value<'_>, &[u8]); 18] = [
        (Value::Bool(true), b"t\x01"),
        (Value::Bool(false), b"t\x00"),
        (Value::I8(-1), b"b\xff"),
        (Value::U8(255), b"B\xff"),
        (Value::I16(-128), b"s\xff\x80"),
        (Value::U16(0xff80), b"u\xff\x80"),
        (Value::I32(-2), b"I\xff\xff\xff\xfe"),
        (Value::U32(0xffff_fffe), b"i\xff\xff\xff\xfe"),
        (Value::I64(-2), b"l\xff\xff\xff\xff\xff\xff\xff\xfe"),
        (Value::F32(1.5), b"f\x3f\xc0\0\0"),
        (Value::F64(-1.5), b"d\xbf\xf8\0\0\0\0\0\0"),
        (Decimal { scale: 2, value: -314 }.into(), b"D\x02\xff\xff\xfe\xc6"),
        ("é".into(), b"S\0\0\0\x02\xc3\xa9"),
        (Value::Bytes(b"\0\xff"), b"x\0\0\0\x02\0\xff"),
        (Value::Timestamp(0x0102), b"T\0\0\0\0\0\0\x01\x02"),
        ((&table).into(), b"F\0\0\0\x05\x02int\x01"),
        ((&array).into(), b"A\0\0\0\x04B\x01B\x02"),
        (Value::Void, b"V"),
    ];
    for (value, bytes) in cases {
        let entry = [b"\x01k", bytes].concat();
        assert_eq!(Table::new().with("k", value).view().as_bytes(), entry);
        assert_eq!(TableRef::validate(&entry).unwrap().get("k"), Some(value));
    }
}

#[test]
fn other_spellings_are_read_and_pass_through_an_edit_unchanged() {
    let entries = b"\x01aL\xff\xff\xff\xff\xff\xff\xff\xfe\x04dropV\x01bt\x07";
    let mut table = with_headers(entries, |headers| Table::from(headers));
    assert_eq!((table.get("a"), table.get("b")), (Some(Value::I64(-2)), Some(Value::Bool(true))));
    table.remove("drop");
    table.insert("new", Value::Void);
    let expected = b"\x01aL\xff\xff\xff\xff\xff\xff\xff\xfe\x01bt\x07\x03newV";
    assert_eq!(table.view().as_bytes(), expected);
}

#[test]
fn integers_of_any_width_read_as_one() {
    let values = [
        7_i8.into(),
        7_u8.into(),
        7_i16.into(),
        7_u16.into(),
        7.into(),
        7_u32.into(),
        7_i64.into(),
    ];
    assert_eq!(values.map(Value::as_i64), [Some(7); 7]);
    assert_eq!([Value::F32(7.0), "7".into(), Value::Timestamp(7)].map(Value::as_i64), [None; 3]);
}

#[test]
fn a_short_string_goes_into_a_table_as_a_long_one() {
    assert_eq!(Table::new().with("k", ShortStr::from("v")).view().as_bytes(), b"\x01kS\0\0\0\x01v");
}

#[test]
fn text_that_is_not_utf8_keeps_its_bytes() {
    with_headers(b"\x02k\xffS\0\0\0\x02\xc3\x28", |headers| {
        let value = headers.get(b"k\xff").unwrap();
        assert_eq!((value.as_bytes(), value.as_str()), (Some(&b"\xc3\x28"[..]), None));
    });
    let key = ShortStr::from(b"a\xff");
    assert_eq!((key.to_str(), &*key.to_string_lossy()), (None, "a\u{fffd}"));
}

#[test]
fn text_is_safe_to_log() {
    let text = LongStr::from(b"\xc5\xbe\n\x1b[2J\xc2\x9b\xff");
    assert_eq!(text.to_string(), r"ž\n\u{1b}[2J\u{9b}\xff");
    assert_eq!(format!("{text:?}"), format!("\"{text}\""));
}

#[test]
fn every_property_has_its_flag_and_its_place() {
    type Set = for<'a> fn(&mut Properties<'a>);
    let cases: [(u16, Set, &[u8]); 14] = [
        (0x8000, |p| p.content_type = Some("a".into()), b"\x01a"),
        (0x4000, |p| p.content_encoding = Some("b".into()), b"\x01b"),
        (0x2000, |p| p.headers = TableRef::validate(b"\x01kV").ok(), b"\0\0\0\x03\x01kV"),
        (0x1000, |p| p.delivery_mode = Some(DeliveryMode::PERSISTENT), b"\x02"),
        (0x0800, |p| p.priority = Some(9), b"\x09"),
        (0x0400, |p| p.correlation_id = Some("c".into()), b"\x01c"),
        (0x0200, |p| p.reply_to = Some("d".into()), b"\x01d"),
        (0x0100, |p| p.expiration = Some("60".into()), b"\x0260"),
        (0x0080, |p| p.message_id = Some(b"\xff".into()), b"\x01\xff"),
        (0x0040, |p| p.timestamp = Some(0x0102), b"\0\0\0\0\0\0\x01\x02"),
        (0x0020, |p| p.kind = Some("e".into()), b"\x01e"),
        (0x0010, |p| p.user_id = Some("f".into()), b"\x01f"),
        (0x0008, |p| p.app_id = Some("g".into()), b"\x01g"),
        (0x0004, |p| p.cluster_id = Some("".into()), b"\0"),
    ];
    for flags in (0..=u16::MAX).step_by(4) {
        let mut properties = Properties::default();
        let mut payload = [&b"\0\x3c\0\0\0\0\0\x01\0\0\0\x02"[..], &flags.to_be_bytes()].concat();
        for (_, set, bytes) in cases.iter().filter(|case| flags & case.0 != 0) {
            set(&mut properties);
            payload.extend_from_slice(bytes);
        }
        let header = Payload::Header(ContentHeader { body_size: (1 << 32) + 2, properties });
        let wire = framed(2, &payload);
        assert_eq!((encode(header), decode(&wire)), (wire.clone(), Ok(header)));
    }
}

#[test]
fn unused_property_flags_and_trailing_bytes_do_not_fail_a_message() {
    let expected = Properties { priority: Some(9), ..Properties::default() };
    assert_eq!(Properties::decode(b"\x08\x03\x09rest"), Ok(expected));
}

#[test]
fn bodies_and_heartbeats_are_bare_frames() {
    assert_eq!(encode(Payload::Body(b"\xce!")), b"\x03\x01\x02\0\0\0\x02\xce!\xce");
    assert_eq!(encode(Payload::Heartbeat), b"\x08\x01\x02\0\0\0\0\xce");
    assert_eq!(decode(&framed(3, b"\xce!")), Ok(Payload::Body(b"\xce!")));
    assert_eq!(decode(&framed(8, b"")), Ok(Payload::Heartbeat));
}
