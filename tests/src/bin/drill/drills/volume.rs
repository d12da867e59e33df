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
/// With `--quick` it is one million.
pub fn ten_million(run: &mut Run) -> Result<()> {
    const BURST: u32 = 20_000;
    /// In MiB: what the pools of recycled buffers can hold, 5 for each of two publish logs and 8 for reading.
    const FLAT: f64 = 18.0;
    /// The default limits on publishes, parked messages and prefetched packs.
    const LIMITS: f64 = BUDGET + 64.0 + 12.5;
    let fifth: u32 = run.pick(10, 100);
    let service = run.begin()?;
    run.let_queues_settle();
    service.order(Order::Slow(0));

    service.order(Order::Pace(0));
    run.wait("the steady load has ended", |ledger| ledger.outstanding() == 0)?;
    let before = run.books.ledger().offers.total as u32;

    let began = now();
    let mut heap = Vec::new();
    for index in 1..=5 * fifth {
        service.order(Order::Burst(BURST));
        // The backlog is kept short, so that the broker's own memory is no part of the drill.
        catch_up(run, before + (index - 1) * BURST, 2 * BURST)?;
        if index % fifth == fifth / 2 {
            catch_up(run, before + index * BURST, 1000)?;
            heap.push(heap_at_rest(run));
        } else if index % fifth == 0 && index < 5 * fifth {
            run.books.say(format!("ending the broker after {} messages", index * BURST));
            let end = if index % (2 * fifth) == 0 { RabbitMq::stop } else { RabbitMq::kill };
            end(run.node());
            service.order(Order::Burst(1));
            // New messages stand behind a backlog, so any message shows that flow has resumed.
            run.restart_broker(began)?;
        }
    }
    catch_up(run, before + 5 * fifth * BURST, BURST)?;

    let (peak, took, stalls) = (service.peak_memory()?, now() - began, run.books.ledger().stalls);
    let peak_heap = run.books.ledger().peak_heap;
    run.report.require(heap[4] <= heap[0] + FLAT, "memory grew");
    run.report.require(peak <= LIMITS + ALLOWANCE, "the service outgrew its limits");
    run.report.notes.push(format!(
        "heap by fifth {heap:.1?} MiB, its peak {peak_heap:.0}, resident peak {peak:.0}; {stalls} stalls; {took:.0?}"
    ));
    run.finish(service)
}

/// Waits until `count` publishes have ended, and at most `backlog` messages await their first attempt.
fn catch_up(run: &Run, count: u32, backlog: u32) -> Result<()> {
    run.wait("the worker catches up", |ledger| {
        ledger.offers.total >= count.into()
            && ledger.seen + u64::from(backlog) >= ledger.confirms.total
    })
}

/// The least over two seconds, since the retries go on.
fn heap_at_rest(run: &Run) -> f64 {
    let sample = |_| {
        sleep(Duration::from_millis(50));
        run.books.ledger().heap
    };
    (0..40).map(sample).fold(f64::MAX, f64::min)
}
