//! A batch that was compressed whole. It is inflated when its turn comes, not when it arrives,
//! so that waiting ones take no more than their own size.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Shared;
use super::pool::{Job, Work};
use super::ticket::Ticket;
use crate::body::Bodies;

impl Job {
    #[inline]
    pub(super) fn is_compressed_pack(&self) -> bool {
        Bodies::is_compressed_pack(&self.message) && matches!(self.ticket, Ticket::Whole(_))
    }
}

impl Shared {
    /// Puts the items of `pack` at the head of the pool, and `behind` after them. A pack that
    /// does not inflate goes whole to the DLQ.
    pub(super) async fn inflate_pack(self: &Arc<Self>, pack: Job, behind: Vec<Job>) {
        let Job { message, redelivered, ticket: Ticket::Whole(acker) } = pack else { return };
        let taken = behind.len() + 1;
        let mut work: VecDeque<_> = behind.into_iter().map(Work::Single).collect();
        match self.core.bodies.open(&message).await {
            Ok(inflated) => {
                let items = self.open_pack(&inflated, message, redelivered, acker);
                items.into_iter().for_each(|items| work.push_front(items));
            }
            Err(cause) => self.dead_letter(message, Ticket::Whole(acker), &cause),
        }
        self.pool.put_back(work, taken);
        if self.is_ordered() {
            self.copier.drained().await;
        }
    }
}
