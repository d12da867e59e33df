//! Pausing a worker while its downstream is out.
//!
//! ```text
//!  closed ── failures in a row ──▶ open ── cool-down ──▶ probing ── success ──▶ closed
//!                                    ▲──────── anything else ─┘
//! ```

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::{Control, Deferred, Layer, Pause, Service};
use crate::error::require_positive;
use crate::{Error, Failure, FailureKind, Message, after, lock, secs};

/// [Pauses](Control::pause) the worker after several transient failures in a row, so that an
/// outage does not pour the queue into the DLQ. After each cool-down one message probes, and the
/// first that succeeds ends the pause.
///
/// A time-out is a transient failure. A permanent one is the message's own fault, and says nothing
/// either way. While the circuit is open, no message uses a step of its ladder or is redelivered.
#[derive(Debug, Clone)]
#[must_use]
pub struct CircuitBreaker {
    threshold: u32,
    cool_down: Duration,
}

impl CircuitBreaker {
    /// A breaker with the default settings.
    pub fn new() -> Self {
        Self { threshold: 5, cool_down: secs(5) }
    }

    /// How many transient failures in a row open the circuit. A message that fails again with no
    /// other failure in between counts once, so only at 1 can it open the circuit alone. Default: 5.
    pub fn threshold(self, failures: u32) -> Self {
        Self { threshold: failures, ..self }
    }

    /// How long to wait before each probe. Default: 5 s.
    pub fn cool_down(self, cool_down: Duration) -> Self {
        Self { cool_down, ..self }
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::new()
    }
}

impl<Inner: Service> Layer<Inner> for CircuitBreaker {
    type Service = Guarded<Inner>;

    fn wrap(self, inner: Inner, worker: &Control) -> Result<Self::Service, Error> {
        require_positive("threshold", self.threshold)?;
        require_positive("cool_down", self.cool_down)?;
        Ok(Guarded { circuit: Arc::new(Circuit::new(self, worker.clone())), inner })
    }
}

/// A service inside a [`CircuitBreaker`].
#[derive(Debug, Clone)]
pub struct Guarded<Inner> {
    circuit: Arc<Circuit>,
    inner: Inner,
}

impl<Inner: Service> Service for Guarded<Inner> {
    async fn run(self, message: Message) -> Result<(), Failure> {
        let Self { circuit, inner } = self;
        let mut call = circuit
            .admit(Try::of(&message))
            .ok_or_else(|| Deferred::because("the circuit is open"))?;
        let result = match inner.run(message.clone()).await {
            Ok(()) => message.confirm_publishes().await,
            failed => failed,
        };
        call.verdict = match &result {
            Ok(()) => Verdict::Up,
            Err(failure) if Deferred::is(failure) => Verdict::Unknown,
            Err(failure) => match circuit.worker.classify(failure) {
                FailureKind::Transient => Verdict::Down,
                FailureKind::Permanent => Verdict::Unknown,
            },
        };
        result
    }
}

#[derive(Debug)]
struct Circuit {
    settings: CircuitBreaker,
    worker: Control,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// How often it has opened. A call that began before the last time is stale news.
    openings: u64,
    position: Position,
}

#[derive(Debug)]
enum Position {
    Closed {
        failures: u32,
        last: Option<Try>,
    },
    /// There is no next probe while one runs.
    Open {
        next_probe: Option<Instant>,
        _pause: Pause,
    },
}

/// Enough of a message to know its retry by.
#[derive(Debug, Clone, Copy)]
struct Try {
    fingerprint: u64,
    attempt: u32,
}

impl Try {
    fn of(message: &Message) -> Self {
        let id = message.id();
        let marks = (id.as_ref().map(|id| id.as_bytes()), message.body().len());
        let fingerprint = BuildHasherDefault::<DefaultHasher>::default().hash_one(marks);
        Self { fingerprint, attempt: message.attempt() }
    }

    fn repeats(self, earlier: Self) -> bool {
        self.fingerprint == earlier.fingerprint && self.attempt > earlier.attempt
    }
}

