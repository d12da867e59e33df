//! The engine's state machine on a fake clock, between a random application and a model broker.
//!
//! ```text
//!  app ──requests──▶ driver (Machine, Reader, Transmit) ◀──bytes──▶ broker
//!   └───────────────────────────▶ ledger ◀─────────────────────────────┘
//! ```
//!
//! Each side writes what it did into the ledger, and checks what it sees against what the other
//! wrote. A breach panics. Nothing is polled unless it was woken, so a lost wake-up shows as work
//! that is left over once the broker has answered everything.

#![forbid(unsafe_code)]

mod app;
mod broker;
mod dice;
mod driver;
mod ledger;
mod signal;
mod world;

use std::collections::BTreeMap;

use dice::Dice;
use world::{Conduct, World};

/// How often each kind of outcome and fault came up.
pub type Tally = BTreeMap<&'static str, u64>;

/// Runs one seed against a broker that fails in every way but keeps to the protocol.
pub fn simulate(seed: u64) -> Tally {
    World::new(Dice::seeded(seed), Conduct::Honest).run(200)
}

/// Runs against a broker that also lies and sends garbage, with every choice taken from `script`.
///
/// From the first lie on, it only checks that nothing panics or hangs, that what leaves is well
/// framed, and that every waiter gets an answer.
pub fn withstand(script: &[u8]) -> Tally {
    World::new(Dice::scripted(script), Conduct::Hostile).run((script.len() / 4).min(500))
}
