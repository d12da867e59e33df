//! Choosing the messages to time.
//!
//! Timing one costs more than sending it. So each has the same chance, and that chance falls as
//! the rate rises. Taking one every so often instead would favour the first of each burst.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Up to this many messages in a period are all timed; beyond, between half of it and all of it.
const TARGET: u32 = 1024;

#[derive(Debug, Default)]
pub(super) struct Sampler {
    /// One message in this many is picked: a power of two, or zero for none.
    stride: AtomicU32,
    picked: AtomicU32,
}

impl Sampler {
    #[inline]
    pub(super) fn picks(&self) -> bool {
        let stride = self.stride.load(Relaxed);
        let is_picked = stride != 0 && fastrand::u32(..) & (stride - 1) == 0;
        if is_picked {
            self.count(stride);
        }
        is_picked
    }

    /// Starts at every message, unless it runs already.
    pub(super) fn start(&self) {
        let _running = self.stride.compare_exchange(0, 1, Relaxed, Relaxed);
    }

    /// Begins a period that is expected to see this many messages.
    pub(super) fn expect(&self, messages: u64) {
        let stride = messages.div_ceil(TARGET.into()).min(1 << 30).next_power_of_two();
        self.stride.store(stride as u32, Relaxed);
        self.picked.store(0, Relaxed);
    }

    /// A burst must not have to wait for the next period to be thinned out.
    #[cold]
    fn count(&self, stride: u32) {
        let picked = self.picked.fetch_add(1, Relaxed);
        if picked >= 2 * TARGET && picked.is_multiple_of(TARGET / 4) {
            self.stride.store(stride.min(1 << 30) * 2, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_a_trickle_is_picked_and_little_of_a_flood() {
        fastrand::seed(3);
        let sampler = Sampler::default();
        let picked_of = |messages| (0..messages).filter(|_| sampler.picks()).count();
        assert_eq!(picked_of(1000), 0);

        sampler.start();
        assert_eq!(picked_of(1000), 1000);
        assert!(picked_of(1_000_000) < 5000, "a flood that was not expected");
        sampler.expect(1_000_000);
        assert!((512..1200).contains(&picked_of(1_000_000)));
        sampler.expect(0);
        assert_eq!(picked_of(1000), 1000);
    }
}
