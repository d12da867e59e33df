//! The transactional outbox.

use std::sync::Arc;

use broker_kit::outbox::{EnqueueError, Outbox, Relay, RelayBuilder};
use broker_kit::sqlx::PgPool;
use broker_kit::{
    Broker, ClaimCheck, Error, Exchange, Json, Outgoing, Properties, Queue, Topology, Value,
    millis, secs,
};
use broker_kit_tests::{Postgres, Proxy, RabbitMq, eventually, unique};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};

use crate::support::{Rig, Seen, pool};

/// An outbox of one test's own, and a worker that notes what arrives.
struct Stage {
    rig: Rig,
    pool: PgPool,
    table: String,
    outbox: Outbox,
    seen: Seen,
}

impl Stage {
    async fn new() -> Self {
        Self::on(pool().await).await
    }

    async fn on(pool: PgPool) -> Self {
        let (rig, table, seen) = (Rig::new().await, unique("outbox"), Seen::default());
        let outbox = Outbox::builder(pool.clone()).table(&table).await.unwrap();
        rig.worker().concurrency(1).start(seen.handler()).await.unwrap();
        Self { rig, pool, table, outbox, seen }
    }

    fn relay(&self) -> RelayBuilder {
        self.outbox.relay(&self.rig.broker).poll_interval(millis(20)).retry(millis(20), millis(100))
    }

    async fn commit_to(
        &self,
        exchange: &str,
        key: &str,
        message: impl Into<Outgoing<'_>>,
    ) -> String {
        let mut transaction = self.pool.begin().await.unwrap();
        let id = self.outbox.enqueue(&mut transaction, exchange, key, message).await.unwrap();
        transaction.commit().await.unwrap();
        id
    }

    async fn commit(&self, message: impl Into<Outgoing<'_>>) -> String {
        self.commit_to("", &self.rig.queue, message).await
    }

    /// As a trigger or a program in another language would.
    fn insert_numbers(&self, count: usize) {
        self.sql(&format!(
            "INSERT INTO TABLE (exchange, routing_key, body)
            SELECT '', '{}', n::text::bytea FROM generate_series(1, {count}) AS n",
            self.rig.queue
        ));
    }

    fn sql(&self, sql: &str) -> String {
        Postgres::shared().query(&sql.replace("TABLE", &format!("\"{}\"", self.table)))
    }

    fn assert_numbers_arrived_in_order(&self, count: usize) {
        assert_eq!(self.seen.bodies(), (1..=count).map(|n| n.to_string()).collect::<Vec<_>>());
    }
}

async fn relayed(relay: &Relay, count: u64) {
    eventually(&format!("{count} are relayed"), async || relay.stats().relayed == count).await;
}

#[tokio::test]
async fn a_commit_wakes_the_relay_and_a_rollback_publishes_nothing() {
    let stage = Stage::new().await;
    let relay = stage.relay().poll_interval(secs(3600)).start().await.unwrap();
    let mut open = stage.pool.begin().await.unwrap();
    stage.outbox.enqueue(&mut open, "", &stage.rig.queue, "late").await.unwrap();
    let mut undone = stage.pool.begin().await.unwrap();
    stage.outbox.enqueue(&mut undone, "", &stage.rig.queue, "undone").await.unwrap();

    let id = stage.commit("early").await;
    stage.seen.reaches(1).await;
    undone.rollback().await.unwrap();
    open.commit().await.unwrap();
    stage.seen.reaches(2).await;
    relayed(&relay, 2).await;

    assert_eq!(stage.seen.bodies(), ["early", "late"]);
    assert_eq!(stage.seen.messages()[0].id().unwrap(), id.as_str());
    assert_eq!(stage.outbox.backlog().await.unwrap().waiting, 0);
}

#[tokio::test]
async fn every_property_and_header_type_survives() {
    let stage = Stage::new().await;
    let basis =
        Properties { timestamp: Some(7), user_id: Some("guest".into()), ..Default::default() };
    let message = Outgoing::new(&[0, 255, 10])
        .properties(basis)
        .message_id("id-'1'")
        .correlation_id(b"\xff\0")
        .reply_to("replies")
        .content_type("a/b")
        .content_encoding("identity")
        .kind("kind")
        .app_id("app")
        .priority(3)
        .expires_in(secs(600))
        .header("small", -1i8)
        .header("time", Value::Timestamp(9));
    stage.rig.publisher.publish(&stage.rig.queue, message.clone()).await.unwrap();
    assert_eq!(stage.commit(message).await, "id-'1'");
    stage.relay().start().await.unwrap();

    stage.seen.reaches(2).await;
    let [direct, stored] = &stage.seen.messages()[..] else { panic!("two messages") };
    assert_eq!((stored.properties(), stored.body()), (direct.properties(), direct.body()));
}

