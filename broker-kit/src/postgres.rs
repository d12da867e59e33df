//! What the outbox and the inbox share: a table of their own in the user's database.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, PgPool, SqlSafeStr, SqlStr};

use crate::Error;

/// PostgreSQL cuts a longer identifier short, so that two names could mean one table.
const MAX_NAME_BYTES: usize = 63;

/// Where a table is. Both names are text, whatever they hold: they are quoted, and keep their case.
#[derive(Debug, Clone)]
pub(crate) struct TableName {
    pub(crate) schema: Option<String>,
    pub(crate) table: String,
}

impl TableName {
    pub(crate) fn new(table: &str) -> Self {
        Self { schema: None, table: table.to_owned() }
    }

    /// Runs `definition` unless the table is there, and checks that it has `columns`.
    pub(crate) async fn open(
        &self,
        pool: &PgPool,
        definition: &str,
        columns: &str,
    ) -> Result<Table, Error> {
        let mut quoted = quote("table", &self.table)?;
        if let Some(schema) = &self.schema {
            quoted = format!("{}.{quoted}", quote("schema", schema)?);
        }
        let table = Table(quoted);
        let prepare = async {
            let mut transaction = pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
            // Replicas that start together would otherwise all try to create it.
            sqlx::query("SELECT pg_advisory_xact_lock(hashtext('broker-kit'))")
                .execute(&mut *transaction)
                .await?;
            let is_missing = sqlx::query_scalar("SELECT to_regclass($1) IS NULL")
                .bind(&table.0)
                .fetch_one(&mut *transaction)
                .await?;
            if is_missing {
                sqlx::raw_sql(table.sql(definition)).execute(&mut *transaction).await?;
            }
            let check = table.sql(&format!("SELECT {columns} FROM {{table}} LIMIT 0"));
            sqlx::raw_sql(check).execute(&mut *transaction).await?;
            transaction.commit().await
        };
        match prepare.await {
            Ok(()) => Ok(table),
            Err(cause) => {
                Err(Error::Store { what: format!("the table {}", table.0), cause: Arc::new(cause) })
            }
        }
    }
}

/// A table that is known to exist.
#[derive(Debug, Clone)]
pub(crate) struct Table(String);

impl Table {
    /// `statement`, which must hold no user's text, with the quoted name in place of `{table}`.
    pub(crate) fn sql(&self, statement: &str) -> SqlStr {
        AssertSqlSafe(Arc::<str>::from(statement.replace("{table}", &self.0))).into_sql_str()
    }
}

fn quote(setting: &'static str, name: &str) -> Result<String, Error> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains('\0') {
        let problem = format!("{name:?} is not a name of 1 to {MAX_NAME_BYTES} bytes without NUL");
        return Err(Error::setting(setting, problem));
    }
    Ok(format!("\"{}\"", name.replace('"', "\"\"")))
}

/// Whether the database is away, overloaded, or asks for the transaction to be run again.
pub(crate) fn is_transient(error: &sqlx::Error) -> bool {
    /// SQLSTATE classes and codes: connection, rollback, resources, operator, system, a standby
    /// that has not been promoted yet, an idle transaction, and a lock time-out.
    const CODES: [&str; 8] = ["08", "40", "53", "57", "58", "25006", "25P03", "55P03"];
    match error {
        sqlx::Error::Database(error) => {
            error.code().is_some_and(|code| CODES.iter().any(|known| code.starts_with(known)))
        }
        _ => matches!(
            error,
            sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed | sqlx::Error::Io(_)
        ),
    }
}
