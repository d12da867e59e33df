//! A single broker dies, hangs, runs short or is tampered with.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use broker_kit_tests::RabbitMq;
use broker_kit_tests::launcher::Alarm;

use super::SHORT_HEARTBEAT;
use crate::record::{Fate, Order, now};
use crate::report::Resume;
use crate::run::Run;

const SECOND: Duration = Duration::from_secs(1);

pub fn kill(run: &mut Run) -> Result<()> {
    take_down(run, RabbitMq::kill, Duration::ZERO)
}

pub fn restart(run: &mut Run) -> Result<()> {
    take_down(run, RabbitMq::stop, Duration::ZERO)
}

pub fn outage(run: &mut Run) -> Result<()> {
    take_down(run, RabbitMq::kill, 18 * SECOND)?;
    run.report.require(run.report.tally.not_sent > 0, "no publish expired in the outage");
    Ok(())
}

fn take_down(run: &mut Run, end: fn(&RabbitMq), pause: Duration) -> Result<()> {
    let service = run.begin()?;
    run.let_queues_settle();
    let delayed = run.depth(&run.delay_queue());
    ensure!(delayed > 0, "the delay queue is empty");
    run.report.notes.push(format!("{delayed} in the delay queue"));

    run.books.say("ending the broker");
    end(run.node());
    let struck = run.books.say("the broker is gone");
    sleep(pause);
    run.restart_broker(struck)?;
    run.flow_for(run.pick(Duration::ZERO, 2 * SECOND))?;
    run.finish(service)
}

pub fn connections_closed(run: &mut Run) -> Result<()> {
    let service = run.begin()?;
    for _ in 0..run.pick(2, 8) {
        let began = run.books.say("closing all connections");
        ensure!(run.node().close_all_connections() >= 2, "the service was not connected");
        run.expect_resume(now(), began)?;
        run.flow_for(run.pick(SECOND / 5, SECOND))?;
    }
    run.finish(service)
}

pub fn frozen(run: &mut Run) -> Result<()> {
    run.shorten_heartbeat(SHORT_HEARTBEAT);
    let service = run.begin()?;
    run.node().freeze();
    let struck = run.books.say("SIGSTOP");
    super::network::expect_detection(run, struck)?;
    sleep(run.pick(Duration::ZERO, 6 * SECOND));
    let thawed = run.books.say("SIGCONT");
    run.node().thaw();
    run.expect_resume(struck, thawed)?;
    run.finish(service)
}

pub fn memory_alarm(run: &mut Run) -> Result<()> {
    alarm(run, Alarm::Memory)
}

pub fn disk_alarm(run: &mut Run) -> Result<()> {
    alarm(run, Alarm::Disk)
}

/// Handlers work off a backlog at a fixed pace. No retry copy is taken under the alarm, so after
/// four seconds the failed messages alone would fill the prefetch.
fn alarm(run: &mut Run, alarm: Alarm) -> Result<()> {
    /// With 50 handlers, about 1,000 messages a second.
    const HANDLER_MILLIS: u32 = 50;
    let seconds = run.pick(6, 30);
    let service = run.begin()?;
    service.order(Order::Slow(HANDLER_MILLIS));
    let (before, backlog) = (run.books.ledger().confirms.total, (seconds + 3) * 1000);
    service.order(Order::Burst(backlog));
    run.wait("a backlog stands", |ledger| ledger.confirms.total >= before + u64::from(backlog))?;
    let calm = now();
    sleep(SECOND);

    let raising = now();
    run.node().raise_alarm(alarm);
    let struck = run.books.say("the alarm is raised");
    sleep(seconds * SECOND);
    let cleared = run.books.say("clearing the alarm");
    run.node().clear_alarm(alarm);

    // New messages stand behind the backlog, so only their confirms tell.
    let mut first = None;
    run.wait("publishing resumes", |ledger| {
        first = ledger.confirms.first(cleared, struck + SECOND);
        first.is_some()
    })?;
    run.report.resumes.extend(first.map(|first| Resume { kit: first - cleared, broker: None }));

    let ledger = run.books.ledger();
    let last = cleared - seconds * SECOND / 3;
    let (usual, held) =
        (ledger.handlings.rate(calm, raising), ledger.handlings.rate(last, cleared));
    let was_blocked = ledger.confirms.rate(last, cleared) == 0.0;
    drop(ledger);
    run.report.require(was_blocked, "the alarm did not block the publisher");
    run.report.require(held >= usual * 0.7, "healthy messages slowed down under the alarm");
    run.report.notes.push(format!("handled {usual:.0}/s before, {held:.0}/s after {seconds} s"));
    run.finish(service)
}

pub fn queue_deleted(run: &mut Run) -> Result<()> {
    let service = run.begin()?;
    for _ in 0..run.pick(1, 3) {
        delete(run, &run.queue(), |_| true)?;
        run.flow_for(run.pick(Duration::ZERO, 2 * SECOND))?;
    }
    run.finish(service)?;
    let deleted = run.report.tally.deleted;
    run.report.require(deleted < run.rate().into(), "more is missing than the queue can have held");
    run.report.notes.push(format!("{deleted} went with the queue"));
    Ok(())
}

pub fn ladder_deleted(run: &mut Run) -> Result<()> {
    let service = run.begin()?;
    delete(run, &run.delay_queue(), |fate| fate == Fate::FailsOnce)?;
    run.flow_for(2 * SECOND)?;
    delete(run, &run.dlq(), |fate| fate == Fate::FailsForGood)?;
    run.flow_for(2 * SECOND)?;
    run.finish(service)?;
    run.report.notes.push(format!("{} went with the queues", run.report.tally.deleted));
    Ok(())
}

/// What a queue holds is deleted with it, and RabbitMQ confirms what is on its way there.
fn delete(run: &mut Run, queue: &str, may_be_there: fn(Fate) -> bool) -> Result<()> {
    let began = run.books.say(format!("deleting {queue}"));
    run.node().delete_queue(queue);
    let struck = now();
    run.books.ledger().excuse(struck, may_be_there);
    run.expect_resume(struck, began)
}
