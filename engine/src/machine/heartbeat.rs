//! When to send a heartbeat, and when to give up on the broker.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub(super) struct Pulse {
    interval: Duration,
    pub(super) last_read: Instant,
    pub(super) last_write: Instant,
    /// Whether a heartbeat waits for its turn on the socket.
    pub(super) beat_due: bool,
}

impl Pulse {
    pub(super) fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, last_read: now, last_write: now, beat_due: false }
    }

    /// Half an interval of our own silence earns a beat.
    pub(super) fn beat_at(&self) -> Instant {
        self.last_write + self.interval / 2
    }

    /// The broker's gaps approach one interval, so two mean that it is gone.
    pub(super) fn give_up_at(&self) -> Instant {
        self.last_read + self.interval * 2
    }

    pub(super) fn next_deadline(&self) -> Instant {
        match self.beat_due {
            true => self.give_up_at(),
            false => self.give_up_at().min(self.beat_at()),
        }
    }
}
