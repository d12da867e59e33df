//! The application: random requests, and checks on what comes of them.

mod calls;
mod consumers;
mod publishes;

use std::time::Instant;

use amqp_codec::method::BasicConsume;
use amqp_engine::machine::{ChannelEnd, ChannelKey};
use amqp_engine::{ChannelMode, Error, PublishLimits, Settlement};

use self::calls::{Call, Expected};
use self::consumers::Consumer;
use self::publishes::{LASTING, Publishes};
use crate::Dice;
use crate::driver::Driver;
use crate::ledger::{Ledger, Life, check};

#[derive(Clone, Copy)]
pub enum Operation {
    Open,
    /// Opens a channel for the log that outlives channels, if it has none.
    Attach,
    Publish,
    Call,
    Get,
    EndTransaction,
    Consume,
    Settle,
    Cancel,
    DropConsumer,
    DropCall,
    DropReceipt,
    Close,
    Release,
    UpdateSecret,
    Disconnect,
}

pub struct Context<'a> {
    pub driver: &'a mut Driver,
    pub ledger: &'a mut Ledger,
    pub dice: &'a mut Dice,
    pub now: Instant,
}

pub struct App {
    channels: Vec<Channel>,
    publishes: Publishes,
    secret_updates: Vec<Call>,
    disconnecting: bool,
}

struct Channel {
    key: ChannelKey,
    life: usize,
    mode: ChannelMode,
    log: usize,
    end: ChannelEnd,
    state: State,
    calls: Vec<Call>,
    consumers: Vec<Consumer>,
    /// The tags of deliveries to settle.
    held: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Closing,
    Released,
}

const MAX_CHANNELS: usize = 3;

impl App {
    pub fn new(limits: PublishLimits, dice: &mut Dice) -> Self {
        Self {
            channels: Vec::new(),
            publishes: Publishes::new(limits, dice),
            secret_updates: Vec::new(),
            disconnecting: false,
        }
    }

    pub fn perform(&mut self, operation: Operation, cx: &mut Context<'_>) {
        match operation {
            Operation::Open if self.channels.len() < MAX_CHANNELS => {
                use ChannelMode::{Confirmed, Transactional, Unconfirmed};
                self.open(cx.dice.pick(&[Confirmed, Confirmed, Transactional, Unconfirmed]), cx);
            }
            Operation::Attach => self.attach(cx),
            Operation::Publish if cx.dice.one_in(3) => self.publishes.burst(LASTING, cx),
            Operation::Settle => {
                self.channels.iter_mut().for_each(|channel| channel.settle_some(cx));
            }
            Operation::DropReceipt => self.publishes.drop_one(cx),
            Operation::UpdateSecret => {
                let reply = cx.driver.request().update_secret(b"token", "renewal");
                self.secret_updates.extend(reply.map(|reply| Call::new(reply, Expected::Done)));
            }
            Operation::Disconnect => {
                self.reap(cx);
                cx.driver.request().close(cx.now);
                self.disconnecting = true;
                let open = self.channels.iter_mut().filter(|channel| channel.state == State::Open);
                open.for_each(|channel| channel.state = State::Closing);
            }
            _ => self.perform_on_channel(operation, cx),
        }
    }

    fn perform_on_channel(&mut self, operation: Operation, cx: &mut Context<'_>) {
        let Some(index) = cx.dice.index(self.channels.len()) else { return };
        let channel = &mut self.channels[index];
        let place = self.publishes.next_place(channel.log);
        match operation {
            _ if channel.state == State::Released => {}
            Operation::Publish => self.publishes.burst(channel.log, cx),
            Operation::Call => channel.call(place, cx),
            Operation::Get => channel.get(cx),
            Operation::EndTransaction => channel.end_transaction(place, cx),
            Operation::Consume => channel.consume(cx),
            Operation::Cancel => channel.cancel(cx),
            Operation::DropConsumer => {
                if let Some(index) = cx.dice.index(channel.consumers.len()) {
                    channel.drop_consumer(index, cx);
                }
            }
            Operation::DropCall => {
                if let Some(index) = cx.dice.index(channel.calls.len()) {
                    channel.drop_call(index, cx);
                }
            }
            Operation::Close => {
                cx.driver.request().close_channel(channel.key, cx.now);
                channel.state = State::Closing;
            }
            Operation::Release => channel.release(cx),
            _ => {}
        }
    }

    fn open(&mut self, mode: ChannelMode, cx: &mut Context<'_>) -> Option<&mut Channel> {
        let opening = cx.driver.request().open_channel(mode).ok()?;
        let life = cx.ledger.lives.len();
        cx.ledger.lives.push(Life::default());
        cx.ledger.numbers.insert(opening.number, life);
        self.channels.push(Channel {
            key: opening.key,
            life,
            mode,
            log: self.publishes.add_log(opening.log, life, mode),
            end: opening.end,
            state: State::Open,
            calls: vec![Call::new(opening.opened, Expected::Done)],
            consumers: Vec::new(),
            held: Vec::new(),
        });
        self.channels.last_mut()
    }

    fn attach(&mut self, cx: &mut Context<'_>) {
        let log = self.publishes.lasting();
        if !self.is_attached()
            && let Some(channel) = self.open(ChannelMode::Confirmed, cx)
        {
            cx.driver.request().attach(channel.key, &log).expect("the log has no channel");
            channel.log = LASTING;
        }
    }

