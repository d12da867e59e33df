//! The PostgreSQL inbox.

use broker_kit::dedup::{Arrival, Inbox};
use broker_kit::sqlx::{self, AssertSqlSafe, PgPool};
use broker_kit::{Failure, FailureKind, Message, millis};
use broker_kit_tests::{Postgres, eventually, unique};

use crate::support::{Rig, Seen, handled, pool};

/// Received messages with these ids.
async fn messages(ids: &[&str]) -> Vec<Message> {
    let (rig, seen) = (Rig::new().await, Seen::default());
    rig.worker().concurrency(1).start(seen.handler()).await.unwrap();
    rig.publish(ids).await;
    seen.reaches(ids.len()).await;
    seen.messages()
}

async fn commit(inbox: &Inbox, pool: &PgPool, message: &Message) -> Arrival {
    let mut transaction = pool.begin().await.unwrap();
    let arrival = inbox.record(&mut transaction, message).await.unwrap();
    transaction.commit().await.unwrap();
    arrival
}

#[tokio::test]
async fn an_effect_happens_once_through_duplicates_and_failures_around_the_commit() {
    let (rig, pool, effects) = (Rig::new().await, pool().await, unique("effects"));
    let inbox = Inbox::builder(pool.clone()).table(unique("inbox")).await.unwrap();
    Postgres::shared().query(&format!("CREATE TABLE \"{effects}\" (id text)"));
    let insert = format!("INSERT INTO \"{effects}\" VALUES ($1)");

    let handler = move |id: String, message: Message| async move {
        let fails = |digit| message.attempt() == 1 && id.ends_with(digit);
        let mut transaction = pool.begin().await?;
        if inbox.record(&mut transaction, &message).await? == Arrival::First {
            sqlx::query(AssertSqlSafe(insert)).bind(&id).execute(&mut *transaction).await?;
        }
        if fails('1') {
            return Err(Failure::transient("before the commit"));
        }
        transaction.commit().await?;
        if fails('2') { Err(Failure::transient("after the commit")) } else { Ok(()) }
    };
    let worker = rig.worker().retry([millis(10)]).start(handler).await.unwrap();
    rig.publish((0..150).map(|index| index / 3)).await;
    handled(&worker, 150).await;

    let counts = format!("SELECT count(*), count(DISTINCT id) FROM \"{effects}\"");
    assert_eq!(Postgres::shared().query(&counts), "50|50");
    assert!(worker.stats().duplicates >= 100);
}

#[tokio::test]
async fn keys_are_scoped_to_the_queue_and_a_blank_one_is_none() {
    let pool = pool().await;
    let inbox = Inbox::builder(pool.clone()).table(unique("in\"box; --")).await.unwrap();
    let (here, there) = (messages(&["a\0'", ""]).await, messages(&["a\0'"]).await);
    let mut arrivals = Vec::new();
    for message in [&here[0], &there[0], &here[1], &here[1], &here[0]] {
        arrivals.push(commit(&inbox, &pool, message).await == Arrival::First);
    }
    assert_eq!(arrivals, [true, true, true, true, false]);
}

#[tokio::test]
async fn expired_keys_count_as_new_and_are_pruned() {
    let (pool, table, messages) = (pool().await, unique("inbox"), messages(&["a", "b"]).await);
    let open = || Inbox::builder(pool.clone()).table(&table);
    let brief = open().ttl(millis(50)).await.unwrap();
    for message in &messages {
        assert_eq!(commit(&brief, &pool, message).await, Arrival::First);
    }
    eventually("b is new", async || commit(&brief, &pool, &messages[1]).await == Arrival::First)
        .await;

    let lasting = open().key(|_| Some("c")).await.unwrap();
    assert_eq!(commit(&lasting, &pool, &messages[0]).await, Arrival::First);
    let keys = format!("SELECT encode(key, 'escape') FROM \"{table}\" WHERE key <> 'b'");
    eventually("a is pruned", async || Postgres::shared().query(&keys) == "c").await;
}

#[tokio::test]
async fn database_errors_that_time_may_cure_are_transient() {
    let pool = pool().await;
    for (code, kind) in [("40001", FailureKind::Transient), ("23505", FailureKind::Permanent)] {
        let raise = format!("DO $$ BEGIN RAISE SQLSTATE '{code}'; END $$");
        let error = sqlx::raw_sql(AssertSqlSafe(raise)).execute(&pool).await.unwrap_err();
        assert_eq!(Failure::from(error).kind(), kind);
    }
    assert_eq!(Failure::from(sqlx::Error::PoolTimedOut).kind(), FailureKind::Transient);
}
