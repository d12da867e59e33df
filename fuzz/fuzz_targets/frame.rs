//! Any bytes either fail to decode, or give frames that encode and decode to themselves.

#![no_main]

use amqp_codec::{EncodeError, FRAME_END, Frame, FrameHead, FrameKind, FrameMax};
use bytes::BytesMut;

const LIMIT: u32 = 1 << 20;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check_stream(input);
    // A fuzzer seldom keeps a length right, so the input also gets an honest frame around it.
    for kind in [FrameKind::Method, FrameKind::Header] {
        let head = FrameHead { kind, channel: 1, size: input.len() as u32 };
        check_stream(&[&head.to_bytes(), input, &[FRAME_END]].concat());
    }
});

fn check_stream(mut input: &[u8]) {
    while let Ok(Some((frame, len))) = Frame::decode(input, LIMIT) {
        assert_eq!(Frame::decode(&input[..len - 1], LIMIT), Ok(None));
        assert!(!format!("{frame:?}").contains(char::is_control));

        let mut out = BytesMut::from("before");
        match frame.encode(FrameMax::MIN, &mut out) {
            Ok(()) => {
                let encoded = out.strip_prefix(b"before").expect("earlier bytes are kept");
                assert!(encoded.len() <= len.min(FrameMax::MIN.get() as usize));
                assert_eq!(Frame::decode(encoded, LIMIT), Ok(Some((frame, encoded.len()))));
            }
            Err(EncodeError::FrameTooLarge { .. }) => {
                assert!(len > FrameMax::MIN.get() as usize);
                assert_eq!(out, "before");
            }
            Err(error) => panic!("{frame:?} was read, and cannot be written: {error}"),
        }
        input = &input[len..];
    }
}
