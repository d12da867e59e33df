//! Publishing, and whether each outcome is true.

use std::pin::Pin;
use std::time::{Duration, Instant};

use amqp_engine::{
    Body, ChannelMode, Confirm, Error, Publish, PublishError, PublishLimits, PublishLog, Refusal,
    Table,
};

use super::Context;
use crate::Dice;
use crate::ledger::{Ledger, MISSING, Place, Published, Route, body, body_size, check};
use crate::signal::Signal;

/// The index of the log that outlives channels and connections.
pub const LASTING: usize = 0;

pub struct Publishes {
    logs: Vec<Log>,
    pending: Vec<Pending>,
    /// One in this many goes to a missing exchange.
    missing_odds: usize,
}

struct Log {
    log: PublishLog,
    /// The life of its channel, if the broker confirms nothing there.
    unconfirmed_on: Option<usize>,
    taken: u64,
    next_deadline: Option<Instant>,
}

struct Pending {
    id: usize,
    log: usize,
    stage: Stage,
    signal: Signal,
}

enum Stage {
    WaitingForRoom(Pin<Box<dyn Future<Output = Result<Confirm, PublishError>>>>),
    Taken(Confirm),
}

impl Log {
    fn new(log: PublishLog, unconfirmed_on: Option<usize>) -> Self {
        Self { log, unconfirmed_on, taken: 0, next_deadline: None }
    }
}

impl Publishes {
    pub fn new(limits: PublishLimits, dice: &mut Dice) -> Self {
        let logs = vec![Log::new(PublishLog::new(limits), None)];
        Self { logs, pending: Vec::new(), missing_odds: dice.pick(&[250, 64, 64, 4]) }
    }

    pub fn lasting(&self) -> PublishLog {
        self.logs[LASTING].log.clone()
    }

    pub fn add_log(&mut self, log: PublishLog, life: usize, mode: ChannelMode) -> usize {
        self.logs.push(Log::new(log, (mode != ChannelMode::Confirmed).then_some(life)));
        self.logs.len() - 1
    }

    pub fn next_place(&self, log: usize) -> Place {
        Place { log, index: self.logs[log].taken }
    }

    pub fn burst(&mut self, log: usize, cx: &mut Context<'_>) {
        for _ in 0..cx.dice.pick(&[1, 1, 2, 6]) {
            self.publish(log, cx);
        }
    }

    fn publish(&mut self, log: usize, cx: &mut Context<'_>) {
        use Route::{Dropped, Missing, Queue, Returned};
        let dice = &mut *cx.dice;
        let route = match dice.one_in(self.missing_odds) {
            true => Missing,
            false => dice.pick(&[Queue, Queue, Queue, Returned, Returned, Dropped]),
        };
        let deadline = dice.pick(&[None, None, None, Some(0), Some(1), Some(20), Some(1000)]);
        let deadline = deadline.map(|millis| cx.now + Duration::from_millis(millis));
        let (id, size) = (cx.ledger.publishes.len(), body_size(dice));
        cx.ledger.publishes.push(Published {
            route,
            size,
            deadline,
            place: None,
            arrived: false,
            acked: false,
            nacked: false,
            reported_not_sent: false,
        });

        // The larger one fits only the larger of the frame sizes that the broker offers.
        let padding = dice.one_in(16).then(|| body(dice.pick(&[3, 9000])));
        let headers = padding.map(|padding| Table::new().with("padding", &padding[..]));
        let (target, content) = (self.logs[log].log.clone(), body(size));
        let stage = if deadline.is_none() && dice.one_in(3) {
            Stage::WaitingForRoom(Box::pin(async move {
                target.append(&message(id, route, content.into(), headers.as_ref())).await
            }))
        } else {
            let mut publish = message(id, route, Body::Borrowed(&content), headers.as_ref());
            publish.deadline = deadline;
            let Some(confirm) = self.logs[log].admit(log, id, target.try_append(&publish), cx)
            else {
                return;
            };
            Stage::Taken(confirm)
        };
        self.pending.push(Pending { id, log, stage, signal: Signal::new() });
    }

    pub fn drop_one(&mut self, cx: &mut Context<'_>) {
        if let Some(index) = cx.dice.index(self.pending.len()) {
            self.pending.remove(index);
        }
    }

    /// Polls until no task is woken, since one that gets room wakes the next.
    pub fn poll(&mut self, cx: &mut Context<'_>) {
        let mut progressed = true;
        while std::mem::take(&mut progressed) {
            self.pending.retain_mut(|Pending { id, log, stage, signal }| match stage {
                Stage::WaitingForRoom(append) => {
                    let Some(result) = signal.poll(append) else { return true };
                    progressed = true;
                    signal.waker.wake_by_ref();
                    let admitted = self.logs[*log].admit(*log, *id, result, cx);
                    admitted.map(|confirm| *stage = Stage::Taken(confirm)).is_some()
                }
                Stage::Taken(confirm) => {
                    let outcome = signal.poll(confirm);
                    outcome.map(|outcome| self.logs[*log].judge(*id, &outcome, cx)).is_none()
                }
            });
        }
    }

