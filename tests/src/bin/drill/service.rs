//! The service under test: the only part of a drill that uses the kit. It runs as a child process,
//! takes [`Order`]s on its standard input, and writes [`Record`]s to its standard output.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use broker_kit::{
    Broker, Event, Events, Exchange, Failure, Message, Outgoing, Packing, PublishError, Publisher,
    Receipt, Role, millis, secs,
};
use rustix::process::{Signal, getpid, kill_process};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::record::{Fate, Id, Kind, Order, Record, Stamp, WITNESS_BODY, now};

pub const ROUTING_KEY: &str = "work";

/// The paced load leaves in a clump this often, as real traffic does and as packs need.
const TICK: Duration = millis(20);

/// The kit's default deadline.
const DEFAULT_TIMEOUT: u8 = 30;

/// Every fifth clump has this deadline, so that some publishes expire in every longer outage.
const SHORT_TIMEOUT: u8 = 2;

/// How a service is set up. All else is the kit's default.
#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    #[arg(long)]
    pub url: Vec<String>,
    /// Names the exchange, the queue and the connections.
    #[arg(long)]
    pub name: String,
    #[arg(long)]
    pub life: u32,
    #[arg(long)]
    pub body_size: usize,
    /// One step, in place of the default ladder.
    #[arg(long)]
    pub retry_seconds: Option<u64>,
    #[arg(long)]
    pub pack: bool,
    #[arg(long)]
    pub no_worker: bool,
}

struct Service {
    settings: Settings,
    /// Unbuffered: what was written is in the drill's pipe, whatever becomes of this process.
    records: File,
    offered: AtomicU32,
    rate: AtomicU32,
    handler_millis: AtomicU32,
    finishing: AtomicBool,
}

/// So many messages with this filler, for each part in turn.
type Burst = Vec<(u32, u8)>;

/// A publish under way.
type Pending = (Stamp, Receipt);

#[tokio::main]
pub async fn run(settings: Settings) -> Result<ExitCode> {
    let service: &'static Service = Box::leak(Box::new(Service {
        settings,
        records: std::io::stdout().as_fd().try_clone_to_owned()?.into(),
        offered: 0.into(),
        rate: 0.into(),
        handler_millis: 0.into(),
        finishing: false.into(),
    }));
    let (bursts, burst_orders) = mpsc::unbounded_channel();
    std::thread::spawn(move || service.obey(&bursts));

    let Settings { url, name, retry_seconds, pack, no_worker, .. } = &service.settings;
    let broker = url.iter().fold(Broker::builder().name(name), |broker, url| broker.uri(url));
    let broker = broker.connect().await?;
    tokio::spawn(service.report_events(broker.events()));
    tokio::spawn(service.report_heap());

    if !no_worker {
        let mut worker = broker.worker(name).bind(Exchange::topic(name), ROUTING_KEY);
        if let Some(seconds) = retry_seconds {
            worker = worker.retry([secs(*seconds)]);
        }
        worker.start(move |message: Message| service.handle(message)).await?;
    }
    let mut publisher = broker.publisher(Exchange::topic(name));
    if *pack {
        publisher = publisher.packing(Packing::ordered());
    }
    let load = tokio::spawn(service.publish(publisher.await?, burst_orders));

    // The load goes on through the shutdown, as a careless service's would.
    let announce = async { service.report(Kind::Ready, Stamp::default()) };
    let (report, ()) = tokio::join!(biased; broker.run_until_signal(), announce);
    service.finishing.store(true, Relaxed);
    load.await?;
    let report = report?;
    eprintln!("{report}");
    Ok(if report.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Service {
    /// Ends the process when the drill's does.
    fn obey(&self, bursts: &mpsc::UnboundedSender<Burst>) {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            match Order::from_line(&line).expect("the drill gives known orders") {
                Order::Pace(rate) => self.rate.store(rate, Relaxed),
                Order::Slow(millis) => self.handler_millis.store(millis, Relaxed),
                Order::Burst(count) => _ = bursts.send(vec![(count, Stamp::FILLER)]),
                Order::Poison(count) => {
                    let half = (count / 2, Stamp::FILLER);
                    let _ = bursts.send(vec![half, (1, Stamp::POISON), half]);
                }
                Order::Finish => self.finishing.store(true, Relaxed),
            }
        }
        std::process::exit(2);
    }

    async fn handle(&self, message: Message) -> Result<(), Failure> {
        let body = message.body();
        let Some(stamp) = Stamp::read(body) else {
            if body != WITNESS_BODY {
                self.report(Kind::Damaged, Stamp::default());
            }
            return Ok(());
        };
        if let pause @ 1.. = self.handler_millis.load(Relaxed) {
            sleep(millis(pause.into())).await;
        }
        if Stamp::is_poison(body) {
            self.report(Kind::Crashing, stamp);
            kill_process(getpid(), Signal::KILL)?;
        }
        let result = match stamp.id.fate() {
            Fate::FailsOnce if message.attempt() == 1 => Err(Failure::transient("not yet")),
            Fate::FailsForGood => Err(Failure::permanent("never")),
            _ => Ok(()),
        };
        self.report(if result.is_ok() { Kind::Handled } else { Kind::Failed }, stamp);
        result
    }

    /// Publishes until it is told to finish, and waits for every outcome.
    async fn publish(
        &'static self,
        publisher: Publisher,
        mut bursts: mpsc::UnboundedReceiver<Burst>,
    ) {
        let patient = async {
            let (mut lane, outcomes) = Lane::open(self, &publisher, DEFAULT_TIMEOUT);
            while let Some(due) = lane.next_clump(|tick| tick % 5 != 0).await {
                lane.send(due, Stamp::FILLER).await;
                for (count, filler) in bursts.try_recv().unwrap_or_default() {
                    lane.send(count, filler).await;
                }
            }
            drop(lane);
            outcomes.await
        };
        let hasty = async {
            let (mut lane, outcomes) = Lane::open(self, &publisher, SHORT_TIMEOUT);
            while let Some(due) = lane.next_clump(|tick| tick % 5 == 0).await {
                lane.send(due, Stamp::FILLER).await;
            }
            drop(lane);
            outcomes.await
        };
        tokio::try_join!(patient, hasty).expect("outcomes are collected");
        let id = Id { life: self.settings.life, number: self.offered.load(Relaxed) };
        self.report(Kind::Finished, Stamp { id, offered: now() });
    }

    /// Reports outcomes in order, which with one time-out is also the order of their deadlines.
    async fn collect(&self, mut pending: mpsc::Receiver<Pending>, allowed: u8) {
        /// A pipe keeps writes of up to this size whole.
        const PIPE_BUF: usize = 4096;
        let mut batch = Vec::with_capacity(PIPE_BUF);
        while let Some((stamp, mut receipt)) = pending.recv().await {
            let at_once =
                std::pin::pin!(&mut receipt).poll(&mut Context::from_waker(Waker::noop()));
            let result = match at_once {
                Poll::Ready(result) => result,
                Poll::Pending => {
                    self.flush(&mut batch);
                    receipt.await
                }
            };
            batch.extend_from_slice(&outcome(stamp, &result, allowed).encode());
            if batch.len() == PIPE_BUF || pending.is_empty() {
                self.flush(&mut batch);
            }
        }
    }

    async fn report_events(&self, mut events: Events) {
        while let Some(event) = events.recv().await {
            match event {
                Event::Disconnected { role: Role::Consume | Role::Publish, .. } => {
                    self.report(Kind::Disconnected, Stamp::default())
                }
                Event::WorkerStalled { .. } => self.report(Kind::Stalled, Stamp::default()),
                _ => {}
            }
            eprintln!("{event}");
        }
    }

    async fn report_heap(&self) {
        loop {
            let id = Id { life: self.settings.life, number: crate::heap::kibibytes() };
            self.report(Kind::Heap, Stamp { id, offered: now() });
            sleep(millis(50)).await;
        }
    }

    fn report(&self, kind: Kind, stamp: Stamp) {
        self.write(&Record::new(kind, stamp).encode());
    }

    fn flush(&self, batch: &mut Vec<u8>) {
        self.write(batch);
        batch.clear();
    }

    fn write(&self, records: &[u8]) {
        if (&self.records).write_all(records).is_err() {
            std::process::exit(2);
        }
    }
}

