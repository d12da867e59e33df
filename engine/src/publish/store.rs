//! The encoded frames of a log's messages, end to end in recycled chunks.

use std::collections::VecDeque;
use std::ops::Range;

use amqp_codec::method::BasicPublish;
use amqp_codec::{EncodeError, FrameHead, FrameKind, FrameMax, encode_body};
use bytes::{Bytes, BytesMut};

use super::Publish;
use crate::buffers::BufferPool;

/// Bodies up to this size are copied into the log; larger ones are chained to the write.
pub(super) const COPY_LIMIT: usize = 16 << 10;

const CHUNK_SIZE: usize = 128 << 10;

/// Enough for the default window of small messages to cycle without allocating.
const CHUNKS_KEPT: usize = 40;

/// The most that a message's frames take besides its header table and its body.
const FRAMING_BOUND: usize = 3 << 10;

/// What frames are encoded for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Framing {
    pub(crate) channel: u16,
    pub(crate) max: FrameMax,
}

/// Bytes are addressed by their position since the log began. No message straddles two segments.
#[derive(Debug)]
pub(super) struct Store {
    /// Frozen stretches with their positions, which the socket can share.
    sealed: VecDeque<(u64, Bytes)>,
    tail: BytesMut,
    tail_position: u64,
    /// Whether `tail` is one of the pool's chunks.
    tail_is_pooled: bool,
    pool: BufferPool,
}

impl Store {
    pub(super) fn new() -> Self {
        Self {
            sealed: VecDeque::new(),
            tail: BytesMut::new(),
            tail_position: 0,
            tail_is_pooled: false,
            pool: BufferPool::new(CHUNK_SIZE, CHUNKS_KEPT),
        }
    }

    /// Appends the method, the header and `copied` as body frames: all of them, or none.
    #[inline]
    pub(super) fn append(
        &mut self,
        publish: &Publish<'_>,
        copied: &[u8],
        Framing { channel, max }: Framing,
    ) -> Result<Range<u64>, EncodeError> {
        let headers = publish.properties.headers.map_or(0, |table| table.as_bytes().len());
        if headers > max.payload() {
            return Err(EncodeError::FrameTooLarge { size: headers, limit: max.payload() });
        }
        let needed = FRAMING_BOUND + headers + copied.len();
        if self.tail.capacity() - self.tail.len() < needed {
            self.next_chunk(needed);
        }

        let (start, out) = (self.tail.len(), &mut self.tail);
        let method = BasicPublish {
            exchange: publish.exchange,
            routing_key: publish.routing_key,
            mandatory: publish.mandatory,
            immediate: false,
        };
        method.encode(channel, max, out)?;
        let header = publish.properties.encode_header(publish.body.len() as u64, channel, max, out);
        header.inspect_err(|_| out.truncate(start))?;
        encode_body(copied, channel, max, out);
        Ok(self.tail_position + start as u64..self.tail_position + out.len() as u64)
    }

    /// Everything from `position` to the end of its segment.
    pub(super) fn segment_from(&mut self, position: u64) -> Bytes {
        if position >= self.tail_position {
            self.seal();
        }
        let after = self.sealed.partition_point(|(start, _)| *start <= position);
        let (start, segment) = &self.sealed[after - 1];
        segment.slice((position - start) as usize..)
    }

    /// Lets go of what lies before `position`, or of everything.
    pub(super) fn release(&mut self, position: Option<u64>) {
        let position = position.unwrap_or_else(|| {
            self.seal();
            u64::MAX
        });
        while self
            .sealed
            .front()
            .is_some_and(|(start, bytes)| start + bytes.len() as u64 <= position)
        {
            self.sealed.pop_front();
        }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            let segment = self.tail.split().freeze();
            let position = self.tail_position;
            self.tail_position += segment.len() as u64;
            self.sealed.push_back((position, segment));
        }
    }

    #[cold]
    fn next_chunk(&mut self, needed: usize) {
        self.seal();
        let used = std::mem::take(&mut self.tail);
        if self.tail_is_pooled {
            self.pool.retire(used);
        }
        self.tail_is_pooled = needed <= CHUNK_SIZE;
        self.tail = match self.tail_is_pooled {
            true => self.pool.take(),
            false => BytesMut::with_capacity(needed),
        };
    }
}

/// The frames of one stored message, as kinds and payloads.
pub(super) fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (FrameKind, &[u8])> {
    std::iter::from_fn(move || {
        let head = FrameHead::decode(bytes, u32::MAX).ok()??;
        let payload = head.payload(bytes).ok()??;
        bytes = &bytes[head.frame_len()..];
        Some((head.kind, payload))
    })
}

/// Appends a stored message as frames for another channel, or nothing if its header no longer fits.
pub(super) fn reframe(message: &[u8], to: Framing, out: &mut BytesMut) -> Result<(), EncodeError> {
    let start = out.len();
    for (kind, payload) in frames(message) {
        if kind == FrameKind::Body {
            encode_body(payload, to.channel, to.max, out);
        } else if payload.len() <= to.max.payload() {
            let head = FrameHead { kind, channel: to.channel, size: payload.len() as u32 };
            for part in [&head.to_bytes()[..], payload, &[amqp_codec::FRAME_END]] {
                out.extend_from_slice(part);
            }
        } else {
            out.truncate(start);
            return Err(EncodeError::FrameTooLarge {
                size: payload.len(),
                limit: to.max.payload(),
            });
        }
    }
    Ok(())
}
