//! The work that one client process does, written once for all clients.

pub mod call;
pub mod consume;
pub mod meter;
pub mod publish;
pub mod schedule;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use self::consume::Handler;
use self::meter::{Meter, Sample};
use self::publish::{Feed, Publisher};
use crate::scenario::{Client, Load, Runtime, Shape, Style, Workload};

/// One run of one client. It has no `Debug`, since the URL holds a password.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub client: Client,
    pub style: Style,
    pub shape: Shape,
    pub count: u64,
    pub url: String,
    /// The certificate authority to trust, for TLS.
    pub ca: Option<PathBuf>,
    pub names: Names,
    /// The Redis or PostgreSQL of a client that needs one.
    pub store_url: Option<String>,
}

/// A direct exchange, and the queues that its routing keys lead to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Names {
    pub exchange: String,
    pub queues: Vec<String>,
    /// All of the same length.
    pub keys: Vec<String>,
}

impl Names {
    pub fn new(exchange: String, shape: &Shape) -> Self {
        Self {
            queues: (0..shape.queues).map(|index| format!("{exchange}.q{index}")).collect(),
            keys: (0..shape.keys).map(|index| format!("key.{index:03}")).collect(),
            exchange,
        }
    }

    #[inline]
    pub fn key(&self, message: u64) -> &str {
        match &self.keys[..] {
            [only] => only,
            keys => &keys[message as usize % keys.len()],
        }
    }

    /// The exchange that takes the copies of a queue's failed messages.
    pub fn retry_exchange(queue: &str) -> String {
        format!("{queue}.dlx")
    }
}

/// An asynchronous client library, connected.
pub trait Library: Sized + Send + Sync + 'static {
    type Publisher: Publisher;

    fn connect(job: &'static Job) -> impl Future<Output = Result<Self>> + Send;

    /// A confirming publisher on a channel of its own. All share one connection, which does not consume.
    fn publisher(&mut self) -> impl Future<Output = Result<Self::Publisher>> + Send;

    /// Starts to feed the queue's messages to `handler`, in the background.
    fn subscribe(
        &mut self,
        queue: &'static str,
        handler: &'static Handler,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Starts a server that echoes the queue's requests, and [calls](call::run) it.
    fn call(&mut self, _meter: &'static Meter) -> impl Future<Output = Result<()>> + Send {
        async { bail!("this client makes no calls") }
    }

    /// Closes cleanly, so that the server has every ack.
    fn close(self) -> impl Future<Output = Result<()>> + Send;
}

/// Does the job with one library, on the runtime that its style names.
pub fn run<L: Library>(job: &'static Job) -> Result<Sample> {
    let mut builder = match job.style.runtime {
        Runtime::Current => tokio::runtime::Builder::new_current_thread(),
        Runtime::Multi | Runtime::Main => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;
    match job.style.runtime {
        Runtime::Main => runtime.block_on(measure::<L>(job)),
        Runtime::Current | Runtime::Multi => runtime.block_on(runtime.spawn(measure::<L>(job)))?,
    }
}

const SETTLING_TIME: Duration = Duration::from_millis(200);
const IDLE_TIME: Duration = Duration::from_secs(1);

async fn measure<L: Library>(job: &'static Job) -> Result<Sample> {
    let meter = forever(Meter::default());
    let feed = Feed::new(job, meter);
    let handler = forever(Handler::new(job, meter));
    let mut library = L::connect(job).await?;

    match job.shape.workload {
        Workload::Publish
        | Workload::SharedPublisher
        | Workload::RoundTrip
        | Workload::Paced(_) => {
            let publisher = forever(library.publisher().await?);
            meter.start();
            meter.stop(feed.publish(publisher).await?);
        }
        Workload::Mixed => {
            let small = forever(library.publisher().await?);
            let bulk = forever(library.publisher().await?);
            feed.publish_beside_bulk(small, bulk).await?;
        }
        Workload::Call => library.call(meter).await?,
        Workload::Consume => {
            handler.expect(job.count);
            for queue in &job.names.queues {
                library.subscribe(queue, handler).await?;
            }
            handler.finished().await?;
        }
        Workload::EndToEnd(Load::PercentOfPeerCeiling(_)) => bail!("the load is not yet a rate"),
        Workload::EndToEnd(_) => {
            library.subscribe(&job.names.queues[0], handler).await?;
            let publisher = forever(library.publisher().await?);
            meter.start();
            handler.expect(feed.publish(publisher).await?);
            handler.finished().await?;
        }
        Workload::Idle => {
            library.subscribe(&job.names.queues[0], handler).await?;
            let publisher = forever(library.publisher().await?);
            feed.publish(publisher).await?;
            let watch = || {
                std::thread::sleep(SETTLING_TIME);
                meter.watch_other_threads(IDLE_TIME);
            };
            tokio::task::spawn_blocking(watch).await?;
        }
    }
    library.close().await?;
    meter.sample()
}

/// A process does one run, so what its tasks share can live for ever and cost no reference count.
pub fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
