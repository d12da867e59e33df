//! The account of a load: what was sent, what the broker promised, and what arrived.
//!
//! A message is forgotten once it is both confirmed and accounted for, so a long run stays small.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;

use crate::PublishError;

/// What a load has done so far. Packed messages count singly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadCounts {
    /// Messages given to the publisher.
    pub sent: u64,
    /// Those that the broker confirmed. Each must be handled or dead-lettered.
    pub confirmed: u64,
    /// Those whose publish failed, and said so.
    pub failed: u64,
    /// Distinct messages that the handler finished.
    pub handled: u64,
    /// Distinct messages that were found in the DLQ at the end.
    pub dead_lettered: u64,
    /// Messages that were handled again, which at-least-once delivery allows.
    pub duplicates: u64,
    /// Confirmed messages that have not arrived; at the end, the lost ones.
    pub missing: u64,
    /// Messages that arrived damaged, or although they were reported as never sent.
    pub wrong: u64,
    /// How often a connection was lost.
    pub disconnects: u64,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub(super) counts: LoadCounts,
    open: HashMap<u64, Entry>,
}

#[derive(Debug, Default)]
struct Entry {
    promise: Option<Promise>,
    arrived: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Promise {
    Arrives,
    MayArrive,
    NeverArrives,
}

/// Where a message came to rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Handler,
    Dlq,
}

impl Ledger {
    /// Numbers the next message.
    pub(super) fn send(&mut self) -> u64 {
        self.open.insert(self.counts.sent, Entry::default());
        self.counts.sent += 1;
        self.counts.sent - 1
    }

    pub(super) fn published(&mut self, number: u64, outcome: &Result<(), PublishError>) {
        let Slot::Occupied(mut entry) = self.open.entry(number) else { return };
        let promise = match outcome {
            Ok(()) => Promise::Arrives,
            Err(PublishError::NotSent(_)) => Promise::NeverArrives,
            // Even a refusal may answer only the second sending, after a reconnect.
            Err(_) => Promise::MayArrive,
        };
        *(if outcome.is_ok() { &mut self.counts.confirmed } else { &mut self.counts.failed }) += 1;
        if entry.get().arrived {
            self.counts.wrong += u64::from(promise == Promise::NeverArrives);
            entry.remove();
        } else {
            self.counts.missing += u64::from(promise == Promise::Arrives);
            entry.get_mut().promise = Some(promise);
        }
    }

    /// Notes an arrival; `None` is a message that cannot be read.
    pub(super) fn arrived(&mut self, number: Option<u64>, place: Place) {
        let counts = &mut self.counts;
        let Some(number) = number.filter(|number| *number < counts.sent) else {
            counts.wrong += 1;
            return;
        };
        let Some(entry) = self.open.get_mut(&number).filter(|entry| !entry.arrived) else {
            // A failure that was copied twice was not handled twice.
            counts.duplicates += u64::from(place == Place::Handler);
            return;
        };
        *(if place == Place::Handler { &mut counts.handled } else { &mut counts.dead_lettered }) +=
            1;
        entry.arrived = true;
        if let Some(promise) = entry.promise {
            counts.missing -= u64::from(promise == Promise::Arrives);
            counts.wrong += u64::from(promise == Promise::NeverArrives);
            self.open.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use amqp_engine::Error::Closed;

    use super::*;

    #[test]
    fn only_a_confirmed_message_can_be_missing_whichever_is_heard_first() {
        let mut ledger = Ledger::default();
        let [early, late, lost, unknown] = [(); 4].map(|()| ledger.send());
        ledger.arrived(Some(early), Place::Handler);
        [early, late, lost].into_iter().for_each(|number| ledger.published(number, &Ok(())));
        ledger.published(unknown, &Err(PublishError::Unknown(Closed)));
        ledger.arrived(Some(late), Place::Dlq);
        ledger.arrived(Some(late), Place::Dlq);
        ledger.arrived(Some(early), Place::Handler);

        let LoadCounts { handled, dead_lettered, duplicates, missing, wrong, .. } = ledger.counts;
        assert_eq!((handled, dead_lettered, duplicates, missing, wrong), (1, 1, 1, 1, 0));
        assert_eq!(ledger.open.len(), 2);
    }

    #[test]
    fn what_was_never_sent_must_not_arrive() {
        let mut ledger = Ledger::default();
        let number = ledger.send();
        ledger.published(number, &Err(PublishError::NotSent(Closed)));
        [Some(number), Some(99), None]
            .into_iter()
            .for_each(|number| ledger.arrived(number, Place::Handler));
        assert_eq!(ledger.counts.wrong, 3);
    }
}
