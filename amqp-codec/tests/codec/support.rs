//! The wire format by hand, sharing nothing with the codec.

use amqp_codec::{DecodeError, Frame, FrameMax, Payload, Properties, TableRef};
use bytes::BytesMut;

pub const CHANNEL: u16 = 0x0102;

pub fn framed(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind, 1, 2], &long(payload)[..], &[0xCE]].concat()
}

/// The bytes behind their 32-bit length.
pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// The payload of `bytes`, which are one whole frame.
pub fn decode(bytes: &[u8]) -> Result<Payload<'_>, DecodeError> {
    let (frame, len) = Frame::decode(bytes, u32::MAX)?.expect("the frame is whole");
    assert_eq!((frame.channel, len), (CHANNEL, bytes.len()));
    Ok(frame.payload)
}

pub fn encode(payload: Payload<'_>) -> Vec<u8> {
    let mut out = BytesMut::new();
    Frame { channel: CHANNEL, payload }.encode(FrameMax::DEFAULT, &mut out).unwrap();
    out.into()
}

/// Looks at `entries` as a consumer gets them: as headers that nothing has checked.
pub fn with_headers<T>(entries: &[u8], look: impl FnOnce(TableRef<'_>) -> T) -> T {
    let wire = [&[0x20, 0], &long(entries)[..]].concat();
    look(Properties::decode(&wire).unwrap().headers.unwrap())
}
