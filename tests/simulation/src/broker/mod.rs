//! A model of RabbitMQ that panics where the real one would close the connection.

mod channel;
mod deliveries;
mod inbound;
mod lies;
mod outbox;
mod publishes;

use std::collections::BTreeMap;

use amqp_codec::method::{
    ConnectionBlocked, ConnectionClose, ConnectionCloseOk, ConnectionOpenOk, ConnectionStart,
    ConnectionTune, ConnectionUnblocked, ConnectionUpdateSecretOk,
};
use amqp_codec::{FrameMax, Method, ReplyCode};
use amqp_engine::Error;

use self::channel::{Channel, Context};
use self::inbound::{Command, Inbound};
use self::outbox::Outbox;
use crate::Dice;
use crate::driver::Socket;
use crate::ledger::{Ledger, check};

/// What the broker does of its own accord, or at a time of its choosing.
#[derive(Clone, Copy)]
pub enum Event {
    Reply,
    Confirm,
    Deliver,
    Heartbeat,
    DeleteQueue,
    CloseChannel,
    CloseConnection,
    ToggleBlocked,
    Lie,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Greeting,
    Starting,
    Tuning,
    Opening,
    Open,
    /// Our close is out, and all but its answer is ignored.
    Closing,
    ClosedByUs,
    ClosedByClient,
}

pub struct Broker {
    stage: Stage,
    offer: ConnectionTune,
    blocked: bool,
    inbound: Inbound,
    outbox: Outbox,
    channels: BTreeMap<u16, Channel>,
}

impl Broker {
    pub fn new(dice: &mut Dice) -> Self {
        let (channel_max, frame_max) = (dice.pick(&[2047, 3]), dice.pick(&[131_072, 8192]));
        Self {
            stage: Stage::Greeting,
            offer: ConnectionTune { channel_max, frame_max, heartbeat: 60 },
            blocked: false,
            inbound: Inbound::new(),
            outbox: Outbox::new(),
            channels: BTreeMap::new(),
        }
    }

    /// Reads and writes some, and says whether there was anything to.
    pub fn exchange(&mut self, socket: &mut Socket, ledger: &mut Ledger, dice: &mut Dice) -> bool {
        let len = if self.blocked { 0 } else { dice.part_of(socket.to_broker.len()) };
        self.read(&socket.to_broker.split_to(len), ledger, dice);
        self.outbox.write_some(&mut socket.to_client, dice) || len > 0
    }

    pub fn read_the_rest(&mut self, socket: &mut Socket, ledger: &mut Ledger, dice: &mut Dice) {
        self.read(&socket.to_broker.split(), ledger, dice);
    }

    pub fn act(&mut self, event: Event, ledger: &mut Ledger, dice: &mut Dice) {
        match event {
            Event::Lie => {
                ledger.lied = true;
                lies::tell(&mut self.outbox, dice);
            }
            _ if self.stage != Stage::Open => {}
            Event::Heartbeat => self.outbox.heartbeat(),
            Event::ToggleBlocked if self.blocked => self.unblock(),
            Event::ToggleBlocked => {
                self.blocked = true;
                self.outbox.method(0, ConnectionBlocked { reason: "low on memory".into() });
                ledger.count("blocked");
            }
            Event::CloseConnection => {
                let code = ReplyCode::CONNECTION_FORCED;
                self.outbox.last(ConnectionClose { code, ..ConnectionClose::default() });
                self.stage = Stage::Closing;
            }
            Event::Reply | Event::Deliver | Event::DeleteQueue => {
                let mut cx = Context { outbox: &mut self.outbox, ledger, dice };
                self.channels.values_mut().for_each(|channel| channel.act(event, &mut cx));
            }
            Event::Confirm | Event::CloseChannel => {
                let Some(index) = dice.index(self.channels.len()) else { return };
                let mut cx = Context { outbox: &mut self.outbox, ledger, dice };
                self.channels.values_mut().nth(index).expect("in range").act(event, &mut cx);
            }
        }
    }

    /// Gives every answer that is owed.
    pub fn catch_up(&mut self, ledger: &mut Ledger, dice: &mut Dice) {
        if self.stage == Stage::Open {
            self.unblock();
            let mut cx = Context { outbox: &mut self.outbox, ledger, dice };
            self.channels.values_mut().for_each(|channel| channel.catch_up(&mut cx));
        }
    }

