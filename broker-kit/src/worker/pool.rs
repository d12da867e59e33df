//! The deliveries that wait for a handler, and the slots that wait for a delivery.
//!
//! A slot is a long-lived task that runs one handler after another, so a message costs no spawn.
//! Slots are woken as a relay: each that takes a message and leaves others makes sure that one
//! more is on its way. Quick handlers thus run back to back on one core, and handlers that
//! suspend fan out to the full concurrency.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use amqp_engine::{Message, Settlement};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::ticket::{PackTicket, Ticket};
use crate::{Unpacker, lock};

/// One message for a handler.
#[derive(Debug)]
pub(super) struct Job {
    pub(super) message: Message,
    pub(super) redelivered: bool,
    pub(super) ticket: Ticket,
}

/// One delivery.
#[derive(Debug)]
pub(super) enum Work {
    Single(Job),
    /// Unpacked an item at a time, so that waiting packs take no more than their own size.
    Pack(Box<Pack>),
}

#[derive(Debug)]
pub(super) struct Pack {
    /// As it was delivered.
    pub(super) whole: Message,
    pub(super) items: Unpacker,
    pub(super) redelivered: bool,
    pub(super) ticket: Arc<PackTicket>,
    pub(super) begun: bool,
}

impl Work {
    /// The delivery as it came. `None` for a pack with items under way, which is settled with the
    /// last of them.
    pub(super) fn into_whole(self) -> Option<Job> {
        match self {
            Self::Single(job) => Some(job),
            Self::Pack(pack) => {
                let Pack { whole: message, redelivered, ticket, .. } = *pack;
                Some(Job { message, redelivered, ticket: ticket.into_whole()? })
            }
        }
    }

    /// Gives it back to the broker, untouched.
    pub(super) fn release(self) {
        if let Some(job) = self.into_whole() {
            job.ticket.settle(Settlement::Release);
        }
    }
}

impl Pack {
    #[inline]
    pub(super) fn next_job(&mut self) -> Option<Job> {
        self.begun = true;
        let message = self.items.next()?;
        Some(Job {
            message,
            redelivered: self.redelivered,
            ticket: Ticket::Item(self.ticket.clone()),
        })
    }
}

/// How long handlers keep their thread, which decides how eagerly slots are woken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Weight {
    /// Another core would only contend.
    Light,
    /// Tokio keeps the last task woken for the waking thread, so it takes two to reach another.
    Heavy,
}

pub(super) struct Pool {
    state: Mutex<State>,
    drained: Notify,
}

struct State {
    queue: VecDeque<Work>,
    slots: Vec<SlotState>,
    /// The sleeping slots, the one with the warmest cache last.
    idle: Vec<usize>,
    /// Slots that were woken and have not come yet.
    on_their_way: usize,
    weight: Weight,
    running: usize,
    retired: usize,
    taken: u64,
    /// Whether anyone waits on `drained`.
    watched: bool,
}

#[derive(Debug, Clone)]
enum SlotState {
    Starting,
    Idle(Waker),
    Woken,
    /// With the start of the running handler, unless it waits between tries.
    Busy(Option<Instant>),
    /// With a message whose middleware stops and starts the clock.
    Following(crate::Message),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Load {
    pub(super) queued: usize,
    pub(super) running: usize,
    pub(super) taken: u64,
}

impl Pool {
    pub(super) fn new(slots: usize) -> Self {
        let state = State {
            queue: VecDeque::new(),
            slots: vec![SlotState::Starting; slots],
            idle: Vec::with_capacity(slots),
            on_their_way: 0,
            weight: Weight::Heavy,
            running: 0,
            retired: 0,
            taken: 0,
            watched: false,
        };
        Self { state: Mutex::new(state), drained: Notify::new() }
    }

    /// Moves `work` in.
    pub(super) fn push(&self, work: &mut VecDeque<Work>) {
        let mut state = lock(&self.state);
        match state.queue.is_empty() {
            true => std::mem::swap(&mut state.queue, work),
            false => state.queue.append(work),
        }
        let relay = state.relay();
        drop(state);
        relay.into_iter().flatten().for_each(Waker::wake);
    }

    /// Ends the slot's last run, whose `weight` it reports, and gives it up to `max` jobs for the next.
    #[inline]
    pub(super) fn poll_take(
        &self,
        slot: usize,
        weight: Option<Weight>,
        max: usize,
        mut take: impl FnMut(Job),
        waker: &Waker,
    ) -> Poll<Instant> {
        let now = Instant::now();
        let mut spent_packs = Vec::new();
        let mut state = lock(&self.state);
        match state.slots[slot] {
            SlotState::Starting => {}
            SlotState::Idle(_) => state.idle.retain(|other| *other != slot),
            SlotState::Woken => state.on_their_way -= 1,
            SlotState::Busy(_) | SlotState::Following(_) => state.running -= 1,
        }
        state.weight = weight.unwrap_or(state.weight);

        let mut taken = 0;
        while taken < max {
            let Some(job) = state.next_job(&mut spent_packs) else { break };
            take(job);
            taken += 1;
        }
        if taken == 0 {
            state.slots[slot] = SlotState::Idle(waker.clone());
            state.idle.push(slot);
            let is_drained = state.running == 0 && std::mem::take(&mut state.watched);
            drop(state);
            if is_drained {
                self.drained.notify_waiters();
            }
            return Poll::Pending;
        }

        state.slots[slot] = SlotState::Busy(Some(now));
        state.running += 1;
        state.taken += taken as u64;
        let relay = state.relay();
        drop(state);
        relay.into_iter().flatten().for_each(Waker::wake);
        Poll::Ready(now)
    }

