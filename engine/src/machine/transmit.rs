//! Bytes on their way to the socket.

use std::collections::VecDeque;
use std::fmt;
use std::io::IoSlice;

use amqp_codec::{FrameMax, Method};
use bytes::{Buf, Bytes, BytesMut};

/// What [`Machine::poll_transmit`](super::Machine::poll_transmit) wants written: slices of
/// publish logs and bodies, with small frames between them. Read it as a [`Buf`].
#[derive(Default)]
pub struct Transmit {
    chained: VecDeque<Bytes>,
    chained_len: usize,
    /// Follows the last of `chained`.
    tail: BytesMut,
}

impl Transmit {
    /// Where to append small frames.
    pub(crate) fn buffer(&mut self) -> &mut BytesMut {
        &mut self.tail
    }

    /// Appends `bytes` without copying them.
    pub(crate) fn chain(&mut self, bytes: Bytes) {
        if bytes.is_empty() {
            return;
        }
        self.chained_len += self.tail.len() + bytes.len();
        if !self.tail.is_empty() {
            self.chained.push_back(self.tail.split().freeze());
        }
        self.chained.push_back(bytes);
    }

    /// Appends a method whose fields are all of fixed size.
    #[inline]
    pub(crate) fn method<'a>(&mut self, channel: u16, method: impl Into<Method<'a>>) {
        let encoded = method.into().encode(channel, FrameMax::MIN, &mut self.tail);
        debug_assert_eq!(encoded, Ok(()));
    }
}

/// Leaves out the bytes, which may hold a password.
impl fmt::Debug for Transmit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transmit").field("remaining", &self.remaining()).finish_non_exhaustive()
    }
}

impl Buf for Transmit {
    fn remaining(&self) -> usize {
        self.chained_len + self.tail.len()
    }

    fn chunk(&self) -> &[u8] {
        self.chained.front().map_or(&self.tail, |bytes| bytes)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.chained.iter().map(|bytes| &bytes[..]).chain([&self.tail[..]]);
        let chunks = chunks.filter(|chunk| !chunk.is_empty());
        slices.iter_mut().zip(chunks).map(|(slice, chunk)| *slice = IoSlice::new(chunk)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(front) = self.chained.front_mut() {
            let taken = count.min(front.len());
            self.chained_len -= taken;
            count -= taken;
            if taken < front.len() {
                return front.advance(taken);
            }
            self.chained.pop_front();
        }
        self.tail.advance(count);
    }
}
