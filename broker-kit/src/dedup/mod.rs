//! Handling each message once, although it may arrive twice.
//!
//! [`Dedup`] is middleware that remembers keys in memory, or in Redis (feature `redis`). For an
//! effect in PostgreSQL that must never happen twice, `Inbox` (feature `postgres`) records the key
//! in the transaction that has the effect.

#[cfg(feature = "postgres")]
mod inbox;
mod key;
mod memory;
#[cfg(feature = "redis")]
mod redis;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[cfg(feature = "postgres")]
pub use self::inbox::{Arrival, Inbox, InboxBuilder};
use self::key::Keys;
use self::memory::Memory;
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
use crate::backoff::Backoff;
use crate::error::require_positive;
use crate::middleware::{Control, Deferred, Layer, Pause, Service};
use crate::{Error, Failure, Message, lock, millis, rpc, secs};

const DEFAULT_TTL: Duration = secs(24 * 60 * 60);

/// How often a worker tries a store that is out.
const PROBE_INTERVAL: Duration = secs(1);

/// Middleware that acks a message unhandled if its key was handled on this queue before.
///
/// The key is the `message_id` unless [`key`](Self::key) says otherwise, and a message without one
/// is handled. A key counts as done only once the handler has succeeded and its publishes are
/// confirmed, so a retry, a redelivery after a crash and a replay from the DLQ all run. A duplicate
/// that arrives while its twin runs waits for the outcome. While the store is out, the worker
/// [pauses](Control::pause). Replies are not kept, so the caller of a duplicate
/// [request](crate::rpc) gets the failure "already handled".
///
/// ```no_run
/// # use broker_kit::dedup::Dedup;
/// # async fn run(broker: broker_kit::Broker) -> Result<(), broker_kit::Error> {
/// broker
///     .worker("mail.send")
///     .layer(Dedup::in_memory(100_000))
///     .start(|_: String| async { Ok(()) })
///     .await?;
/// # Ok(()) }
/// ```
///
/// Clones share the store.
#[derive(Debug, Clone)]
#[must_use]
pub struct Dedup {
    store: Store,
    keys: Keys,
    ttl: Duration,
}

#[derive(Debug, Clone)]
enum Store {
    Memory(Arc<Memory>),
    #[cfg(feature = "redis")]
    Redis(Box<RedisStore>),
}

impl Dedup {
    /// Remembers the last `capacity` keys in this process, at under 200 bytes each.
    pub fn in_memory(capacity: usize) -> Self {
        Self::new(Store::Memory(Arc::new(Memory::new(capacity))))
    }

    /// Remembers keys in Redis, where all replicas see them.
    #[cfg(feature = "redis")]
    pub fn in_redis(store: RedisStore) -> Self {
        Self::new(Store::Redis(Box::new(store)))
    }

    /// How long a key is remembered after its message was handled. Default: 24 h.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// Takes the key from `function`. A key that is blank counts as none, and one of over 1,024
    /// bytes fails its message permanently.
    pub fn key<K: Into<Vec<u8>>>(
        self,
        function: impl Fn(&Message) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self { keys: Keys::by(function), ..self }
    }

    fn new(store: Store) -> Self {
        Self { store, keys: Keys::MessageId, ttl: DEFAULT_TTL }
    }
}

impl<Inner: Service> Layer<Inner> for Dedup {
    type Service = Deduplicated<Inner>;

    fn wrap(self, inner: Inner, worker: &Control) -> Result<Self::Service, Error> {
        let Self { store, keys, ttl } = self;
        let ttl = check_span("ttl", ttl)?;
        // Every subscriber to a broadcast must see each message, and their queues have no names.
        let scope = match worker.queue() {
            "" => random_name(),
            queue => queue.to_owned(),
        };
        let ledger = match store {
            Store::Memory(memory) => {
                require_positive("capacity", memory.capacity())?;
                Ledger::Memory(memory::Ledger::new(memory, scope, ttl))
            }
            #[cfg(feature = "redis")]
            Store::Redis(store) => Ledger::Redis(redis::Ledger::open(*store, &scope, ttl, worker)?),
        };
        let filter = Filter { keys, ledger, worker: worker.clone(), outage: Outage::default() };
        Ok(Deduplicated { filter: Arc::new(filter), inner })
    }
}

