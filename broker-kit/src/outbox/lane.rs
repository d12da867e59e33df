//! Moving rows to the broker, a batch to a transaction.
//!
//! The rows stay locked while they are published, so other relays skip them, and a relay that dies
//! leaves them as they were. New rows and those that have failed go through a lane each, with a
//! channel and transactions of its own: however slowly a bad row fails again, no new one waits.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, PgConnection, Row, SqlSafeStr, SqlStr};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::relay::Shared;
use super::row::{SELECTION, Stored};
use crate::backoff::Backoff;
use crate::body::Sealer;
use crate::publisher::Lease;
use crate::{Failure, FailureKind, PublishError, Receipt, after, secs};

/// A database that is silent for this long counts as out.
const DATABASE_TIMEOUT: Duration = secs(30);

const DELETE: &str = "DELETE FROM {table} WHERE id = ANY ($1)";

/// The delay doubles from `$3` to `$4` seconds.
const POSTPONE: &str = "UPDATE {table} AS outbox SET
    failures = least(failures, 1000000000) + 1,
    retry_at = clock_timestamp() + make_interval(secs => least($3 * 2 ^ least(failures, 40), $4)),
    last_error = failed.error
    FROM unnest($1, $2) AS failed (id, error) WHERE outbox.id = failed.id";

/// Which rows a lane takes.
#[derive(Debug, Clone, Copy)]
pub(super) enum Rows {
    New,
    Failed,
}

pub(super) struct Lane {
    relay: Arc<Shared>,
    outflow: Lease,
    begin: SqlStr,
    select: SqlStr,
    delete: SqlStr,
    postpone: SqlStr,
}

/// What became of a batch's rows. One that is in neither list is left as it was.
#[derive(Default)]
struct Outcomes {
    confirmed: Vec<i64>,
    failed: Vec<i64>,
    errors: Vec<String>,
    /// Why the broker took none of the rest.
    outage: Option<PublishError>,
    /// Whether the batch came to the end of the rows that wait.
    is_last: bool,
}

