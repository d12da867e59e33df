//! Buffers that are handed out in slices, and used again once every slice is dropped.

use std::collections::VecDeque;

use bytes::BytesMut;

/// Keeps hold of up to `limit` used buffers of `size` bytes.
#[derive(Debug)]
pub(crate) struct BufferPool {
    size: usize,
    limit: usize,
    /// Empty handles to buffers that may still be in use, oldest first.
    retired: VecDeque<BytesMut>,
}

impl BufferPool {
    pub(crate) fn new(size: usize, limit: usize) -> Self {
        Self { size, limit, retired: VecDeque::new() }
    }

    /// A buffer that nobody uses any more, if there is one.
    pub(crate) fn reclaim(&mut self) -> Option<BytesMut> {
        let free = self.retired.iter_mut().position(|buffer| buffer.try_reclaim(self.size))?;
        self.retired.remove(free)
    }

    /// An empty buffer of the pool's size.
    pub(crate) fn take(&mut self) -> BytesMut {
        self.reclaim().unwrap_or_else(|| BytesMut::with_capacity(self.size))
    }

    /// Takes back a buffer of the pool's size. A full pool lets it go with its last slice.
    pub(crate) fn retire(&mut self, mut buffer: BytesMut) {
        if !self.is_full() {
            buffer.clear();
            self.retired.push_back(buffer);
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.retired.len() >= self.limit
    }
}
