//! From a delivery to work for the pool, or past the handlers to the DLQ.

use std::sync::Arc;

use amqp_engine::Delivery;

use super::Shared;
use super::history::Failed;
use super::layout::Step;
use super::pool::{Job, Pack, Work};
use super::ticket::{PackTicket, Ticket};
use crate::body::Bodies;
use crate::{Unpacker, unix_time};

impl Shared {
    /// `None` for a malformed pack, which goes whole to the DLQ.
    #[inline]
    pub(super) fn open_delivery(self: &Arc<Self>, delivery: Delivery) -> Option<Work> {
        let redelivered = delivery.redelivered();
        let (message, acker) = delivery.into_parts();
        if !Unpacker::is_pack(&message) || Bodies::is_compressed_pack(&message) {
            return Some(Work::Single(Job { message, redelivered, ticket: Ticket::Whole(acker) }));
        }
        self.open_pack(&message.clone(), message, redelivered, acker)
    }

    /// `readable` is `message`, inflated if it was compressed.
    pub(super) fn open_pack(
        self: &Arc<Self>,
        readable: &amqp_engine::Message,
        message: amqp_engine::Message,
        redelivered: bool,
        acker: amqp_engine::Acker,
    ) -> Option<Work> {
        match Unpacker::new(readable) {
            Ok(items) => {
                let ticket = PackTicket::new(acker, items.len(), readable.size());
                let pack = Pack { whole: message, items, redelivered, ticket, begun: false };
                Some(Work::Pack(Box::new(pack)))
            }
            Err(malformed) => {
                self.dead_letter(message, Ticket::Whole(acker), &malformed);
                None
            }
        }
    }

    /// Puts a pack's items back into the queue one by one, so that a poisonous one stands alone.
    pub(super) fn split(self: &Arc<Self>, mut pack: Pack) {
        while let Some(job) = pack.next_job() {
            self.copy(job.message, job.ticket, Step::Return, None);
        }
    }

    pub(super) fn dead_letter(
        self: &Arc<Self>,
        message: amqp_engine::Message,
        ticket: Ticket,
        reason: &dyn std::fmt::Display,
    ) {
        let failed = Failed::new(reason, 1, unix_time());
        let (queue, id) = (self.origin.layout.queue(), message.properties().message_id);
        tracing::warn!(queue, ?id, error = ?failed.reason, "giving up on a message");
        self.copy(message, ticket, Step::Dead, Some(failed));
    }
}
