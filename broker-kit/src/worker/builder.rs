//! A worker's settings, and its start.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{Binding, Exchange};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::copier::Copier;
use super::intake::{Intake, Subscription};
use super::pool::Pool;
use super::runner::{InBatches, OneByOne, Runner, run_slot};
use super::{Layout, Shared, WorkQueue, Worker};
use crate::broker::Core;
use crate::error::require_positive;
use crate::handler::{Endpoint, Origin, Outlet};
use crate::middleware::{Control, Layer, Rule};
use crate::rpc::Replying;
use crate::telemetry::Meter;
#[cfg(feature = "testing")]
use crate::testing::TestWorker;
use crate::{
    BatchItem, Error, Failure, FailureKind, FromMessage, Handler, HeaderMatch, Outgoing, Topology,
    secs, threads,
};

pub(crate) const DEFAULT_LADDER: [Duration; 4] = [secs(5), secs(30), secs(120), secs(600)];

const DEFAULT_CONCURRENCY: u16 = 50;

/// One batch can be handled while the next gathers; more would only make them smaller.
const DEFAULT_BATCH_CONCURRENCY: u16 = 2;

/// The settings of a [`Worker`]. `S` is its state, and `L` its middleware.
///
/// For a queue `Q`, starting declares `Q`, a delay queue `Q.retry.<delay>` for each step of the
/// ladder, the dead-letter queue `Q.dlq`, and the exchange `Q.dlx` that joins them. A failed
/// message is copied to the next of those, and acked only once the copy is confirmed.
#[must_use = "a worker does nothing until it is started"]
pub struct WorkerBuilder<S = (), L = ()> {
    plan: Plan,
    state: S,
    layers: L,
}

struct Plan {
    core: Arc<Core>,
    queue: WorkQueue,
    ladder: Option<Vec<Duration>>,
    /// What to declare besides the queue's own layout.
    topology: Topology,
    concurrency: Option<u16>,
    prefetch: Option<u16>,
    own_threads: bool,
    settings: Settings,
}

pub(super) struct Settings {
    pub(super) prefetch: u16,
    pub(super) timeout: Duration,
    pub(super) max_parked_bytes: usize,
    pub(super) classify: Rule,
    pub(super) order: Order,
    pub(super) declares: bool,
    /// Whether callers wait to hear of a failure.
    pub(super) replies: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Any,
    Strict,
}

impl WorkerBuilder {
    pub(crate) fn new(core: Arc<Core>, queue: WorkQueue) -> Self {
        let settings = Settings {
            prefetch: 0,
            timeout: secs(300),
            max_parked_bytes: 64 << 20,
            classify: Arc::new(Failure::kind),
            order: Order::Any,
            declares: true,
            replies: false,
        };
        let plan = Plan {
            core,
            queue,
            ladder: None,
            topology: Topology::new(),
            concurrency: None,
            prefetch: None,
            own_threads: false,
            settings,
        };
        Self { plan, state: (), layers: () }
    }
}

impl<S, L> WorkerBuilder<S, L> {
    /// Declares `exchange`, and routes what matches `key` from it to the queue.
    pub fn bind(self, exchange: Exchange, key: impl Into<String>) -> Self {
        let binding = Binding::queue(&exchange.name, &self.plan.queue.0.name, key);
        self.declare(Topology::new().bound(exchange, binding))
    }

    /// Declares a [headers exchange](Exchange::headers), and routes what matches from it to the queue.
    pub fn bind_headers(self, exchange: Exchange, headers: HeaderMatch) -> Self {
        let binding = Binding::queue(&exchange.name, &self.plan.queue.0.name, "");
        self.declare(Topology::new().bound(exchange, binding.matching(headers)))
    }

    /// Declares more with the worker, now and after every recovery: for instance an exchange
    /// that its handler publishes to.
    pub fn declare(mut self, topology: Topology) -> Self {
        self.plan.topology = self.plan.topology.and(topology);
        self
    }

    /// The delays before each retry of a transient failure; after the last comes the DLQ.
    /// Default: 5 s, 30 s, 2 min, 10 min. With none, every failure goes to the DLQ.
    pub fn retry(mut self, delays: impl IntoIterator<Item = Duration>) -> Self {
        self.plan.ladder = Some(delays.into_iter().collect());
        self
    }

    /// Replaces the rule for which failures are retried. The default is [`Failure::kind`].
    pub fn classify(
        mut self,
        rule: impl Fn(&Failure) -> FailureKind + Send + Sync + 'static,
    ) -> Self {
        self.plan.settings.classify = Arc::new(rule);
        self
    }

    /// How many handlers run at once, on all of the runtime's threads. Default: 50, or 2 batches.
    pub fn concurrency(mut self, handlers: u16) -> Self {
        self.plan.concurrency = Some(handlers);
        self
    }

    /// How many unacked deliveries the broker may send; a pack is one. Default: four times what
    /// the handlers take at once.
    pub fn prefetch(mut self, deliveries: u16) -> Self {
        self.plan.prefetch = Some(deliveries);
        self
    }

