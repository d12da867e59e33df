//! Keys in Redis.
//!
//! Handlers put their steps into one list, and a task sends the whole list as one script call
//! whenever the last has been answered. So a round trip serves every handler, and steps on one key
//! keep their order. Only a claim is waited for.
//!
//! The names and values of keys are stored in users' servers. Changing one needs a migration.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, IntoConnectionInfo, RedisResult};
use tokio::sync::{Notify, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{MissedTickBehavior, interval};

use super::{Answer, Unavailable, check_span, random_name};
use crate::backoff::Backoff;
use crate::middleware::Control;
use crate::{Error, lock, millis, secs};

const SCRIPT: &str = include_str!("claims.lua");

/// A server that is silent for this long counts as out.
const TIMEOUT: Duration = secs(3);

/// A Redis or Valkey server for [`Dedup::in_redis`](super::Dedup::in_redis). Each worker opens a
/// connection of its own, and reconnects without end.
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    client: Client,
    prefix: String,
    lease: Duration,
}

impl RedisStore {
    /// Takes a `redis://` or `rediss://` URL, and checks that the server lets us run scripts.
    pub async fn connect(address: impl IntoConnectionInfo) -> Result<Self, Error> {
        let check = async {
            let client = Client::open(address)?;
            let mut connection = connect(&client).await?;
            redis::cmd("EVAL").arg(SCRIPT).arg(0).exec_async(&mut connection).await?;
            RedisResult::Ok(client)
        };
        let client = check
            .await
            .map_err(|cause| Error::Store { what: "Redis".into(), cause: Arc::new(cause) })?;
        Ok(Self { client, prefix: "broker-kit:dedup".into(), lease: secs(10) })
    }

    /// What every key begins with. Brokers or virtual hosts that share a Redis and have queues of
    /// one name need one each. Default: `broker-kit:dedup`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How long a claim outlives a process that crashed or lost Redis. It is renewed while the
    /// handler runs, so it need not cover that. Default: 10 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }
}

/// Without the client, which holds the password.
impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut store = f.debug_struct("RedisStore");
        store.field("prefix", &self.prefix).field("lease", &self.lease).finish_non_exhaustive()
    }
}

type Key = Arc<[u8]>;

pub(super) struct Ledger {
    prefix: Vec<u8>,
    desk: Arc<Desk>,
    courier: Courier,
    /// Started by the first claim, since a worker may be built outside the runtime.
    running: OnceLock<AbortHandle>,
}

/// Where handlers leave their steps for the [`Courier`].
#[derive(Debug, Default)]
struct Desk {
    state: Mutex<State>,
    bell: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// What this worker's handlers hold or have asked for. Redis cannot tell them apart.
    held: HashSet<Key>,
    requests: Vec<Request>,
}

#[derive(Debug)]
struct Request {
    step: Step,
    key: Key,
    /// Dropped unused if the server does not answer.
    reply: Option<oneshot::Sender<Answer<()>>>,
}

/// With its letter in the script.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Step {
    Claim = b'c',
    Done = b'd',
    Release = b'r',
}

impl Ledger {
    pub(super) fn open(
        store: RedisStore,
        scope: &str,
        ttl: Duration,
        worker: &Control,
    ) -> Result<Arc<Self>, Error> {
        let desk = Arc::<Desk>::default();
        let courier = Courier {
            client: store.client,
            connection: None,
            holder: random_name(),
            lease: check_span("lease", store.lease)?,
            ttl,
            desk: desk.clone(),
        };
        let ledger = Arc::new(Self {
            // The length keeps queue `a` with key `b:c` apart from queue `a:b` with key `c`.
            prefix: format!("{}:{}:{scope}:", store.prefix, scope.len()).into(),
            desk,
            courier,
            running: OnceLock::new(),
        });
        let stopping = ledger.clone();
        worker.before_stop(async move { stopping.flush().await });
        Ok(ledger)
    }

    pub(super) async fn claim(&self, key: &[u8]) -> Result<Answer<Claim<'_>>, Unavailable> {
        self.running.get_or_init(|| tokio::spawn(self.courier.clone().run()).abort_handle());
        let key: Key = self.prefix.iter().chain(key).copied().collect();
        let (reply, answer) = oneshot::channel();
        {
            let mut state = lock(&self.desk.state);
            if !state.held.insert(key.clone()) {
                return Ok(Answer::Busy);
            }
            self.desk.post(
                &mut state,
                Request { step: Step::Claim, key: key.clone(), reply: Some(reply) },
            );
        }
        // Made before the wait, so that a handler that is dropped meanwhile gives the key up.
        let mut claim = Claim { desk: &self.desk, key, last_step: Some(Step::Release) };
        let answer = answer.await.map_err(|_| Unavailable)?;
        if !matches!(answer, Answer::Claimed(())) {
            claim.last_step = None;
        }
        Ok(answer.map(|()| claim))
    }

    /// Waits until the steps so far have been tried.
    async fn flush(&self) {
        if self.running.get().is_none() {
            return;
        }
        let (reply, answer) = oneshot::channel();
        // No message has the empty key, so releasing that changes nothing.
        let request =
            Request { step: Step::Release, key: self.prefix[..].into(), reply: Some(reply) };
        self.desk.post(&mut lock(&self.desk.state), request);
        let _ = answer.await;
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.running.get().into_iter().for_each(AbortHandle::abort);
    }
}

