//! The drill's own account of every message. It shares no code and no process with the kit.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::record::{Fate, Id, Kind, Record, Stamp, Time};

#[derive(Default)]
pub struct Ledger {
    lives: Vec<Life>,
    /// Each publish that ended, at the time of its call.
    pub offers: Flow,
    pub confirms: Flow,
    pub handlings: Flow,
    /// The furthest that a call went past its deadline.
    pub overrun: Duration,
    /// How many different messages have reached a handler.
    pub seen: u64,
    pub damaged: u64,
    pub crashes: u32,
    pub stalls: u32,
    /// The latest report of a service's live heap, and the highest, in MiB.
    pub heap: f64,
    pub peak_heap: f64,
    pub disconnects: Vec<Time>,
    poison: Option<Id>,
    deletions: Vec<Deletion>,
}

/// When a queue was deleted, and which messages it can have held.
type Deletion = (Time, fn(Fate) -> bool);

/// What one start of the service published.
#[derive(Default)]
struct Life {
    entries: Vec<Entry>,
    is_ready: bool,
    /// How many publishes it says that it called.
    finished_with: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    outcome: Option<Kind>,
    handled: u8,
    dead: u8,
    has_failed: bool,
    offered: Time,
}

/// The ledger summed up.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tally {
    pub confirmed: u64,
    pub not_sent: u64,
    pub unknown: u64,
    pub refused: u64,
    /// Confirmed, and neither handled nor in the DLQ.
    pub lost: Vec<Id>,
    /// The same, but in a queue when the drill deleted it.
    pub deleted: u64,
    /// Arrivals after the first.
    pub duplicated: u64,
    /// Reported as not sent, and arrived.
    pub phantoms: u64,
    /// In the DLQ with no reason to be.
    pub strays: u64,
    /// Calls without an outcome, in a service that ended in order.
    pub unanswered: u64,
}

impl Ledger {
    pub fn new_life(&mut self) -> u32 {
        self.lives.push(Life::default());
        self.lives.len() as u32 - 1
    }

    pub fn enter(&mut self, life: u32, record: Record) {
        let Record { kind, stamp, at, allowed } = record;
        if matches!(kind, Kind::Handled | Kind::Failed) {
            let entry = *self.entry(stamp.id);
            self.seen += u64::from(entry.handled == 0 && !entry.has_failed);
        }
        match kind {
            Kind::Confirmed | Kind::NotSent | Kind::Unknown | Kind::Refused => {
                let entry = self.entry(stamp.id);
                (entry.outcome, entry.offered) = (Some(kind), stamp.offered);
                let deadline = stamp.offered + Duration::from_secs(allowed.into());
                self.overrun = self.overrun.max(at.saturating_sub(deadline));
                self.offers.note(stamp.offered, stamp);
                if kind == Kind::Confirmed {
                    self.confirms.note(at, stamp);
                }
            }
            Kind::Handled => {
                let entry = self.entry(stamp.id);
                entry.handled = entry.handled.saturating_add(1);
                self.handlings.note(at, stamp);
            }
            Kind::Failed => self.entry(stamp.id).has_failed = true,
            Kind::Crashing => {
                self.entry(stamp.id).has_failed = true;
                self.crashes += 1;
                self.poison = Some(stamp.id);
            }
            Kind::Heap => {
                self.heap = f64::from(stamp.id.number) / 1024.0;
                self.peak_heap = self.peak_heap.max(self.heap);
            }
            Kind::Stalled => self.stalls += 1,
            Kind::Damaged => self.damaged += 1,
            Kind::Ready => self.lives[life as usize].is_ready = true,
            Kind::Disconnected => self.disconnects.push(at),
            Kind::Finished => self.lives[life as usize].finished_with = Some(stamp.id.number),
        }
    }

    pub fn enter_dead_letter(&mut self, body: &[u8]) {
        match Stamp::read(body) {
            Some(stamp) => {
                let entry = self.entry(stamp.id);
                entry.dead = entry.dead.saturating_add(1);
            }
            None => self.damaged += 1,
        }
    }

    pub fn is_ready(&self, life: u32) -> bool {
        self.lives[life as usize].is_ready
    }

    pub fn is_finished(&self, life: u32) -> bool {
        self.lives[life as usize].finished_with.is_some()
    }

    /// Excuses the loss of any message that was offered before `deleted` and `may_be_there`.
    pub fn excuse(&mut self, deleted: Time, may_be_there: fn(Fate) -> bool) {
        self.deletions.push((deleted, may_be_there));
    }

    /// How many confirmed messages a handler has yet to see for the last time.
    pub fn outstanding(&self) -> usize {
        let waits = |(id, entry): &(Id, Entry)| {
            let is_done = entry.handled > 0 || entry.has_failed && self.belongs_in_dlq(*id);
            entry.outcome == Some(Kind::Confirmed) && !is_done && !self.is_excused(*id, entry)
        };
        self.entries().filter(waits).count()
    }

    pub fn is_poison_dead(&self) -> bool {
        self.entries().any(|(id, entry)| Some(id) == self.poison && entry.dead > 0)
    }

