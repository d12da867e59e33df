//! Making acks stick before a channel closes.
//!
//! A channel has 32 commands on their way to a quorum queue at most; RabbitMQ keeps further acks
//! back, and forgets them at a close although it answers `close-ok`. Cancelling a consumer pushes
//! them through. So a close cancels the live consumers, and where a queue has none left, it
//! starts one just to cancel it, or asks for two more messages if `get` was all that it used. That
//! costs a waiting message or two a delivery count, so it is done only if enough was sent to put
//! an ack at risk.

use std::collections::VecDeque;

use super::acks::Flushed;

/// Half of what the broker is known to carry safely.
const SAFE_FRAMES: usize = 16;

/// How many queues are remembered, the latest first.
const MAX_QUEUES: usize = 1024;

/// How deliveries were taken from a queue, and so how its barrier is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Consumer,
    /// A throwaway consumer might be the queue's first, and its cancel would then take an
    /// auto-delete queue with it.
    Get,
}

#[derive(Debug, Default)]
pub(super) struct Barriers {
    /// Queues whose deliveries can be settled with no consumer left to cancel.
    queues: VecDeque<(String, Source)>,
    frames: usize,
    /// Cancelled consumers and gets. The broker makes one `multiple` ack a command for each.
    sources: usize,
    at_risk: bool,
    /// Whether the channel's calls are now the barriers' alone.
    begun: bool,
}

impl Barriers {
    /// Deliveries from `queue` may be settled from here on without a live consumer.
    pub(super) fn watch(&mut self, queue: &str, source: Source) {
        self.sources = self.sources.saturating_add(1);
        if self.queues.front().is_none_or(|latest| (&*latest.0, latest.1) != (queue, source)) {
            self.forget(queue);
            self.queues.truncate(MAX_QUEUES - 1);
            self.queues.push_front((queue.to_owned(), source));
        }
    }

    /// No barrier is needed for `queue`: its last ack is followed by a cancel, or it is gone.
    pub(super) fn forget(&mut self, queue: &str) {
        self.queues.retain(|(other, _)| other != queue);
    }

    pub(super) fn count(&mut self, flushed: &Flushed) {
        if !self.queues.is_empty() {
            self.frames = self.frames.saturating_add(flushed.frames);
            self.at_risk |= flushed.removes && self.frames.max(self.sources) > SAFE_FRAMES;
        }
    }

    /// Whether the last queue's barrier is under way.
    pub(super) fn is_at_last(&self) -> bool {
        self.begun && self.queues.is_empty()
    }

    /// The next queue that needs a barrier.
    pub(super) fn next(&mut self) -> Option<(String, Source)> {
        self.queues.pop_front().filter(|_| self.at_risk).inspect(|_| self.begun = true)
    }
}
