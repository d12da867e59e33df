//! The application's side of the machine. Each request only records state.

use std::collections::VecDeque;
use std::task::{Poll, Waker};
use std::time::Instant;

use amqp_codec::method::ConnectionUpdateSecret;
use amqp_codec::{Method, Secret};
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::channel::Channel;
use super::intake::Intake;
use super::{
    ChannelEnd, ChannelKey, ChannelMode, ConsumeOptions, Machine, PendingReply, Received,
    Settlement, Stage,
};
use crate::publish::{Attachment, Framing};
use crate::{Error, Message, PublishLog};

/// A channel that has been asked for.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpeningChannel {
    /// Its name in later requests.
    pub key: ChannelKey,
    /// Its number on the wire.
    pub number: u16,
    /// Where to publish.
    pub log: PublishLog,
    /// Resolves once it is open, in its mode.
    pub opened: PendingReply,
    /// Tells how it ended.
    pub end: ChannelEnd,
}

impl Machine {
    /// Opens a channel on the lowest free number.
    pub fn open_channel(&mut self, mode: ChannelMode) -> Result<OpeningChannel, Error> {
        self.check_open()?;
        let (key, number) = self.channels.vacancy(self.tuning.channel_max)?;
        let framing = Framing { channel: number, max: self.tuning.frame_max };
        let log = PublishLog::for_one_channel(self.publish_limits);
        log.attach(Attachment::new(self.doorbell(), key.0, mode.confirms()), framing)?;
        let (channel, opened) = Channel::open(framing, mode, log.clone())?;
        let end = channel.end();
        self.channels.insert(key, channel);
        self.activate(key);
        Ok(OpeningChannel { key, number, log, opened, end })
    }

    /// Has the channel publish from `log`, starting with all that is unconfirmed in it.
    pub fn attach(&mut self, key: ChannelKey, log: &PublishLog) -> Result<(), Error> {
        let channel = self.channels.get(key).ok_or(Error::Closed)?;
        let attachment = Attachment::new(self.doorbell.clone(), key.0, channel.mode.confirms());
        channel.attach(log, attachment, &mut self.wakes)?;
        self.activate(key);
        Ok(())
    }

    /// Queues a declaration, binding, delete, purge, `qos`, `get`, commit or rollback, behind
    /// what is published already. `nowait` must be off.
    pub fn call(&mut self, key: ChannelKey, method: Method<'_>) -> Result<PendingReply, Error> {
        let reply = self.channel(key)?.call(method)?;
        self.activate(key);
        Ok(reply)
    }

    /// Starts a consumer, and gives its tag.
    pub fn consume(
        &mut self,
        key: ChannelKey,
        queue: &str,
        options: &ConsumeOptions,
    ) -> Result<(Bytes, PendingReply), Error> {
        let started = self.channel(key)?.consume(queue, options)?;
        self.activate(key);
        Ok(started)
    }

    /// Fills the empty `batch` with all that waits for a consumer. `Ready` with nothing in it
    /// means that the consumer has ended.
    #[inline]
    pub fn poll_deliveries(
        &mut self,
        key: ChannelKey,
        tag: &[u8],
        batch: &mut VecDeque<Received>,
        waker: &Waker,
    ) -> Poll<Result<(), Error>> {
        self.wants_driver |= self.intake == Intake::Paused;
        self.channel(key)?.poll_deliveries(tag, batch, waker)
    }

    /// Cancels a consumer, and is ready once no more will arrive for it.
    pub fn poll_cancel(
        &mut self,
        key: ChannelKey,
        tag: &[u8],
        waker: &Waker,
    ) -> Poll<Result<(), Error>> {
        self.channel(key)?.cancel(tag);
        self.activate(key);
        self.channel(key)?.poll_cancelled(tag, waker)
    }

