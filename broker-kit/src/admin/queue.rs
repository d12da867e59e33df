//! A work queue with the queues around it.

use std::time::Duration;

use amqp_engine::ReplyCode;

use super::scan::{Risk, Scan};
use super::{AdminError, Browser, Replay, Selection};
use super::{exchange_exists, inspect_queue, require_queue, spare_channel};
use crate::worker::{DEFAULT_LADDER, Layout, dead_letter_queue};
use crate::{Broker, Exchange, WorkQueue};

/// Operates a work queue, its delay queues and its dead-letter queue. It creates none of them.
#[derive(Debug, Clone)]
pub struct QueueAdmin {
    pub(super) broker: Broker,
    pub(super) layout: Layout,
    pub(super) risk: Risk,
}

/// One queue's counts. A pack counts as one message.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// Its name.
    pub name: String,
    /// What it is for.
    pub role: QueueRole,
    /// Its ready messages and its consumers, or `None` if it is missing.
    pub counts: Option<amqp_engine::QueueInfo>,
}

/// What a queue is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueRole {
    /// Workers consume it.
    Work,
    /// Failed messages wait in it for their next try.
    Delay,
    /// It keeps the messages that failed for good.
    DeadLetter,
}

impl QueueRole {
    /// Its name in reports: `work`, `delay` or `dlq`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Work => "work",
            Self::Delay => "delay",
            Self::DeadLetter => "dlq",
        }
    }
}

impl QueueAdmin {
    /// For the work queue that a [worker](Broker::worker) would be given, with the default ladder.
    pub fn new(broker: &Broker, queue: impl Into<WorkQueue>) -> Result<Self, AdminError> {
        let layout = Layout::new(queue.into(), &DEFAULT_LADDER)?;
        Ok(Self { broker: broker.clone(), layout, risk: Risk::Refused })
    }

    /// Names the worker's [ladder](crate::WorkerBuilder::retry), which [`status`](Self::status)
    /// needs to find the delay queues.
    pub fn retry(self, delays: impl IntoIterator<Item = Duration>) -> Result<Self, AdminError> {
        let ladder = Vec::from_iter(delays);
        Ok(Self { layout: Layout::new(self.layout.work_queue().clone(), &ladder)?, ..self })
    }

    /// Reads a DLQ even if it has a delivery limit, for when a policy lifts that. Otherwise each
    /// read brings its messages one step closer to being dropped.
    #[must_use]
    pub fn danger_ignore_delivery_limit(self) -> Self {
        Self { risk: Risk::Accepted, ..self }
    }

    /// The name of the dead-letter queue.
    pub fn dlq(&self) -> String {
        dead_letter_queue(self.layout.queue()).name
    }

    /// The counts of the work queue, each delay queue and the DLQ, in that order.
    pub async fn status(&self) -> Result<Vec<QueueStatus>, AdminError> {
        let (work, dlq) = (self.layout.queue(), self.dlq());
        let counts = Some(require_queue(&self.broker, work).await?);
        let mut all = vec![QueueStatus { name: work.into(), role: QueueRole::Work, counts }];

        let names = self.layout.topology().queues.into_iter().map(|queue| queue.name);
        let delays = names.filter(|name| name != work && *name != dlq);
        let others = delays.map(|name| (name, QueueRole::Delay));
        for (name, role) in others.chain([(dlq.clone(), QueueRole::DeadLetter)]).collect::<Vec<_>>()
        {
            let counts = inspect_queue(&self.broker, &name).await?;
            all.push(QueueStatus { name, role, counts });
        }
        Ok(all)
    }

    /// How many messages wait in the DLQ.
    pub async fn dead_letters(&self) -> Result<u64, AdminError> {
        Ok(require_queue(&self.broker, &self.dlq()).await?.messages.into())
    }

    /// Reads dead letters and removes none. It refuses a DLQ that counts such reads toward a
    /// delivery limit, as far as AMQP shows that: a limit set by a policy is invisible.
    pub async fn browse(&self, selection: Selection) -> Result<Browser, AdminError> {
        Ok(Browser::new(Scan::looking(self, selection).await?))
    }

    /// Returns dead letters to the work queue, and to no other.
    pub fn replay(&self, selection: Selection) -> Replay {
        Replay::new(self.clone(), selection)
    }

    /// Deletes the dead letters for good, and says how many there were.
    pub async fn purge(&self) -> Result<u64, AdminError> {
        self.dead_letters().await?;
        Ok(spare_channel(&self.broker).await?.purge_queue(&self.dlq()).await?.into())
    }

    /// The exchange that leads to the work queue and to the DLQ.
    pub(super) async fn exchange(&self) -> Result<&str, AdminError> {
        let exchange = self.layout.exchange().unwrap_or_default();
        match exchange_exists(&self.broker, exchange).await? && self.may_be_ours(exchange).await? {
            true => Ok(exchange),
            false => Err(AdminError::OtherLayout {
                queue: self.layout.queue().into(),
                exchange: exchange.into(),
            }),
        }
    }

    /// Another type of exchange could route a copy back into the DLQ. Only a declaration shows the
    /// type, and a user who may not declare cannot find out.
    async fn may_be_ours(&self, exchange: &str) -> Result<bool, AdminError> {
        if exchange.is_empty() {
            return Ok(true);
        }
        let channel = spare_channel(&self.broker).await?;
        let Err(cause) = channel.declare_exchange(&Exchange::direct(exchange)).await else {
            return Ok(true);
        };
        match cause.close_reason().map(|reason| reason.code) {
            Some(ReplyCode::PRECONDITION_FAILED) => Ok(false),
            Some(ReplyCode::ACCESS_REFUSED) => Ok(true),
            _ => Err(cause.into()),
        }
    }
}
