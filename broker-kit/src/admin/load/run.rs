//! One run of a load: publishing, handling, and the audit at the end.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};

use super::ledger::{Ledger, Place};
use super::report::Samples;
use super::{Load, LoadCounts, LoadReport};
use crate::admin::scan::Scan;
use crate::admin::{AdminError, QueueAdmin, Selection};
use crate::{Broker, Event, Exchange, Failure, Message, Packing, PublishError, Publisher, Receipt};
use crate::{after, lock, millis, secs};

/// A body begins with its number and its time of sending. The rest repeats the number's last byte.
pub(super) const STAMP_BYTES: usize = 16;

/// The most that a load leaves waiting in the user's broker.
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;

const KEY: &str = "load";

struct Run {
    load: Load,
    began: Instant,
    books: Mutex<Books>,
    /// Wakes a publisher that is too far ahead of the handler.
    caught_up: tokio::sync::Notify,
}

#[derive(Default)]
struct Books {
    ledger: Ledger,
    confirms: Samples,
    deliveries: Samples,
    /// One more than the highest number that the handler has seen.
    frontier: u64,
    last_confirm: Duration,
    last_delivery: Duration,
}

type Sent = (u64, Duration, Result<Receipt, PublishError>);

pub(super) async fn run(
    load: &Load,
    broker: &Broker,
    stop: impl Future<Output = ()>,
    observe: impl FnMut(Duration, LoadCounts),
) -> Result<LoadReport, AdminError> {
    let exchange = Exchange::direct(&load.queue);
    let window = load.in_flight.unwrap_or(if load.packs { 10_000 } else { 1000 });
    let window = window.min(MAX_BYTES_IN_FLIGHT / load.size);
    let publisher = broker.publisher(exchange.clone()).max_in_flight(window);
    let publisher =
        if load.packs { publisher.packing(Packing::ordered()) } else { publisher }.await?;
    let admin = QueueAdmin::new(broker, load.work_queue())?;

    let run = Arc::new(Run {
        load: load.clone(),
        began: Instant::now(),
        books: Mutex::default(),
        caught_up: Default::default(),
    });
    let handler = run.clone();
    let worker = broker.worker(load.work_queue()).bind(exchange, KEY).retry(load.ladder());
    let worker =
        worker.start(move |message: Message| async move { handler.handle(&message) }).await?;

    let start = run.began.elapsed();
    let work = async {
        let (sender, receiver) = mpsc::channel(window);
        let publish = async {
            tokio::select! {
                () = stop => {}
                _ = timeout(load.duration, run.publish(&publisher, window as u64, sender)) => {}
            }
        };
        tokio::join!(publish, run.collect(receiver));
        run.audit(&admin).await
    };
    let audit_error = tokio::select! {
        error = work => error,
        never = run.watch(broker, observe) => match never {},
    };
    worker.stop().await;

    let books = lock(&run.books);
    let counts = books.ledger.counts;
    let rate = |count: u64, end: Duration| {
        count as f64 / end.saturating_sub(start).max(millis(1)).as_secs_f64()
    };
    Ok(LoadReport {
        counts,
        publish_rate: rate(counts.confirmed, books.last_confirm),
        handle_rate: rate(counts.handled, books.last_delivery),
        confirm_latency: books.confirms.percentiles(),
        delivery_latency: books.deliveries.percentiles(),
        audit_error,
        cleanup_error: None,
    })
}

impl Run {
    /// Publishes until it is dropped. A message whose `send` is cut off was never taken.
    async fn publish(&self, publisher: &Publisher, window: u64, sent: mpsc::Sender<Sent>) {
        let (start, mut body) = (self.began.elapsed(), vec![0; self.load.size]);
        for index in 0.. {
            let due = self.load.rate.map(|rate| start + secs(index) / rate);
            if let Some(due) = due.filter(|due| *due > self.began.elapsed()) {
                sleep_until(self.began + due).await;
            }
            self.wait_for_the_handler(index, window).await;
            let Ok(room) = sent.reserve().await else { return };

            let (number, at) =
                (lock(&self.books).ledger.send(), due.unwrap_or_else(|| self.began.elapsed()));
            body.fill(number as u8);
            body[..8].copy_from_slice(&number.to_be_bytes());
            body[8..STAMP_BYTES].copy_from_slice(&(at.as_micros() as u64).to_be_bytes());
            room.send((number, at, publisher.send(KEY, &body).await));
        }
    }