    fn is_attached(&self) -> bool {
        self.channels.iter().any(|channel| channel.log == LASTING && !channel.has_ended())
    }

    /// Runs the tasks that were woken.
    pub fn poll(&mut self, cx: &mut Context<'_>) {
        self.publishes.poll(cx);
        self.secret_updates.retain_mut(|call| call.poll().is_none());
        for channel in &mut self.channels {
            channel.poll_calls(cx);
            channel.poll_consumers(cx);
        }
        self.reap(cx);
    }

    /// Checks how channels ended, and lets go of them once their waiters have heard.
    fn reap(&mut self, cx: &mut Context<'_>) {
        let is_heard = |channel: &mut Channel| {
            channel.has_ended() && channel.calls.is_empty() && channel.consumers.is_empty()
        };
        for mut channel in self.channels.extract_if(.., is_heard) {
            let end = channel.end.borrow().clone().expect("it has ended");
            channel.check_end(&end, cx.ledger);
            if channel.state != State::Released {
                channel.release(cx);
            }
        }
    }

    pub fn keep_deadlines(&mut self, cx: &mut Context<'_>) {
        self.publishes.keep_deadlines(cx);
    }

    /// The broker has answered all that it got, and no task is woken.
    pub fn check_at_rest(&mut self, cx: &mut Context<'_>) {
        let ledger = &*cx.ledger;
        self.publishes.check_idle(self.is_attached(), ledger);
        check!(ledger, self.secret_updates.is_empty(), "a secret update hangs");
        check!(ledger, !self.disconnecting, "the connection's close hangs");
        for channel in &self.channels {
            let life = &ledger.lives[channel.life];
            check!(ledger, channel.calls.is_empty(), "a call hangs");
            check!(ledger, !channel.has_ended(), "a consumer outlives its channel");
            check!(ledger, channel.state == State::Open, "a channel's close hangs");
            let missing = life.missing_settlement();
            check!(ledger, missing.is_none(), "a settlement was never sent: {missing:?}");
            channel.check_consumers_at_rest(ledger);
        }
        let open = ledger.lives.iter().filter(|life| life.open_at_broker).count();
        check!(ledger, open == self.channels.len(), "the broker is left with a channel");
    }

    pub fn connection_ended(&mut self, cause: &Error, cx: &mut Context<'_>) {
        self.poll(cx);
        assert!(self.channels.is_empty(), "a call or consumer did not hear of {cause}");
        assert!(self.secret_updates.is_empty(), "a secret update did not hear of {cause}");
        self.publishes.check_own_logs_ended();
        let was_asked_for = std::mem::take(&mut self.disconnecting);
        let is_ours = matches!(cause, Error::Closed | Error::Timeout(_) | Error::ChannelClosed(_));
        check!(cx.ledger, was_asked_for || !is_ours, "nobody closed the connection: {cause}");
    }

    pub fn is_done(&self) -> bool {
        self.publishes.is_done()
    }

    pub fn check_finished(&mut self, cx: &mut Context<'_>) {
        check!(cx.ledger, self.is_done(), "the lasting log does not drain");
        self.publishes.finish(cx);
    }
}

impl Channel {
    fn has_ended(&self) -> bool {
        self.end.borrow().is_some()
    }

    /// Whether a request may fail.
    fn is_ending(&self) -> bool {
        self.state != State::Open || self.has_ended()
    }

    /// Drops all that keeps the channel alive, and then the channel.
    fn release(&mut self, cx: &mut Context<'_>) {
        (0..self.calls.len()).rev().for_each(|index| self.drop_call(index, cx));
        (0..self.consumers.len()).rev().for_each(|index| self.drop_consumer(index, cx));
        for tag in std::mem::take(&mut self.held) {
            self.settle(tag, Settlement::Requeue, cx);
        }
        cx.driver.request().release_channel(self.key, cx.now);
        self.state = State::Released;
    }

    fn check_end(&self, end: &Result<(), Error>, ledger: &mut Ledger) {
        let life = &ledger.lives[self.life];
        match end {
            Ok(()) => {
                check!(ledger, self.state != State::Open, "a channel closed by itself");
                // The consumer that the engine starts only to cancel it may find its queue gone.
                let is_clean = life.closed_by_broker.is_none_or(|cause| cause == BasicConsume::ID);
                check!(ledger, is_clean, "the broker's close passed for clean");
                let missing = life.missing_settlement();
                check!(ledger, missing.is_none(), "a clean close lost {missing:?}");
                check!(ledger, !life.lost_acks, "a clean close had no cancel after its acks");
                let lost = life.written.iter().find(|&&id| !ledger.publishes[id].arrived);
                check!(ledger, lost.is_none(), "a clean close lost publish {lost:?}");
                ledger.count("channel closed cleanly");
            }
            Err(Error::ChannelClosed(_)) => {
                check!(ledger, life.closed_by_broker.is_some(), "a channel got another's close");
                ledger.count("channel closed by the broker");
            }
            Err(Error::Timeout(_)) => ledger.count("close timed out"),
            Err(_) => {}
        }
    }
}
