//! The service is replaced, killed, or killed by a message.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::record::{Order, now};
use crate::run::Run;

/// A message is given up at its eighth return. In a pack it has cost two crashes before that, when
/// the pack is split.
const MAX_CRASHES: u32 = 10;

/// Each new replica starts beside the old one, which is then told to go with its prefetch full.
pub fn rolling_restart(run: &mut Run) -> Result<()> {
    let mut service = run.begin()?;
    for _ in 0..run.pick(2, 10) {
        let next = run.start()?;
        let (before, burst) = (run.books.ledger().confirms.total, run.rate() * 2);
        service.order(Order::Slow(20));
        service.order(Order::Burst(burst));
        run.wait("a backlog stands", |ledger| ledger.confirms.total >= before + u64::from(burst))?;
        let began = now();
        run.terminate(std::mem::replace(&mut service, next))?;
        run.expect_resume(now(), began)?;
    }
    run.finish(service)?;
    run.report.require(run.report.tally.duplicated == 0, "a clean restart repeated messages");
    Ok(())
}

pub fn kill(run: &mut Run) -> Result<()> {
    let mut service = run.begin()?;
    for _ in 0..run.pick(2, 10) {
        drop(service);
        let struck = run.books.say("kill -9");
        service = run.start()?;
        run.expect_resume(struck, struck)?;
        run.flow_for(Duration::from_millis(run.pick(200, 700)))?;
    }
    run.finish(service)
}

/// The worker is restarted whenever it dies, while another process keeps publishing.
pub fn poison(run: &mut Run) -> Result<()> {
    let mut worker = run.start_idle()?;
    run.settings.no_worker = true;
    let publisher = run.begin()?;
    run.settings.no_worker = false;

    // In the midst of a burst, so that it has a full prefetch of neighbours, and a pack to be in.
    publisher.order(Order::Poison(500));
    let (mut crashes, mut restarted) = (0, now());
    // The poison is gone once the queue has been seen empty.
    while crashes == 0 || run.depth(&run.queue()) > 0 {
        if worker.status().is_some() {
            crashes += 1;
            ensure!(crashes <= 3 * MAX_CRASHES, "the worker keeps crashing");
            restarted = run.books.say("the worker has crashed");
            worker = run.spawn()?;
        }
        ensure!(now() < restarted + Duration::from_secs(60), "the worker neither works nor dies");
        std::thread::sleep(Duration::from_millis(10));
    }
    run.expect_resume(restarted, restarted)?;

    run.stop_publishing(&publisher)?;
    run.terminate(publisher)?;
    run.finish(worker)?;
    let ledger = run.books.ledger();
    run.report.require(ledger.is_poison_dead(), "the poison is not in the DLQ");
    run.report.require(ledger.crashes <= MAX_CRASHES, "the poison took too many crashes");
    run.report.notes.push(format!("{} crashes", ledger.crashes));
    Ok(())
}