/// What a call says of the downstream.
#[derive(Debug, Clone, Copy)]
enum Verdict {
    Up,
    Down,
    Unknown,
}

impl Circuit {
    fn new(settings: CircuitBreaker, worker: Control) -> Self {
        let state = State { openings: 0, position: Position::Closed { failures: 0, last: None } };
        Self { settings, worker, state: Mutex::new(state) }
    }

    fn admit(&self, this: Try) -> Option<Call<'_>> {
        let mut state = lock(&self.state);
        if let Position::Open { next_probe, .. } = &mut state.position {
            next_probe.take_if(|due| *due <= Instant::now())?;
        }
        Some(Call { circuit: self, openings: state.openings, this, verdict: Verdict::Down })
    }

    fn record(&self, openings: u64, this: Try, verdict: Verdict) {
        let CircuitBreaker { threshold, cool_down } = self.settings;
        let cooled_down = || Some(after(Instant::now(), cool_down));
        let mut state = lock(&self.state);
        if state.openings != openings {
            return;
        }
        match (&mut state.position, verdict) {
            (position, Verdict::Up) => *position = Position::Closed { failures: 0, last: None },
            (Position::Open { next_probe, .. }, _) => *next_probe = cooled_down(),
            (Position::Closed { .. }, Verdict::Unknown) => {}
            // One bad message must reach the end of its ladder, which an open circuit would stop.
            (Position::Closed { last: Some(last), .. }, Verdict::Down) if this.repeats(*last) => {}
            (Position::Closed { failures, last }, Verdict::Down) if *failures + 1 < threshold => {
                (*failures, *last) = (*failures + 1, Some(this));
            }
            (position, Verdict::Down) => {
                let next_probe = cooled_down();
                *position = Position::Open { next_probe, _pause: self.worker.pause(cool_down) };
                state.openings += 1;
            }
        }
    }
}

/// Reports when it is dropped, since that is all that the worker's time-out does to it.
struct Call<'a> {
    circuit: &'a Circuit,
    openings: u64,
    this: Try,
    verdict: Verdict,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let verdict = if std::thread::panicking() { Verdict::Unknown } else { self.verdict };
        self.circuit.record(self.openings, self.this, verdict);
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Down, Unknown, Up};
    use super::*;

    const FIRST_TRY: Try = Try { fingerprint: 0, attempt: 1 };

    fn circuit() -> Circuit {
        Circuit::new(CircuitBreaker::new().threshold(3), Control::new("q"))
    }

    /// Says whether the worker is paused after calls with these verdicts.
    fn is_paused_after(circuit: &Circuit, verdicts: &[Verdict]) -> bool {
        for &verdict in verdicts {
            circuit.admit(FIRST_TRY).expect("the call is admitted").verdict = verdict;
        }
        circuit.worker.probe_interval().is_some()
    }

    #[test]
    fn only_failures_in_a_row_open_it() {
        let circuit = circuit();
        assert!(!is_paused_after(&circuit, &[Down, Down, Up, Down, Unknown, Down, Unknown]));
        assert!(is_paused_after(&circuit, &[Down]));
        assert!(circuit.admit(FIRST_TRY).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn one_probe_runs_after_each_cool_down_until_one_succeeds() {
        let circuit = circuit();
        assert!(is_paused_after(&circuit, &[Down; 3]));
        for verdict in [Down, Unknown, Up] {
            tokio::time::advance(secs(4)).await;
            assert!(circuit.admit(FIRST_TRY).is_none());
            tokio::time::advance(secs(1)).await;
            let mut probe = circuit.admit(FIRST_TRY).expect("a probe is due");
            assert!(circuit.admit(FIRST_TRY).is_none());
            probe.verdict = verdict;
        }
        assert!(!is_paused_after(&circuit, &[Down, Down]));
    }

    #[test]
    fn a_call_from_before_the_outage_does_not_close_it() {
        let circuit = circuit();
        let mut slow = circuit.admit(FIRST_TRY).expect("it is closed");
        assert!(is_paused_after(&circuit, &[Down; 3]));
        slow.verdict = Up;
        drop(slow);
        assert!(is_paused_after(&circuit, &[]));
    }
}