    /// Calls each log at the time that it asked for, and checks that no deadline is missed.
    pub fn keep_deadlines(&mut self, cx: &mut Context<'_>) {
        for log in &mut self.logs {
            if log.next_deadline.is_some_and(|deadline| deadline <= cx.now) {
                log.next_deadline = log.log.expire(cx.now);
            }
        }
        self.poll(cx);
        for pending in &self.pending {
            let published = &cx.ledger.publishes[pending.id];
            let is_in_time = published.deadline.is_none_or(|deadline| deadline > cx.now);
            assert!(is_in_time, "{published:?} outlives its deadline");
        }
    }

    pub fn check_idle(&self, lasting_is_attached: bool, ledger: &Ledger) {
        let is_served = |log| log != LASTING || lasting_is_attached;
        if let Some(pending) = self.pending.iter().find(|pending| is_served(pending.log)) {
            check!(ledger, false, "{:?} hangs", ledger.publishes[pending.id]);
        }
        for (_, log) in self.logs.iter().enumerate().filter(|(index, _)| is_served(*index)) {
            check!(ledger, log.log.stats().in_flight == 0, "a dropped receipt's message hangs");
        }
    }

    pub fn check_own_logs_ended(&self) {
        let hangs = self.pending.iter().any(|pending| pending.log != LASTING);
        assert!(!hangs, "a publish outlives its connection");
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty() && self.logs[LASTING].log.stats().in_flight == 0
    }

    /// Every message that was taken has had exactly one outcome, and is freed.
    pub fn finish(&mut self, cx: &mut Context<'_>) {
        self.logs[LASTING].log.abort(&Error::Closed);
        self.poll(cx);
        assert!(self.pending.is_empty(), "a publish outlives its log");
        for Log { log, taken, .. } in &self.logs {
            let stats = log.stats();
            assert_eq!((stats.accepted, stats.confirmed + stats.failed), (*taken, *taken));
            assert_eq!((stats.in_flight, stats.bytes_in_flight), (0, 0));
        }
    }
}

impl Log {
    fn admit(
        &mut self,
        log: usize,
        id: usize,
        result: Result<Confirm, PublishError>,
        cx: &mut Context<'_>,
    ) -> Option<Confirm> {
        let published = &mut cx.ledger.publishes[id];
        match result {
            Ok(confirm) => {
                published.place = Some(Place { log, index: self.taken });
                self.taken += 1;
                self.next_deadline = self.next_deadline.into_iter().chain(published.deadline).min();
                return Some(confirm);
            }
            Err(PublishError::NotSent(_)) => published.reported_not_sent = true,
            Err(error) => panic!("a message that was never taken ended as: {error}"),
        }
        None
    }

    fn judge(&self, id: usize, outcome: &Result<(), PublishError>, cx: &mut Context<'_>) {
        let ledger = &mut *cx.ledger;
        let published = &mut ledger.publishes[id];
        let is_overdue = published.deadline.is_some_and(|deadline| deadline <= cx.now);
        // The lasting log gives up for nothing that befalls a channel.
        let is_reason = |cause: &Error| match cause {
            Error::Timeout("publishing") => is_overdue,
            Error::Encode(_) => true,
            _ => published.place.is_some_and(|place| place.log != LASTING),
        };
        let (name, is_true) = match (outcome, self.unconfirmed_on) {
            (Ok(()), Some(life)) => {
                ledger.lives[life].written.push(id);
                ("written", true)
            }
            (Ok(()), None) => ("confirmed", published.acked && published.route != Route::Returned),
            (Err(PublishError::Unroutable { .. }), _) => {
                ("unroutable", published.route == Route::Returned)
            }
            (Err(PublishError::Refused(Refusal::Nacked)), _) => ("nacked", published.nacked),
            (Err(PublishError::Refused(_)), _) => ("refused", published.route == Route::Missing),
            (Err(PublishError::Unknown(cause)), _) => ("unknown", is_reason(cause)),
            (Err(PublishError::NotSent(cause)), _) => {
                let is_true = is_reason(cause) && !published.arrived;
                published.reported_not_sent = true;
                ("not sent", is_true)
            }
        };
        check!(ledger, is_true, "{published:?} ended as {outcome:?}");
        ledger.count(name);
    }
}

/// The id travels as the timestamp, so that messages can be alike in all that tells returns apart.
fn message<'a>(id: usize, route: Route, body: Body<'a>, headers: Option<&'a Table>) -> Publish<'a> {
    let mut publish = match route {
        Route::Queue => Publish::new("orders", "bound", body),
        Route::Returned => Publish::new("orders", "unbound", body),
        Route::Dropped => Publish::new("orders", "unbound", body).allow_unroutable(),
        Route::Missing => Publish::new(MISSING, "bound", body),
    };
    publish.properties.timestamp = Some(id as u64);
    publish.properties.headers = headers.map(Table::view);
    publish
}
