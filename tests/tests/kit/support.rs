//! What the kit's tests share.

use std::sync::OnceLock;
use std::time::Duration;

use broker_kit::engine::{self, Channel, Connection, Publish};
use broker_kit::{
    Binding, Broker, BrokerBuilder, Event, Events, Exchange, Failure, Message, Outgoing,
    Properties, Publisher, Queue, Receipt, ShutdownReport, Value, Worker, WorkerBuilder, millis,
};
use broker_kit_tests::launcher::{Alarm, Permissions};
use broker_kit_tests::{PATIENCE, Proxy, RabbitMq, eventually, soon, unique};
use tokio::sync::{Mutex, MutexGuard, watch};

/// The one step of most tests' ladder.
pub const DELAY: Duration = millis(50);

/// A broker handle under test, names of its own, and a channel to look behind its back.
pub struct Rig {
    pub broker: Broker,
    /// The name of the work queue, and the beginning of every other, the connections' too.
    pub queue: String,
    pub rabbit: &'static RabbitMq,
    pub admin: Channel,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(|builder| builder).await
    }

    pub async fn with(adjust: impl FnOnce(BrokerBuilder) -> BrokerBuilder) -> Self {
        let rabbit = RabbitMq::shared();
        Self::on(rabbit, adjust(Broker::builder().uri(rabbit.url()))).await
    }

    pub async fn proxied() -> (Self, Proxy) {
        Self::proxied_with(|builder| builder).await
    }

    pub async fn proxied_with(
        adjust: impl FnOnce(BrokerBuilder) -> BrokerBuilder,
    ) -> (Self, Proxy) {
        let (proxy, url) = proxy();
        (Self::on(RabbitMq::shared(), adjust(Broker::builder().uri(url))).await, proxy)
    }

    pub async fn on(rabbit: &'static RabbitMq, builder: BrokerBuilder) -> Self {
        let queue = unique("kit");
        let broker = builder.name(&queue).connect().await.unwrap();
        let connection = Connection::connect(&rabbit.url().parse().unwrap()).await.unwrap();
        Self { broker, queue, rabbit, admin: connection.open_channel().await.unwrap() }
    }

    /// A second handle, of a new user who has only these permissions.
    pub async fn connect_as(&self, permissions: Permissions<'_>) -> Broker {
        self.rabbit.add_user(&self.queue, "secret");
        self.rabbit.set_permissions(&self.queue, "/", permissions);
        Broker::connect(self.rabbit.url_for(&self.queue, "secret", "%2f")).await.unwrap()
    }

    pub fn name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.queue)
    }

    pub fn dlq(&self) -> String {
        self.name("dlq")
    }

    pub fn exchange(&self) -> Exchange {
        Exchange::topic(self.name("events"))
    }

    /// A worker that gets all that goes to the exchange, and retries once.
    pub fn worker(&self) -> WorkerBuilder {
        self.broker.worker(&self.queue).bind(self.exchange(), "#").retry([DELAY])
    }

    /// Declares what [`Self::worker`] would, and leaves it without a consumer.
    pub async fn declare_worker(&self) {
        self.worker().start(succeed).await.unwrap().stop().await;
    }

    pub async fn publisher(&self) -> Publisher {
        self.broker.publisher(self.exchange()).await.unwrap()
    }

    /// Declares a plain queue in the work queue's place, that gets what matches `key`.
    pub async fn sink(&self, key: &str) {
        self.bind(Queue::classic(&self.queue), key).await;
    }

    pub async fn bind(&self, queue: Queue, key: &str) {
        self.admin.declare_exchange(&self.exchange()).await.unwrap();
        self.admin.declare_queue(&queue).await.unwrap();
        self.admin.bind(&Binding::queue(self.exchange().name, queue.name, key)).await.unwrap();
    }

    /// Publishes to the exchange, as another producer would.
    pub async fn put(&self, body: impl AsRef<[u8]>) {
        self.put_with(Properties::default(), body).await;
    }

    pub async fn put_with(&self, properties: Properties<'_>, body: impl AsRef<[u8]>) {
        let exchange = self.exchange().name;
        let publish = Publish::new(&exchange, "key", body.as_ref()).properties(properties);
        soon(self.admin.publish(&publish).await.unwrap()).await.unwrap();
    }

    /// Puts in one batch with the id `batch`, written the way Spring AMQP writes them.
    pub async fn put_batch(&self, bodies: &[impl AsRef<str>]) {
        let headers = broker_kit::Table::new()
            .with("springBatchFormat", "lengthHeader4")
            .with("amqp_batchSize", bodies.len() as i32)
            .with("tenant", "acme");
        let framed = |body: &str| [&(body.len() as u32).to_be_bytes(), body.as_bytes()].concat();
        let body: Vec<u8> = bodies.iter().flat_map(|body| framed(body.as_ref())).collect();
        self.put_with(
            Properties { message_id: Some("batch".into()), ..with_headers(&headers) },
            body,
        )
        .await;
    }

    /// Puts in messages with the bodies `0`, `1` and so on.
    pub async fn fill(&self, count: usize) {
        let (exchange, mut confirms) = (self.exchange().name, Vec::new());
        for body in numbers(count) {
            confirms.push(self.admin.publish(&Publish::new(&exchange, "key", body)).await.unwrap());
        }
        for confirm in confirms {
            soon(confirm).await.unwrap();
        }
    }

    /// Waits for a message in `queue`, which may not exist yet, and takes it out.
    pub async fn take(&self, queue: &str) -> engine::Message {
        let is_ready = async || self.rabbit.queue(queue).is_some_and(|counts| counts.ready > 0);
        eventually(&format!("{queue} holds a message"), is_ready).await;
        self.get(queue).await.unwrap()
    }

    /// Takes out all that `queue` holds now.
    pub async fn take_all(&self, queue: &str) -> Vec<engine::Message> {
        let mut messages = Vec::new();
        while let Some(message) = self.get(queue).await {
            messages.push(message);
        }
        messages
    }

    pub async fn take_bodies(&self, queue: &str) -> Vec<String> {
        self.take_all(queue).await.iter().map(text).collect()
    }

    async fn get(&self, queue: &str) -> Option<engine::Message> {
        let (message, acker) = self.admin.get(queue).await.unwrap()?.into_parts();
        acker.ack().unwrap();
        Some(message)
    }

    /// Waits until `queue` holds exactly this many ready and unacked messages.
    pub async fn until_holds(&self, queue: &str, ready: u64, unacked: u64) {
        let counts = || self.rabbit.queue(queue).map(|counts| (counts.ready, counts.unacked));
        let what =
            format!("{queue} holds {ready} ready and {unacked} unacked, from {:?}", counts());
        eventually(&what, async || counts() == Some((ready, unacked))).await;
    }

    /// Waits until every message of the work queue is settled.
    pub async fn until_settled(&self) {
        self.until_holds(&self.queue, 0, 0).await;
    }

    /// Stops `worker`, and lets its one handler pass `gate` only once `ready` messages are back.
    pub async fn stop_at_gate(&self, worker: &Worker, gate: &Gate, ready: u64) -> ShutdownReport {
        let open_once_released = async {
            self.until_holds(&self.queue, ready, 1).await;
            gate.open();
        };
        tokio::join!(worker.stop(), open_once_released).0
    }

    pub async fn until_ready(&self) {
        eventually("the service is ready", async || self.broker.health().is_ready()).await;
    }

    /// The name and the number of channels of each of the handle's connections.
    pub fn connections(&self) -> Vec<(String, u64)> {
        let own = |connection: broker_kit_tests::launcher::ConnectionInfo| {
            Some((connection.name.strip_prefix(&self.queue)?.trim().into(), connection.channels))
        };
        sorted(self.rabbit.connections().into_iter().filter_map(own).collect())
    }
}

