//! Matching replies to the calls that wait for them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use amqp_engine::{Channel, ConsumeOptions, Consumer, Error, Message};
use tokio::sync::oneshot;

use super::{CallError, REPLY_TO};
use crate::lock;
use crate::pack::counter_digits;

type Answer = Result<Message, Error>;

/// One client's open calls. It outlives the channels that they are made on.
#[derive(Debug)]
pub(crate) struct Switchboard(Mutex<State>);

#[derive(Debug)]
struct State {
    next_id: u64,
    waiting: HashMap<u64, Waiting>,
    /// Why no channel listens for replies.
    outage: Option<Error>,
}

#[derive(Debug)]
struct Waiting {
    caller: oneshot::Sender<Answer>,
    /// Until its confirm, a request is sent again on the next channel, and answered there.
    dies_with_channel: bool,
}

impl Switchboard {
    pub(super) fn new() -> Self {
        // Handlers pass the id on to what they publish, so other clients' ids should differ.
        let next_id = RandomState::new().hash_one(0);
        Self(Mutex::new(State { next_id, waiting: HashMap::new(), outage: None }))
    }

    pub(super) fn open(&self) -> (Call<'_>, oneshot::Receiver<Answer>) {
        let (caller, answer) = oneshot::channel();
        let mut state = lock(&self.0);
        let id = state.next_id;
        state.next_id = id.wrapping_add(1);
        state.waiting.insert(id, Waiting { caller, dies_with_channel: false });
        (Call { switchboard: self, id }, answer)
    }

    /// Subscribes to `channel`'s replies, which the broker demands before the first request.
    pub(crate) async fn listen(&self, channel: &Channel) -> Result<Line<'_>, Error> {
        let replies = channel.consume(REPLY_TO, &ConsumeOptions::new().no_ack()).await?;
        lock(&self.0).outage = None;
        Ok(Line { switchboard: self, replies, end: Error::Closed })
    }

    /// A reply that is late, repeated or not ours goes to nobody.
    fn put_through(&self, reply: Message) {
        let id = reply.properties().correlation_id;
        let id = id.and_then(|id| u64::from_str_radix(id.to_str()?, 16).ok());
        if let Some(waiting) = id.and_then(|id| lock(&self.0).waiting.remove(&id)) {
            let _gave_up = waiting.caller.send(Ok(reply));
        }
    }
}

/// A call's place on the switchboard, until it is dropped.
pub(super) struct Call<'a> {
    switchboard: &'a Switchboard,
    id: u64,
}

impl Call<'_> {
    /// Its `correlation_id`.
    pub(super) fn id(&self) -> [u8; 16] {
        counter_digits(self.id)
    }

    /// Notes that the request is confirmed, so that only the present channel can bring its reply.
    pub(super) fn bind_to_channel(&self) -> Result<(), CallError> {
        let state = &mut *lock(&self.switchboard.0);
        match (state.waiting.get_mut(&self.id), &state.outage) {
            (Some(_), Some(cause)) => return Err(CallError::Interrupted(cause.clone())),
            (Some(waiting), None) => waiting.dies_with_channel = true,
            (None, _) => {}
        }
        Ok(())
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let _unanswered = lock(&self.switchboard.0).waiting.remove(&self.id);
    }
}

/// One channel's replies. Dropping it fails the calls that only it could have answered.
pub(crate) struct Line<'a> {
    switchboard: &'a Switchboard,
    replies: Consumer,
    end: Error,
}

impl Line<'_> {
    /// Puts replies through until no more can come, and then closes the channel if it is still open.
    pub(crate) async fn run(mut self) {
        while let Some(reply) = self.replies.recv().await {
            match reply {
                Ok(reply) => self.switchboard.put_through(reply.into_parts().0),
                Err(cause) => self.end = cause,
            }
        }
        let channel = self.replies.channel().clone();
        drop(self);
        let _ = channel.close().await;
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.switchboard.0);
        state.outage = Some(self.end.clone());
        let cut_off: Vec<_> = state.waiting.extract_if(|_, call| call.dies_with_channel).collect();
        drop(state);
        for (_, waiting) in cut_off {
            let _gave_up = waiting.caller.send(Err(self.end.clone()));
        }
    }
}
