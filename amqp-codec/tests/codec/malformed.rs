//! Bytes that no broker should send.

use amqp_codec::{ContentHeader, DecodeError, Frame, Table, TableFault, TableRef, Value};

use crate::support::{decode, framed, long, with_headers};

#[test]
fn an_oversize_frame_is_refused_on_its_head_alone() {
    let error = DecodeError::FrameTooLarge { size: 4097, limit: 4096 };
    assert_eq!(Frame::decode(b"\x03\0\x01\0\0\x10\x01", 4096), Err(error));
    assert_eq!(Frame::decode(b"\x03\0\x01\0\0\x10\x00", 4096), Ok(None));
    assert_eq!(Frame::decode(b"\x03\0\x01\xff\xff\xff\xff\xce", u32::MAX), Ok(None));
}

#[test]
fn broken_framing_names_its_cause() {
    assert_eq!(decode(&framed(4, b"")), Err(DecodeError::UnknownFrameType(4)));
    assert_eq!(decode(b"AMQP\0\0\x09\x01"), Err(DecodeError::UnknownFrameType(b'A')));
    assert_eq!(decode(b"\x03\0\x01\0\0\0\x01ab\xce"), Err(DecodeError::BadFrameEnd(b'b')));
    assert_eq!(decode(&framed(8, b"x")), Err(DecodeError::TrailingBytes));
    assert_eq!(decode(&framed(2, &[0; 14])), Err(DecodeError::UnknownContentClass(0)));
}

#[test]
fn a_header_cut_anywhere_is_an_error() {
    let payload = b"\0\x3c\0\0\0\0\0\0\0\0\0\x01\xa0\x40\x01a\0\0\0\x03\x01kV\0\0\0\0\0\0\0\x01";
    assert!(ContentHeader::decode(payload).is_ok());
    for len in 0..payload.len() {
        assert_eq!(decode(&framed(2, &payload[..len])), Err(DecodeError::Truncated));
    }
}

#[test]
fn a_bad_entry_ends_the_headers_and_spares_those_before_it() {
    let cases: [(&[u8], DecodeError); 7] = [
        (b"\x05key", DecodeError::Truncated),
        (b"\x01k", DecodeError::Truncated),
        (b"\x01kl\0\0", DecodeError::Truncated),
        (b"\x01kA\0\0\0\x0aVV", DecodeError::Truncated),
        (b"\x01kS\xff\xff\xff\xffx", DecodeError::Truncated),
        (b"\x01kF\x80\0\0\0", DecodeError::Truncated),
        (b"\x01kU\0\x01", DecodeError::UnknownFieldType(b'U')),
    ];
    for (bad, error) in cases {
        let entries = [b"\x02okV", bad].concat();
        assert_eq!(TableRef::validate(&entries), Err(error));
        with_headers(&entries, |headers| {
            let read: Vec<_> = headers.iter().take(3).collect();
            assert_eq!(read, [Ok(("ok".into(), Value::Void)), Err(error)]);
            assert_eq!((headers.get("ok"), headers.get("k")), (Some(Value::Void), None));
            assert!(format!("{headers:?}").contains(&error.to_string()));
            for built in [Table::from(headers).with("new", 1), Table::new().with("in", headers)] {
                assert_eq!(built.view().fault(), Some(TableFault::Malformed));
            }
        });
    }
}

#[test]
fn a_nested_value_cannot_reach_past_its_container() {
    // The array holds five bytes, and its string claims the entry that follows.
    let entries = b"\x01aA\0\0\0\x05S\0\0\0\x03\x01bV";
    assert_eq!(TableRef::validate(entries), Err(DecodeError::Truncated));
    with_headers(entries, |headers| {
        let array = headers.get("a").and_then(Value::as_array).unwrap();
        assert_eq!(array.iter().take(2).collect::<Vec<_>>(), [Err(DecodeError::Truncated)]);
        assert_eq!(headers.get("b"), Some(Value::Void));
    });
}

#[test]
fn endless_nesting_overflows_no_stack_and_hides_no_other_header() {
    const LEVELS: u32 = 200_000;
    let heads =
        (0..LEVELS).rev().flat_map(|below| [&b"A"[..], &(below * 5).to_be_bytes()].concat());
    let entries = [b"\x01aA", &long(&heads.collect::<Vec<u8>>())[..], b"\x01bV"].concat();
    assert_eq!(TableRef::validate(&entries), Err(TableFault::TooDeep.into()));
    with_headers(&entries, |headers| {
        assert_eq!(headers.get("b"), Some(Value::Void));
        assert!(format!("{headers:?}").contains("levels deep"));
        assert_eq!(Table::from(headers).with("c", 1).view().fault(), None);
    });
}
