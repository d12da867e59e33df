//! Keeping a window of confirmed publishes in flight.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::meter::Meter;
use super::schedule::{Schedule, Ticker};
use super::{Job, forever};
use crate::message::{self, BULK_SIZE};
use crate::scenario::{Pipeline, Workload};

/// 1 MiB messages in flight in the mixed workload.
const BULK_WINDOW: usize = 8;

pub struct Outgoing {
    pub index: u64,
    pub key: &'static str,
    pub body: Bytes,
}

/// Publishes persistent, mandatory messages with the benchmark's properties.
pub trait Publisher: Send + Sync + 'static {
    type Receipt: Future + Send + 'static;

    /// Hands the message over without waiting for its confirm.
    fn send(&self, message: Outgoing) -> impl Future<Output = Result<Self::Receipt>> + Send;

    /// An error unless the message was routed and confirmed.
    fn check(outcome: <Self::Receipt as Future>::Output) -> Result<()>;

    fn publish(&self, message: Outgoing) -> impl Future<Output = Result<()>> + Send {
        async { Self::check(self.send(message).await?.await) }
    }
}

/// The messages of a job, and the ways to publish them.
#[derive(Clone, Copy)]
pub struct Feed {
    job: &'static Job,
    meter: &'static Meter,
    body: &'static [u8],
    window: usize,
}

impl Feed {
    pub fn new(job: &'static Job, meter: &'static Meter) -> Self {
        Self { job, meter, body: message::body(job.shape.body_size), window: job.shape.window }
    }

    /// Returns how many messages were confirmed.
    pub async fn publish<P: Publisher>(self, publisher: &'static P) -> Result<u64> {
        let workload = self.job.shape.workload;
        match (workload.rate(), workload) {
            (Some(rate), _) => self.paced(publisher, rate).await,
            (None, Workload::RoundTrip | Workload::Mixed) => self.round_trips(publisher).await,
            (None, _) => self.flat_out(publisher, 0..self.job.count).await,
        }
    }

    /// Measures round trips on `small` while `bulk` is kept full of 1 MiB messages.
    pub async fn publish_beside_bulk<P: Publisher>(
        self,
        small: &'static P,
        bulk: &'static P,
    ) -> Result<()> {
        let finished = forever(AtomicBool::new(false));
        let feed = Self { body: message::body(BULK_SIZE), window: BULK_WINDOW, ..self };
        let indexes = (self.job.count..).take_while(|_| !finished.load(Relaxed));
        let background = tokio::spawn(feed.flat_out(bulk, indexes));
        self.meter.start();
        self.meter.stop(self.round_trips(small).await?);
        finished.store(true, Relaxed);
        self.meter.count_bulk(background.await??);
        Ok(())
    }

    async fn flat_out<P: Publisher>(
        self,
        publisher: &'static P,
        indexes: impl Iterator<Item = u64> + Clone + Send + 'static,
    ) -> Result<u64> {
        let mut confirmed = 0;
        match self.job.style.pipeline {
            Pipeline::Loop => {
                let mut receipts = VecDeque::<P::Receipt>::with_capacity(self.window);
                for index in indexes {
                    if receipts.len() == self.window
                        && let Some(oldest) = receipts.pop_front()
                    {
                        P::check(oldest.await)?;
                    }
                    receipts.push_back(publisher.send(self.message(index)).await?);
                    confirmed += 1;
                }
                for receipt in receipts {
                    P::check(receipt.await)?;
                }
            }
            Pipeline::Concurrent => {
                let mut outcomes = stream::iter(indexes)
                    .map(move |index| publisher.publish(self.message(index)))
                    .buffer_unordered(self.window);
                while outcomes.try_next().await?.is_some() {
                    confirmed += 1;
                }
            }
            Pipeline::Tasks => {
                let mut tasks = JoinSet::new();
                for task in 0..self.window {
                    let share = indexes.clone().skip(task).step_by(self.window);
                    tasks.spawn(self.one_by_one(publisher, share));
                }
                while let Some(count) = tasks.join_next().await {
                    confirmed += count??;
                }
            }
        }
        Ok(confirmed)
    }

    async fn one_by_one(
        self,
        publisher: &impl Publisher,
        indexes: impl Iterator<Item = u64>,
    ) -> Result<u64> {
        let mut confirmed = 0;
        for index in indexes {
            publisher.publish(self.message(index)).await?;
            confirmed += 1;
        }
        Ok(confirmed)
    }

    async fn round_trips(self, publisher: &impl Publisher) -> Result<u64> {
        for index in 0..self.job.count {
            let start = Instant::now();
            publisher.publish(self.message(index)).await?;
            self.meter.record_latency(start);
        }
        Ok(self.job.count)
    }

    async fn paced<P: Publisher>(self, publisher: &'static P, rate: u64) -> Result<u64> {
        let offers = self.offers(rate)?;
        let mut confirmed = 0;
        // End to end, the clock stops in the handler instead.
        let mut confirm = |due| {
            if matches!(self.job.shape.workload, Workload::Paced(_)) {
                self.meter.record_latency(due);
            }
            confirmed += 1;
        };
        if self.job.style.pipeline == Pipeline::Loop {
            let (queue, mut receipts) = mpsc::channel(self.window);
            let send = async move {
                let mut offers = pin!(offers);
                while let Some((message, due)) = offers.try_next().await? {
                    let room = queue.reserve().await?;
                    room.send((publisher.send(message).await?, due));
                }
                anyhow::Ok(())
            };
            let collect = async {
                while let Some((receipt, due)) = receipts.recv().await {
                    P::check(receipt.await)?;
                    confirm(due);
                }
                Ok(())
            };
            tokio::try_join!(send, collect)?;
        } else {
            let publish =
                move |(message, due)| async move { publisher.publish(message).await.map(|()| due) };
            let mut outcomes = pin!(offers.map_ok(publish).try_buffer_unordered(self.window));
            while let Some(due) = outcomes.try_next().await? {
                confirm(due);
            }
        }
        Ok(confirmed)
    }

    /// Each message with its due time, no earlier than that time.
    fn offers(self, rate: u64) -> Result<impl Stream<Item = Result<(Outgoing, Instant)>> + Send> {
        let start = self.meter.start();
        let schedule = Schedule::new(start, rate, self.job.count);
        let ticker = Ticker::new(&schedule)?;
        Ok(stream::try_unfold((0, ticker), move |(index, ticker)| async move {
            let mut now = Instant::now();
            if index == self.job.count || schedule.is_cut_off(now) {
                return Ok(None);
            }
            let due = schedule.due(index);
            while now < due {
                ticker.tick().await?;
                now = Instant::now();
            }
            let mut message = self.message(index);
            if matches!(self.job.shape.workload, Workload::EndToEnd(_)) {
                message.body =
                    message::stamped_body(self.body.len(), (due - start).as_nanos() as u64);
            }
            Ok(Some(((message, due), (index + 1, ticker))))
        }))
    }

    #[inline]
    fn message(self, index: u64) -> Outgoing {
        Outgoing { index, key: self.job.names.key(index), body: Bytes::from_static(self.body) }
    }
}