#[tokio::test]
async fn one_relay_keeps_the_order_of_rows_that_plain_sql_wrote() {
    let stage = Stage::new().await;
    stage.insert_numbers(1000);
    stage.relay().batch_size(64).start().await.unwrap();
    stage.seen.reaches(1000).await;
    stage.assert_numbers_arrived_in_order(1000);
}

#[tokio::test]
async fn relays_side_by_side_and_stops_in_between_repeat_nothing() {
    let stage = Stage::new().await;
    let leaving = Broker::connect(RabbitMq::shared().url()).await.unwrap();
    let staying = stage.relay().batch_size(20).start().await.unwrap();
    let relay = stage.outbox.relay(&leaving).poll_interval(millis(20));
    let relay = relay.batch_size(20).start().await.unwrap();
    stage.insert_numbers(3000);

    eventually("both work", async || relay.stats().relayed.min(staying.stats().relayed) > 0).await;
    assert!(leaving.shutdown().await.is_clean());
    relayed(&staying, 3000 - relay.stats().relayed).await;
    stage.commit("last").await;
    eventually("the last arrives", async || stage.seen.bodies().contains(&"last".into())).await;
    assert_eq!(stage.seen.count(), 3001);
}

#[tokio::test]
async fn bad_rows_hold_up_nothing_and_leave_once_they_can() {
    let (stage, exchange, queue) = (Stage::new().await, unique("later"), unique("later"));
    stage.commit_to(&exchange, "", Outgoing::new("no exchange").allow_unroutable()).await;
    stage.commit_to("", &queue, "no queue").await;
    stage.sql("INSERT INTO TABLE (version, exchange, routing_key, body) VALUES (2, '', '', '')");
    stage.sql(
        "INSERT INTO TABLE (properties, exchange, routing_key, body) VALUES ('\\x80', '', '', '')",
    );
    stage.sql("INSERT INTO TABLE (exchange, routing_key, body) VALUES ('', repeat('k', 256), '')");
    stage.insert_numbers(20);
    let relay = stage.relay().batch_size(4).start().await.unwrap();

    relayed(&relay, 20).await;
    eventually("all were tried again", async || {
        stage.sql("SELECT min(failures) > 1 FROM TABLE") == "t"
    })
    .await;
    let errors = stage.sql("SELECT last_error FROM TABLE ORDER BY id");
    let causes = ["no exchange", "no queue is bound", "version 2", "do not decode", "255"];
    assert!(errors.lines().zip(causes).all(|(error, cause)| error.contains(cause)), "{errors}");
    assert_eq!(stage.outbox.backlog().await.unwrap().failing, 5);

    let mended = Topology::new().exchange(Exchange::fanout(exchange)).queue(Queue::classic(&queue));
    stage.rig.broker.declare(mended).await.unwrap();
    relayed(&relay, 22).await;
    assert_eq!(RabbitMq::shared().queue(&queue).unwrap().ready, 1);
}

#[tokio::test]
async fn rows_wait_out_a_broker_outage_in_their_order() {
    let (stage, proxy) = (Stage::new().await, Proxy::start(RabbitMq::shared().address()).unwrap());
    let broker = Broker::connect(RabbitMq::url_at(proxy.address())).await.unwrap();
    proxy.refuse();
    let relay = stage.outbox.relay(&broker).batch_size(10).timeout(millis(300));
    let relay = relay.start().await.unwrap();
    stage.insert_numbers(50);

    let locker = "SELECT xmax FROM TABLE WHERE id = 1";
    eventually("a batch is taken", async || stage.sql(locker) != "0").await;
    let first = stage.sql(locker);
    eventually("it is taken again", async || stage.sql(locker) != first).await;
    assert_eq!(relay.stats(), Default::default());
    proxy.accept();
    eventually("all are relayed", async || stage.outbox.backlog().await.unwrap().waiting == 0)
        .await;
    stage.seen.reaches(50).await;
    // A batch whose deadline passes just as the broker returns is sent again.
    if relay.stats().failed == 0 {
        stage.assert_numbers_arrived_in_order(50);
    }
}

#[tokio::test]
async fn the_relay_listens_again_after_losing_the_database() {
    let proxy = Proxy::start(Postgres::shared().address()).unwrap();
    let url = format!("postgres://postgres@{}/postgres", proxy.address());
    let stage = Stage::on(PgPool::connect(&url).await.unwrap()).await;
    let relay = stage.relay().poll_interval(secs(3600)).start().await.unwrap();
    for count in 1..=3 {
        stage.commit("again").await;
        relayed(&relay, count).await;
        proxy.cut_all();
    }
}

