//! From one database transaction to another, with no payment lost and none counted twice.
//!
//! Payments are stored and announced through the outbox. A worker adds them to a balance behind an
//! inbox, although some of its runs fail just after their commit. It needs `DATABASE_URL`.

mod sandbox;

use broker_kit::dedup::{Arrival, Inbox};
use broker_kit::outbox::Outbox;
use broker_kit::sqlx::postgres::PgConnectOptions;
use broker_kit::sqlx::{self, AssertSqlSafe, PgPool};
use broker_kit::{BoxError, Broker, Exchange, Failure, Json, Message, State, millis, secs};
use sandbox::Sandbox;

const PAYMENTS: i64 = 100;

async fn credit(
    Json(cents): Json<i64>,
    State((pool, inbox)): State<(PgPool, Inbox)>,
    message: Message,
) -> Result<(), Failure> {
    let mut transaction = pool.begin().await?;
    if inbox.record(&mut transaction, &message).await? == Arrival::First {
        let update = sqlx::query("UPDATE balance SET cents = cents + $1").bind(cents);
        update.execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    if cents % 10 == 0 && message.attempt() == 1 {
        return Err(Failure::transient("as if the process had died before its ack"));
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let database_url =
        std::env::var("DATABASE_URL").unwrap_or_else(|_| "postgres://localhost".into());
    // A schema of this run's own, so that it disturbs nothing in a shared database.
    let schema = format!("example_{}", std::process::id());
    let options = database_url.parse::<PgConnectOptions>()?.options([("search_path", &schema)]);
    let pool = PgPool::connect_with(options).await?;
    let tables = format!(
        "CREATE SCHEMA {schema}; CREATE TABLE payments (cents bigint);
        CREATE TABLE balance AS SELECT 0::bigint AS cents"
    );
    sqlx::raw_sql(AssertSqlSafe(tables)).execute(&pool).await?;

    let broker = Broker::connect(&sandbox.url).await?;
    let exchange = sandbox.name("payments.events");
    let worker = broker
        .worker(sandbox.name("accounts.credit"))
        .bind(Exchange::topic(&exchange), "payment.received")
        .retry([millis(100)])
        .state((pool.clone(), Inbox::builder(pool.clone()).await?))
        .start(credit)
        .await?;

    let outbox = Outbox::builder(pool.clone()).await?;
    outbox.relay(&broker).start().await?;
    for cents in 1..=2 * PAYMENTS {
        let mut transaction = pool.begin().await?;
        sqlx::query("INSERT INTO payments VALUES ($1)")
            .bind(cents)
            .execute(&mut *transaction)
            .await?;
        outbox.enqueue(&mut transaction, &exchange, "payment.received", Json(cents)).await?;
        match cents % 2 {
            0 => transaction.commit().await?,
            _ => transaction.rollback().await?,
        }
    }

    let all_credited = async {
        while worker.stats().handled < PAYMENTS.unsigned_abs() {
            tokio::time::sleep(millis(20)).await;
        }
    };
    let in_time = tokio::time::timeout(secs(30), all_credited).await;
    broker.shutdown().await;
    let sums = "SELECT (SELECT sum(cents)::bigint FROM payments), cents FROM balance";
    let (paid, balance): (i64, i64) = sqlx::query_as(sums).fetch_one(&pool).await?;
    sqlx::raw_sql(AssertSqlSafe(format!("DROP SCHEMA {schema} CASCADE"))).execute(&pool).await?;
    sandbox.clean_up().await?;

    in_time?;
    println!("paid {paid}, credited {balance}, {} repeats skipped", worker.stats().duplicates);
    assert_eq!(balance, paid);
    Ok(())
}
