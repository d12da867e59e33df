//! How long to wait before trying again.

use std::time::Duration;

use crate::millis;

/// No wait at first, then full jitter under a ceiling that doubles up to a cap.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = millis(25);

    /// Leaves a second to log in and restore consumers within 2.5 s of the broker's return.
    const CAP: Duration = millis(1500);

    /// What lasted this long has recovered; what fails sooner is flapping.
    const STABLE: Duration = millis(1000);

    pub(crate) fn next_delay(&mut self) -> Duration {
        let earlier = self.failures;
        self.failures = self.failures.saturating_add(1);
        match earlier.checked_sub(1) {
            None => Duration::ZERO,
            Some(doublings) => {
                (Self::FIRST * (1 << doublings.min(16))).min(Self::CAP).mul_f64(fastrand::f64())
            }
        }
    }

    pub(crate) async fn wait(&mut self) {
        match self.next_delay() {
            Duration::ZERO => {}
            delay => tokio::time::sleep(delay).await,
        }
    }

    /// Starts over if what was won by the last try has `lasted` long enough.
    pub(crate) fn held_for(&mut self, lasted: Duration) {
        if lasted >= Self::STABLE {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_try_is_immediate_and_later_ones_spread_under_the_cap() {
        fastrand::seed(7);
        let mut backoff = Backoff::default();
        assert_eq!(backoff.next_delay(), Duration::ZERO);
        assert!(backoff.next_delay() <= Backoff::FIRST);

        let late: Vec<_> = (0..1000).map(|_| backoff.next_delay()).skip(10).collect();
        assert!(late.iter().all(|delay| *delay <= Backoff::CAP));
        assert!(late.iter().any(|delay| *delay < Backoff::CAP / 10));
        assert!(late.iter().any(|delay| *delay > Backoff::CAP * 9 / 10));
    }

    #[test]
    fn only_a_lasting_success_starts_it_over() {
        fastrand::seed(7);
        let mut backoff = Backoff { failures: 20 };
        backoff.held_for(millis(10));
        assert_ne!(backoff.next_delay(), Duration::ZERO);
        backoff.held_for(millis(5000));
        assert_eq!(backoff.next_delay(), Duration::ZERO);
    }
}
