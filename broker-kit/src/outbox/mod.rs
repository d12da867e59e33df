//! Publishing if, and only if, a PostgreSQL transaction commits.
//!
//! [`Outbox::enqueue`] writes a message as a row, in the caller's transaction. A [`Relay`], in this
//! process or another, publishes the row and deletes it once the broker has confirmed and routed it.
//!
//! ```no_run
//! use broker_kit::outbox::Outbox;
//! use broker_kit::{Broker, Json, sqlx};
//!
//! # async fn run(broker: Broker, pool: sqlx::PgPool) -> Result<(), broker_kit::BoxError> {
//! let outbox = Outbox::builder(pool.clone()).await?;
//! outbox.relay(&broker).start().await?;
//!
//! let mut transaction = pool.begin().await?;
//! sqlx::query("INSERT INTO orders VALUES (7)").execute(&mut *transaction).await?;
//! outbox.enqueue(&mut transaction, "orders.events", "orders.order.created", Json(7)).await?;
//! transaction.commit().await?;
//! # Ok(()) }
//! ```

mod lane;
mod relay;
mod row;
mod wake;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{PgConnection, PgPool, SqlStr};

pub use self::relay::{Relay, RelayBuilder, RelayStats};
use self::row::Draft;
use crate::postgres::{Table, TableName};
use crate::{Broker, Error, Outgoing};

const COLUMNS: &str = "id, version, exchange, routing_key, mandatory, message_id, properties, \
    body, created_at, failures, retry_at, last_error";

/// `$8` is the table's name, or null if nobody is to be told.
const ENQUEUE: &str = "INSERT INTO {table}
    (version, exchange, routing_key, mandatory, message_id, properties, body)
    VALUES ($1, $2, $3, $4, coalesce($5, gen_random_uuid()::text), $6, $7)
    RETURNING message_id, CASE WHEN $8 IS NOT NULL THEN pg_notify($9, $8)::text END";

const BACKLOG: &str = "SELECT count(*), count(retry_at),
    coalesce(extract(epoch FROM now() - min(created_at)), 0)::float8 FROM {table}";

/// A table of messages that wait to be published. Clones share it.
#[derive(Debug, Clone)]
pub struct Outbox(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pool: PgPool,
    table: Table,
    enqueue: SqlStr,
    /// What a commit's notification says, unless relays only poll.
    signal: Option<String>,
}

impl Outbox {
    /// An outbox in `pool`'s database. Await it, after any settings; that creates its table unless
    /// it is there.
    pub fn builder(pool: PgPool) -> OutboxBuilder {
        OutboxBuilder { pool, name: TableName::new("broker_kit_outbox"), notifies: true }
    }

    /// Stores a message in `transaction`, and gives the `message_id` that every copy of it will have.
    ///
    /// A message that could never be published is refused here, and `transaction` stays usable.
    pub fn enqueue<'a>(
        &self,
        transaction: &mut PgConnection,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> impl Future<Output = Result<String, EnqueueError>> {
        let message = message.into();
        #[cfg(feature = "opentelemetry")]
        let message = message.in_current_trace();
        async move {
            let draft = Draft::new(&message, exchange, routing_key)?;
            let insert = sqlx::query_scalar(self.0.enqueue.clone())
                .bind(row::VERSION)
                .bind(exchange)
                .bind(routing_key)
                .bind(draft.mandatory)
                .bind(draft.message_id)
                .bind(&*draft.properties)
                .bind(&*message.body)
                .bind(self.0.signal.as_deref())
                .bind(wake::CHANNEL);
            Ok(insert.fetch_one(transaction).await?)
        }
    }

    /// A relay from this outbox to `broker`. Any number can run side by side.
    pub fn relay(&self, broker: &Broker) -> RelayBuilder {
        RelayBuilder::new(self.clone(), broker.0.clone())
    }

    /// What waits in the table now. This reads all of it.
    pub async fn backlog(&self) -> Result<Backlog, sqlx::Error> {
        let (waiting, failing, age): (i64, i64, f64) =
            sqlx::query_as(self.0.table.sql(BACKLOG)).fetch_one(&self.0.pool).await?;
        Ok(Backlog {
            waiting: waiting.unsigned_abs(),
            failing: failing.unsigned_abs(),
            oldest: Duration::try_from_secs_f64(age).unwrap_or_default(),
        })
    }
}

/// The settings of an [`Outbox`]. Await it to get one.
#[derive(Debug)]
#[must_use = "await it to get the outbox"]
pub struct OutboxBuilder {
    pool: PgPool,
    name: TableName,
    notifies: bool,
}

impl OutboxBuilder {
    /// The table's name, taken literally. Default: `broker_kit_outbox`.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.name.table = name.into();
        self
    }

    /// The schema that the table is in, which must exist. Default: by the search path.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.name.schema = Some(name.into());
        self
    }

    /// Uses neither `NOTIFY` nor `LISTEN`, so that rows wait for a relay's
    /// [next poll](RelayBuilder::poll_interval). This is for poolers that cannot listen, and for
    /// very busy databases, since transactions that notify commit one at a time.
    pub fn poll_only(self) -> Self {
        Self { notifies: false, ..self }
    }
}

impl IntoFuture for OutboxBuilder {
    type Output = Result<Outbox, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Self { pool, name, notifies } = self;
            let table = name.open(&pool, include_str!("outbox.sql"), COLUMNS).await?;
            let (enqueue, signal) = (table.sql(ENQUEUE), notifies.then_some(name.table));
            Ok(Outbox(Arc::new(Shared { pool, table, enqueue, signal })))
        })
    }
}

/// The rows of an [`Outbox`], at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// All rows.
    pub waiting: u64,
    /// Those whose last publish failed. Their `last_error` says why.
    pub failing: u64,
    /// The age of the oldest; zero if there is none.
    pub oldest: Duration,
}

/// Why a message is not in the outbox.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EnqueueError {
    /// It could never be stored or published. The transaction is untouched.
    #[error("the message cannot go into the outbox: {0}")]
    Invalid(String),
    /// The insert failed.
    #[error("cannot write to the outbox: {0}")]
    Database(#[from] sqlx::Error),
}