/// A service inside a [`Dedup`].
#[derive(Debug, Clone)]
pub struct Deduplicated<Inner> {
    filter: Arc<Filter>,
    inner: Inner,
}

impl<Inner: Service> Service for Deduplicated<Inner> {
    async fn run(self, message: Message) -> Result<(), Failure> {
        let Self { filter, inner } = self;
        let Some(key) = filter.keys.of(&message)? else {
            if filter.outage.is_on.load(Ordering::Relaxed) {
                // This may be the probe, and must be able to end the pause.
                let _ = filter.claim(b"", &message).await;
            }
            return inner.run(message.clone()).await;
        };
        let Some(claim) = filter.claim(&key, &message).await? else {
            filter.worker.count_duplicate();
            if filter.worker.replies() {
                rpc::report_failure(message, "already handled".into()).await;
            }
            return Ok(());
        };
        inner.run(message.clone()).await?;
        message.confirm_publishes().await?;
        claim.complete();
        Ok(())
    }
}

#[derive(Debug)]
struct Filter {
    keys: Keys,
    ledger: Ledger,
    worker: Control,
    outage: Outage,
}

impl Filter {
    /// Waits while another handler has `key`. `None` if it is done.
    async fn claim(&self, key: &[u8], message: &Message) -> Result<Option<Claim<'_>>, Failure> {
        let mut backoff = Backoff::default();
        loop {
            let answer = match &self.ledger {
                Ledger::Memory(ledger) => Ok(ledger.claim(key).map(Claim::Memory)),
                #[cfg(feature = "redis")]
                Ledger::Redis(ledger) => {
                    ledger.claim(key).await.map(|answer| answer.map(Claim::Redis))
                }
            };
            match self.outage.observe(answer, &self.worker)? {
                Answer::Claimed(claim) => return Ok(Some(claim)),
                Answer::Done => return Ok(None),
                Answer::Busy => self.worker.wait(message, backoff.wait()).await?,
            }
        }
    }
}

/// One worker's view of its store.
#[derive(Debug)]
enum Ledger {
    Memory(memory::Ledger),
    #[cfg(feature = "redis")]
    Redis(Arc<redis::Ledger>),
}

/// What a store says to a claim.
#[derive(Debug)]
enum Answer<C> {
    Claimed(C),
    /// Another handler has it.
    Busy,
    Done,
}

impl<C> Answer<C> {
    fn map<D>(self, change: impl FnOnce(C) -> D) -> Answer<D> {
        match self {
            Self::Claimed(claim) => Answer::Claimed(change(claim)),
            Self::Busy => Answer::Busy,
            Self::Done => Answer::Done,
        }
    }
}

/// The right to handle a key. Dropping it gives the key up.
enum Claim<'a> {
    Memory(memory::Claim<'a>),
    #[cfg(feature = "redis")]
    Redis(redis::Claim<'a>),
}

impl Claim<'_> {
    fn complete(self) {
        match self {
            Self::Memory(claim) => claim.complete(),
            #[cfg(feature = "redis")]
            Self::Redis(claim) => claim.complete(),
        }
    }
}

/// The store did not answer.
#[derive(Debug)]
struct Unavailable;

/// Keeps the worker paused from a claim that gets no answer until one that does.
#[derive(Debug, Default)]
struct Outage {
    pause: Mutex<Option<Pause>>,
    /// Spares the lock while all is well.
    is_on: AtomicBool,
}

impl Outage {
    fn observe<T>(&self, answer: Result<T, Unavailable>, worker: &Control) -> Result<T, Failure> {
        if answer.is_err() || self.is_on.load(Ordering::Relaxed) {
            let mut pause = lock(&self.pause);
            *pause = answer.is_err().then(|| worker.pause(PROBE_INTERVAL));
            self.is_on.store(pause.is_some(), Ordering::Relaxed);
        }
        answer.map_err(|Unavailable| Deferred::because("the deduplication store is out"))
    }
}

/// Refuses what a store would round to nothing, and cuts what it could not add to its clock.
fn check_span(setting: &'static str, span: Duration) -> Result<Duration, Error> {
    match span < millis(1) {
        true => Err(Error::setting(setting, "must be 1 ms or more")),
        false => Ok(span.min(crate::worker::MAX_DELAY)),
    }
}

/// A name that nothing else has, in any process.
fn random_name() -> String {
    crate::publisher::Ids::new().next().map(char::from).iter().collect()
}
