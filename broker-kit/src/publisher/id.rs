//! Generated message ids: a random prefix and a counter, as 32 hexadecimal digits.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::pack::counter_digits;

#[derive(Debug)]
pub(crate) struct Ids {
    prefix: [u8; 16],
    counter: AtomicU64,
}

impl Ids {
    pub(crate) fn new() -> Self {
        // The standard hasher's keys come from the operating system, so replicas that start at
        // the same instant still differ.
        let random = |salt: u8| RandomState::new().hash_one(salt);
        Self { prefix: counter_digits(random(0)), counter: AtomicU64::new(random(1) >> 1) }
    }

    #[inline]
    pub(crate) fn next(&self) -> [u8; 32] {
        let mut id = [0; 32];
        id[..16].copy_from_slice(&self.prefix);
        id[16..].copy_from_slice(&counter_digits(self.counter.fetch_add(1, Ordering::Relaxed)));
        id
    }
}
