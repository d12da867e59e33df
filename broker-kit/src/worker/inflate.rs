//! A batch that was compressed whole. It is inflated when its turn comes, not when it arrives,
//! so that waiting ones take no more than their own size.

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
    /// `None` for a pack that does not inflate, which goes whole to the DLQ.
    pub(super) async fn open_compressed(self: &Arc<Self>, pack: Job) -> Option<Work> {
        let Job { message, redelivered, ticket: Ticket::Whole(acker) } = pack else { return None };
        match self.core.bodies.open(&message).await {
            Ok(inflated) => self.open_pack(&inflated, message, redelivered, acker),
            Err(cause) => {
                self.dead_letter(message, Ticket::Whole(acker), &cause);
                None
            }
        }
    }

    /// Puts the items of `pack` at the head of the pool, and `behind` after them.
    pub(super) async fn inflate_pack(self: &Arc<Self>, pack: Job, behind: Vec<Job>) {
        let taken = behind.len() + 1;
        let items = self.open_compressed(pack).await;
        let work = items.into_iter().chain(behind.into_iter().map(Work::Single)).collect();
        self.pool.put_back(work, taken);
        if self.is_ordered() {
            self.copier.drained().await;
        }
    }
}
