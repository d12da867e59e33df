//! The memory that received messages live in.

use std::collections::VecDeque;
use std::ops::Deref;

use amqp_codec::{FrameHead, FrameMax};
use bytes::{Buf, Bytes, BytesMut};

use crate::buffers::BufferPool;

const BUFFER_SIZE: usize = 256 << 10;

/// A read is offered at least this much room.
const MIN_READ: usize = 32 << 10;

/// Messages are slices of read buffers. Once this many buffers are held by them, further
/// messages are copied out, so that holding a few small messages cannot pin more than 8 MiB.
const BUFFERS_LENT: usize = 32;

/// The bytes of large bodies that are kept track of, to be used again.
const BODY_BYTES_KEPT: usize = 20 << 20;

/// The bytes that are received and not yet taken.
#[derive(Debug)]
pub(super) struct ReadBuffer {
    bytes: BytesMut,
    origin: Origin,
    pool: BufferPool,
}

/// Where the buffer came from, which decides whether messages may keep slices of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Origin {
    Pool,
    /// Sized for one frame that is larger than the pool's buffers.
    OneFrame,
    /// Taken when the pool had lent out all that it may: nothing keeps a slice of this one.
    Private,
}

impl ReadBuffer {
    pub(super) fn new() -> Self {
        let mut pool = BufferPool::new(BUFFER_SIZE, BUFFERS_LENT);
        Self { bytes: pool.take(), origin: Origin::Pool, pool }
    }

    /// The buffer, with room to grow to `awaited` bytes or, if it has those, for a good read.
    pub(super) fn with_room_for(&mut self, awaited: usize) -> &mut BytesMut {
        let held = self.bytes.len();
        // Starting over in the same buffer keeps reads in the cache.
        if self.origin == Origin::Pool && held < MIN_READ {
            let _ = self.bytes.try_reclaim(BUFFER_SIZE - held);
        }
        let wanted = if awaited > held { awaited - held } else { MIN_READ };
        if self.bytes.capacity() - held < wanted {
            self.replace(held + wanted);
        }
        &mut self.bytes
    }

    #[inline]
    pub(super) fn skip(&mut self, len: usize) {
        self.bytes.advance(len);
    }

    /// Takes `len` bytes of whole frames, and gives what lies between the first one's head and the
    /// last one's end.
    #[inline]
    pub(super) fn take_framed(&mut self, len: usize) -> Bytes {
        let mut frames = match self.origin {
            Origin::Pool | Origin::OneFrame => self.bytes.split_to(len).freeze(),
            Origin::Private => {
                let copy = Bytes::copy_from_slice(&self.bytes[..len]);
                self.skip(len);
                copy
            }
        };
        frames.advance(FrameHead::LEN);
        frames.truncate(len - FrameMax::OVERHEAD);
        frames
    }

    #[cold]
    fn replace(&mut self, needed: usize) {
        // The used buffer is counted first, so that none is ever lent past the limit.
        let unread = self.bytes.split();
        if self.origin == Origin::Pool {
            self.pool.retire(std::mem::take(&mut self.bytes));
        }
        (self.bytes, self.origin) = if needed > BUFFER_SIZE {
            (BytesMut::with_capacity(needed), Origin::OneFrame)
        } else if let Some(free) = self.pool.reclaim() {
            (free, Origin::Pool)
        } else if !self.pool.is_full() {
            (self.pool.take(), Origin::Pool)
        } else {
            (self.pool.take(), Origin::Private)
        };
        self.bytes.extend_from_slice(&unread);
    }
}

impl Deref for ReadBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Buffers for bodies of several frames. Fresh memory of that size comes from the kernel a page
/// fault at a time, which costs more than receiving the body.
#[derive(Debug, Default)]
pub(super) struct BodyPool {
    /// Empty handles to bodies that were handed out, with their capacities, oldest first.
    lent: VecDeque<(BytesMut, usize)>,
    bytes: usize,
}

impl BodyPool {
    pub(super) fn take(&mut self, size: usize) -> BytesMut {
        // The latest is the warmest; one far too large would be pinned by a smaller body.
        let fits = |(handle, capacity): &mut (BytesMut, usize)| {
            (size..=2 * size).contains(capacity) && handle.try_reclaim(*capacity)
        };
        match self.lent.iter_mut().rposition(fits).and_then(|free| self.lent.remove(free)) {
            Some((buffer, capacity)) => {
                self.bytes -= capacity;
                buffer
            }
            None => BytesMut::with_capacity(size),
        }
    }

    /// Hands out the body in `buffer`.
    pub(super) fn finish(&mut self, mut buffer: BytesMut) -> Bytes {
        /// Keeps the search short when a broker cuts small bodies into pieces.
        const MAX_LENT: usize = 128;
        let (capacity, body) = (buffer.capacity(), buffer.split().freeze());
        self.lent.push_back((buffer, capacity));
        self.bytes += capacity;
        while self.bytes > BODY_BYTES_KEPT || self.lent.len() > MAX_LENT {
            self.bytes -= self.lent.pop_front().map_or(0, |(_, capacity)| capacity);
        }
        body
    }
}
