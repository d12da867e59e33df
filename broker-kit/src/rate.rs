//! Spacing events out to a rate.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::{after, lock, millis};

/// Hands out evenly spaced turns.
#[derive(Debug)]
pub(crate) struct Rate {
    spacing: Duration,
    next_turn: Mutex<Option<Instant>>,
}

impl Rate {
    /// Turns missed this recently can still be used, since timers wake late and in whole ticks.
    const CATCH_UP: Duration = millis(10);

    /// `count` must not be zero.
    pub(crate) fn per_second(count: u32) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// `count` must not be zero.
    pub(crate) fn new(count: u32, period: Duration) -> Self {
        Self { spacing: period / count, next_turn: Mutex::new(None) }
    }

    /// Books the next turn, unless it would come after `latest`.
    pub(crate) fn book(&self, now: Instant, latest: Instant) -> Option<Instant> {
        let mut next_turn = lock(&self.next_turn);
        let earliest = now.checked_sub(Self::CATCH_UP).unwrap_or(now);
        let turn = next_turn.unwrap_or(earliest).max(earliest);
        (turn <= latest).then(|| {
            *next_turn = Some(after(turn, self.spacing));
            turn
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secs;

    #[test]
    fn a_second_holds_the_rate_and_idleness_saves_up_no_burst() {
        let rate = Rate::per_second(1000);
        let turns_within_a_second =
            |now| std::iter::from_fn(|| rate.book(now, now + secs(1))).count();
        let start = Instant::now() + secs(1);
        assert_eq!(turns_within_a_second(start), 1011);
        assert_eq!(turns_within_a_second(start + secs(60)), 1011);
    }
}