    /// How long a handler may take. It is then dropped, as a transient failure. Default: 5 min.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.timeout = timeout;
        self
    }

    /// How many bytes of failed messages to hold while the broker takes no copies, as under an
    /// alarm. Up to here healthy messages keep flowing; then the worker stalls. Default: 64 MiB.
    pub fn max_parked_bytes(mut self, bytes: usize) -> Self {
        self.plan.settings.max_parked_bytes = bytes;
        self
    }

    /// Handles one message at a time, in the queue's order. A transient failure waits out its
    /// delay in place, so that nothing overtakes it. The queue is declared with a single active
    /// consumer, so further replicas stand by.
    pub fn ordered(mut self) -> Self {
        self.plan.settings.order = Order::Strict;
        self.plan.queue = self.plan.queue.for_strict_order();
        self
    }

    /// Runs each of the [`concurrency`](Self::concurrency) handlers on a thread of its own, so
    /// that they can compute or block without holding up the runtime, and with it heartbeats.
    /// They can still await. The [time-out](Self::timeout) ends one only when it does.
    pub fn own_threads(mut self) -> Self {
        self.plan.own_threads = true;
        self
    }

    /// Consumes a queue that someone else declared with its ladder, which needs no configure
    /// permission. Nothing is declared or repaired.
    pub fn attach(mut self) -> Self {
        self.plan.settings.declares = false;
        self
    }

    /// Lets handlers take a clone of `state` as a [`State`](crate::State) argument.
    pub fn state<T>(self, state: T) -> WorkerBuilder<T, L> {
        WorkerBuilder { plan: self.plan, state, layers: self.layers }
    }

    /// Wraps the handler in [middleware](crate::middleware), inside any that was added before.
    pub fn layer<M>(self, middleware: M) -> WorkerBuilder<S, (L, M)> {
        WorkerBuilder { plan: self.plan, state: self.state, layers: (self.layers, middleware) }
    }

    /// Declares the topology and starts consuming. A conflicting declaration fails it at once.
    pub fn start<H, Arguments>(self, handler: H) -> BoxFuture<'static, Result<Worker, Error>>
    where
        H: Handler<Arguments, S>,
        L: Layer<Endpoint<H, Arguments, S>>,
    {
        let control = self.plan.control();
        let service = self.layers.wrap(Endpoint::new(handler, self.state), &control);
        self.plan.start(service.map(OneByOne), control, DEFAULT_CONCURRENCY, 1)
    }

    /// Like [`start`](Self::start), for a handler whose return value is the [reply](crate::rpc):
    /// [`Json`](crate::Json), text, bytes or an [`Outgoing`].
    ///
    /// A failure is not retried unless a [ladder](Self::retry) is set, since a caller waits. When
    /// the request goes to the DLQ, its caller is sent the error.
    pub fn serve<H, Arguments, T>(self, handler: H) -> BoxFuture<'static, Result<Worker, Error>>
    where
        H: Handler<Arguments, S, T>,
        S: Send,
        T: Into<Outgoing<'static>> + 'static,
        L: Layer<Endpoint<Replying<H, T>, Arguments, S>>,
    {
        self.replying().start(Replying::new(handler))
    }

    fn replying(mut self) -> Self {
        self.plan.ladder.get_or_insert_default();
        self.plan.settings.replies = true;
        self
    }
}

#[cfg(feature = "testing")]
impl<S, L> WorkerBuilder<S, L> {
    /// In place of [`start`](Self::start) on a [`TestBroker`](crate::testing::TestBroker): checks
    /// the settings, and gives a worker to hand messages to.
    pub fn test<H, Arguments>(self, handler: H) -> Result<TestWorker<L::Service>, Error>
    where
        H: Handler<Arguments, S>,
        L: Layer<Endpoint<H, Arguments, S>>,
    {
        let recorder = self.plan.core.recorder.clone();
        let recorder =
            recorder.ok_or_else(|| Error::setting("broker", "it is not a TestBroker"))?;
        let control = self.plan.control();
        let service = self.layers.wrap(Endpoint::new(handler, self.state), &control)?;
        let (worker, _) = self.plan.build(control, DEFAULT_CONCURRENCY, 1)?;
        Ok(TestWorker { trial: super::Trial(worker), service, recorder })
    }

    /// Like [`test`](Self::test), in place of [`serve`](Self::serve). The reply to a message with
    /// a `reply_to` is the last thing published.
    pub fn test_serve<H, Arguments, T>(self, handler: H) -> Result<TestWorker<L::Service>, Error>
    where
        H: Handler<Arguments, S, T>,
        S: Send,
        T: Into<Outgoing<'static>> + 'static,
        L: Layer<Endpoint<Replying<H, T>, Arguments, S>>,
    {
        self.replying().test(Replying::new(handler))
    }
}

