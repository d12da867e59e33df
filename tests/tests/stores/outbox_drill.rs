//! The outbox under `kill -9` of its relays and of the broker: what was committed arrives, under
//! the id that it was given, and nothing else does.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};

use broker_kit::Broker;
use broker_kit::outbox::Outbox;
use broker_kit::sqlx::{self, PgPool};
use broker_kit_tests::{Postgres, RabbitMq, eventually};

use crate::support::{Seen, pool};

const TABLE: &str = "outbox_drill";
const QUEUE: &str = "drill";

/// Dropping it is `kill -9`.
struct RelayProcess(Child);

impl RelayProcess {
    fn start(node: &RabbitMq) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_outbox-relay"));
        command.args([&node.url(), &Postgres::shared().url(), TABLE]).stdin(Stdio::piped());
        Self(command.spawn().unwrap())
    }
}

impl Drop for RelayProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Application {
    pool: PgPool,
    outbox: Outbox,
    /// The id of each committed body.
    committed: HashMap<String, String>,
    written: usize,
}

impl Application {
    /// Commits `count` messages, and rolls back a tenth as many.
    async fn write(&mut self, count: usize) {
        for (count, commits) in [(count / 10, false), (count, true)] {
            let mut transaction = self.pool.begin().await.unwrap();
            for _ in 0..count {
                self.written += 1;
                let body = self.written.to_string();
                let id = self.outbox.enqueue(&mut transaction, "", QUEUE, &body).await.unwrap();
                self.committed.extend(commits.then_some((body, id)));
            }
            let ended =
                if commits { transaction.commit().await } else { transaction.rollback().await };
            ended.unwrap();
        }
    }

    async fn waiting(&self) -> u64 {
        self.outbox.backlog().await.unwrap().waiting
    }

    async fn rows_are_locked(&self) -> bool {
        let locked =
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM outbox_drill WHERE xmax <> '0')");
        locked.fetch_one(&self.pool).await.unwrap()
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kills_of_relays_and_broker_lose_nothing_and_invent_nothing() {
    let (node, pool) = (RabbitMq::builder().private().launch().unwrap(), pool().await);
    let broker = Broker::connect(node.url()).await.unwrap();
    let declared = broker.worker(QUEUE).retry([]).start(Seen::default().handler()).await.unwrap();
    declared.stop().await;
    let outbox = Outbox::builder(pool.clone()).table(TABLE).await.unwrap();
    let mut application = Application { pool, outbox, committed: HashMap::new(), written: 0 };

    // Relays die at any point of their work.
    for _ in 0..4 {
        application.write(600).await;
        let before = application.waiting().await;
        let _relays = [RelayProcess::start(&node), RelayProcess::start(&node)];
        eventually("rows leave", async || application.waiting().await < before).await;
    }

    // One dies between the confirms and its commit, which a lock on the table holds back.
    application.write(600).await;
    let mut obstacle = application.pool.begin().await.unwrap();
    sqlx::query("LOCK outbox_drill IN SHARE MODE").execute(&mut *obstacle).await.unwrap();
    let relay = RelayProcess::start(&node);
    let blocked =
        "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'outbox_drill'::regclass";
    eventually("the delete waits", async || Postgres::shared().query(blocked) != "0").await;
    drop(relay);
    obstacle.rollback().await.unwrap();

    // The broker dies with publishes that it has not confirmed, and one relay dies with it.
    let (_survivor, victim) = (RelayProcess::start(&node), RelayProcess::start(&node));
    eventually("the outbox is empty", async || application.waiting().await == 0).await;
    node.freeze();
    application.write(600).await;
    eventually("a batch is under way", async || application.rows_are_locked().await).await;
    node.kill();
    drop(victim);
    application.write(600).await;
    assert_eq!(application.waiting().await, 1200);
    node.start();
    eventually("the outbox is empty again", async || application.waiting().await == 0).await;

    let (seen, queued) = (Seen::default(), node.queue(QUEUE).unwrap().ready as usize);
    broker.worker(QUEUE).retry([]).start(seen.handler()).await.unwrap();
    seen.reaches(queued).await;
    let mut arrived = HashMap::new();
    for (body, message) in seen.bodies().into_iter().zip(seen.messages()) {
        let id = message.id().unwrap().to_string();
        assert_eq!(application.committed.get(&body), Some(&id), "message {body}");
        arrived.insert(body, id);
    }
    assert_eq!(arrived.len(), application.committed.len(), "messages were lost");
    // At least the batch that was held back is repeated, and at most one for each kill and relay.
    let repeats = seen.count() - arrived.len();
    assert!((1..=12 * 100).contains(&repeats), "{repeats} repeats");
}
