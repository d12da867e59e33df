//! The right to settle a message, whether it came alone or in a pack.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use amqp_engine::{Acker, Settlement};

/// Dropping a ticket has the broker deliver its message, or its whole pack, again.
#[derive(Debug)]
pub(super) enum Ticket {
    Whole(Acker),
    Item(Arc<PackTicket>),
}

impl Ticket {
    /// If the channel is gone, the broker redelivers: a stale ack reaches nobody.
    #[inline]
    pub(super) fn settle(self, settlement: Settlement) {
        match (self, settlement) {
            (Self::Whole(acker), _) => _ = acker.settle(settlement),
            (Self::Item(_), Settlement::Requeue | Settlement::Release) => {}
            (Self::Item(pack), Settlement::Ack | Settlement::Discard) => {
                if settlement == Settlement::Discard {
                    pack.discard.store(true, Ordering::Relaxed);
                }
                pack.unsafe_items.fetch_sub(1, Ordering::Relaxed);
            }
        }
    }

    /// Whether the delivery is still ours.
    pub(super) fn is_live(&self) -> bool {
        match self {
            Self::Whole(acker) => acker.is_live(),
            Self::Item(pack) => pack.acker.as_ref().is_some_and(Acker::is_live),
        }
    }

    /// Waits until the delivery is no longer ours.
    pub(super) async fn lost(&self) {
        let acker = match self {
            Self::Whole(acker) => Some(acker),
            Self::Item(pack) => pack.acker.as_ref(),
        };
        if let Some(acker) = acker {
            acker.lost().await;
        }
    }

    /// For an item, the size of the pack that it keeps in memory, and a count that it shares with
    /// the other items of that pack.
    pub(super) fn pack(&self) -> Option<(usize, Arc<AtomicUsize>)> {
        match self {
            Self::Whole(_) => None,
            Self::Item(pack) => Some((pack.size, pack.copies.get_or_init(Arc::default).clone())),
        }
    }
}

/// Settles a pack when the last of its items lets go: an ack only if every one is safe.
#[derive(Debug)]
pub(super) struct PackTicket {
    acker: Option<Acker>,
    size: usize,
    /// How many of its items are being copied.
    copies: OnceLock<Arc<AtomicUsize>>,
    unsafe_items: AtomicUsize,
    /// Set by an item that can reach the DLQ only with its pack.
    discard: AtomicBool,
}

impl PackTicket {
    pub(super) fn new(acker: Acker, items: usize, size: usize) -> Arc<Self> {
        Arc::new(Self {
            acker: Some(acker),
            size,
            copies: OnceLock::new(),
            unsafe_items: items.into(),
            discard: false.into(),
        })
    }

    /// The ticket for the pack as one message, unless an item holds a share of it.
    pub(super) fn into_whole(self: Arc<Self>) -> Option<Ticket> {
        Arc::into_inner(self)?.acker.take().map(Ticket::Whole)
    }
}

impl Drop for PackTicket {
    fn drop(&mut self) {
        let settlement = match (*self.unsafe_items.get_mut(), *self.discard.get_mut()) {
            (0, false) => Settlement::Ack,
            (0, true) => Settlement::Discard,
            _ => Settlement::Requeue,
        };
        let _ = self.acker.take().map(|acker| acker.settle(settlement));
    }
}