    pub fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        for (id, entry) in self.entries() {
            let arrivals = u64::from(entry.handled) + u64::from(entry.dead);
            tally.duplicated += arrivals.saturating_sub(1);
            tally.strays += u64::from(entry.dead > 0 && !self.belongs_in_dlq(id));
            match entry.outcome {
                Some(Kind::Confirmed) => {
                    tally.confirmed += 1;
                    match arrivals {
                        0 if self.is_excused(id, &entry) => tally.deleted += 1,
                        0 => tally.lost.push(id),
                        _ => {}
                    }
                }
                Some(Kind::NotSent) => {
                    tally.not_sent += 1;
                    tally.phantoms += u64::from(arrivals > 0 || entry.has_failed);
                }
                Some(Kind::Unknown) => tally.unknown += 1,
                Some(_) => tally.refused += 1,
                None => {}
            }
        }
        for Life { entries, finished_with, .. } in &self.lives {
            let answered = entries.iter().filter(|entry| entry.outcome.is_some()).count() as u64;
            tally.unanswered += finished_with.map_or(0, |calls| answered.abs_diff(calls.into()));
        }
        tally
    }

    fn is_excused(&self, id: Id, entry: &Entry) -> bool {
        self.deletions
            .iter()
            .any(|(at, may_be_there)| entry.offered < *at && may_be_there(id.fate()))
    }

    fn belongs_in_dlq(&self, id: Id) -> bool {
        id.fate() == Fate::FailsForGood || Some(id) == self.poison
    }

    fn entries(&self) -> impl Iterator<Item = (Id, Entry)> {
        (0..).zip(&self.lives).flat_map(|(life, Life { entries, .. })| {
            (0..).zip(entries).map(move |(number, entry)| (Id { life, number }, *entry))
        })
    }

    fn entry(&mut self, id: Id) -> &mut Entry {
        let (entries, index) = (&mut self.lives[id.life as usize].entries, id.number as usize);
        if entries.len() <= index {
            entries.resize(index + 1, Entry::default());
        }
        &mut entries[index]
    }
}

/// When events of one kind happened, to the next hundredth of a second.
#[derive(Default)]
pub struct Flow {
    moments: BTreeMap<Time, Moment>,
    pub total: u64,
}

#[derive(Default)]
struct Moment {
    events: u64,
    newest_offer: Time,
}

impl Flow {
    pub fn note(&mut self, at: Time, stamp: Stamp) {
        let key = Duration::new(at.as_secs(), (at.subsec_millis() / 10 + 1) * 10_000_000);
        let moment = self.moments.entry(key).or_default();
        moment.events += 1;
        moment.newest_offer = moment.newest_offer.max(stamp.offered);
        self.total += 1;
    }

    /// The first event from `start` on for a message that was offered after `offered`. What was
    /// under way when a fault struck does not show that flow has resumed.
    pub fn first(&self, start: Time, offered: Time) -> Option<Time> {
        let mut later = self.moments.range(start..);
        later.find(|(_, moment)| moment.newest_offer > offered).map(|(at, _)| *at)
    }

    /// Events a second.
    pub fn rate(&self, start: Time, end: Time) -> f64 {
        let events: u64 = self.moments.range(start..end).map(|(_, moment)| moment.events).sum();
        events as f64 / (end - start).as_secs_f64()
    }

    pub fn longest_pause(&self, start: Time, end: Time) -> Duration {
        let times = || self.moments.range(start..end).map(|(at, _)| *at);
        let pauses = [start].into_iter().chain(times()).zip(times().chain([end]));
        pauses.map(|(from, to)| to - from).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(number: u32) -> Stamp {
        Stamp { id: Id { life: 0, number }, offered: Duration::from_secs(100) }
    }

    #[test]
    fn every_kind_of_breach_is_counted() {
        let mut ledger = Ledger::default();
        ledger.new_life();
        let facts = [
            (Kind::Confirmed, 0),
            (Kind::Handled, 0),
            (Kind::Handled, 0),
            (Kind::Confirmed, 1),
            (Kind::Failed, 1),
            (Kind::NotSent, 2),
            (Kind::Handled, 2),
            (Kind::Confirmed, 3),
            (Kind::Finished, 5),
        ];
        for (kind, number) in facts {
            let at = Duration::from_secs(103);
            let record = Record { kind, stamp: stamp(number), at, allowed: 2 };
            ledger.enter(0, Record::decode(&record.encode()));
        }
        let mut body = [Stamp::FILLER; 64];
        stamp(3).write(&mut body);
        ledger.enter_dead_letter(&body);
        ledger.enter_dead_letter(&body[..63]);

        let expected = Tally {
            confirmed: 3,
            not_sent: 1,
            lost: vec![stamp(1).id],
            duplicated: 1,
            phantoms: 1,
            strays: 1,
            unanswered: 1,
            ..Tally::default()
        };
        assert_eq!(ledger.tally(), expected);
        assert_eq!((ledger.overrun, ledger.damaged), (Duration::from_secs(1), 1));
    }

    #[test]
    fn old_messages_do_not_show_that_flow_has_resumed() {
        let (mut flow, second) = (Flow::default(), Duration::from_secs);
        flow.note(second(102), stamp(0));
        flow.note(second(106), Stamp { offered: second(105), ..stamp(1) });
        assert_eq!(flow.first(second(101), second(101)).map(|at| at.as_secs()), Some(106));
        assert_eq!(flow.longest_pause(second(101), second(107)), second(4));
    }
}
