//! The loop that keeps one link connected.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use amqp_engine::{Connection, Credentials, Publish, Status};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::dialer::{Dialed, Dialer};
use super::failover::better_node;
use super::{Login, Role, State};
use crate::backoff::Backoff;
use crate::broker::Reporter;
use crate::{Error, Event, millis};

/// However short a secret's life, the provider is not asked more often than this.
const MIN_REFRESH_INTERVAL: Duration = millis(100);

pub(super) struct Supervisor {
    role: Role,
    dialer: Arc<Dialer>,
    reporter: Reporter,
    state: watch::Sender<State>,
    doubt: Arc<Notify>,
    connects: Arc<AtomicU64>,
}

impl Supervisor {
    pub(super) fn new(
        role: Role,
        dialer: Arc<Dialer>,
        reporter: Reporter,
        state: watch::Sender<State>,
        doubt: Arc<Notify>,
        connects: Arc<AtomicU64>,
    ) -> Self {
        Self { role, dialer, reporter, state, doubt, connects }
    }

    /// Runs until the link is closed, which may be at any point.
    pub(super) async fn run(self) {
        let mut state = self.state.subscribe();
        tokio::select! {
            biased;
            _ = state.wait_for(|state| matches!(state, State::Closed)) => {}
            never = self.keep_connected() => match never {},
        }
    }

    async fn keep_connected(&self) -> Infallible {
        let role = self.role;
        let mut backoff = Backoff::default();
        let mut blocked = false;
        let mut successor = None;
        loop {
            let failed = |cause: Error| {
                self.set(State::Down(cause.clone()));
                self.reporter.emit(Event::ConnectFailed { role, cause });
            };
            let Dialed { connection, index, node, login } = match successor.take() {
                Some(dialed) => dialed,
                None => self.dialer.dial(role, &mut backoff, failed).await,
            };
            let since = Instant::now();
            self.connects.fetch_add(1, Ordering::Relaxed);
            self.reporter.emit(Event::Connected { role, node });

            let cause = tokio::select! {
                cause = self.follow(&connection, &mut blocked) => cause,
                never = self.refresh_login(&connection, login) => match never {},
                dialed = better_node(&self.dialer, role, index, &self.doubt) => {
                    successor = Some(dialed);
                    connection.abort(amqp_engine::Error::Timeout("on a node that is cut off from its cluster"));
                    connection.closed().await
                }
            };
            self.set(State::Down(cause.clone().into()));
            self.reporter.emit(Event::Disconnected { role, cause });
            backoff.held_for(since.elapsed());
        }
    }

    /// Mirrors the connection's status until it ends. `blocked` carries over between connections.
    async fn follow(&self, connection: &Connection, blocked: &mut bool) -> amqp_engine::Error {
        let role = self.role;
        // The broker tells a new connection of an alarm only once it has published. By then a
        // backlog would sit in its socket, neither sent nor withdrawable.
        if *blocked {
            self.set(State::Blocked(connection.clone()));
            tokio::select! {
                () = probe(connection) => {}
                never = self.watchdog(connection) => match never {},
            }
        }

        let mut status = connection.watch_status();
        loop {
            let current = status.borrow_and_update().clone();
            match current {
                Status::Closed(cause) => return cause,
                Status::Blocked(reason) => {
                    self.set(State::Blocked(connection.clone()));
                    if !std::mem::replace(blocked, true) {
                        self.reporter.emit(Event::Blocked { role, reason });
                    }
                }
                _ => {
                    self.set(State::Up(connection.clone()));
                    if std::mem::take(blocked) {
                        self.reporter.emit(Event::Unblocked { role });
                    }
                }
            }
            tokio::select! {
                _ = status.changed() => {}
                never = self.watchdog(connection), if *blocked => match never {},
            }
        }
    }

    /// Ends a connection that stays blocked. Retry copies are exempt: each new connection would
    /// send them again, and they would multiply.
    async fn watchdog(&self, connection: &Connection) -> Infallible {
        if self.role == Role::Publish {
            sleep(self.dialer.blocked_timeout).await;
            connection.abort(amqp_engine::Error::Timeout("waiting for the broker to unblock"));
        }
        pending().await
    }

    async fn refresh_login(&self, connection: &Connection, mut login: Option<Login>) -> Infallible {
        while let Some(Login { credentials: current, valid_for: Some(lifetime) }) = login {
            sleep((lifetime / 3 * 2).max(MIN_REFRESH_INTERVAL)).await;
            let mut backoff = Backoff::default();
            login = loop {
                backoff.wait().await;
                match self.renew(connection, &current).await {
                    Ok(renewed) => break renewed,
                    Err(cause) => self
                        .reporter
                        .emit(Event::RecoveryFailed { what: "credentials".into(), cause }),
                }
            };
        }
        pending().await
    }

    async fn renew(
        &self,
        connection: &Connection,
        current: &Credentials,
    ) -> Result<Option<Login>, Error> {
        // In a task of its own, so that a provider's panic does not end the supervisor.
        let dialer = self.dialer.clone();
        let login = tokio::spawn(async move { dialer.login().await }).await;
        let login = login.map_err(|panic| Error::Credentials(Arc::new(panic)))??;
        match (login.as_ref().map(|login| &login.credentials), current) {
            (
                Some(Credentials::Plain { user, password }),
                Credentials::Plain { user: same, .. },
            ) if user == same => {
                connection.update_secret(password, "renewal").await?;
            }
            // A live connection cannot change its user.
            _ => connection.close().await?,
        }
        Ok(login)
    }

    fn set(&self, next: State) {
        self.state.send_if_modified(|state| {
            let is_open = !matches!(state, State::Closed);
            if is_open {
                *state = next;
            }
            is_open
        });
    }
}

/// Returns once the broker has read a publish on `connection`, or the connection has ended.
///
/// The message routes nowhere. A refusal for lack of permission is as good an answer as a confirm.
async fn probe(connection: &Connection) {
    let message = Publish::new("", "", "probe").allow_unroutable();
    if let Ok(channel) = connection.open_channel().await
        && let Ok(confirm) = channel.publish(&message).await
    {
        let _ = confirm.await;
    }
}
