//! What a drill and its service say to each other, and what a message holds.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Time on the machine's monotonic clock, which all processes share.
pub type Time = Duration;

pub fn now() -> Time {
    clock_gettime(ClockId::Monotonic).try_into().expect("the monotonic clock is not negative")
}

pub fn time_of(instant: Instant) -> Time {
    now() - instant.elapsed()
}

/// Which start of a service made a message, and its number there.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Id {
    pub life: u32,
    pub number: u32,
}

/// What the handler does with a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Succeeds,
    /// 4% fail on their first attempt, and come back through a delay queue.
    FailsOnce,
    /// 1% belong in the DLQ.
    FailsForGood,
}

impl Id {
    pub fn fate(self) -> Fate {
        // 37 shares no factor with 100, so this spreads exactly five failures over each hundred.
        match self.number % 100 * 37 % 100 {
            95..=98 => Fate::FailsOnce,
            99 => Fate::FailsForGood,
            _ => Fate::Succeeds,
        }
    }
}

/// A message's identity and age. A body begins and ends with it, so that damage shows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamp {
    pub id: Id,
    /// When the publish was called.
    pub offered: Time,
}

impl Stamp {
    const SIZE: usize = 16;

    /// Marks a body that kills the process that handles it.
    pub const POISON: u8 = b'!';
    pub const FILLER: u8 = b'.';

    pub fn write(self, body: &mut [u8]) {
        let (bytes, end) = (self.encode(), body.len() - Self::SIZE);
        body[..Self::SIZE].copy_from_slice(&bytes);
        body[end..].copy_from_slice(&bytes);
    }

    pub fn read(body: &[u8]) -> Option<Self> {
        let first = body.first_chunk()?;
        (body.len() > 2 * Self::SIZE && Some(first) == body.last_chunk())
            .then(|| Self::decode(*first))
    }

    pub fn is_poison(body: &[u8]) -> bool {
        body.get(Self::SIZE) == Some(&Self::POISON)
    }

    fn encode(self) -> [u8; Self::SIZE] {
        let Id { life, number } = self.id;
        let micros = u128::from(self.offered.as_micros() as u64);
        (u128::from(life) << 96 | u128::from(number) << 64 | micros).to_be_bytes()
    }

    fn decode(bytes: [u8; Self::SIZE]) -> Self {
        let bits = u128::from_be_bytes(bytes);
        let id = Id { life: (bits >> 96) as u32, number: (bits >> 64) as u32 };
        Self { id, offered: Duration::from_micros(bits as u64) }
    }
}

/// The body of the witness's messages, which handlers pass over.
pub const WITNESS_BODY: &str = "witness";

/// One fact that a service reports.
#[derive(Debug, Clone, Copy)]
pub struct Record {
    pub kind: Kind,
    pub stamp: Stamp,
    pub at: Time,
    /// For the outcome of a publish, how long the call was allowed to take, in seconds.
    pub allowed: u8,
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Kind {
            $($(#[$doc])* $kind,)*
        }

        /// Each at its own number.
        const KINDS: &[Kind] = &[$(Kind::$kind),*];
    };
}

kinds! {
    Confirmed,
    NotSent,
    Unknown,
    /// Nacked or unroutable.
    Refused,
    Handled,
    Failed,
    /// The handler is about to kill its process.
    Crashing,
    /// A body was not one that a drill made.
    Damaged,
    /// The service consumes, publishes and listens for signals.
    Ready,
    /// The service lost its consuming or its publishing connection.
    Disconnected,
    /// Every publish has ended. The stamp's number says how many there were.
    Finished,
    /// The stamp's number is the live heap, in KiB.
    Heap,
    /// The worker reached its cap on parked messages.
    Stalled,
}

impl Record {
    pub const SIZE: usize = 32;

    pub fn new(kind: Kind, stamp: Stamp) -> Self {
        Self { kind, stamp, at: now(), allowed: 0 }
    }

    pub fn encode(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..16].copy_from_slice(&self.stamp.encode());
        bytes[16..24].copy_from_slice(&(self.at.as_micros() as u64).to_be_bytes());
        (bytes[24], bytes[25]) = (self.kind as u8, self.allowed);
        bytes
    }

    pub fn decode(bytes: &[u8; Self::SIZE]) -> Self {
        Self {
            stamp: Stamp::decode(std::array::from_fn(|index| bytes[index])),
            at: Duration::from_micros(u64::from_be_bytes(std::array::from_fn(|i| bytes[16 + i]))),
            kind: KINDS[usize::from(bytes[24])],
            allowed: bytes[25],
        }
    }
}

/// What a drill tells its service, a line each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// Publish this many a second from now on.
    Pace(u32),
    /// Publish this many more, as fast as the kit takes them.
    Burst(u32),
    /// Let each handler take this many milliseconds.
    Slow(u32),
    /// A burst of this many, of which the middle one kills its handler's process.
    Poison(u32),
    /// Publish no more, and report [`Kind::Finished`].
    Finish,
}

impl Order {
    pub fn to_line(self) -> String {
        match self {
            Self::Pace(rate) => format!("pace {rate}\n"),
            Self::Burst(count) => format!("burst {count}\n"),
            Self::Slow(millis) => format!("slow {millis}\n"),
            Self::Poison(count) => format!("poison {count}\n"),
            Self::Finish => "finish 0\n".into(),
        }
    }

    pub fn from_line(line: &str) -> Option<Self> {
        let (word, number) = line.split_once(' ')?;
        let number = number.parse().ok()?;
        match word {
            "pace" => Some(Self::Pace(number)),
            "burst" => Some(Self::Burst(number)),
            "slow" => Some(Self::Slow(number)),
            "poison" => Some(Self::Poison(number)),
            "finish" => Some(Self::Finish),
            _ => None,
        }
    }
}
