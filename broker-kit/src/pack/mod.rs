//! The pack format: one AMQP message that carries many. `docs/packs.md` describes it for readers
//! in other languages.
//!
//! The body and two headers are Spring AMQP's batch format. A third header holds what differs
//! between items, as a version byte and then *runs*:
//!
//! ```text
//! run = u16 items, u8 flags, [u8 len, id], [u8 len, correlation id], [u32 len, header entries]
//! ```
//!
//! The items of a run share a correlation id and headers. The first has the run's id, and each
//! later one counts up the 16 hexadecimal digits that the id ends in.

mod read;
mod write;

pub use read::{MalformedPack, Unpacker};
pub(crate) use write::{Item, PackWriter};

/// The most items that a publisher may be set to put into one pack.
pub(crate) const MAX_ITEMS: usize = 4096;

const FORMAT_HEADER: &str = "springBatchFormat";
const FORMAT: &str = "lengthHeader4";
const SIZE_HEADER: &str = "amqp_batchSize";
pub(crate) const ITEMS_HEADER: &str = "x-broker-kit-items";
const VERSION: u8 = 1;

const HAS_ID: u8 = 1;
const HAS_CORRELATION_ID: u8 = 2;
const HAS_HEADERS: u8 = 4;

/// `counter` as 16 lower-case hexadecimal digits.
#[inline]
pub(crate) fn counter_digits(counter: u64) -> [u8; 16] {
    // Spreads the nibbles over bytes, and maps them all to digits at once.
    const ONES: u128 = u128::MAX / 0xff;
    let mut nibbles = u128::from(counter);
    nibbles = (nibbles | nibbles << 32) & 0x0000_0000_ffff_ffff_0000_0000_ffff_ffff;
    nibbles = (nibbles | nibbles << 16) & 0x0000_ffff_0000_ffff_0000_ffff_0000_ffff;
    nibbles = (nibbles | nibbles << 8) & 0x00ff_00ff_00ff_00ff_00ff_00ff_00ff_00ff;
    nibbles = (nibbles | nibbles << 4) & (ONES * 0x0f);
    let letters = (nibbles + ONES * 6) >> 4 & ONES;
    (nibbles + ONES * u128::from(b'0') + letters * u128::from(b'a' - b'9' - 1)).to_be_bytes()
}

/// An id that can count up: any prefix, then 16 lower-case hexadecimal digits.
#[derive(Debug, Default)]
struct CountingId {
    id: Vec<u8>,
    /// `None` if the id does not end in such digits.
    counter: Option<u64>,
}

impl CountingId {
    fn set(&mut self, id: &[u8]) {
        self.id.clear();
        self.id.extend_from_slice(id);
        self.counter = id.last_chunk::<16>().and_then(|digits| {
            let counter = u64::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()?;
            (counter_digits(counter) == *digits).then_some(counter)
        });
    }

    /// Moves on to the next id, or says that there is none.
    #[inline]
    fn advance(&mut self) -> bool {
        self.counter = self.counter.and_then(|counter| counter.checked_add(1));
        match (self.counter, self.id.last_chunk_mut()) {
            (Some(counter), Some(digits)) => *digits = counter_digits(counter),
            _ => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn counter_digits_are_hexadecimal() {
        let mut random = fastrand::Rng::with_seed(1);
        for counter in [0, 9, 10, u64::MAX].into_iter().chain((0..1000).map(|_| random.u64(..))) {
            assert_eq!(super::counter_digits(counter), format!("{counter:016x}").as_bytes());
        }
    }
}