#[tokio::test]
async fn what_could_never_be_published_is_refused_and_the_transaction_goes_on() {
    let stage = Stage::new().await;
    let (long, huge) = ("k".repeat(256), "h".repeat(200_000));
    let unserializable = std::collections::HashMap::from([((1, 2), 3)]);
    let mut transaction = stage.pool.begin().await.unwrap();
    for (key, message) in [
        (long.as_str(), Outgoing::new("")),
        ("a\0b", Outgoing::new("")),
        ("", Outgoing::new("").message_id(&long)),
        ("", Outgoing::new("").correlation_id(&long)),
        ("", Outgoing::new("").header("huge", huge.as_str())),
        ("", Outgoing::new(vec![0; (16 << 20) + 1])),
        ("", Outgoing::new(Json(unserializable))),
    ] {
        let result = stage.outbox.enqueue(&mut transaction, "", key, message).await;
        assert!(matches!(result, Err(EnqueueError::Invalid(_))), "{result:?}");
    }
    stage.outbox.enqueue(&mut transaction, "", "", "fine").await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(stage.outbox.backlog().await.unwrap().waiting, 1);
}

#[tokio::test]
async fn names_stay_text_and_replicas_may_create_the_table_at_once() {
    let (mut stage, schema) = (Stage::new().await, unique("Sch.ema"));
    Postgres::shared().query(&format!("CREATE SCHEMA \"{schema}\""));
    let name = "A\"; DROP TABLE x; -- {table} $1 \\ 'é";
    let open = || {
        Outbox::builder(stage.pool.clone()).schema(&schema).table(name).poll_only().into_future()
    };
    let (first, second, third) = tokio::join!(open(), open(), open());
    stage.outbox = first.and(second).and(third).unwrap();

    stage.commit("through").await;
    relayed(&stage.relay().start().await.unwrap(), 1).await;
    let tables = format!("SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'");
    assert_eq!(Postgres::shared().query(&tables), name);
}

#[tokio::test]
async fn an_unusable_name_or_a_foreign_table_fails_at_the_start() {
    let (pool, foreign) = (pool().await, unique("orders"));
    for name in ["", "a\0b", &"n".repeat(64)] {
        let result = Outbox::builder(pool.clone()).table(name).await;
        assert!(matches!(result, Err(Error::Setting { setting: "table", .. })), "{result:?}");
    }
    Postgres::shared().query(&format!("CREATE TABLE \"{foreign}\" (id int)"));
    let error = Outbox::builder(pool).table(&foreign).await.unwrap_err().to_string();
    assert!(error.contains(&foreign) && error.contains("\"version\" does not exist"), "{error}");
}

#[test]
fn the_manual_shows_the_tables_that_the_kit_creates() {
    let read = |path| {
        std::fs::read_to_string(format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    for (page, definition, table) in [
        ("docs/outbox.md", "broker-kit/src/outbox/outbox.sql", "broker_kit_outbox"),
        ("docs/deduplication.md", "broker-kit/src/dedup/inbox.sql", "broker_kit_inbox"),
    ] {
        assert!(read(page).contains(&read(definition).replace("{table}", table)), "{page}");
    }
}

#[tokio::test]
async fn a_row_that_the_claim_check_store_does_not_take_holds_up_no_other() {
    // The prefix is a file here, so that nothing can be put under it.
    let broken = LocalFileSystem::new_with_prefix(env!("CARGO_MANIFEST_DIR")).unwrap();
    let never = ThrottleConfig { wait_put_per_call: secs(3600), ..ThrottleConfig::default() };
    let stores: [Arc<dyn ObjectStore>; 2] =
        [Arc::new(broken), Arc::new(ThrottledStore::new(InMemory::new(), never))];
    for store in stores {
        let stage = Stage::new().await;
        let claim_check = ClaimCheck::new(store, "Cargo.toml").threshold(100);
        let broker = Broker::builder().uri(RabbitMq::shared().url()).claim_check(claim_check);
        let broker = broker.connect().await.unwrap();
        stage.commit(vec![0; 200]).await;
        stage.commit("small").await;

        let relay = stage.outbox.relay(&broker).timeout(secs(1)).poll_interval(secs(3600));
        let relay = relay.start().await.unwrap();
        stage.seen.reaches(1).await;
        let is_blamed = async || stage.sql("SELECT last_error FROM TABLE").contains("stor");
        eventually("the row has its error", is_blamed).await;
        relay.stop().await;
    }
}
