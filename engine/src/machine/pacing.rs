//! Keeping large bodies from queueing up in front of small messages.
//!
//! Taking turns on the socket is not enough: megabytes can wait in the broker's receive buffer,
//! and a small message waits behind them. The confirm of a small message shows that the broker has
//! read all that went before it. So while one channel sends small messages, the others keep only a
//! window of large bodies ahead of that point. A pause lasts one timer tick at most, which leaves
//! large bodies some 250 MB/s however slow the confirms are.

use std::time::{Duration, Instant};

use super::ChannelKey;

const WINDOW: u64 = 512 << 10;

const LONGEST_PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Pacing {
    /// Bytes of large bodies written, and how many of them are taken to be read.
    written: u64,
    read: u64,
    /// The channel that last sent or had confirmed a small message, and when.
    last_small: Option<(ChannelKey, Instant)>,
    marker: Option<Marker>,
    paused: Vec<ChannelKey>,
    resume_at: Option<Instant>,
}

/// A small message whose confirm will move the window on.
#[derive(Debug, Clone, Copy)]
pub(super) struct Marker {
    pub(super) channel: ChannelKey,
    /// It is settled once all ids below this one are.
    pub(super) cursor: u64,
    written: u64,
}

impl Pacing {
    pub(super) fn small_sent(&mut self, channel: ChannelKey, cursor: u64, now: Instant) {
        self.last_small = Some((channel, now));
        self.marker.get_or_insert(Marker { channel, cursor, written: self.written });
    }

    /// Whether `channel` may write `bytes` of a large body now. If not, it is resumed later.
    pub(super) fn admit(&mut self, channel: ChannelKey, bytes: usize, now: Instant) -> bool {
        let is_contested = self.last_small.is_some_and(|(other, at)| {
            other != channel && (self.marker.is_some() || now < at + LONGEST_PAUSE)
        });
        if !is_contested {
            self.read = self.written;
        } else if self.written - self.read >= WINDOW {
            if !self.paused.contains(&channel) {
                self.paused.push(channel);
            }
            self.resume_at.get_or_insert(now + LONGEST_PAUSE);
            return false;
        }
        self.written += bytes as u64;
        true
    }

    #[inline]
    pub(super) fn marker(&self) -> Option<Marker> {
        self.marker
    }

    /// Gives the channels to resume.
    pub(super) fn marker_settled(&mut self, now: Instant) -> impl Iterator<Item = ChannelKey> {
        if let Some(marker) = self.marker.take() {
            self.last_small = Some((marker.channel, now));
            self.read = self.read.max(marker.written);
        }
        self.resume_at = None;
        self.paused.drain(..)
    }

    pub(super) fn resume_at(&self) -> Option<Instant> {
        self.resume_at
    }

    /// Opens another window, and gives the channels to resume.
    pub(super) fn pause_over(&mut self) -> impl Iterator<Item = ChannelKey> {
        (self.read, self.resume_at) = (self.written, None);
        self.paused.drain(..)
    }
}
