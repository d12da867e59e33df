//! The buffers that packs are written into. Fresh ones would come from the kernel a page fault at a
//! time, which took a tenth of a packing publisher's time.

use std::collections::VecDeque;

use amqp_engine::Body;
use bytes::BytesMut;

const FIRST_SIZE: usize = 4096;

/// Enough for the default window of small items to cycle without allocating.
const BYTES_KEPT: usize = 3 << 20;

#[derive(Default)]
pub(crate) struct Buffers {
    /// Empty handles with their capacities: the free ones, then those that the log may still hold.
    used: VecDeque<(BytesMut, usize)>,
    bytes: usize,
}

impl Buffers {
    pub(super) fn take(&mut self) -> BytesMut {
        let is_free = self.used.front_mut().is_some_and(|(it, size)| it.try_reclaim(*size));
        match is_free.then(|| self.used.pop_front()).flatten() {
            Some((buffer, size)) => {
                self.bytes -= size;
                buffer
            }
            None => BytesMut::with_capacity(FIRST_SIZE),
        }
    }

    /// Lends `send` what follows `start` in `buffer`. The log may share a buffer that is nearly
    /// full. Any other it has to copy, or it would hold far more than its byte budget.
    pub(super) fn lend<T>(
        &mut self,
        mut buffer: BytesMut,
        start: usize,
        send: impl FnOnce(Body<'_>) -> T,
    ) -> T {
        let size = buffer.capacity();
        let is_shared = buffer.len() >= size - size / 16;
        let sent = match is_shared {
            true => send(Body::Shared(buffer.split().freeze().slice(start..))),
            false => send(Body::Borrowed(&buffer[start..])),
        };
        if self.bytes + size <= BYTES_KEPT {
            self.bytes += size;
            buffer.clear();
            self.used.insert(if is_shared { self.used.len() } else { 0 }, (buffer, size));
        }
        sent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(buffers: &mut Buffers, filler: u8) -> bytes::Bytes {
        let mut buffer = buffers.take();
        buffer.resize(FIRST_SIZE, filler);
        buffers.lend(buffer, 0, |body| body.to_bytes())
    }

    #[test]
    fn a_buffer_is_used_again_only_once_the_log_has_let_go() {
        let mut buffers = Buffers::default();
        let (first, second) = (send(&mut buffers, 1), send(&mut buffers, 2));
        assert!(first.iter().all(|byte| *byte == 1));
        drop((first, second));
        let held: Vec<_> = (0..2).map(|_| send(&mut buffers, 3)).collect();
        assert_eq!(buffers.used.len(), held.len());
    }
}
