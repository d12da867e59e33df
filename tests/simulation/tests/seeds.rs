//! `SEEDS=17` runs one seed, and `SEEDS=0..1000000` a longer hunt.

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};

use simulation::{Tally, simulate, withstand};

const ENOUGH_FAILURES: usize = 20;

#[test]
fn every_publish_and_call_ends_once_and_truly_and_no_illegal_frame_leaves() {
    run(
        0..3000,
        simulate,
        &[
            "acks saved by a cancel",
            "blocked",
            "channel closed by the broker",
            "channel closed cleanly",
            "channel closes crossed",
            "close timed out",
            "confirmed",
            "connection closed by the broker",
            "connection closed cleanly",
            "connection closes crossed",
            "consumer cancelled by the broker",
            "cut",
            "heartbeats missed",
            "merged ack",
            "nacked",
            "not sent",
            "refused",
            "sent again",
            "transaction ended",
            "unknown",
            "unroutable",
            "written",
        ],
    );
}

#[test]
fn a_lying_broker_causes_no_panic_and_no_hang() {
    let script = |seed: u64| -> Vec<u8> {
        let hash = |index| {
            use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
            BuildHasherDefault::<DefaultHasher>::default().hash_one((seed, index))
        };
        (0..100).flat_map(|index: u64| hash(index).to_le_bytes()).collect()
    };
    run(0..500, |seed| withstand(&script(seed)), &["broker's lie noticed"]);
}

/// The usual seeds must between them reach all of `expected`, or they prove too little.
fn run(usual: Range<u64>, simulate: impl Fn(u64) -> Tally + RefUnwindSafe, expected: &[&str]) {
    let chosen = std::env::var("SEEDS").ok().map(|seeds| parse(&seeds));
    let (mut total, mut failed) = (Tally::new(), Vec::new());
    for seed in chosen.clone().unwrap_or(usual) {
        let Ok(tally) = catch_unwind(|| simulate(seed)) else {
            println!("seed {seed} failed");
            failed.push(seed);
            if failed.len() == ENOUGH_FAILURES {
                break;
            }
            continue;
        };
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
    }
    assert!(failed.is_empty(), "seeds {failed:?} failed; run one alone with SEEDS={}", failed[0]);
    println!("{total:#?}");
    for what in expected {
        assert!(chosen.is_some() || total.contains_key(what), "no seed reached: {what}");
    }
}

fn parse(seeds: &str) -> Range<u64> {
    let number = |text: &str| text.parse().expect("SEEDS is a number, or a range such as 0..100");
    match seeds.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(seeds)..number(seeds) + 1,
    }
}
