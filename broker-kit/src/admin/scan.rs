//! One pass over the messages that are in a DLQ at its start.
//!
//! It reads in rounds, each with a consumer that is cancelled before any of its deliveries is
//! settled. So the prefetch is exactly what is read, and nothing past the end is touched. What
//! stays in the DLQ is held unacked, without its content, until the channels close.

use std::collections::VecDeque;
use std::time::Duration;

use amqp_engine::{Acker, Channel, ConsumeOptions, Consumer, Delivery, Error as AmqpError};
use tokio::time::{sleep, timeout};

use super::{AdminError, DeadLetter, QueueAdmin, Selection, delivery_limit, spare_channel};
use crate::{Broker, millis, secs};

/// A round is small until the messages have shown their size.
const FIRST_ROUND: u64 = 4;
/// A prefetch counts messages, so this many arrive even if they turn out to be large.
const MAX_ROUND: u64 = 200;
const ROUND_BYTES: usize = 8 << 20;

/// For each ack the broker walks past all that its channel holds, so the held are spread out.
const HELD_PER_CHANNEL: usize = 1000;
const MAX_CHANNELS: usize = 500;

/// After this long without a delivery, another reader may have taken the rest.
const LULL: Duration = millis(200);
const MAX_LULLS: usize = 150;

/// Whether a delivery limit may be spent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Risk {
    Refused,
    Accepted,
}

#[derive(Debug)]
pub(super) struct Scan {
    broker: Broker,
    queue: String,
    selection: Selection,
    /// The DLQ's depth at the start.
    pub(super) depth: u64,
    pub(super) examined: u64,
    /// Whether a message that is put back may come closer to being dropped.
    pub(super) is_fragile: bool,
    unread: u64,
    wanted: u64,
    round: u64,
    max_round: u64,
    /// Closing a channel can cost a waiting message one delivery, so with a limit there is only one.
    max_channels: usize,
    channels: Vec<Channel>,
    arrived: VecDeque<Delivery>,
    held: Vec<Acker>,
    held_on_earlier_channels: usize,
}

impl Scan {
    /// For a reader that puts back what it is given.
    pub(super) async fn looking(
        admin: &QueueAdmin,
        selection: Selection,
    ) -> Result<Self, AdminError> {
        let scan = Self::open(admin, selection).await?;
        if admin.risk == Risk::Accepted || scan.depth == 0 {
            return Ok(scan);
        }
        delivery_limit::require_none(admin).await?;
        Ok(Self { max_channels: MAX_CHANNELS, ..scan })
    }

    /// For a reader that removes what it is given. Without a filter, it may have any queue, but
    /// must stop at the first message that it cannot remove from a [fragile](Self::is_fragile) one.
    pub(super) async fn taking(
        admin: &QueueAdmin,
        selection: Selection,
    ) -> Result<Self, AdminError> {
        match Self::looking(admin, selection.clone()).await {
            Err(AdminError::DeliveryLimit { .. } | AdminError::UnknownDeliveryLimit { .. })
                if !selection.filters() =>
            {
                Ok(Self { is_fragile: true, max_round: 1, ..Self::open(admin, selection).await? })
            }
            other => other,
        }
    }

    async fn open(admin: &QueueAdmin, selection: Selection) -> Result<Self, AdminError> {
        let depth = admin.dead_letters().await?;
        let wanted = selection.limit.unwrap_or(u64::MAX);
        Ok(Self {
            broker: admin.broker.clone(),
            queue: admin.dlq(),
            depth,
            examined: 0,
            is_fragile: false,
            unread: if selection.filters() { depth } else { depth.min(wanted) },
            selection,
            wanted,
            round: FIRST_ROUND,
            max_round: MAX_ROUND,
            max_channels: 1,
            channels: Vec::new(),
            arrived: VecDeque::new(),
            held: Vec::new(),
            held_on_earlier_channels: 0,
        })
    }

    /// Reads at most this many messages ahead.
    pub(super) fn limit_rounds(&mut self, messages: u64) {
        self.max_round = messages.clamp(1, self.max_round);
    }