/// A loop of publishes with one time-out.
struct Lane<'a> {
    service: &'static Service,
    publisher: &'a Publisher,
    timeout: u8,
    ticks: tokio::time::Interval,
    tick: u64,
    body: Vec<u8>,
    pending: mpsc::Sender<Pending>,
}

impl<'a> Lane<'a> {
    fn open(
        service: &'static Service,
        publisher: &'a Publisher,
        timeout: u8,
    ) -> (Self, tokio::task::JoinHandle<()>) {
        // More than the kit keeps in flight, so that its limit is the one that holds.
        let (pending, receipts) = mpsc::channel(16_384);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let body = vec![Stamp::FILLER; service.settings.body_size];
        let lane = Self { service, publisher, timeout, ticks, tick: 0, body, pending };
        (lane, tokio::spawn(service.collect(receipts, timeout)))
    }

    /// How many are due at the next tick; `None` when it is time to finish.
    async fn next_clump(&mut self, is_ours: fn(u64) -> bool) -> Option<u32> {
        self.ticks.tick().await;
        self.tick += 1;
        let clump = self.service.rate.load(Relaxed) * TICK.subsec_millis() / 1000;
        (!self.service.finishing.load(Relaxed)).then_some(clump * u32::from(is_ours(self.tick)))
    }

    async fn send(&mut self, count: u32, filler: u8) {
        let service = self.service;
        self.body.fill(filler);
        for _ in (0..count).take_while(|_| !service.finishing.load(Relaxed)) {
            let number = service.offered.fetch_add(1, Relaxed);
            let stamp = Stamp { id: Id { life: service.settings.life, number }, offered: now() };
            stamp.write(&mut self.body);
            let mut message = Outgoing::new(&self.body);
            if self.timeout != DEFAULT_TIMEOUT {
                message = message.timeout(secs(self.timeout.into()));
            }
            match self.publisher.send(ROUTING_KEY, message).await {
                Ok(receipt) => _ = self.pending.send((stamp, receipt)).await,
                Err(error) => service.write(&outcome(stamp, &Err(error), self.timeout).encode()),
            }
        }
    }
}

fn outcome(stamp: Stamp, result: &Result<(), PublishError>, allowed: u8) -> Record {
    let kind = match result {
        Ok(()) => Kind::Confirmed,
        Err(PublishError::NotSent(_)) => Kind::NotSent,
        Err(PublishError::Unknown(_)) => Kind::Unknown,
        Err(PublishError::Refused(_) | PublishError::Unroutable { .. }) => Kind::Refused,
    };
    Record { allowed, ..Record::new(kind, stamp) }
}
