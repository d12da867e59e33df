//! Keys in the transaction that has the effect.
//!
//! The table is in users' databases. Changing it needs a migration.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{PgPool, PgTransaction, SqlStr};
use tokio::time::Instant;

use super::key::Keys;
use super::{DEFAULT_TTL, check_span};
use crate::postgres::TableName;
use crate::{Error, Failure, Message, lock, secs};

/// Inserts the key, or takes over one that has expired. It waits for a twin's open transaction.
const RECORD: &str = "INSERT INTO {table} AS inbox (queue, key, expires_at)
    VALUES ($1, $2, now() + make_interval(secs => $3))
    ON CONFLICT (queue, key) DO UPDATE SET expires_at = excluded.expires_at
    WHERE inbox.expires_at <= now()";

/// In small steps that wait for nobody, so that no handler waits for long behind one.
const PRUNE: &str = "DELETE FROM {table} WHERE ctid = ANY (ARRAY (
    SELECT ctid FROM {table} WHERE expires_at <= now() LIMIT 10000 FOR UPDATE SKIP LOCKED))";

const PRUNE_INTERVAL: Duration = secs(60);

/// Makes an effect in PostgreSQL happen once: the message's key is committed with it, or not at all.
///
/// ```no_run
/// use broker_kit::dedup::{Arrival, Inbox};
/// use broker_kit::{Json, Message, sqlx};
///
/// # async fn run(broker: broker_kit::Broker, pool: sqlx::PgPool) -> Result<(), broker_kit::Error> {
/// let inbox = Inbox::builder(pool.clone()).await?;
/// broker
///     .worker("accounts.credit")
///     .start(move |Json(cents): Json<i64>, message: Message| async move {
///         let mut transaction = pool.begin().await?;
///         if inbox.record(&mut transaction, &message).await? == Arrival::First {
///             sqlx::query("UPDATE account SET cents = cents + $1")
///                 .bind(cents)
///                 .execute(&mut *transaction)
///                 .await?;
///         }
///         Ok(transaction.commit().await?)
///     })
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Inbox(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pool: PgPool,
    keys: Keys,
    ttl: Duration,
    record: SqlStr,
    prune: SqlStr,
    next_prune: Mutex<Instant>,
}

/// Whether a message is to be handled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use = "a duplicate must not have its effect again"]
pub enum Arrival {
    /// Its key is new, or it has none.
    First,
    /// A transaction with its key has committed.
    Duplicate,
}

impl Inbox {
    /// An inbox in `pool`'s database. Await it, after any settings; that creates its table unless
    /// it is there.
    pub fn builder(pool: PgPool) -> InboxBuilder {
        let name = TableName::new("broker_kit_inbox");
        InboxBuilder { pool, name, keys: Keys::MessageId, ttl: DEFAULT_TTL }
    }

    /// Records the message's key, for its queue, in `transaction`. If another transaction has the
    /// key and is still open, this waits for its end.
    pub async fn record(
        &self,
        transaction: &mut PgTransaction<'_>,
        message: &Message,
    ) -> Result<Arrival, Failure> {
        if message.queue().is_empty() {
            return Err(Failure::permanent("an inbox needs a queue with a name of its own"));
        }
        let Some(key) = self.0.keys.of(message)? else { return Ok(Arrival::First) };
        self.prune_if_due();
        let recorded = sqlx::query(self.0.record.clone())
            .bind(message.queue())
            .bind(&*key)
            .bind(self.0.ttl.as_secs_f64())
            .execute(&mut **transaction)
            .await
            .map_err(Failure::transient)?;
        if recorded.rows_affected() > 0 {
            return Ok(Arrival::First);
        }
        message.0.origin.control.count_duplicate();
        Ok(Arrival::Duplicate)
    }

    fn prune_if_due(&self) {
        let (mut next_prune, now) = (lock(&self.0.next_prune), Instant::now());
        if now < *next_prune {
            return;
        }
        *next_prune = now + PRUNE_INTERVAL;
        let inbox = self.0.clone();
        tokio::spawn(async move {
            loop {
                match sqlx::query(inbox.prune.clone()).execute(&inbox.pool).await {
                    Ok(deleted) if deleted.rows_affected() > 0 => {}
                    Ok(_) => break,
                    Err(cause) => break tracing::warn!(%cause, "cannot prune the inbox"),
                }
            }
        });
    }
}

/// The settings of an [`Inbox`]. Await it to get one.
#[derive(Debug)]
#[must_use = "await it to get the inbox"]
pub struct InboxBuilder {
    pool: PgPool,
    name: TableName,
    keys: Keys,
    ttl: Duration,
}

impl InboxBuilder {
    /// The table's name, taken literally. Default: `broker_kit_inbox`.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.name.table = name.into();
        self
    }

    /// The schema that the table is in, which must exist. Default: by the search path.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.name.schema = Some(name.into());
        self
    }

    /// How long a key is remembered. Default: 24 h.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// As [`Dedup::key`](super::Dedup::key).
    pub fn key<K: Into<Vec<u8>>>(
        self,
        function: impl Fn(&Message) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self { keys: Keys::by(function), ..self }
    }
}

impl IntoFuture for InboxBuilder {
    type Output = Result<Inbox, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Self { pool, name, keys, ttl } = self;
            let ttl = check_span("ttl", ttl)?;
            let table =
                name.open(&pool, include_str!("inbox.sql"), "queue, key, expires_at").await?;
            let (record, prune) = (table.sql(RECORD), table.sql(PRUNE));
            let next_prune = Mutex::new(Instant::now());
            Ok(Inbox(Arc::new(Shared { pool, keys, ttl, record, prune, next_prune })))
        })
    }
}