impl Lane {
    pub(super) fn new(relay: Arc<Shared>, outflow: Lease, rows: Rows) -> Self {
        let (table, settings) = (&relay.outbox.0.table, &relay.settings);
        // The table's size swings too fast for its statistics, so the planner is held to the
        // indexes. And the server frees the rows of a relay that froze or was cut off.
        let patience = (settings.timeout * 2 + DATABASE_TIMEOUT).as_millis().min(i32::MAX as u128);
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off;
            SET LOCAL enable_sort = off; SET LOCAL idle_in_transaction_session_timeout = {patience}"
        );
        let condition = match rows {
            Rows::New => "retry_at IS NULL",
            Rows::Failed => "retry_at <= now()",
        };
        let select = format!(
            "SELECT {SELECTION} FROM {{table}} WHERE {condition}
            ORDER BY retry_at, id LIMIT {} FOR UPDATE SKIP LOCKED",
            settings.batch_size
        );
        Self {
            begin: AssertSqlSafe(begin).into_sql_str(),
            select: table.sql(&select),
            delete: table.sql(DELETE),
            postpone: table.sql(POSTPONE),
            relay,
            outflow,
        }
    }

    /// Relays until the relay is told to stop, and finishes the batch in hand.
    pub(super) async fn run(self, bell: &Notify) {
        let (settings, mut backoff) = (&self.relay.settings, Backoff::default());
        while !self.relay.is_stopping() {
            let relayed = self.relay_batch().await;
            let rest = async {
                match relayed {
                    Ok(is_last) => {
                        backoff = Backoff::default();
                        if is_last {
                            let _ = timeout(settings.poll_interval, bell.notified()).await;
                        }
                    }
                    Err(failure) => {
                        tracing::warn!(error = ?failure.to_string(), "cannot relay the outbox yet");
                        backoff.wait().await;
                    }
                }
            };
            tokio::select! {
                () = rest => {}
                _ = self.relay.told_to_stop() => {}
            }
        }
    }

    /// Says whether it left no row waiting.
    async fn relay_batch(&self) -> Result<bool, Failure> {
        let pool = &self.relay.outbox.0.pool;
        let mut transaction = in_time(pool.begin_with(self.begin.clone())).await?;
        let outcomes = self.publish(&mut transaction).await?;
        let Outcomes { confirmed, failed, errors, outage, is_last } = outcomes;

        if !confirmed.is_empty() {
            let delete = sqlx::query(self.delete.clone()).bind(&confirmed);
            in_time(delete.execute(&mut *transaction)).await?;
        }
        if let Some((row, error)) = failed.first().zip(errors.first()) {
            tracing::warn!(rows = failed.len(), row, ?error, "postponing outbox rows that failed");
            let (first, longest) = self.relay.settings.retry;
            let postpone = sqlx::query(self.postpone.clone())
                .bind(&failed)
                .bind(&errors)
                .bind(first.as_secs_f64())
                .bind(longest.as_secs_f64());
            in_time(postpone.execute(&mut *transaction)).await?;
        }
        in_time(transaction.commit()).await?;

        self.relay.relayed.fetch_add(confirmed.len() as u64, Ordering::Relaxed);
        self.relay.failed.fetch_add(failed.len() as u64, Ordering::Relaxed);
        outage.map_or(Ok(is_last), |error| Err(error.into()))
    }

    /// Rows are sent as they are read, so the publisher's limits bound the memory that they take.
    async fn publish(&self, transaction: &mut PgConnection) -> Result<Outcomes, sqlx::Error> {
        let (mut outcomes, mut receipts) = (Outcomes::default(), Vec::new());
        let mut rows = sqlx::query(self.select.clone()).fetch(transaction);
        // Slow rows end a batch early, or the server would take the transaction for abandoned.
        let enough = after(Instant::now(), self.relay.settings.timeout);
        while outcomes.outage.is_none() {
            let Some(row) = in_time(rows.try_next()).await? else {
                let taken = receipts.len() + outcomes.failed.len();
                outcomes.is_last = taken < usize::from(self.relay.settings.batch_size);
                break;
            };
            let id = row.try_get(0)?;
            receipts.extend(self.send(id, &row, &mut outcomes).await.map(|receipt| (id, receipt)));
            if Instant::now() >= enough {
                break;
            }
        }
        for (id, receipt) in receipts {
            match receipt.await {
                Ok(()) => outcomes.confirmed.push(id),
                Err(error) => outcomes.add_error(id, error),
            }
        }
        Ok(outcomes)
    }

    async fn send(&self, id: i64, row: &PgRow, outcomes: &mut Outcomes) -> Option<Receipt> {
        let Stored { exchange, routing_key, message } =
            Stored::read(row).map_err(|cause| outcomes.fail(id, &cause)).ok()?;
        let message = message.timeout(self.relay.settings.timeout);
        let sent = self.outflow.send(exchange, routing_key, message).await;
        sent.map_err(|error| outcomes.add_error(id, error)).ok()
    }
}

impl Outcomes {
    /// A row that never left, because the broker took none, keeps its place in the order.
    fn add_error(&mut self, id: i64, error: PublishError) {
        let is_outage = matches!(&error, PublishError::NotSent(cause) if !Sealer::is_cause_of(cause))
            && Failure::from(error.clone()).kind() == FailureKind::Transient;
        match is_outage {
            true => self.outage = Some(error),
            false => self.fail(id, &error),
        }
    }

    fn fail(&mut self, id: i64, error: &dyn std::fmt::Display) {
        self.failed.push(id);
        // A `text` column cannot hold NUL, and the broker's words may quote a property that does.
        self.errors.push(error.to_string().replace('\0', "\\0"));
    }
}

async fn in_time<T>(call: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "the database does not answer");
    timeout(DATABASE_TIMEOUT, call).await.map_err(silent)?
}
