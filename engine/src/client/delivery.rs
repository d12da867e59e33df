//! A received message, and the right to settle it once.

use std::ops::Deref;

use crate::machine::Received;
use crate::{Channel, Error, Message, Settlement};

/// A [`Message`] from a queue. Settling it consumes it, and dropping it unsettled requeues it.
#[derive(Debug)]
pub struct Delivery {
    message: Message,
    redelivered: bool,
    acker: Acker,
}

impl Delivery {
    #[inline]
    pub(super) fn new(
        received: Received,
        channel: &Channel,
        when_dropped: Option<Settlement>,
    ) -> Self {
        let Received { message, tag, redelivered } = received;
        let pending = when_dropped.map(|settlement| (channel.clone(), settlement));
        Self { message, redelivered, acker: Acker { tag, pending } }
    }

    /// Whether the broker has delivered it before, so that it may have been handled.
    #[inline]
    pub fn redelivered(&self) -> bool {
        self.redelivered
    }

    /// Its number on the channel.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.acker.tag
    }

    /// See [`Acker::ack`].
    #[inline]
    pub fn ack(self) -> Result<(), Error> {
        self.acker.ack()
    }

    /// See [`Acker::settle`].
    #[inline]
    pub fn settle(self, settlement: Settlement) -> Result<(), Error> {
        self.acker.settle(settlement)
    }

    /// Parts the message from the right to settle it.
    #[inline]
    pub fn into_parts(self) -> (Message, Acker) {
        (self.message, self.acker)
    }
}

impl Deref for Delivery {
    type Target = Message;

    #[inline]
    fn deref(&self) -> &Message {
        &self.message
    }
}

/// The right to settle one delivery, on the channel that it came by. Dropping it requeues the
/// delivery.
#[derive(Debug)]
#[must_use = "dropping it requeues the delivery"]
pub struct Acker {
    tag: u64,
    /// The channel and what a drop does; `None` once settled, or if no ack is needed.
    pending: Option<(Channel, Settlement)>,
}

impl Acker {
    /// Removes the message from its queue. See [`settle`](Self::settle).
    #[inline]
    pub fn ack(self) -> Result<(), Error> {
        self.settle(Settlement::Ack)
    }

    /// Records the settlement, to be sent within about a millisecond; neighbouring acks leave as
    /// one frame. An error means that the channel has ended, so the broker will deliver the
    /// message again.
    #[inline]
    pub fn settle(mut self, settlement: Settlement) -> Result<(), Error> {
        self.pending.take().map_or(Ok(()), |(channel, _)| channel.settle(self.tag, settlement))
    }

    /// Whether settling can still reach the broker.
    pub fn is_live(&self) -> bool {
        self.pending.as_ref().is_none_or(|(channel, _)| channel.is_open())
    }

    /// Waits until it is no longer [live](Self::is_live).
    pub async fn lost(&self) {
        match &self.pending {
            Some((channel, _)) => drop(channel.closed().await),
            None => std::future::pending().await,
        }
    }
}

impl Drop for Acker {
    #[inline]
    fn drop(&mut self) {
        if let Some((channel, settlement)) = &self.pending {
            let _ = channel.settle(self.tag, *settlement);
        }
    }
}
