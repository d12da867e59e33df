//! Memory stays bounded, however fast or long the service runs.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use broker_kit_tests::proxy::{Direction, Fault, Schedule};
use broker_kit_tests::{Proxy, RabbitMq};

use crate::record::{Order, now};
use crate::run::Run;

/// The kit's default limit on bytes in flight, and what a publisher may use beyond it, in MiB.
const BUDGET: f64 = 32.0;
const ALLOWANCE: f64 = 20.0;

/// The publisher loops without pause, behind a proxy that lets about 10 MiB a second through.
pub fn fast_publisher(run: &mut Run) -> Result<()> {
    /// Large enough that the limit on bytes holds before that on messages, and small enough to pack.
    const BODY_SIZE: usize = 8 << 10;
    let throttle = Schedule {
        seed: run.seed,
        direction: Direction::ToServer,
        gap: 256 << 10..=256 << 10,
        faults: vec![Fault::Stall(Duration::from_millis(25))],
    };
    let proxy = Proxy::with_schedule(run.node().address(), throttle)?;
    let worker = run.start_idle()?;
    run.settings.url = vec![RabbitMq::url_at(proxy.address())];
    (run.settings.no_worker, run.settings.body_size) = (true, BODY_SIZE);
    let publisher = run.start_idle()?;
    let idle = publisher.memory()?;

    let began = run.books.say("publishing without pause");
    publisher.order(Order::Burst(u32::MAX));
    run.check_packs()?;
    let budget = (BUDGET as u64) * (1 << 20) / BODY_SIZE as u64;
    for share in 1..=run.pick(1, 6) {
        run.wait("the budget has turned over", |ledger| ledger.confirms.total >= share * budget)?;
    }
    let ended = now();
    proxy.end_schedule();
    run.stop_publishing(&publisher)?;
    let grown = publisher.peak_memory()? - idle;
    run.terminate(publisher)?;

    // Until its budget is full, the publisher runs at its own speed.
    let ledger = run.books.ledger();
    let windows = (0..100).map(|step| began + Duration::from_millis(step * 10));
    let own = windows.map(|at| ledger.offers.rate(at, at + Duration::from_millis(20)));
    let ratio = own.fold(0.0, f64::max) / ledger.confirms.rate(began, ended);
    drop(ledger);
    run.report.require(ratio >= 10.0, "the publisher was not ten times faster than the broker");
    run.report.require(grown >= BUDGET * 0.9, "the publisher never filled its budget");
    run.report.require(grown <= BUDGET + ALLOWANCE, "the publisher outgrew its budget");
    run.report.notes.push(format!("{ratio:.0} times faster, grew by {grown:.1} MiB"));
    run.finish(worker)
}

/// One service publishes and handles them all, while the broker is killed or restarted four times.
pub fn ten_million(run: &mut Run) -> Result<()> {
    const BURSTS: u32 = 500;
    /// Two bytes for each message would show.
    const FLAT: f64 = 16.0;
    let burst = run.pick(400, 10_000_000 / BURSTS);
    let service = run.begin()?;
    run.let_queues_settle();
    service.order(Order::Slow(0));

    let began = now();
    let mut memory = Vec::new();
    for index in 0..BURSTS {
        // The backlog is kept short, so that the broker's own memory is no part of the drill.
        let due = u64::from(index.saturating_sub(3) * burst) * 94 / 100;
        run.wait("the worker catches up", |ledger| ledger.handlings.total >= due)?;
        service.order(Order::Burst(burst));
        memory.push(service.memory()?);
        if index > 0 && index % (BURSTS / 5) == 0 {
            sleep(Duration::from_millis(50));
            run.books.say(format!("ending the broker after {} messages", index * burst));
            let end = if index % (2 * BURSTS / 5) == 0 { RabbitMq::stop } else { RabbitMq::kill };
            end(run.node());
            // New messages stand behind a backlog, so any message shows that flow has resumed.
            run.restart_broker(began)?;
        }
    }
    service.order(Order::Pace(0));
    run.wait("the last burst has left", |ledger| ledger.offers.total >= (BURSTS * burst).into())?;

    let fifths: Vec<_> = memory.chunks_mut(BURSTS as usize / 5).map(median).collect();
    let (peak, took) = (service.peak_memory()?, now() - began);
    run.report.require(fifths[4] <= fifths[0] + FLAT, "memory grew");
    run.report.notes.push(format!("MiB by fifth {fifths:.0?}, peak {peak:.0}; {took:.0?}"));
    run.finish(service)
}

fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
