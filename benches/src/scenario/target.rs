//! What the engine and the kit are meant to reach, and whether they did.

use std::fmt;

use super::Client;
use crate::report::{Figures, Row};

/// "The peer" is whichever of lapin and amqprs did better on the figure in question.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    RateTimesPeer(f64),
    RateTimesRaw(f64),
    RateTimesEngine(f64),
    RateTimesKit(f64),
    RateOver(f64),
    CpuTimesPeer(f64),
    /// p50 and p99 both within 10% of raw.
    LatencyNearRaw,
    P99TimesPeer(f64),
    /// p99 half the peer's, or within 10% of raw.
    P99HalfPeerOrNearRaw,
    P99UnderMicros(f64),
    /// Under 100 µs of CPU a second.
    NoIdleCpu,
}

const NEAR: f64 = 1.1;

impl Goal {
    /// `None` when the run left out a client that the goal refers to.
    pub fn is_met(self, own: &Figures, row: &Row) -> Option<bool> {
        let raw = row.figures(Client::Raw);
        Some(match self {
            Self::RateTimesPeer(times) => own.msgs_per_s >= times * row.best_peer_rate()?,
            Self::RateTimesRaw(times) => own.msgs_per_s >= times * raw?.msgs_per_s,
            Self::RateTimesEngine(times) => {
                own.msgs_per_s >= times * row.figures(Client::Engine)?.msgs_per_s
            }
            Self::RateTimesKit(times) => {
                own.msgs_per_s >= times * row.figures(Client::Kit)?.msgs_per_s
            }
            Self::RateOver(rate) => own.msgs_per_s > rate,
            Self::CpuTimesPeer(times) => {
                own.cpu_us_per_msg? <= times * row.lowest_of_peers(|peer| peer.cpu_us_per_msg)?
            }
            Self::LatencyNearRaw => {
                own.p50_us? <= NEAR * raw?.p50_us? && own.p99_us? <= NEAR * raw?.p99_us?
            }
            Self::P99TimesPeer(times) => {
                own.p99_us? <= times * row.lowest_of_peers(|peer| peer.p99_us)?
            }
            Self::P99HalfPeerOrNearRaw => {
                Self::P99TimesPeer(0.5).is_met(own, row)? || own.p99_us? <= NEAR * raw?.p99_us?
            }
            Self::P99UnderMicros(limit) => own.p99_us? < limit,
            Self::NoIdleCpu => own.cpu_us_per_s < 100.0,
        })
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RateTimesPeer(times) => write!(f, "{times}x peer"),
            Self::RateTimesRaw(times) => write!(f, "{times}x raw"),
            Self::RateTimesEngine(times) => write!(f, "{times}x engine"),
            Self::RateTimesKit(times) => write!(f, "{times}x kit"),
            Self::RateOver(rate) => write!(f, "over {} M/s", rate / 1e6),
            Self::CpuTimesPeer(times) => write!(f, "CPU {times}x peer"),
            Self::LatencyNearRaw => write!(f, "p50 and p99 {NEAR}x raw"),
            Self::P99TimesPeer(times) => write!(f, "p99 {times}x peer"),
            Self::P99HalfPeerOrNearRaw => write!(f, "p99 0.5x peer or {NEAR}x raw"),
            Self::P99UnderMicros(limit) => write!(f, "p99 under {} ms", limit / 1e3),
            Self::NoIdleCpu => write!(f, "CPU under 100 µs/s"),
        }
    }
}
