//! The network between the service and the broker fails.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use broker_kit_tests::proxy::{Direction, Fault, Schedule};
use broker_kit_tests::{Proxy, RabbitMq};

use super::SHORT_HEARTBEAT;
use crate::record::{Time, now};
use crate::run::Run;

pub fn damaged_tcp(run: &mut Run) -> Result<()> {
    damaged(run, run.node().address(), RabbitMq::url_at)
}

pub fn damaged_tls(run: &mut Run) -> Result<()> {
    let node = run.node();
    damaged(run, node.tls_address(), |proxy| node.tls_url_at(proxy))
}

fn damaged(run: &mut Run, server: SocketAddr, url: impl Fn(SocketAddr) -> String) -> Result<()> {
    // At most about a second of traffic, so that each connection meets a fault twice a second.
    let gap = 1..=u64::from(run.rate()) * 400;
    let faults =
        vec![Fault::Cut, Fault::Stall(Duration::from_millis(300)), Fault::Dribble { bytes: 150 }];
    let schedule = Schedule { seed: run.seed, direction: Direction::Both, gap, faults };
    let proxy = Proxy::with_schedule(server, schedule)?;
    run.settings.url = vec![url(proxy.address())];

    let service = run.begin()?;
    for each in 1..=run.pick(3, 20) {
        run.wait("the proxy has done its damage", |_| {
            let counts = proxy.counts();
            counts.cuts.min(counts.stalls).min(counts.dribbles) >= each
        })?;
    }
    proxy.end_schedule();
    proxy.cut_all();
    let struck = run.books.say("the last cut");
    run.expect_resume(struck, struck)?;

    let counts = proxy.counts();
    let (cuts, stalls, dribbles) = (counts.cuts, counts.stalls, counts.dribbles);
    run.report.notes.push(format!("{cuts} cuts, {stalls} stalls, {dribbles} dribbles"));
    run.finish(service)
}

/// A firewall forgets the open connections, and tells neither end.
pub fn silent_stall(run: &mut Run) -> Result<()> {
    let proxy = Proxy::start(run.node().address())?;
    run.settings.url = vec![RabbitMq::url_at(proxy.address())];
    run.shorten_heartbeat(SHORT_HEARTBEAT);
    let service = run.begin()?;
    proxy.stall_open_connections();
    let struck = run.books.say("the connections fall silent");
    let detected = expect_detection(run, struck)?;
    run.expect_resume(struck, detected)?;
    run.finish(service)
}

/// Waits until the service has given up both of its main connections. Gives the time of the first.
pub(super) fn expect_detection(run: &mut Run, struck: Time) -> Result<Time> {
    let mut detected = now();
    run.wait("the silence is noticed", |ledger| {
        let mut since = ledger.disconnects.iter().filter(|at| **at > struck);
        since.next().inspect(|first| detected = **first).and(since.next()).is_some()
    })?;
    let took = detected - struck;
    run.report.require(took < SHORT_HEARTBEAT * 5 / 2, "the silence was noticed late");
    run.report.notes.push(format!("noticed after {took:.1?} (heartbeat {SHORT_HEARTBEAT:?})"));
    Ok(detected)
}