    /// The next message that the selection takes. If this future is dropped, none is lost.
    pub(super) async fn next(&mut self) -> Result<Option<(DeadLetter, Acker)>, AdminError> {
        while self.wanted > 0 {
            let Some(delivery) = self.arrived.pop_front() else {
                if self.unread == 0 {
                    break;
                }
                self.read_round().await?;
                continue;
            };
            self.examined += 1;
            let (message, acker) = delivery.into_parts();
            let letter = DeadLetter(message);
            if self.selection.matches(&letter) {
                self.wanted -= 1;
                return Ok(Some((letter, acker)));
            }
            self.hold(acker);
        }
        Ok(None)
    }

    /// Keeps a message from coming round again before the end.
    pub(super) fn hold(&mut self, acker: Acker) {
        self.held.push(acker);
    }

    /// Makes the acks stick, and puts the rest back.
    pub(super) async fn close(self) -> Result<(), AdminError> {
        for channel in &self.channels {
            channel.close().await?;
        }
        // The queue hears of a close a moment later, and the next pass must not count too few.
        let returned = self.held.len() + self.arrived.len();
        let all_are_back = async {
            let channel = spare_channel(&self.broker).await.ok()?;
            while (channel.inspect_queue(&self.queue).await.ok()?.messages as usize) < returned {
                sleep(millis(5)).await;
            }
            Some(())
        };
        if returned > 0 {
            let _unless_others_took_them = timeout(secs(5), all_are_back).await;
        }
        Ok(())
    }

    async fn read_round(&mut self) -> Result<(), AdminError> {
        let count = self.round.min(self.max_round).min(self.unread);
        let options = ConsumeOptions::new().prefetch(count as u16);
        let mut consumer = self.channel().await?.consume(&self.queue, &options).await?;

        let (mut bytes, mut is_exhausted) = (0, false);
        while (self.arrived.len() as u64) < count && bytes < ROUND_BYTES && !is_exhausted {
            match receive(&mut consumer, &self.queue).await? {
                Some(delivery) => {
                    bytes += delivery.size();
                    self.arrived.push_back(delivery);
                }
                None => is_exhausted = true,
            }
        }
        consumer.cancel().await?;
        while let Some(delivery) = consumer.recv().await.transpose()? {
            self.arrived.push_back(delivery);
        }

        self.unread =
            if is_exhausted { 0 } else { self.unread.saturating_sub(self.arrived.len() as u64) };
        let largest = self.arrived.iter().map(|delivery| delivery.size()).max().unwrap_or(1);
        self.round = ((ROUND_BYTES / largest) as u64).clamp(1, count * 8);
        Ok(())
    }

    async fn channel(&mut self) -> Result<Channel, AdminError> {
        let is_crowded = self.held.len() - self.held_on_earlier_channels >= HELD_PER_CHANNEL;
        // Had one closed, its messages would be read a second time.
        if let Some(lost) = self.channels.iter().find(|channel| !channel.is_open()) {
            return Err(lost.closed().await.into());
        }
        if let Some(current) = self.channels.last()
            && (!is_crowded || self.channels.len() >= self.max_channels)
        {
            return Ok(current.clone());
        }
        let channel = spare_channel(&self.broker).await?;
        self.channels.push(channel.clone());
        self.held_on_earlier_channels = self.held.len();
        Ok(channel)
    }
}

/// The next delivery, or `None` once the queue is empty.
async fn receive(consumer: &mut Consumer, queue: &str) -> Result<Option<Delivery>, AmqpError> {
    let mut was_empty = false;
    for _ in 0..MAX_LULLS {
        match timeout(LULL, consumer.recv()).await {
            Ok(next) => return next.unwrap_or(Err(AmqpError::Closed)).map(Some),
            // What was on its way when the queue was found empty has had its time.
            Err(_) if was_empty => return Ok(None),
            Err(_) => was_empty = consumer.channel().inspect_queue(queue).await?.messages == 0,
        }
    }
    Err(AmqpError::Timeout("waiting for the DLQ to deliver"))
}