impl fmt::Debug for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ledger").finish_non_exhaustive()
    }
}

impl Desk {
    fn post(&self, state: &mut State, request: Request) {
        if state.requests.is_empty() {
            self.bell.notify_one();
        }
        state.requests.push(request);
    }
}

pub(super) struct Claim<'a> {
    desk: &'a Desk,
    key: Key,
    last_step: Option<Step>,
}

impl Claim<'_> {
    pub(super) fn complete(mut self) {
        self.last_step = Some(Step::Done);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.desk.state);
        if let Some((key, step)) = state.held.take(&self.key).zip(self.last_step) {
            self.desk.post(&mut state, Request { step, key, reply: None });
        }
    }
}

/// Carries requests to the server, and renews the leases.
#[derive(Clone)]
struct Courier {
    client: Client,
    connection: Option<MultiplexedConnection>,
    /// Marks this worker's claims.
    holder: String,
    lease: Duration,
    ttl: Duration,
    desk: Arc<Desk>,
}

impl Courier {
    async fn run(mut self) {
        let mut renewals = interval((self.lease / 3).max(millis(1)));
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut batch, mut backoff) = (Vec::new(), Backoff::default());
        loop {
            let renews = tokio::select! {
                biased;
                _ = renewals.tick() => true,
                () = self.desk.bell.notified() => false,
            };
            // Handlers that the last answers woke get to add their next steps.
            tokio::task::yield_now().await;
            self.gather(&mut batch, renews);
            if batch.is_empty() {
                continue;
            }
            match self.deliver(&batch).await {
                Ok(letters) => {
                    backoff = Backoff::default();
                    batch
                        .drain(..)
                        .zip(letters)
                        .for_each(|(request, letter)| request.answer(letter));
                }
                Err(cause) => {
                    tracing::warn!(%cause, "cannot use Redis for deduplication");
                    // A claim that is left behind expires. A success must still be recorded.
                    batch.retain(|request| request.step == Step::Done);
                    backoff.wait().await;
                    self.desk.bell.notify_one();
                }
            }
        }
    }

    fn gather(&self, batch: &mut Vec<Request>, renews: bool) {
        let mut state = lock(&self.desk.state);
        batch.append(&mut state.requests);
        if renews {
            let renewal = |key: &Key| Request { step: Step::Claim, key: key.clone(), reply: None };
            batch.extend(state.held.iter().map(renewal));
        }
    }

    async fn deliver(&mut self, batch: &[Request]) -> RedisResult<Vec<u8>> {
        let steps: Vec<u8> = batch.iter().map(|request| request.step as u8).collect();
        let bytes = batch.iter().map(|request| request.key.len() + 1).sum::<usize>();
        let mut command = redis::Cmd::with_capacity(batch.len() + 7, bytes + SCRIPT.len() + 128);
        command.arg("EVAL").arg(SCRIPT).arg(batch.len());
        for request in batch {
            command.arg(&*request.key);
        }
        command.arg(steps).arg(&self.holder);
        command.arg(self.lease.as_millis() as u64).arg(self.ttl.as_millis() as u64);

        // Servers close idle connections, which is no outage. Every step is safe to repeat.
        if let Some(connection) = &mut self.connection
            && let Ok(letters) = command.query_async(connection).await
        {
            return Ok(letters);
        }
        self.connection = None;
        let mut connection = connect(&self.client).await?;
        let letters = command.query_async(&mut connection).await?;
        self.connection = Some(connection);
        Ok(letters)
    }
}

impl Request {
    fn answer(self, letter: u8) {
        let answer = match letter {
            b'y' => Answer::Claimed(()),
            b'd' => Answer::Done,
            _ => Answer::Busy,
        };
        let _handler_is_gone = self.reply.map(|reply| reply.send(answer));
    }
}

async fn connect(client: &Client) -> RedisResult<MultiplexedConnection> {
    let limits = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(TIMEOUT))
        .set_response_timeout(Some(TIMEOUT));
    client.get_multiplexed_async_connection_with_config(&limits).await
}