    /// The client's account of why the connection ended is true.
    pub fn check_end(&self, cause: &Error, ledger: &mut Ledger) {
        let (name, is_true) = match cause {
            Error::Closed => ("connection closed cleanly", self.stage == Stage::ClosedByClient),
            Error::ConnectionClosed(_) => {
                ("connection closed by the broker", self.stage == Stage::ClosedByUs)
            }
            Error::HeartbeatTimeout => ("heartbeats missed", true),
            Error::Io(_) => ("cut", true),
            Error::Timeout(_) | Error::ChannelClosed(_) => ("connection's close failed", true),
            _ => ("broker's lie noticed", false),
        };
        check!(ledger, is_true, "the connection ended at {:?} as: {cause}", self.stage);
        ledger.count(name);
        ledger.lives.iter_mut().for_each(|life| life.open_at_broker = false);
    }

    fn unblock(&mut self) {
        if std::mem::take(&mut self.blocked) {
            self.outbox.method(0, ConnectionUnblocked {});
        }
    }

    fn read(&mut self, bytes: &[u8], ledger: &mut Ledger, dice: &mut Dice) {
        self.inbound.extend(bytes);
        if self.stage == Stage::Greeting {
            if !self.inbound.take_greeting() {
                return;
            }
            let (mechanisms, locales) = ("AMQPLAIN PLAIN".into(), "en_US".into());
            let start = ConnectionStart { version_minor: 9, mechanisms, locales, ..<_>::default() };
            self.outbox.method(0, start);
            self.stage = Stage::Starting;
        }
        while let Some(command) = self.inbound.next_command() {
            match (command.channel, self.stage) {
                (0, _) => self.on_connection(command.method(), ledger),
                (_, Stage::Open) => self.on_channel(&command, ledger, dice),
                (_, Stage::Closing) => publishes::note_unread(&command, ledger),
                (_, stage) => check!(ledger, false, "{:?} at {stage:?}", command.method()),
            }
        }
    }

    fn on_connection(&mut self, method: Method<'_>, ledger: &mut Ledger) {
        match (self.stage, method) {
            (Stage::Starting, Method::ConnectionStartOk(_)) => {
                self.outbox.method(0, self.offer);
                self.stage = Stage::Tuning;
            }
            (_, Method::ConnectionTuneOk(tuned)) => {
                let fits = self.stage == Stage::Tuning
                    && (8192..=self.offer.frame_max).contains(&tuned.frame_max)
                    && (1..=self.offer.channel_max).contains(&tuned.channel_max);
                check!(ledger, fits, "{tuned:?} in answer to {:?}", self.offer);
                let max = FrameMax::new(tuned.frame_max).expect("a frame_max under the minimum");
                (self.inbound.frame_max, self.outbox.frame_max) = (max, max);
                self.stage = Stage::Opening;
            }
            (Stage::Opening, Method::ConnectionOpen(_)) => {
                self.outbox.method(0, ConnectionOpenOk {});
                self.stage = Stage::Open;
            }
            (Stage::Open, Method::ConnectionUpdateSecret(_)) => {
                self.outbox.method(0, ConnectionUpdateSecretOk {});
            }
            (Stage::Open, Method::ConnectionClose(_)) => {
                check!(ledger, self.channels.is_empty(), "a close before the channels' own");
                self.outbox.last(ConnectionCloseOk {});
                self.stage = Stage::ClosedByClient;
            }
            (Stage::Closing, Method::ConnectionClose(_)) => {
                self.outbox.last(ConnectionCloseOk {});
                ledger.count("connection closes crossed");
            }
            (Stage::Closing, Method::ConnectionCloseOk(_)) => self.stage = Stage::ClosedByUs,
            (Stage::Closing, _) => {}
            (stage, method) => check!(ledger, false, "{method:?} on channel 0 at {stage:?}"),
        }
    }

    fn on_channel(&mut self, command: &Command, ledger: &mut Ledger, dice: &mut Dice) {
        let (number, method) = (command.channel, command.method());
        let mut cx = Context { outbox: &mut self.outbox, ledger, dice };
        match (self.channels.get_mut(&number), method) {
            (Some(channel), _) => {
                if channel.handle(command, &mut cx).is_break() {
                    self.channels.remove(&number);
                }
            }
            (None, Method::ChannelOpen(_)) => {
                check!(cx.ledger, number <= self.offer.channel_max, "channel {number} is too high");
                self.channels.insert(number, Channel::open(number, &mut cx));
            }
            (None, _) => check!(cx.ledger, false, "{method:?} on unopened channel {number}"),
        }
    }
}
