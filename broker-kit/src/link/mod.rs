//! A connection that comes back. Recovery lives here alone: `supervisor` keeps a connection up,
//! and [`Link::recover`] restores whatever stood on it.

mod dialer;
mod failover;
mod login;
mod supervisor;
#[cfg(feature = "definitions")]
mod visit;

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once};

use amqp_engine::Connection;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

pub(crate) use self::dialer::Dialer;
pub use self::login::Login;
pub(crate) use self::login::Provider;
use self::supervisor::Supervisor;
use crate::backoff::Backoff;
use crate::broker::Reporter;
use crate::{Error, Event, Problem, after};

/// What one of a [`Broker`](crate::Broker)'s connections is for. They are kept apart because a
/// broker with an alarm stops reading any connection that publishes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Deliveries, acks and declarations. Nothing is ever published on it.
    Consume,
    /// The application's publishes.
    Publish,
    /// Copies of failed messages, on their way to a delay queue or the DLQ.
    Retry,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Consume => "consume",
            Self::Publish => "publish",
            Self::Retry => "retry",
        })
    }
}

#[derive(Debug, Clone)]
enum State {
    /// Not needed yet, or on its very first attempt.
    Unused,
    Up(Connection),
    /// Connected, and either told of an alarm or not yet shown that the last one is over.
    Blocked(Connection),
    Down(Error),
    Closed,
}

/// Opened when first needed, and closed when dropped.
pub(crate) struct Link {
    role: Role,
    dialer: Arc<Dialer>,
    reporter: Reporter,
    state: watch::Sender<State>,
    /// Asks the supervisor to look for a better node.
    doubt: Arc<Notify>,
    started: Once,
    connects: Arc<AtomicU64>,
}

impl Link {
    pub(crate) fn new(role: Role, dialer: Arc<Dialer>, reporter: Reporter) -> Self {
        Self {
            role,
            dialer,
            reporter,
            state: watch::Sender::new(State::Unused),
            doubt: Arc::default(),
            started: Once::new(),
            connects: Arc::default(),
        }
    }

    /// Waits for the first connection. A refusal that time will not cure fails it at once.
    pub(crate) async fn connect(&self) -> Result<(), Error> {
        let deadline = after(Instant::now(), self.dialer.timeout);
        let settled = |state: &State| match state {
            State::Up(_) => true,
            State::Down(cause) => cause.is_permanent(),
            _ => false,
        };
        let _ = timeout_at(deadline, self.watch().wait_for(settled)).await;
        if matches!(*self.state.borrow(), State::Up(_)) { Ok(()) } else { Err(self.why_not_up()) }
    }

    /// Waits until there is a connection that the broker reads from.
    pub(crate) async fn connection(&self) -> Result<Connection, Error> {
        let mut state = self.watch();
        loop {
            match &*state.borrow_and_update() {
                // The supervisor may not have noticed the end yet.
                State::Up(connection)
                    if !matches!(connection.status(), amqp_engine::Status::Closed(_)) =>
                {
                    return Ok(connection.clone());
                }
                State::Closed => return Err(Error::ShutDown),
                _ => {}
            }
            state.changed().await.map_err(|_| Error::ShutDown)?;
        }
    }

    /// Sets something up for the first time: tries until the connect deadline, unless the broker
    /// refuses for good.
    pub(crate) async fn establish<T, F>(
        &self,
        mut set_up: impl FnMut(Connection) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let deadline = after(Instant::now(), self.dialer.timeout);
        let mut backoff = Backoff::default();
        let mut last_error = None;
        let attempts = async {
            loop {
                backoff.wait().await;
                match self.watching(set_up(self.connection().await?)).await {
                    Err(error) if !error.is_permanent() => last_error = Some(error),
                    result => return result,
                }
            }
        };
        let result = timeout_at(deadline, attempts).await;
        result.unwrap_or_else(|_| Err(last_error.unwrap_or_else(|| self.why_not_up())))
    }

    /// Sets `what` up again, however long that takes. It fails only once the link is closed.
    pub(crate) async fn recover<T, F>(
        &self,
        what: &str,
        backoff: &mut Backoff,
        mut set_up: impl FnMut(Connection) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            // The supervisor paces reconnects, so a new connection is tried without delay.
            if matches!(*self.state.borrow(), State::Up(_)) {
                backoff.wait().await;
            } else {
                *backoff = Backoff::default();
            }
            match self.watching(set_up(self.connection().await?)).await {
                Ok(restored) => return Ok(restored),
                Err(cause) => {
                    self.reporter.emit(Event::RecoveryFailed { what: what.to_owned(), cause })
                }
            }
        }
    }

    /// Resolves once the link is known to be down, blocked or closed.
    pub(crate) async fn troubled(&self) {
        let _ = self.watch().wait_for(|state| !matches!(state, State::Unused | State::Up(_))).await;
    }

    pub(crate) fn problem(&self) -> Option<Problem> {
        match *self.state.borrow() {
            State::Unused | State::Up(_) | State::Closed => None,
            State::Blocked(_) => Some(Problem::Blocked(self.role)),
            State::Down(_) => Some(Problem::Disconnected(self.role)),
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn reconnects(&self) -> u64 {
        self.connects.load(std::sync::atomic::Ordering::Relaxed).saturating_sub(1)
    }

    /// Stops reconnecting, and closes cleanly if that can be done by `deadline`.
    pub(crate) async fn close(&self, deadline: Instant) -> Result<(), amqp_engine::Error> {
        let gave_up = amqp_engine::Error::Timeout("shutting down");
        match self.state.send_replace(State::Closed) {
            State::Up(connection) => tokio::select! {
                closed = connection.close() => closed,
                () = sleep_until(deadline) => {
                    connection.abort(gave_up.clone());
                    Err(gave_up)
                }
            },
            // The broker would not read a close, and nothing on this link needs one.
            State::Blocked(connection) => {
                connection.abort(gave_up);
                Ok(())
            }
            State::Unused | State::Down(_) | State::Closed => Ok(()),
        }
    }

    /// Stops reconnecting. The connection closes cleanly once nothing uses it.
    pub(crate) fn abandon(&self) {
        self.state.send_replace(State::Closed);
    }

    fn watch(&self) -> watch::Receiver<State> {
        self.started.call_once(|| {
            let supervisor = Supervisor::new(
                self.role,
                self.dialer.clone(),
                self.reporter.clone(),
                self.state.clone(),
                self.doubt.clone(),
                self.connects.clone(),
            );
            tokio::spawn(supervisor.run());
        });
        self.state.subscribe()
    }

    fn why_not_up(&self) -> Error {
        match &*self.state.borrow() {
            State::Down(cause) => cause.clone(),
            State::Closed => Error::ShutDown,
            State::Unused => amqp_engine::Error::Timeout("connecting").into(),
            State::Up(_) | State::Blocked(_) => {
                amqp_engine::Error::Timeout("waiting for the broker").into()
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.abandon();
    }
}
