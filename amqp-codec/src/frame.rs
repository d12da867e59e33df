//! Framing: `type, channel, size, payload, 0xCE`.

use bytes::BytesMut;

use crate::wire::Field;
use crate::{ContentHeader, DecodeError, EncodeError, Method, Properties};

/// The first bytes that a client sends.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// The last byte of every frame.
pub const FRAME_END: u8 = 0xCE;

/// One frame, borrowed from the bytes that it was read from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Frame<'a> {
    /// The channel; 0 is the connection itself.
    pub channel: u16,
    /// What the frame carries.
    pub payload: Payload<'a>,
}

/// What a [`Frame`] carries.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Payload<'a> {
    /// A request, reply or notification.
    Method(Method<'a>),
    /// A message's size and properties.
    Header(ContentHeader<'a>),
    /// A piece of a message's body.
    Body(&'a [u8]),
    /// A sign of life.
    Heartbeat,
}

impl<'a> Frame<'a> {
    /// Reads the frame at the start of `input`, and says how many bytes it took.
    ///
    /// `None` means that more input is needed. A payload over `limit` bytes is refused as soon
    /// as it is announced.
    pub fn decode(input: &'a [u8], limit: u32) -> Result<Option<(Self, usize)>, DecodeError> {
        let Some(head) = FrameHead::decode(input, limit)? else {
            return Ok(None);
        };
        let Some(bytes) = head.payload(input)? else {
            return Ok(None);
        };
        let payload = match head.kind {
            FrameKind::Method => Payload::Method(Method::decode(bytes)?),
            FrameKind::Header => Payload::Header(ContentHeader::decode(bytes)?),
            FrameKind::Body => Payload::Body(bytes),
            FrameKind::Heartbeat if bytes.is_empty() => Payload::Heartbeat,
            FrameKind::Heartbeat => return Err(DecodeError::TrailingBytes),
        };
        Ok(Some((Self { channel: head.channel, payload }, head.frame_len())))
    }

    /// Appends the frame to `out`, or nothing on an error.
    pub fn encode(&self, max: FrameMax, out: &mut BytesMut) -> Result<(), EncodeError> {
        match &self.payload {
            Payload::Method(method) => method.encode(self.channel, max, out),
            Payload::Header(header) => {
                header.properties.encode_header(header.body_size, self.channel, max, out)
            }
            Payload::Body(bytes) => write_frame(FrameKind::Body, self.channel, max, out, |out| {
                out.extend_from_slice(bytes);
                Ok(())
            }),
            Payload::Heartbeat => {
                write_frame(FrameKind::Heartbeat, self.channel, max, out, |_| Ok(()))
            }
        }
    }
}

impl Properties<'_> {
    /// Appends a header frame with these properties to `out`, or nothing on an error.
    #[inline]
    pub fn encode_header(
        &self,
        body_size: u64,
        channel: u16,
        max: FrameMax,
        out: &mut BytesMut,
    ) -> Result<(), EncodeError> {
        write_frame(FrameKind::Header, channel, max, out, |out| {
            ContentHeader::write(body_size, self, out)
        })
    }
}

/// Appends `body` as the fewest body frames that `max` allows: none if it is empty.
#[inline]
pub fn encode_body(body: &[u8], channel: u16, max: FrameMax, out: &mut BytesMut) {
    for piece in body.chunks(max.payload()) {
        let head = FrameHead { kind: FrameKind::Body, channel, size: piece.len() as u32 };
        out.extend_from_slice(&head.to_bytes());
        out.extend_from_slice(piece);
        out.extend_from_slice(&[FRAME_END]);
    }
}

/// The seven bytes before a payload, for callers that slice or chain payloads themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FrameHead {
    /// What the payload is.
    pub kind: FrameKind,
    /// The channel.
    pub channel: u16,
    /// The payload's size.
    pub size: u32,
}

impl FrameHead {
    /// The head's own length.
    pub const LEN: usize = 7;

    /// Reads the head at the start of `input`; `None` if it is not all there yet.
    #[inline]
    pub fn decode(input: &[u8], limit: u32) -> Result<Option<Self>, DecodeError> {
        let Some(mut head) = input.get(..Self::LEN) else {
            return Ok(None);
        };
        let kind = match u8::read(&mut head)? {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            other => return Err(DecodeError::UnknownFrameType(other)),
        };
        let (channel, size) = (u16::read(&mut head)?, u32::read(&mut head)?);
        if size > limit {
            return Err(DecodeError::FrameTooLarge { size, limit });
        }
        Ok(Some(Self { kind, channel, size }))
    }

    /// The payload of the frame that starts `input`; `None` if it is not all there yet.
    #[inline]
    pub fn payload(self, input: &[u8]) -> Result<Option<&[u8]>, DecodeError> {
        match input.get(Self::LEN..self.frame_len()).and_then(<[u8]>::split_last) {
            Some((&FRAME_END, payload)) => Ok(Some(payload)),
            Some((&other, _)) => Err(DecodeError::BadFrameEnd(other)),
            None => Ok(None),
        }
    }

    /// The length of the whole frame.
    #[inline]
    pub fn frame_len(self) -> usize {
        (self.size as usize).saturating_add(FrameMax::OVERHEAD)
    }

    /// The head as it goes on the wire.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let ([c0, c1], [s0, s1, s2, s3]) = (self.channel.to_be_bytes(), self.size.to_be_bytes());
        [self.kind as u8, c0, c1, s0, s1, s2, s3]
    }
}

/// The type of a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// See [`Payload::Method`].
    Method = 1,
    /// See [`Payload::Header`].
    Header = 2,
    /// See [`Payload::Body`].
    Body = 3,
    /// See [`Payload::Heartbeat`].
    Heartbeat = 8,
}

/// The size of the largest frame that may be sent, with its overhead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameMax(u32);

impl FrameMax {
    /// What RabbitMQ offers unless configured otherwise.
    pub const DEFAULT: Self = Self(131_072);
    /// The least that the protocol allows.
    pub const MIN: Self = Self(4096);
    /// The bytes around a payload.
    pub const OVERHEAD: usize = FrameHead::LEN + 1;

    /// `None` if `size` is under [`MIN`](Self::MIN).
    pub const fn new(size: u32) -> Option<Self> {
        if size < Self::MIN.0 { None } else { Some(Self(size)) }
    }

    /// The size in bytes.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The largest payload that fits.
    #[inline]
    pub const fn payload(self) -> usize {
        self.0 as usize - Self::OVERHEAD
    }
}

/// Frames whatever `payload` appends, and takes it all back if that fails or does not fit.
#[inline]
pub(crate) fn write_frame(
    kind: FrameKind,
    channel: u16,
    max: FrameMax,
    out: &mut BytesMut,
    payload: impl FnOnce(&mut BytesMut) -> Result<(), EncodeError>,
) -> Result<(), EncodeError> {
    let start = out.len();
    out.extend_from_slice(&[0; FrameHead::LEN]);
    payload(out).inspect_err(|_| out.truncate(start))?;

    let size = out.len() - start - FrameHead::LEN;
    if size > max.payload() {
        out.truncate(start);
        return Err(EncodeError::FrameTooLarge { size, limit: max.payload() });
    }
    let head = FrameHead { kind, channel, size: size as u32 };
    out[start..start + FrameHead::LEN].copy_from_slice(&head.to_bytes());
    out.extend_from_slice(&[FRAME_END]);
    Ok(())
}