/// A proxy to the shared broker, and the URL that leads through it.
pub fn proxy() -> (Proxy, String) {
    let proxy = Proxy::start(RabbitMq::shared().address()).unwrap();
    let url = RabbitMq::url_at(proxy.address());
    (proxy, url)
}

/// Ends the open connections, and refuses new ones until [`Proxy::accept`].
pub fn begin_outage(proxy: &Proxy) {
    proxy.refuse();
    proxy.cut_all();
}

/// A broker for one test at a time, which may raise alarms on it or change its settings.
pub struct Solo {
    pub rabbit: &'static RabbitMq,
    _turn: MutexGuard<'static, ()>,
}

impl Solo {
    pub async fn take() -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        static RABBIT: OnceLock<RabbitMq> = OnceLock::new();
        let _turn = TURN.lock().await;
        let launch = || RabbitMq::builder().private().channel_tick(millis(200)).launch().unwrap();
        let rabbit = RABBIT.get_or_init(launch);
        rabbit.clear_alarm(Alarm::Disk);
        Self { rabbit, _turn }
    }

    pub async fn rig(&self, adjust: impl FnOnce(BrokerBuilder) -> BrokerBuilder) -> Rig {
        Rig::on(self.rabbit, adjust(Broker::builder().uri(self.rabbit.url()))).await
    }

    pub fn raise_alarm(&self) {
        self.rabbit.raise_alarm(Alarm::Disk);
    }

    pub fn clear_alarm(&self) {
        self.rabbit.clear_alarm(Alarm::Disk);
    }
}

/// What handlers have seen, in order.
#[derive(Clone)]
pub struct Seen<T>(watch::Sender<Vec<T>>);

impl<T: Clone + std::fmt::Debug> Seen<T> {
    pub fn new() -> Self {
        Self(watch::Sender::new(Vec::new()))
    }