impl<S: Clone + Send + 'static> WorkerBuilder<S> {
    /// Like [`start`](Self::start), for a handler that takes up to `max` messages at once,
    /// packed or not. It gets whatever is waiting, and nothing lingers for a fuller batch.
    ///
    /// Each message is settled on its own. `Ok` acks all but those given to
    /// [`BatchItem::fail`], and a body that does not decode never reaches the handler. A
    /// transient error retries the whole batch; after a permanent one or a panic the batch is
    /// halved and run again, until the message at fault stands alone.
    ///
    /// ```no_run
    /// # use broker_kit::{BatchItem, Broker, Json};
    /// # async fn insert_all(_: Vec<u64>) -> std::io::Result<()> { Ok(()) }
    /// # async fn run(broker: Broker) -> Result<(), broker_kit::Error> {
    /// broker
    ///     .worker("readings.store")
    ///     .start_batch(500, |batch: Vec<BatchItem<Json<u64>>>| async move {
    ///         Ok(insert_all(batch.iter().map(|item| item.value.0).collect()).await?)
    ///     })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn start_batch<F, Fut, T>(
        self,
        max: u16,
        handler: F,
    ) -> BoxFuture<'static, Result<Worker, Error>>
    where
        F: FnOnce(Vec<BatchItem<T>>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
        T: FromMessage<S> + Send + 'static,
    {
        let runner = InBatches { handler, state: self.state, max: max.into(), item: PhantomData };
        let runner = match self.plan.settings.order {
            Order::Any => require_positive("batch size", max).map(|()| runner),
            Order::Strict => Err(Error::setting(
                "ordered",
                "a batch settles each message on its own, so later ones could overtake",
            )),
        };
        let control = self.plan.control();
        self.plan.start(runner, control, DEFAULT_BATCH_CONCURRENCY, max)
    }
}

type SlotTask = Box<dyn Fn(Arc<Shared>, usize) -> BoxFuture<'static, ()> + Send>;

impl Plan {
    fn control(&self) -> Control {
        let (rule, reporter) = (self.settings.classify.clone(), self.core.reporter.clone());
        let control = Control::for_worker(&self.queue.0.name, rule, Some(reporter));
        if self.settings.replies { control.replying() } else { control }
    }

    /// The handler's type is erased before anything is awaited. Left in the caller's future, a
    /// closure that captures a reference would keep rustc from proving that future `Send`.
    fn start(
        self,
        runner: Result<impl Runner, Error>,
        control: Control,
        default_concurrency: u16,
        batch: u16,
    ) -> BoxFuture<'static, Result<Worker, Error>> {
        let slot_task = runner.map(|runner| -> SlotTask {
            Box::new(move |shared, index| run_slot(runner.clone(), shared, index).boxed())
        });
        Box::pin(
            async move { self.subscribe(slot_task?, control, default_concurrency, batch).await },
        )
    }

    async fn subscribe(
        self,
        slot_task: SlotTask,
        control: Control,
        default_concurrency: u16,
        batch: u16,
    ) -> Result<Worker, Error> {
        let own_threads = self.own_threads;
        let (worker, concurrency) = self.build(control, default_concurrency, batch)?;
        let (shared, core) = (&worker.0, &worker.0.core);
        let subscription = core
            .consuming
            .establish(|connection| Subscription::open(shared, connection, None))
            .await?;

        let mut slots = JoinSet::new();
        for index in 0..concurrency {
            let slot = slot_task(shared.clone(), index);
            match own_threads {
                true => slots.spawn(threads::spawn(slot)?),
                false => slots.spawn(slot),
            };
        }
        core.add_worker(&worker)?;
        tokio::spawn(Intake::new(shared.clone(), subscription).run(slots));
        Ok(worker)
    }

    fn build(
        self,
        control: Control,
        default_concurrency: u16,
        batch: u16,
    ) -> Result<(Worker, usize), Error> {
        let Self { core, queue, ladder, topology, concurrency, prefetch, mut settings, .. } = self;
        let concurrency = match (settings.order, concurrency) {
            (Order::Any, chosen) => chosen.unwrap_or(default_concurrency),
            (Order::Strict, None | Some(1)) => 1,
            (Order::Strict, Some(_)) => {
                return Err(Error::setting("concurrency", "an ordered worker runs one handler"));
            }
        };
        settings.prefetch = prefetch.unwrap_or(concurrency.saturating_mul(batch).saturating_mul(4));
        require_positive("concurrency", concurrency)?;
        require_positive("prefetch", settings.prefetch)?;
        require_positive("timeout", settings.timeout)?;

        let layout = Layout::new(queue, ladder.as_deref().unwrap_or(&DEFAULT_LADDER))?;
        let shared = Shared {
            topology: if settings.declares {
                layout.topology().and(topology)
            } else {
                Topology::new()
            },
            meter: Meter::for_worker(layout.queue()),
            queue_name: layout.queue().to_owned().into(),
            origin: Arc::new(Origin { layout, outlet: Outlet::new(core.clone()), control }),
            core,
            settings,
            pool: Pool::new(concurrency.into()),
            copier: Copier::new(),
            consuming: true.into(),
            stalled: false.into(),
            counters: Default::default(),
            stop: watch::Sender::new(None),
            report: watch::Sender::new(None),
        };
        Ok((Worker(Arc::new(shared)), concurrency.into()))
    }
}

impl<S, L> fmt::Debug for WorkerBuilder<S, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerBuilder").field("queue", &self.plan.queue).finish_non_exhaustive()
    }
}
