//! A message's timestamp, without a second look at a clock.

use std::cell::Cell;
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;

use crate::secs;

thread_local!(static SECOND: Cell<Option<Second>> = const { Cell::new(None) });

/// One second of the wall clock, and when the monotonic one will see it end.
#[derive(Clone, Copy)]
struct Second {
    since_1970: u64,
    ends: Instant,
}

/// Seconds since 1970 at `now`. The wall clock is read once a second, which saves a small publish
/// a tenth of its time.
#[inline]
pub(super) fn unix_time_at(now: Instant) -> u64 {
    let current = SECOND.get().filter(|second| now < second.ends).unwrap_or_else(|| {
        let second = Second::at(now, UNIX_EPOCH.elapsed().unwrap_or_default());
        SECOND.set(Some(second));
        second
    });
    current.since_1970
}

impl Second {
    fn at(now: Instant, wall: Duration) -> Self {
        Self { since_1970: wall.as_secs(), ends: now + (secs(wall.as_secs() + 1) - wall) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{millis, unix_time};

    #[test]
    fn a_second_lasts_until_the_wall_clock_moves_on() {
        let now = Instant::now();
        SECOND.set(Some(Second::at(now, millis(7900))));
        assert_eq!(unix_time_at(now + millis(99)), 7);
        let before = unix_time();
        assert!((before..=before + 60).contains(&unix_time_at(now + millis(100))));
    }
}
