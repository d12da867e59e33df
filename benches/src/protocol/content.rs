//! The benchmark's message as frames: encoded once, and checked on arrival.

use anyhow::{Result, bail, ensure};
use bytes::BufMut;

use super::frame::{BODY, Encode, Fields, HEADER, PAYLOAD_MAX};
use crate::message::{self, CONTENT_TYPE, HEADERS, ID_SIZE, Id, PERSISTENT, READ_HEADER};
use crate::scenario::Shape;

/// The flags of content type, delivery mode, message id and timestamp.
const ALWAYS_PRESENT: u16 = 0x8000 | 0x1000 | 0x0080 | 0x0040;
const HAS_HEADERS: u16 = 0x2000;

/// A whole message, ready to be sent many times.
pub struct Encoded {
    /// The method and header frames.
    pub head: Vec<u8>,
    pub body_frames: Vec<u8>,
}

impl Encoded {
    /// Completes a message whose method frame is in `head`.
    pub fn new(mut head: Vec<u8>, channel: u16, shape: &Shape) -> Self {
        head.put_frame(HEADER, channel, |out| {
            out.put_u16(60);
            out.put_u16(0);
            out.put_u64(shape.body_size as u64);
            out.put_u16(ALWAYS_PRESENT | if shape.headers { HAS_HEADERS } else { 0 });
            out.put_short(CONTENT_TYPE);
            if shape.headers {
                out.put_long(|table| {
                    for (name, value) in HEADERS {
                        table.put_short(name);
                        table.put_u8(b'S');
                        table.put_long(|text| text.put_slice(value.as_bytes()));
                    }
                });
            }
            out.put_u8(PERSISTENT);
            out.put_short(Id::new(0).as_bytes());
            out.put_u64(message::timestamp());
        });
        let mut body_frames = Vec::new();
        for piece in message::body(shape.body_size).chunks(PAYLOAD_MAX) {
            body_frames.put_frame(BODY, channel, |out| out.put_slice(piece));
        }
        Self { head, body_frames }
    }

    /// Gives a copy of [`Self::head`] an id of its own.
    #[inline]
    pub fn set_id(head: &mut [u8], index: u64) {
        // Only the timestamp and the frame's end byte follow the id.
        let end = head.len() - 9;
        head[end - ID_SIZE..end].copy_from_slice(Id::new(index).as_bytes());
    }
}

/// A header frame that has the benchmark's properties, and no others.
pub struct Header<'a> {
    pub body_size: usize,
    pub table: &'a [u8],
    pub id: [u8; ID_SIZE],
}

impl<'a> Header<'a> {
    #[inline]
    pub fn check(mut fields: Fields<'a>) -> Result<Self> {
        fields.take(4)?;
        let body_size = fields.u64()? as usize;
        let flags = fields.u16()?;
        ensure!(flags & !HAS_HEADERS == ALWAYS_PRESENT, "wrong set of properties: {flags:#06x}");
        ensure!(fields.short()? == CONTENT_TYPE.as_bytes(), "wrong content type");
        let table = if flags & HAS_HEADERS == 0 { &[] } else { fields.long()? };
        ensure!(fields.u8()? == PERSISTENT, "a message is not persistent");
        ensure!(usize::from(fields.u8()?) == ID_SIZE, "a message id is not {ID_SIZE} bytes long");
        let id = fields.array()?;
        ensure!(fields.u64()? > 0 && fields.0.is_empty(), "wrong timestamp");
        Ok(Self { body_size, table, id })
    }

    /// The value of [`READ_HEADER`], in a table of strings.
    pub fn read_header(&self) -> Result<Option<&'a [u8]>> {
        let mut entries = Fields(self.table);
        while !entries.0.is_empty() {
            let name = entries.short()?;
            ensure!(entries.u8()? == b'S', "a header is not a string");
            let value = entries.long()?;
            if name == READ_HEADER.0.as_bytes() {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// Checks that the table is the size of the ten headers, in any order, or is empty.
    #[inline]
    pub fn check_table_size(&self, shape: &Shape) -> Result<()> {
        let all: usize = HEADERS.iter().map(|(name, value)| name.len() + value.len() + 6).sum();
        ensure!(self.table.len() == if shape.headers { all } else { 0 }, "wrong headers");
        Ok(())
    }
}

/// Follows a body across its frames, comparing every byte.
#[derive(Default)]
pub struct BodyCheck {
    size: usize,
    seen: usize,
}

impl BodyCheck {
    pub fn new(size: usize) -> Self {
        Self { size, seen: 0 }
    }

    /// Returns whether the body is now complete.
    #[inline]
    pub fn feed(&mut self, piece: &[u8]) -> Result<bool> {
        if piece.is_empty() || piece.len() > self.size - self.seen {
            bail!("a body frame does not fit the announced size");
        }
        message::check_piece(piece, self.seen)?;
        self.seen += piece.len();
        Ok(self.seen == self.size)
    }
}
