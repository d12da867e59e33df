//! Checking, handling and acknowledging deliveries.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use futures_util::{Stream, TryStreamExt};
use rustix::time::ClockId;
use tokio::sync::Notify;

use super::meter::{Meter, cpu_time};
use super::{Job, forever};
use crate::message::{self, READ_HEADER};
use crate::scenario::{ACK_BATCH, Acks, Load, Pipeline, Work, Workload};

const COMPUTE_TIME: Duration = Duration::from_micros(200);

/// What every client does with a delivery, and the count that ends the run.
pub struct Handler {
    job: &'static Job,
    meter: &'static Meter,
    calls: AtomicU64,
    done: AtomicU64,
    expected: AtomicU64,
    fault: Mutex<Option<Error>>,
    ended: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Ack,
    Retry,
}

impl Handler {
    pub fn new(job: &'static Job, meter: &'static Meter) -> Self {
        Self {
            job,
            meter,
            calls: AtomicU64::new(0),
            done: AtomicU64::new(0),
            expected: AtomicU64::new(u64::MAX),
            fault: Mutex::new(None),
            ended: Notify::new(),
        }
    }

    /// Checks a delivery. The first one starts the clock, so that no client's set-up is measured.
    /// `header` looks up [`READ_HEADER`], and is called only when the scenario has headers.
    #[inline]
    pub fn check<'a>(&self, body: &[u8], header: impl FnOnce() -> Option<&'a [u8]>) -> Result<()> {
        let (shape, start) = (&self.job.shape, self.meter.start());
        message::check_body(body, shape.body_size)?;
        if shape.headers {
            ensure!(header() == Some(READ_HEADER.1.as_bytes()), "a header is missing or wrong");
        }
        if let Workload::EndToEnd(Load::PerSecond(_)) = shape.workload {
            let due = message::stamp(body).context("a body has no stamp")?;
            self.meter.record_latency(start + Duration::from_nanos(due));
        }
        Ok(())
    }

    #[inline]
    pub async fn work(&self) -> Verdict {
        match self.job.shape.work {
            Work::Nothing => {}
            Work::Compute => compute(),
            Work::Yield => {
                for _ in 0..=self.calls.fetch_add(1, Relaxed) % 4 {
                    tokio::task::yield_now().await;
                }
            }
            Work::FailOneInFive if self.calls.fetch_add(1, Relaxed) % 5 == 4 => {
                return Verdict::Retry;
            }
            Work::FailOneInFive => {}
        }
        Verdict::Ack
    }

    /// Counts a delivery as dealt with, or ends the run with its fault.
    #[inline]
    pub fn done(&self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.stop_if_complete(self.done.fetch_add(1, SeqCst) + 1),
            Err(fault) => self.fail(fault),
        }
    }

    pub fn fail(&self, fault: Error) {
        self.fault.lock().unwrap().get_or_insert(fault);
        self.ended.notify_one();
    }

    /// Says how many deliveries make the run, which may be known only after they have begun.
    pub fn expect(&self, count: u64) {
        self.expected.store(count, SeqCst);
        self.stop_if_complete(self.done.load(SeqCst));
    }

    pub async fn finished(&self) -> Result<()> {
        self.ended.notified().await;
        self.fault.lock().unwrap().take().map_or(Ok(()), Err)
    }

    #[inline]
    fn stop_if_complete(&self, done: u64) {
        if done == self.expected.load(SeqCst) {
            self.meter.stop(done);
            self.ended.notify_one();
        }
    }

    /// Feeds a library's deliveries to this handler in the background, in the job's style.
    pub fn spawn<S: Source>(
        &'static self,
        source: S,
        deliveries: impl Stream<Item = Result<S::Delivery>> + Send + Unpin + 'static,
    ) {
        let source = forever(source);
        let handle = move |delivery| async move {
            self.done(self.handle(source, delivery).await);
            Ok(())
        };
        tokio::spawn(async move {
            let outcome = match self.job.style.pipeline {
                Pipeline::Loop => deliveries.try_for_each(handle).await,
                Pipeline::Concurrent => deliveries.try_for_each_concurrent(None, handle).await,
                Pipeline::Tasks => {
                    let spawn = |delivery| {
                        tokio::spawn(handle(delivery));
                        std::future::ready(Ok(()))
                    };
                    deliveries.try_for_each(spawn).await
                }
            };
            outcome.unwrap_or_else(|fault| self.fail(fault));
        });
    }

    #[inline]
    async fn handle<S: Source>(&self, source: &S, delivery: S::Delivery) -> Result<()> {
        self.check(S::body(&delivery), || S::header(&delivery, READ_HEADER.0))?;
        if self.work().await == Verdict::Retry {
            // Boxed, so that this rare path does not enlarge every delivery's future.
            Box::pin(source.republish(&delivery)).await?;
        }
        source.ack(delivery).await
    }
}

/// A consumer of a library that leaves settling to its user.
pub trait Source: Send + Sync + 'static {
    type Delivery: Send + Sync + 'static;

    fn body(delivery: &Self::Delivery) -> &[u8];

    fn header<'a>(delivery: &'a Self::Delivery, name: &str) -> Option<&'a [u8]>;

    /// Publishes a copy for a later retry, and waits for its confirm.
    fn republish(&self, delivery: &Self::Delivery) -> impl Future<Output = Result<()>> + Send;

    fn ack(&self, delivery: Self::Delivery) -> impl Future<Output = Result<()>> + Send;
}

impl Acks {
    /// The `multiple` flag of the ack that a peer sends for this delivery, if it sends one.
    pub fn multiple_flag(self, tag: u64) -> Option<bool> {
        match self {
            Self::Each => Some(false),
            Self::MergedByHand => tag.is_multiple_of(ACK_BATCH).then_some(true),
        }
    }
}

/// Goes by the thread's own CPU time, so that waiting for a core does not count as work.
pub fn compute() {
    let end = cpu_time(ClockId::ThreadCPUTime) + COMPUTE_TIME;
    while cpu_time(ClockId::ThreadCPUTime) < end {
        black_box((0..2000u64).fold(1, |hash: u64, step| black_box(hash.wrapping_mul(31) ^ step)));
    }
}
