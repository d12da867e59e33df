//! What keeps an [ordered](crate::WorkerBuilder::ordered) worker's messages from overtaking.
//!
//! One slot runs them in turn and retries in place. Beyond that, a message that is not done must
//! never be passed: not while its copy is on its way to the DLQ, not by the deliveries that were
//! prefetched on a lost channel, and not by a replica that takes over.

use std::future::poll_fn;

use amqp_engine::Channel;

use super::slot::Slot;
use super::ticket::Ticket;
use super::{Order, Shared};
use crate::Message;

impl Shared {
    pub(super) fn is_ordered(&self) -> bool {
        self.settings.order == Order::Strict
    }

    /// Closes a consumer's channel. After a cancel, the next replica would begin while this one
    /// still held earlier messages.
    pub(super) async fn close_in_order(&self, channel: &Channel) -> Result<(), amqp_engine::Error> {
        if self.is_ordered() {
            channel.hand_over();
        }
        channel.close().await
    }

    /// The message to go on with, once the slot has let go of a failed one.
    pub(super) async fn next_in_order(&self, slot: &mut Slot) -> (Message, Ticket) {
        slot.stop_clock();
        self.copier.drained().await;
        loop {
            let mut next = None;
            poll_fn(|cx| slot.poll_jobs(1, |job| next = Some(job), cx)).await;
            // If its channel is gone, the broker delivers it again, and the failed one before it.
            match next.filter(|job| job.ticket.is_live()) {
                Some(job) if job.is_compressed_pack() => slot.inflate_pack(job, Vec::new()).await,
                Some(job) => return slot.open(job, None),
                None => {}
            }
        }
    }
}