    /// Keeps a backlog from piling up in the broker. What is on its way may have been lost, so
    /// one message a second goes out all the same.
    async fn wait_for_the_handler(&self, next: u64, window: u64) {
        let is_ahead = || next >= lock(&self.books).frontier + window;
        if is_ahead() {
            let _ = timeout(secs(1), async {
                while is_ahead() {
                    self.caught_up.notified().await;
                }
            })
            .await;
        }
    }

    async fn collect(&self, mut sent: mpsc::Receiver<Sent>) {
        while let Some((number, at, receipt)) = sent.recv().await {
            let outcome = async { receipt?.await }.await;
            let (now, mut books) = (self.began.elapsed(), lock(&self.books));
            books.ledger.published(number, &outcome);
            if outcome.is_ok() {
                books.confirms.add(now.saturating_sub(at));
                books.last_confirm = now;
            }
        }
    }

    fn handle(&self, message: &Message) -> Result<(), Failure> {
        let stamp = self.read(message.body());
        let (now, mut books) = (self.began.elapsed(), lock(&self.books));
        let Some((number, at)) = stamp else {
            books.ledger.arrived(None, Place::Handler);
            return Ok(());
        };
        books.frontier = books.frontier.max(number.saturating_add(1)).min(books.ledger.counts.sent);
        self.caught_up.notify_one();
        match (self.load.fails, number % 100) {
            (true, 0) if number % 1000 == 0 => return Err(Failure::permanent("fails on purpose")),
            (true, 50) if message.attempt() == 1 => {
                return Err(Failure::transient("fails once on purpose"));
            }
            (true, 50) => {}
            _ => {
                books.deliveries.add(now.saturating_sub(at));
                books.last_delivery = now;
            }
        }
        books.ledger.arrived(Some(number), Place::Handler);
        Ok(())
    }

    /// The number and the time of sending, if the body is intact.
    fn read(&self, body: &[u8]) -> Option<(u64, Duration)> {
        let (number, rest) = body.split_first_chunk()?;
        let (at, filling) = rest.split_first_chunk()?;
        let is_intact = body.len() == self.load.size
            && filling.iter().fold(0, |odd, byte| odd | (byte ^ number[7])) == 0;
        is_intact
            .then(|| (u64::from_be_bytes(*number), Duration::from_micros(u64::from_be_bytes(*at))))
    }

    /// Waits until every confirmed message is handled or in the DLQ. If time runs out first, gives
    /// the reason why the DLQ could not be read, if there is one.
    async fn audit(&self, admin: &QueueAdmin) -> Option<AdminError> {
        let deadline = after(Instant::now(), self.load.drain_timeout);
        loop {
            sleep(millis(250)).await;
            let read = self.read_dlq(admin).await;
            if lock(&self.books).ledger.counts.missing == 0 {
                return None;
            }
            if Instant::now() >= deadline {
                return read.err();
            }
        }
    }

    /// Takes the dead letters out, since looking again and again could spend a policy's limit.
    async fn read_dlq(&self, admin: &QueueAdmin) -> Result<(), AdminError> {
        let mut scan = Scan::taking(admin, Selection::all()).await?;
        while let Some((letter, acker)) = scan.next().await? {
            let bodies = match letter.items() {
                Some(items) => items.map(amqp_engine::Message::into_body).collect(),
                None => vec![letter.body().clone()],
            };
            for body in bodies {
                lock(&self.books)
                    .ledger
                    .arrived(self.read(&body).map(|(number, _)| number), Place::Dlq);
            }
            acker.ack()?;
        }
        scan.close().await
    }

    async fn watch(
        &self,
        broker: &Broker,
        mut observe: impl FnMut(Duration, LoadCounts),
    ) -> Infallible {
        let (mut events, mut ticks) = (broker.events(), interval(millis(250)));
        loop {
            tokio::select! {
                Some(event) = events.recv() => {
                    lock(&self.books).ledger.counts.disconnects += u64::from(matches!(event, Event::Disconnected { .. }));
                }
                _ = ticks.tick() => {
                    let counts = lock(&self.books).ledger.counts;
                    observe(self.began.elapsed(), counts);
                }
            }
        }
    }
}
