//! Whether to read from the socket while a consumer that no prefetch holds back is far behind.
//!
//! Not reading is the only way to slow such a consumer's messages down, but replies and confirms
//! come by the same socket, and the consumer itself may be waiting for one. So the connection
//! pauses only while the broker owes it nothing. Otherwise it reads on, and cancels a consumer
//! whose backlog keeps growing.

use std::time::Instant;

use super::Machine;

/// How far behind a channel's users are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Backlog {
    None,
    /// Worth a pause.
    Long,
    /// Worth the consumer's end.
    Overrun,
    /// Nothing more is read, whoever waits.
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Intake {
    Free,
    Paused,
    /// In spite of a backlog.
    ForWaiters,
}

impl Machine {
    /// Whether to read from the socket. It is false only while a consumer that no prefetch holds
    /// back is far behind. Call it after [`poll_transmit`](Self::poll_transmit).
    pub fn poll_read_interest(&mut self, now: Instant) -> bool {
        self.excuse_silence(now);
        let mut worst = Backlog::None;
        self.backlogged.retain(|&key| {
            let backlog = self.channels.get(key).map_or(Backlog::None, |channel| channel.backlog());
            worst = worst.max(backlog);
            backlog > Backlog::None
        });
        self.intake = match worst {
            Backlog::None => Intake::Free,
            Backlog::Long | Backlog::Overrun if self.awaits_broker() => Intake::ForWaiters,
            _ => Intake::Paused,
        };
        self.intake != Intake::Paused
    }

    /// Silence while we do not read is not the broker's.
    pub(super) fn excuse_silence(&mut self, now: Instant) {
        if let Some(pulse) = self.pulse.as_mut().filter(|_| self.intake == Intake::Paused) {
            pulse.last_read = now;
        }
    }

    fn awaits_broker(&self) -> bool {
        !self.secret_updates.is_empty()
            || self.channels.iter().any(|channel| channel.awaits_broker())
    }
}