    /// Cancels a consumer that nobody reads any more, and gives back `unseen` with all that
    /// still arrives for it.
    pub fn release_consumer(&mut self, key: ChannelKey, tag: &[u8], unseen: VecDeque<Received>) {
        if let Some(channel) = self.channels.get(key) {
            channel.abandon(tag, unseen);
            self.wants_driver |= self.intake == Intake::Paused;
            self.activate(key);
        }
    }

    /// Settles a delivery. On a closed channel it fails, and nothing is sent.
    #[inline]
    pub fn settle(
        &mut self,
        key: ChannelKey,
        tag: u64,
        settlement: Settlement,
    ) -> Result<(), Error> {
        if self.channel(key)?.settle(tag, settlement)? {
            self.activate(key);
        }
        Ok(())
    }

    /// Listens for returned messages on a channel without confirms, in place of any earlier listener.
    pub fn returns(&mut self, key: ChannelKey) -> Result<mpsc::Receiver<Message>, Error> {
        Ok(self.channel(key)?.returns())
    }

    /// Closes a channel once its publishes are confirmed and its acks are safe.
    pub fn close_channel(&mut self, key: ChannelKey, now: Instant) {
        let Some(channel) = self.channels.get(key) else { return };
        channel.close(crate::after(now, self.close_timeout), &mut self.wakes);
        self.channel_deadline =
            self.channel_deadline.into_iter().chain(channel.close_deadline()).min();
        self.channels.activate(key);
        // Even a driver that waits for the socket has to set its timer, and wake publishers.
        self.wants_driver = true;
    }

    /// Closes a channel with its consumers still subscribed.
    pub(crate) fn hand_over_channel(&mut self, key: ChannelKey, now: Instant) {
        if let Some(channel) = self.channels.get(key) {
            channel.leave_consumers_to_the_close();
        }
        self.close_channel(key, now);
    }

    /// Closes a channel, whose key must not be used again.
    pub fn release_channel(&mut self, key: ChannelKey, now: Instant) {
        self.close_channel(key, now);
        if let Some(channel) = self.channels.get(key) {
            channel.attended = false;
        }
        self.retire_if_closed(key);
    }

    /// Replaces the secret that the connection logged in with.
    pub fn update_secret(&mut self, secret: &[u8], reason: &str) -> Result<PendingReply, Error> {
        self.check_open()?;
        let method =
            ConnectionUpdateSecret { new_secret: Secret::new(secret), reason: reason.into() };
        method.encode(0, self.tuning.frame_max, &mut self.control)?;
        let (caller, reply) = oneshot::channel();
        self.secret_updates.push_back(caller);
        self.wants_driver = true;
        Ok(reply)
    }

    /// Closes every channel cleanly, and then the connection, within one deadline.
    pub fn close(&mut self, now: Instant) {
        match self.stage {
            Stage::Handshake(_) => self.abort(Error::Closed),
            Stage::Open => {
                self.stage = Stage::Draining { deadline: crate::after(now, self.close_timeout) };
                self.channels.keys().into_iter().for_each(|key| self.close_channel(key, now));
                self.wants_driver = true;
            }
            _ => {}
        }
    }

    fn check_open(&self) -> Result<(), Error> {
        match &self.stage {
            Stage::Open => Ok(()),
            Stage::Handshake(_) => Err(Error::Misuse("the connection is not open yet")),
            Stage::Draining { .. } | Stage::CloseSent { .. } => Err(Error::Closed),
            Stage::Closed(cause) => Err(cause.clone()),
        }
    }

    #[inline]
    fn channel(&mut self, key: ChannelKey) -> Result<&mut Channel, Error> {
        self.channels.get(key).ok_or(Error::Closed)
    }

    /// A channel that waits for its turn already has the driver's attention.
    #[inline]
    fn activate(&mut self, key: ChannelKey) {
        self.wants_driver |= self.channels.get(key).is_some_and(|channel| !channel.active);
        self.channels.activate(key);
    }
}
