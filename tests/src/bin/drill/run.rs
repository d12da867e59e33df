//! One run of a drill: the steps that all drills share, and the checks at the end.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use broker_kit_tests::{Cluster, RabbitMq, unique};

use crate::ledger::Ledger;
use crate::observer::{self, Witness};
use crate::process::{Books, Process};
use crate::record::{Order, Time, now};
use crate::report::{Report, Resume};
use crate::service::Settings;
use crate::stage::Site;

/// How long a drill waits for what should take a moment, before it calls that a hang.
const PATIENCE: Duration = Duration::from_secs(60);

/// How late a timer may fire, on a machine that also runs the brokers.
const DEADLINE_SLACK: Duration = Duration::from_millis(500);

/// After `kill -9`, RabbitMQ can bring back a younger quorum queue empty.
const QUEUE_SETTLES: Duration = Duration::from_secs(6);

/// Handlers suspend, so that some are running whenever a fault strikes.
const HANDLER_MILLIS: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Quick,
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Load {
    Plain,
    Packed,
}

pub struct Run<'a> {
    site: Site<'a>,
    length: Length,
    pub seed: u64,
    /// For the next service to be started.
    pub settings: Settings,
    pub books: Arc<Books>,
    pub report: Report,
    declared_at: Time,
}

impl<'a> Run<'a> {
    pub fn new(site: Site<'a>, length: Length, load: Load, seed: u64, books: Arc<Books>) -> Self {
        let settings = Settings {
            url: site.urls(),
            name: unique("drill"),
            life: 0,
            body_size: 256,
            retry_seconds: (length == Length::Quick).then_some(1),
            pack: load == Load::Packed,
            no_worker: false,
        };
        Self { site, length, seed, settings, books, report: Report::default(), declared_at: now() }
    }