    /// Puts `work` at the head of the queue, in place of `jobs` that a slot took and did not run.
    pub(super) fn put_back(&self, work: VecDeque<Work>, jobs: usize) {
        let mut state = lock(&self.state);
        state.taken -= jobs as u64;
        let head = state.begun_packs();
        work.into_iter().rev().for_each(|work| state.queue.insert(head, work));
        let relay = state.relay();
        drop(state);
        relay.into_iter().flatten().for_each(Waker::wake);
    }

    /// Notes that a busy slot starts its handler again, or waits to.
    pub(super) fn restart_clock(&self, slot: usize, start: Option<Instant>) {
        lock(&self.state).slots[slot] = SlotState::Busy(start);
    }

    /// Goes by `message`'s clock for a busy slot, which could not report a restart if its handler
    /// then blocked the thread.
    pub(super) fn follow_clock(&self, slot: usize, message: crate::Message) {
        lock(&self.state).slots[slot] = SlotState::Following(message);
    }

    /// Counts messages that a slot tries again in place as taken.
    pub(super) fn take_again(&self, messages: usize) {
        lock(&self.state).taken += messages as u64;
    }

    /// Notes that a busy slot will never come back.
    pub(super) fn retire(&self) {
        let mut state = lock(&self.state);
        state.running -= 1;
        state.retired += 1;
        drop(state);
        self.drained.notify_waiters();
    }

    /// Takes out what no handler has begun. The rest of a begun pack stays, since giving it back
    /// would repeat the items that are done.
    pub(super) fn take_unstarted(&self) -> VecDeque<Work> {
        let mut state = lock(&self.state);
        let begun = state.begun_packs();
        state.queue.split_off(begun)
    }

    /// Takes out everything.
    pub(super) fn take_all(&self) -> VecDeque<Work> {
        std::mem::take(&mut lock(&self.state).queue)
    }

    /// Waits until nothing is running, and nothing is queued that a slot could still take.
    pub(super) async fn drained(&self) {
        loop {
            let drained = self.drained.notified();
            {
                let mut state = lock(&self.state);
                let is_deserted = state.retired == state.slots.len();
                if state.running == 0 && (state.queue.is_empty() || is_deserted) {
                    return;
                }
                state.watched = true;
            }
            drained.await;
        }
    }

    pub(super) fn load(&self) -> Load {
        let state = lock(&self.state);
        Load { queued: state.queue.len(), running: state.running, taken: state.taken }
    }

    /// How long the oldest running handler has run.
    pub(super) fn longest_run(&self) -> Duration {
        let state = lock(&self.state);
        let starts = state.slots.iter().filter_map(|slot| match slot {
            SlotState::Busy(start) => *start,
            SlotState::Following(message) => message.clock_start(),
            _ => None,
        });
        starts.min().map_or(Duration::ZERO, |start| start.elapsed())
    }
}

impl State {
    /// None or one, at the front.
    fn begun_packs(&self) -> usize {
        matches!(self.queue.front(), Some(Work::Pack(pack)) if pack.begun).into()
    }

    /// A pack that runs out goes to `spent`, to be dropped outside the lock.
    #[inline]
    fn next_job(&mut self, spent: &mut Vec<Work>) -> Option<Job> {
        loop {
            if let Work::Pack(pack) = self.queue.front_mut()? {
                let job = pack.next_job();
                if job.is_none() || pack.items.len() == 0 {
                    spent.extend(self.queue.pop_front());
                }
                if job.is_some() {
                    return job;
                }
            } else if let Some(Work::Single(job)) = self.queue.pop_front() {
                return Some(job);
            }
        }
    }

    /// The slots to wake so that waiting work has takers on their way.
    #[inline]
    fn relay(&mut self) -> [Option<Waker>; 2] {
        let waiting = match self.queue.front() {
            Some(Work::Pack(pack)) => pack.items.len() + self.queue.len() - 1,
            _ => self.queue.len(),
        };
        let wanted = waiting.min(if self.weight == Weight::Heavy { 2 } else { 1 });
        std::array::from_fn(|_| {
            let slot = if self.on_their_way < wanted { self.idle.pop()? } else { return None };
            self.on_their_way += 1;
            match std::mem::replace(&mut self.slots[slot], SlotState::Woken) {
                SlotState::Idle(waker) => Some(waker),
                _ => None,
            }
        })
    }
}
