//! Frames and their fields.

use anyhow::{Context, Result, ensure};
use bytes::BufMut;

use super::socket::Socket;

pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
pub const FRAME_MAX: usize = 131_072;
/// Type, channel and size: what comes before a frame's payload.
pub const PREFIX: usize = 7;
pub const PAYLOAD_MAX: usize = FRAME_MAX - PREFIX - 1;
const END: u8 = 0xCE;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;

/// Class and method ids, as the four bytes that open a method frame.
pub mod method {
    const fn id(class: u32, method: u32) -> u32 {
        class << 16 | method
    }

    /// The answer to a request, for every request below that has one.
    pub const fn reply_to(request: u32) -> u32 {
        request + 1
    }

    pub const START: u32 = id(10, 10);
    pub const START_OK: u32 = reply_to(START);
    pub const TUNE: u32 = id(10, 30);
    pub const TUNE_OK: u32 = reply_to(TUNE);
    pub const OPEN: u32 = id(10, 40);
    pub const CLOSE: u32 = id(10, 50);
    pub const CHANNEL_OPEN: u32 = id(20, 10);
    pub const CHANNEL_CLOSE: u32 = id(20, 40);
    pub const EXCHANGE_DECLARE: u32 = id(40, 10);
    pub const EXCHANGE_BIND: u32 = id(40, 30);
    pub const QUEUE_DECLARE: u32 = id(50, 10);
    pub const QUEUE_BIND: u32 = id(50, 20);
    pub const QOS: u32 = id(60, 10);
    pub const CONSUME: u32 = id(60, 20);
    pub const CANCEL: u32 = id(60, 30);
    pub const PUBLISH: u32 = id(60, 40);
    pub const DELIVER: u32 = id(60, 60);
    pub const ACK: u32 = id(60, 80);
    pub const REJECT: u32 = id(60, 90);
    pub const NACK: u32 = id(60, 120);
    pub const CONFIRM_SELECT: u32 = id(85, 10);
}

pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: Fields<'a>,
}

/// Bytes read from a socket, handed out frame by frame.
pub struct Inbox {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Inbox {
    /// Reads once, blocking until there is something. Returns 0 at the end of the stream.
    pub fn fill(&mut self, socket: &mut Socket) -> std::io::Result<usize> {
        if self.start == self.end || self.buffer.len() - self.end < FRAME_MAX {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let count = socket.read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count)
    }

    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let unread = &self.buffer[self.start..self.end];
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = unread.split_first_chunk() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
        ensure!(size <= PAYLOAD_MAX, "a frame of {size} bytes is too large");
        let Some(&end) = rest.get(size) else {
            return Ok(None);
        };
        ensure!(end == END, "a frame lacks its end byte");
        self.start += PREFIX + size + 1;
        let channel = u16::from_be_bytes([c0, c1]);
        Ok(Some(Frame { kind, channel, payload: Fields(&rest[..size]) }))
    }
}

impl Default for Inbox {
    fn default() -> Self {
        Self { buffer: vec![0; 4 * FRAME_MAX].into(), start: 0, end: 0 }
    }
}

/// The unread part of a payload.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).context("a frame ends too early")
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn short(&mut self) -> Result<&'a [u8]> {
        let size = self.u8()?;
        self.take(size.into())
    }

    /// A long string or a table.
    #[inline]
    pub fn long(&mut self) -> Result<&'a [u8]> {
        let size = self.u32()?;
        self.take(size as usize)
    }
}

/// Appends AMQP's own encodings to a buffer.
pub trait Encode {
    fn put_short(&mut self, text: impl AsRef<[u8]>);
    fn put_long(&mut self, content: impl FnOnce(&mut Self));
    fn put_frame(&mut self, kind: u8, channel: u16, payload: impl FnOnce(&mut Self));
    fn put_method(&mut self, channel: u16, method: u32, fields: impl FnOnce(&mut Self));
    /// An ack of everything up to `tag`.
    fn put_ack_through(&mut self, channel: u16, tag: u64);
}

impl Encode for Vec<u8> {
    fn put_short(&mut self, text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        self.put_u8(text.len().try_into().expect("a short string fits 255 bytes"));
        self.put_slice(text);
    }

    fn put_long(&mut self, content: impl FnOnce(&mut Self)) {
        self.put_u32(0);
        let start = self.len();
        content(self);
        let size = (self.len() - start) as u32;
        self[start - 4..start].copy_from_slice(&size.to_be_bytes());
    }

    fn put_frame(&mut self, kind: u8, channel: u16, payload: impl FnOnce(&mut Self)) {
        self.put_u8(kind);
        self.put_u16(channel);
        self.put_long(payload);
        self.put_u8(END);
    }

    fn put_method(&mut self, channel: u16, method: u32, fields: impl FnOnce(&mut Self)) {
        self.put_frame(METHOD, channel, |out| {
            out.put_u32(method);
            fields(out);
        });
    }

    fn put_ack_through(&mut self, channel: u16, tag: u64) {
        self.put_method(channel, method::ACK, |out| {
            out.put_u64(tag);
            out.put_u8(1);
        });
    }
}