    /// Says how many there are now.
    pub fn push(&self, value: T) -> usize {
        let mut count = 0;
        self.0.send_modify(|all| {
            all.push(value);
            count = all.len();
        });
        count
    }

    pub fn all(&self) -> Vec<T> {
        self.0.borrow().clone()
    }

    /// Waits for at least `count`, and gives all.
    pub async fn until(&self, count: usize) -> Vec<T> {
        let mut all = self.0.subscribe();
        let enough = async { all.wait_for(|all| all.len() >= count).await.is_ok() };
        let waited = tokio::time::timeout(PATIENCE, enough).await;
        assert!(waited.is_ok(), "waited for {count}, and saw only {:?}", self.all());
        self.all()
    }
}

impl<T: Clone + std::fmt::Debug + Send + Sync + 'static> Seen<T> {
    /// A handler that notes its argument, and succeeds.
    pub fn handler(&self) -> impl Fn(T) -> std::future::Ready<Handled> + Clone + use<T> {
        let seen = self.clone();
        move |value| {
            seen.push(value);
            std::future::ready(Ok(()))
        }
    }
}

/// Where handlers wait until the test lets them go on.
#[derive(Clone)]
pub struct Gate {
    pub arrived: Seen<String>,
    open: watch::Sender<bool>,
}

impl Gate {
    pub fn new() -> Self {
        Self { arrived: Seen::new(), open: watch::Sender::new(false) }
    }

    pub fn open(&self) {
        self.open.send_replace(true);
    }

    pub async fn pass(self, body: String) -> Handled {
        self.arrived.push(body);
        self.open.subscribe().wait_for(|open| *open).await?;
        Ok(())
    }

    /// Starts a worker whose handlers wait here, and then succeed.
    pub async fn guard(&self, worker: WorkerBuilder) -> Worker {
        let gate = self.clone();
        worker.start(move |body| gate.pass(body)).await.unwrap()
    }
}

pub type Handled = Result<(), Failure>;

pub async fn succeed(_: Message) -> Handled {
    Ok(())
}

pub async fn fail_for_good(_: Message) -> Handled {
    Err(Failure::permanent("no such article"))
}

pub async fn fail_for_now(_: Message) -> Handled {
    Err(Failure::transient("the warehouse is busy"))
}

pub async fn fail_once(message: Message) -> Handled {
    if message.attempt() == 1 { fail_for_now(message).await } else { Ok(()) }
}

/// Skips events until one fits, and gives it.
pub async fn event(events: &mut Events, fits: impl Fn(&Event) -> bool) -> Event {
    soon(async {
        loop {
            match events.recv().await.expect("the events go on") {
                event if fits(&event) => return event,
                _ => {}
            }
        }
    })
    .await
}

/// Sends the messages without waiting for any confirm.
pub async fn send_all<'a, M: Into<Outgoing<'a>>>(
    publisher: &Publisher,
    messages: impl IntoIterator<Item = M>,
) -> Vec<Receipt> {
    let mut receipts = Vec::new();
    for message in messages {
        receipts.push(soon(publisher.send("key", message)).await.unwrap());
    }
    receipts
}

pub async fn all_confirmed(receipts: Vec<Receipt>) {
    for receipt in receipts {
        soon(receipt).await.unwrap();
    }
}

/// Asserts that `future` does not end for a while.
pub async fn still_waits<T: std::fmt::Debug>(future: impl Future<Output = T>) {
    let ended = tokio::time::timeout(millis(200), future).await;
    assert!(ended.is_err(), "it ended with {ended:?}");
}

/// Asserts that `future` ends at `deadline`: not sooner, and not much later even on a busy machine.
pub async fn ends_after<T>(deadline: Duration, future: impl Future<Output = T>) -> T {
    let began = std::time::Instant::now();
    let result = soon(future).await;
    let took = began.elapsed();
    assert!((deadline..deadline + millis(3000)).contains(&took), "{took:?}, not {deadline:?}");
    result
}

pub fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

pub fn sorted<T: Ord>(mut values: Vec<T>) -> Vec<T> {
    values.sort();
    values
}

pub fn text(message: &engine::Message) -> String {
    String::from_utf8(message.body().to_vec()).unwrap()
}

pub fn body(message: &Message) -> String {
    String::from_utf8(message.body().to_vec()).unwrap()
}

/// One of the headers that a copy records.
pub fn recorded<'a>(copy: &'a engine::Message, name: &str) -> Option<Value<'a>> {
    copy.properties().header(&format!("x-broker-kit-{name}"))
}

pub fn reason(copy: &engine::Message) -> &str {
    recorded(copy, "error").and_then(Value::as_str).expect("the copy records its reason")
}

pub fn failures(copy: &engine::Message) -> i64 {
    recorded(copy, "failures").and_then(Value::as_i64).expect("the copy counts its failures")
}

pub fn with_headers(headers: &broker_kit::Table) -> Properties<'_> {
    Properties { headers: Some(headers.view()), ..Properties::default() }
}
