//! Keys in this process. A claim needs no lease here, since it ends with its handler.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::Answer;
use crate::{after, lock};

/// Stands for a queue and a key, so that every entry has one size. It is 128 bits under a secret
/// key, so a collision is neither likely nor can it be arranged.
type Digest = [u64; 2];

pub(super) struct Memory {
    capacity: usize,
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keys: HashMap<Digest, Status>,
    /// The done keys with their expiries, oldest first.
    done: VecDeque<(Digest, Instant)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Claimed,
    Done { until: Instant },
}

impl Memory {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, hasher: RandomState::new(), state: Mutex::default() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) struct Ledger {
    memory: Arc<Memory>,
    scope: String,
    ttl: Duration,
}

impl Ledger {
    pub(super) fn new(memory: Arc<Memory>, scope: String, ttl: Duration) -> Self {
        Self { memory, scope, ttl }
    }

    pub(super) fn claim(&self, key: &[u8]) -> Answer<Claim<'_>> {
        let digest = [0u8, 1].map(|half| self.memory.hasher.hash_one((half, &self.scope, key)));
        let mut state = lock(&self.memory.state);
        match state.keys.get(&digest) {
            Some(Status::Claimed) => Answer::Busy,
            Some(&Status::Done { until }) if until > Instant::now() => Answer::Done,
            _ => {
                state.keys.insert(digest, Status::Claimed);
                Answer::Claimed(Claim { ledger: self, digest, is_done: false })
            }
        }
    }
}

pub(super) struct Claim<'a> {
    ledger: &'a Ledger,
    digest: Digest,
    is_done: bool,
}

impl Claim<'_> {
    pub(super) fn complete(mut self) {
        self.is_done = true;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let (Ledger { memory, ttl, .. }, now) = (self.ledger, Instant::now());
        let State { keys, done } = &mut *lock(&memory.state);
        if !self.is_done {
            keys.remove(&self.digest);
            return;
        }
        while let Some(&(oldest, until)) = done.front()
            && (until <= now || done.len() >= memory.capacity)
        {
            done.pop_front();
            // The key may have expired and been claimed again since.
            if let Entry::Occupied(entry) = keys.entry(oldest)
                && *entry.get() == (Status::Done { until })
            {
                entry.remove();
            }
        }
        let until = after(now, *ttl);
        keys.insert(self.digest, Status::Done { until });
        done.push_back((self.digest, until));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secs;

    fn ledger(capacity: usize) -> Ledger {
        Ledger::new(Arc::new(Memory::new(capacity)), "q".into(), secs(60))
    }

    /// Handles `key` unless it is a duplicate, and says whether it did.
    fn handle(ledger: &Ledger, key: u32) -> bool {
        matches!(ledger.claim(&key.to_be_bytes()).map(Claim::complete), Answer::Claimed(()))
    }

    #[test]
    fn it_keeps_the_newest_keys_and_no_more() {
        let ledger = ledger(100);
        assert!((0..10_000).all(|key| handle(&ledger, key)));
        assert_eq!(lock(&ledger.memory.state).keys.len(), 100);
        assert!((9_900..10_000).all(|key| !handle(&ledger, key)));
        assert!(handle(&ledger, 9_899));
    }

    #[test]
    fn a_running_key_is_never_evicted_and_is_free_once_dropped() {
        let ledger = ledger(1);
        let running = ledger.claim(b"slow");
        assert!((0..10).all(|key| handle(&ledger, key)));
        assert!(matches!(ledger.claim(b"slow"), Answer::Busy));
        drop(running);
        assert!(matches!(ledger.claim(b"slow"), Answer::Claimed(_)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_expires_and_its_old_entry_does_not_end_its_next_claim() {
        let ledger = ledger(100);
        assert!(handle(&ledger, 1));
        tokio::time::advance(secs(59)).await;
        assert!(!handle(&ledger, 1));
        tokio::time::advance(secs(1)).await;

        let again = ledger.claim(&1u32.to_be_bytes());
        assert!(matches!(again, Answer::Claimed(_)));
        assert!(handle(&ledger, 2));
        assert!(matches!(ledger.claim(&1u32.to_be_bytes()), Answer::Busy));
    }
}
