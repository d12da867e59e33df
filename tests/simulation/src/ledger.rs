//! What the application asked for and what the broker saw, kept apart from the code under test.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::LazyLock;
use std::time::Instant;

use amqp_codec::method::MethodId;
use amqp_engine::Settlement;
use bytes::Bytes;

use crate::Tally;

/// Panics unless the condition holds, or the broker has lied so that the ledger is void.
macro_rules! check {
    ($ledger:expr, $holds:expr, $($breach:tt)+) => {
        assert!($holds || $ledger.lied, $($breach)+)
    };
}
pub(crate) use check;

/// The name of the exchange and the queue that do not exist.
pub const MISSING: &str = "missing";

#[derive(Default)]
pub struct Ledger {
    pub lied: bool,
    pub publishes: Vec<Published>,
    /// One for each life of a channel.
    pub lives: Vec<Life>,
    /// The life that last took each channel number.
    pub numbers: BTreeMap<u16, usize>,
    /// For each call that carries its index in a name: its place among the publishes.
    pub calls: Vec<Place>,
    /// The lives that have published, in the order in which they began to.
    pub publishers: Vec<usize>,
    pub tally: Tally,
}

/// A place in the order in which one log took its messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub log: usize,
    pub index: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Queue,
    /// No queue is bound, and the message is mandatory.
    Returned,
    /// No queue is bound, and the message is not mandatory.
    Dropped,
    /// The exchange is missing, which costs the channel.
    Missing,
}

#[derive(Debug)]
pub struct Published {
    pub route: Route,
    pub size: usize,
    pub deadline: Option<Instant>,
    /// Set once a log has taken it.
    pub place: Option<Place>,
    pub arrived: bool,
    pub acked: bool,
    pub nacked: bool,
    pub reported_not_sent: bool,
}

#[derive(Default)]
pub struct Life {
    pub open_at_broker: bool,
    /// The method that the broker blamed, if it closed the channel.
    pub closed_by_broker: Option<MethodId>,
    /// Whether the close came while a quorum queue could still forget acks.
    pub lost_acks: bool,
    /// The publishes that arrived, in order.
    pub arrivals: Vec<Place>,
    /// Publishes without confirms that were reported as written.
    pub written: Vec<usize>,
    /// Deliveries, by tag less one.
    pub deliveries: Vec<Delivered>,
    /// The consumers that the broker serves, and those that it cancelled.
    pub consumers: BTreeSet<Bytes>,
    pub cancelled: BTreeSet<Bytes>,
    /// For each commit or rollback on its way: its place, and the tags settled before it.
    pub transaction_ends: VecDeque<(Place, Vec<u64>)>,
}

#[derive(Debug)]
pub struct Delivered {
    /// Empty for a `get`.
    pub consumer: Bytes,
    pub no_ack: bool,
    pub size: usize,
    pub seen: bool,
    /// What the application said, and what reached the broker.
    pub intended: Option<Settlement>,
    pub settled: Option<Settlement>,
}

impl Life {
    pub fn delivery(&mut self, tag: u64) -> Option<&mut Delivered> {
        self.deliveries.get_mut(usize::try_from(tag).ok()?.checked_sub(1)?)
    }

    /// A settlement that the application made and the broker has not had.
    pub fn missing_settlement(&self) -> Option<&Delivered> {
        self.deliveries.iter().find(|sent| sent.intended.is_some() && sent.settled.is_none())
    }
}

impl Ledger {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// No channel passed over a message that a later channel then sent.
    pub fn check_resend_order(&self) {
        for (position, &life) in self.publishers.iter().enumerate() {
            let earlier = &self.lives[life].arrivals;
            let Some(last) = earlier.last() else { continue };
            let later = self.publishers[position + 1..].iter();
            for place in later.flat_map(|&life| &self.lives[life].arrivals) {
                let overtaken = place.log == last.log && place < last && !earlier.contains(place);
                check!(self, !overtaken, "{last:?} overtook {place:?}");
            }
        }
    }
}

/// The body of every message of this size. Many are alike, as a return's worst case.
pub fn body(size: usize) -> Bytes {
    static PATTERN: LazyLock<Bytes> =
        LazyLock::new(|| (0..300_000_u32).map(|n| (n % 251) as u8).collect());
    PATTERN.slice(size % 251..).slice(..size)
}

/// Sizes around every limit at which the engine changes its ways.
pub fn body_size(dice: &mut crate::Dice) -> usize {
    match dice.one_in(12) {
        true => dice.pick(&[8184, 8185, 16_384, 16_385, 40_000, 131_064, 131_065, 280_000]),
        false => dice.pick(&[0, 1, 5, 200]),
    }
}
