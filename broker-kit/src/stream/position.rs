//! Places in a stream.

use std::time::{SystemTime, UNIX_EPOCH};

use amqp_engine::Value;

/// Where a record stands. Later records compare greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// The broker's number for the message, from 0.
    pub offset: u64,
    /// The record's number inside that message, from 0. It is 0 unless the message is a pack.
    pub item: u32,
}

/// Where a reader begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message that the stream still holds.
    First,
    /// At the last chunk that was written: the latest message, and any that arrived with it.
    Last,
    /// At the first message that is written from now on.
    Next,
    /// At this offset, or at the oldest message if retention has removed it.
    Offset(u64),
    /// At the record that follows this one, even in the middle of a pack.
    After(Position),
    /// At the first chunk written in this second or later, by the broker's clock.
    Time(SystemTime),
}

impl Start {
    /// The first offset that is wanted, if that is known.
    pub(super) fn offset(self) -> Option<u64> {
        match self {
            Self::Offset(offset) | Self::After(Position { offset, .. }) => Some(offset),
            Self::First | Self::Last | Self::Next | Self::Time(_) => None,
        }
    }

    /// The value of `x-stream-offset`.
    pub(super) fn argument(self) -> Value<'static> {
        match self {
            Self::First => "first".into(),
            Self::Last => "last".into(),
            Self::Next => "next".into(),
            Self::Offset(offset) | Self::After(Position { offset, .. }) => {
                i64::try_from(offset).unwrap_or(i64::MAX).into()
            }
            Self::Time(time) => {
                Value::Timestamp(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
            }
        }
    }

    /// The same place for a later subscription. The stream's end moves on, and the broker does
    /// not say where it was, so only the time can stand for it.
    pub(super) fn pinned(self, now: SystemTime) -> Self {
        match self {
            Self::Last | Self::Next => Self::Time(now),
            fixed => fixed,
        }
    }
}