    /// The single node, or a cluster's first.
    pub fn node(&self) -> &'a RabbitMq {
        &self.site.nodes()[0]
    }

    pub fn cluster(&self) -> Result<&'a Cluster> {
        let Site::Cluster(cluster) = self.site else { bail!("this drill needs a cluster") };
        Ok(cluster)
    }

    pub fn pick<T>(&self, quick: T, full: T) -> T {
        if self.length == Length::Quick { quick } else { full }
    }

    /// Messages a second.
    pub fn rate(&self) -> u32 {
        if self.settings.pack { 2000 } else { 500 }
    }

    pub fn queue(&self) -> String {
        self.settings.name.clone()
    }

    /// The first step of the ladder, which is the only one that a drill's messages climb.
    pub fn delay_queue(&self) -> String {
        format!("{}.retry.{}s", self.settings.name, self.settings.retry_seconds.unwrap_or(5))
    }

    pub fn dlq(&self) -> String {
        format!("{}.dlq", self.settings.name)
    }

    /// How many messages `queue` holds, by the broker's own count.
    pub fn depth(&self, queue: &str) -> u64 {
        self.node().queue(queue).map_or(0, |counts| counts.ready + counts.unacked)
    }

    pub fn shorten_heartbeat(&mut self, interval: Duration) {
        for url in &mut self.settings.url {
            let separator = if url.contains('?') { '&' } else { '?' };
            *url = format!("{url}{separator}heartbeat={}", interval.as_secs());
        }
    }

    /// Starts a service that publishes nothing yet, and does not wait for it.
    pub fn spawn(&self) -> Result<Process> {
        let service = Process::spawn(&self.settings, &self.books)?;
        service.order(Order::Slow(HANDLER_MILLIS));
        Ok(service)
    }

    /// Starts a service that publishes nothing yet.
    pub fn start_idle(&self) -> Result<Process> {
        let mut service = self.spawn()?;
        let life = service.life;
        self.wait("the service is ready", |books| {
            books.is_ready(life) || service.status().is_some()
        })?;
        ensure!(service.status().is_none(), "the service did not start");
        Ok(service)
    }

    /// Starts a service under the steady load.
    pub fn start(&self) -> Result<Process> {
        let service = self.start_idle()?;
        service.order(Order::Pace(self.rate()));
        Ok(service)
    }

    /// Starts the first service, and returns once messages flow.
    pub fn begin(&mut self) -> Result<Process> {
        let service = self.start()?;
        self.declared_at = now();
        self.check_packs()?;
        self.flow_for(Duration::from_millis(self.pick(200, 2000)))?;
        Ok(service)
    }

    /// Taps the exchange, to see that packs form if and only if they should.
    pub fn check_packs(&mut self) -> Result<()> {
        let sample = self.rate() as usize / 4;
        let share = observer::packed_share(&self.node().url(), &self.settings.name, sample)?;
        if self.settings.pack {
            self.report.packed = Some(share);
        }
        let is_right = if self.settings.pack { share >= 0.5 } else { share == 0.0 };
        self.report.require(is_right, format!("{:.0}% of items were in packs", share * 100.0));
        Ok(())
    }

    pub fn let_queues_settle(&self) {
        sleep((self.declared_at + QUEUE_SETTLES).saturating_sub(now()));
    }

    /// Waits until messages are confirmed and handled, and then lets them flow.
    pub fn flow_for(&self, span: Duration) -> Result<()> {
        let start = now();
        self.resumed(start, start)?;
        sleep(span);
        Ok(())
    }

    /// How long after `since` messages offered after `struck` were both confirmed and handled.
    pub fn resumed(&self, struck: Time, since: Time) -> Result<Duration> {
        let mut resumed = None;
        self.wait("flow resumes", |ledger| {
            let [confirm, handling] =
                [&ledger.confirms, &ledger.handlings].map(|flow| flow.first(since, struck));
            resumed = confirm.zip(handling).map(|(confirm, handling)| confirm.max(handling));
            resumed.is_some()
        })?;
        Ok(resumed.context("flow did not resume")? - since)
    }

    /// Holds the kit to the limit on [`Self::resumed`].
    pub fn expect_resume(&mut self, struck: Time, since: Time) -> Result<()> {
        let kit = self.resumed(struck, since)?;
        self.report.resumes.push(Resume { kit, broker: None });
        Ok(())
    }

    /// Starts the broker, and holds the kit to the limit from the moment that it accepts connections.
    pub fn restart_broker(&mut self, struck: Time) -> Result<()> {
        let witness = self.witness()?;
        let accepting = crate::record::time_of(self.node().start());
        self.books.say(format!("the broker has accepted for {:.2?}", now() - accepting));
        let kit = self.resumed(struck, accepting)?;
        // The witness may be a turn behind.
        sleep(Duration::from_millis(200));
        let broker = witness.stop().first(accepting, struck).map(|first| first - accepting);
        self.report.resumes.push(Resume { kit, broker });
        Ok(())
    }

    /// For faults that leave the broker accepting: holds the kit to the limit on its longest pause.
    pub fn expect_flow_through(&mut self, fault: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let witness = self.witness()?;
        let start = now();
        fault(self)?;
        self.flow_for(Duration::from_millis(300))?;
        let (end, ledger) = (now(), self.books.ledger());
        let [confirms, handlings, broker] = [&ledger.confirms, &ledger.handlings, &witness.stop()]
            .map(|flow| flow.longest_pause(start, end));
        self.report.resumes.push(Resume { kit: confirms.max(handlings), broker: Some(broker) });
        Ok(())
    }

    /// Ends a service with SIGTERM, which must be clean.
    pub fn terminate(&self, service: Process) -> Result<()> {
        self.books.say(format!("SIGTERM to service {}", service.life));
        ensure!(service.terminate()?, "the shutdown was not clean");
        Ok(())
    }

    /// Ends the load, and waits for every outcome.
    pub fn stop_publishing(&self, service: &Process) -> Result<()> {
        service.order(Order::Finish);
        self.wait("every publish has ended", |ledger| ledger.is_finished(service.life))
    }

    /// Lets the last service work off what is left, reads the DLQ, and checks the ledger.
    pub fn finish(&mut self, service: Process) -> Result<()> {
        self.stop_publishing(&service)?;
        service.order(Order::Slow(0));
        self.come_to_rest();
        self.terminate(service)?;

        let (dlq, mut ledger) = (self.dlq(), self.books.ledger());
        observer::read_queue(&self.node().url(), &dlq, self.depth(&dlq), |body| {
            ledger.enter_dead_letter(body);
        })?;

        let (tally, report) = (ledger.tally(), &mut self.report);
        let lost = &tally.lost[..tally.lost.len().min(5)];
        report.require(lost.is_empty(), format!("confirmed messages are lost, such as {lost:?}"));
        for (count, what) in [
            (tally.phantoms, "messages that were reported as not sent arrived"),
            (tally.strays, "healthy messages are in the DLQ"),
            (tally.unanswered, "publishes have no outcome"),
            (ledger.damaged, "bodies were damaged"),
        ] {
            report.require(count == 0, format!("{count} {what}"));
        }
        report.require(
            ledger.overrun <= DEADLINE_SLACK,
            format!("a publish outlived its deadline by {:.2?}", ledger.overrun),
        );
        report.overrun = ledger.overrun;
        report.tally = tally;
        Ok(())
    }

    /// Deletes the queues, so that the next restart does not have to recover them.
    pub fn clean_up(&self) {
        let ladder =
            ["5s", "30s", "120s", "600s"].map(|delay| format!("{}.retry.{delay}", self.queue()));
        for queue in
            [self.delay_queue()].into_iter().chain(ladder).chain([self.queue(), self.dlq()])
        {
            if self.node().queue(&queue).is_some() {
                self.node().delete_queue(&queue);
            }
        }
    }

    pub fn wait(&self, what: &str, mut condition: impl FnMut(&Ledger) -> bool) -> Result<()> {
        let deadline = now() + PATIENCE;
        while !condition(&self.books.ledger()) {
            ensure!(now() < deadline, "waited {PATIENCE:?} in vain until {what}");
            sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn witness(&self) -> Result<Witness> {
        Witness::start(self.site.urls(), &self.settings.name)
    }

    /// Waits until the ledger and the queues agree that nothing is left, or nothing moves any
    /// more. Whatever is missing then is lost.
    fn come_to_rest(&mut self) {
        /// Several times the longest delay.
        const STANDSTILL: Duration = Duration::from_secs(20);
        /// A node that was cut off can hold on to a dead channel's deliveries for over a minute.
        const HELD: Duration = Duration::from_secs(100);
        let (mut last, mut moved, mut queued) = (None, now(), 0);
        while now() < moved + if queued == 0 { STANDSTILL } else { HELD } {
            let outstanding = self.books.ledger().outstanding();
            // In the order in which a retry travels, and again, so that none is missed in between.
            let queues = [self.queue(), self.delay_queue(), self.queue()];
            let left = (outstanding, queues.map(|queue| self.depth(&queue)));
            if left == (0, [0; 3]) {
                return;
            }
            queued = left.1[0] + left.1[1];
            if last.replace(left) != Some(left) {
                moved = now();
            }
            sleep(Duration::from_millis(150));
        }
        self.report.require(queued == 0, format!("{queued} messages are stuck in the queues"));
    }
}
