//! The protocol as a state machine, with no socket, clock or runtime.
//!
//! Bytes and instants go in; bytes, wakes and the next deadline come out. A driver repeats:
//!
//! 1. Append received bytes to [`Reader::buffer`], call [`Reader::read`], and pass the commands
//!    to [`Machine::handle_input`]. Report a dead socket with [`Machine::abort`].
//! 2. Call [`Machine::handle_timeout`] if [`Machine::poll_timeout`] has passed.
//! 3. When the last [`Transmit`] is written, fill it again with [`Machine::poll_transmit`].
//! 4. Run the [`Wakes`], outside any lock.
//!
//! The methods that take a [`ChannelKey`] are the application's side.
//! [`Connection`](crate::Connection) wraps all of this.

mod acks;
mod barrier;
mod calls;
mod channel;
mod channels;
mod handshake;
mod heartbeat;
mod inbox;
mod intake;
mod pacing;
mod read_buffer;
mod reader;
mod requests;
mod transmit;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use amqp_codec::method::{ConnectionClose, ConnectionCloseOk};
use amqp_codec::{Frame, FrameMax, Method, PROTOCOL_HEADER, Payload, ReplyCode, Table};
use bytes::{Buf, BufMut, BytesMut};
use tokio::sync::{oneshot, watch};

pub use self::acks::Settlement;
pub use self::calls::{PendingReply, QueueInfo, Reply};
pub use self::channel::{ChannelEnd, ChannelMode};
use self::channel::{Turn, TurnEnd};
pub use self::channels::ChannelKey;
use self::channels::Channels;
pub use self::handshake::Tuning;
use self::handshake::{Handshake, Progress};
use self::heartbeat::Pulse;
pub use self::inbox::{ConsumeOptions, Prefetch, Received};
use self::intake::Intake;
use self::pacing::Pacing;
use self::reader::MAX_FRAME_SIZE;
pub use self::reader::{Command, Reader};
pub use self::requests::OpeningChannel;
pub use self::transmit::Transmit;
use crate::wakes::Doorbell;
pub use crate::wakes::Wakes;
use crate::{CloseReason, ConnectOptions, Error, PublishLimits};

/// Channels take turns until one write holds this much. What is committed can be neither
/// withdrawn nor overtaken, so it is only as much as makes the system call cheap.
/// On loopback, half of this and twice this are both slower for large bodies.
const WRITE_SLICE: usize = 128 << 10;

/// Where a connection stands.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Status {
    /// Logging in.
    Opening,
    /// Usable.
    Open,
    /// The broker has an alarm, for the reason given, and reads nothing from this connection.
    /// It says so only once the connection has published.
    Blocked(Arc<str>),
    /// Over, for this cause. After a clean close it is [`Error::Closed`].
    Closed(Error),
}

/// One connection's protocol state.
pub struct Machine {
    stage: Stage,
    status: watch::Sender<Status>,
    tuning: Tuning,
    server_properties: Table,
    close_timeout: Duration,
    publish_limits: PublishLimits,
    blocked: bool,
    pulse: Option<Pulse>,
    /// Frames for channel 0.
    control: BytesMut,
    secret_updates: VecDeque<oneshot::Sender<Result<Reply, Error>>>,
    channels: Channels,
    /// The channels with held acks, and when the first of those may be due.
    holding: Vec<ChannelKey>,
    hold_until: Option<Instant>,
    pacing: Pacing,
    /// The channels that may be too far behind for more to be read.
    backlogged: Vec<ChannelKey>,
    intake: Intake,
    /// No closing channel's deadline is earlier.
    channel_deadline: Option<Instant>,
    /// The first failure among the channels that a connection close is waiting for.
    close_failure: Option<Error>,
    doorbell: Arc<Doorbell>,
    /// Whether the application has done something that the driver has to act on.
    wants_driver: bool,
    wakes: Wakes,
}

#[derive(Debug)]
enum Stage {
    Handshake(Box<Handshake>),
    Open,
    /// Waiting for the channels to close.
    Draining {
        deadline: Instant,
    },
    CloseSent {
        deadline: Instant,
    },
    Closed(Error),
}

impl Machine {
    /// A connection that is about to send the protocol header. Bounding the handshake is up to
    /// the caller, whose deadline also covers the socket.
    pub fn new(options: &ConnectOptions) -> Self {
        Self {
            stage: Stage::Handshake(Box::new(Handshake::new(options.clone()))),
            status: watch::Sender::new(Status::Opening),
            tuning: Tuning::NONE,
            server_properties: Table::new(),
            close_timeout: options.close_timeout,
            publish_limits: options.publish_limits,
            blocked: false,
            pulse: None,
            control: BytesMut::from(&PROTOCOL_HEADER[..]),
            secret_updates: VecDeque::new(),
            channels: Channels::default(),
            holding: Vec::new(),
            hold_until: None,
            pacing: Pacing::default(),
            backlogged: Vec::new(),
            intake: Intake::Free,
            channel_deadline: None,
            close_failure: None,
            doorbell: Arc::default(),
            wants_driver: false,
            wakes: Wakes::default(),
        }
    }

    /// Takes what a read brought. Call it for any bytes, since they all count as a heartbeat.
    pub fn handle_input(&mut self, commands: impl IntoIterator<Item = Command>, now: Instant) {
        if let Some(pulse) = &mut self.pulse {
            pulse.last_read = now;
        }
        for command in commands {
            let handled = match command.channel {
                _ if self.is_closed() => return,
                0 => Method::decode(command.message.method())
                    .map_err(Error::from)
                    .and_then(|method| self.handle_control(method, now)),
                _ => self.handle_on_channel(command, now),
            };
            if let Err(cause) = handled {
                self.abort(cause);
            }
        }
        self.check_marker(now);
    }

    /// Acts on whatever deadlines `now` has reached.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.hold_until.take_if(|until| *until <= now).is_some() {
            self.holding.drain(..).for_each(|key| self.channels.activate(key));
        }
        if self.pacing.resume_at().is_some_and(|at| at <= now) {
            self.pacing.pause_over().for_each(|key| self.channels.activate(key));
            self.check_marker(now);
        }
        if self.channel_deadline.is_some_and(|deadline| deadline <= now) {
            self.channel_deadline = self.channels.expire_closes(now, &mut self.wakes);
        }

        self.excuse_silence(now);
        if let Some(pulse) = &mut self.pulse {
            pulse.beat_due |= pulse.beat_at() <= now;
            if pulse.give_up_at() <= now {
                self.abort(Error::HeartbeatTimeout);
            }
        }
        if self.close_deadline().is_some_and(|deadline| deadline <= now) {
            self.abort(Error::Timeout("closing the connection"));
        }
    }

    /// When [`handle_timeout`](Self::handle_timeout) next has something to do.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let pulse = self.pulse.as_ref().map(Pulse::next_deadline);
        [
            self.hold_until,
            self.pacing.resume_at(),
            self.channel_deadline,
            self.close_deadline(),
            pulse,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Appends a bounded slice of what there is to send, and says whether more is ready.
    pub fn poll_transmit(&mut self, now: Instant, out: &mut Transmit) -> bool {
        let before = out.remaining();
        out.buffer().put_slice(&self.control);
        self.control.clear();
        self.doorbell.answer(|key| self.channels.activate(ChannelKey(key)));

        while out.remaining() - before < WRITE_SLICE {
            let Some((key, channel)) = self.channels.next_active() else { break };
            let mut turn = Turn {
                key,
                now,
                blocked: self.blocked,
                out,
                pacing: &mut self.pacing,
                wakes: &mut self.wakes,
            };
            match channel.take_turn(&mut turn) {
                TurnEnd::More => self.channels.activate(key),
                TurnEnd::Holding(_) if self.holding.contains(&key) => {}
                TurnEnd::Holding(until) => {
                    self.holding.push(key);
                    self.hold_until = Some(self.hold_until.map_or(until, |other| other.min(until)));
                }
                TurnEnd::Idle => self.retire_if_closed(key),
            }
        }

        if let Stage::Draining { deadline } = self.stage
            && self.channels.all_closed()
        {
            out.method(
                0,
                ConnectionClose { code: ReplyCode::REPLY_SUCCESS, ..ConnectionClose::default() },
            );
            self.stage = Stage::CloseSent { deadline };
        }
        if let Some(pulse) = &mut self.pulse {
            if std::mem::take(&mut pulse.beat_due) && out.remaining() == before {
                let heartbeat = Frame { channel: 0, payload: Payload::Heartbeat };
                let _always_fits = heartbeat.encode(FrameMax::MIN, out.buffer());
            }
            if out.remaining() > before {
                pulse.last_write = now;
            }
        }
        self.channels.has_active()
    }

    /// Moves the tasks to wake into `wakes`, which must have been run.
    pub fn poll_wakes(&mut self, wakes: &mut Wakes) {
        std::mem::swap(&mut self.wakes, wakes);
    }

    /// Has the next publish wake `driver`. Call it before [`poll_transmit`](Self::poll_transmit).
    pub fn register_driver(&mut self, driver: &Waker) {
        self.wants_driver = false;
        self.doorbell.listen(driver);
    }

    /// Ends the connection at once, and gives every waiter `cause`. Only the first cause counts.
    pub fn abort(&mut self, cause: Error) {
        if self.is_closed() {
            return;
        }
        self.channels.abort_all(&cause, &mut self.wakes);
        for caller in self.secret_updates.drain(..) {
            let _ = caller.send(Err(cause.clone()));
        }
        self.control.clear();
        (self.pulse, self.hold_until, self.channel_deadline) = (None, None, None);
        self.pacing = Pacing::default();
        self.stage = Stage::Closed(cause.clone());
        self.status.send_replace(Status::Closed(cause));
        self.wants_driver = true;
    }

    /// Why the connection is over, if it is.
    pub fn cause(&self) -> Option<&Error> {
        match &self.stage {
            Stage::Closed(cause) => Some(cause),
            _ => None,
        }
    }

    /// Follows where the connection stands.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// What was agreed in the handshake.
    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// What the broker said of itself.
    pub fn server_properties(&self) -> &Table {
        &self.server_properties
    }

    pub(crate) fn doorbell(&self) -> Arc<Doorbell> {
        self.doorbell.clone()
    }

    /// Whether the driver has to be woken for what the application just did.
    #[inline]
    pub(crate) fn take_wants_driver(&mut self) -> bool {
        std::mem::take(&mut self.wants_driver)
    }

    #[inline]
    fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed(_))
    }

    fn check_marker(&mut self, now: Instant) {
        if let Some(marker) = self.pacing.marker()
            && self
                .channels
                .get(marker.channel)
                .is_none_or(|channel| channel.has_settled(marker.cursor))
        {
            self.pacing.marker_settled(now).for_each(|key| self.channels.activate(key));
        }
    }

    fn close_deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Draining { deadline } | Stage::CloseSent { deadline } => Some(deadline),
            _ => None,
        }
    }

    fn handle_control(&mut self, method: Method<'_>, now: Instant) -> Result<(), Error> {
        match (method, &mut self.stage) {
            (Method::ConnectionClose(close), stage) => {
                let reason = CloseReason::new(close.code, close.text, close.cause);
                let cause = match stage {
                    Stage::Handshake(handshake) => handshake.refusal(reason),
                    _ => Error::ConnectionClosed(reason),
                };
                self.abort(cause);
                ConnectionCloseOk {}.encode(0, FrameMax::MIN, &mut self.control)?;
            }
            (method, Stage::Handshake(handshake)) => {
                match handshake.handle(method, &mut self.control)? {
                    Progress::Greeted(properties) => self.server_properties = properties,
                    Progress::Tuned(tuning) => {
                        self.tuning = tuning;
                        self.pulse = tuning.heartbeat.map(|interval| Pulse::new(interval, now));
                    }
                    Progress::Opened => {
                        self.stage = Stage::Open;
                        self.status.send_replace(Status::Open);
                    }
                }
            }
            (Method::ConnectionCloseOk(_), Stage::CloseSent { .. }) => {
                return Err(self.close_failure.take().unwrap_or(Error::Closed));
            }
            (_, Stage::CloseSent { .. }) => {}
            (Method::ConnectionBlocked(blocked), _) => {
                self.blocked = true;
                self.status.send_replace(Status::Blocked(blocked.reason.to_string().into()));
            }
            (Method::ConnectionUnblocked(_), _) => {
                self.blocked = false;
                self.channels.activate_all();
                self.status.send_replace(Status::Open);
            }
            (Method::ConnectionUpdateSecretOk(_), _) if !self.secret_updates.is_empty() => {
                let _ = self.secret_updates.pop_front().map(|caller| caller.send(Ok(Reply::Done)));
            }
            (method, _) => {
                return Err(Error::protocol(format_args!("{} on channel 0", method.id())));
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_on_channel(&mut self, command: Command, now: Instant) -> Result<(), Error> {
        // What trails a close has no channel left to harm.
        let Some((key, channel)) = self.channels.by_number(command.channel) else {
            return Ok(());
        };
        let handled = channel.handle(command.message, now, &mut self.wakes)?;
        let cancelled = handled.maybe_backlogged
            && self.intake == Intake::ForWaiters
            && channel.cancel_overrun();
        if handled.needs_turn || cancelled {
            self.channels.activate(key);
        }
        if handled.maybe_backlogged && !self.backlogged.contains(&key) {
            self.backlogged.push(key);
        }
        Ok(())
    }

    fn retire_if_closed(&mut self, key: ChannelKey) {
        // A channel that failed on the way out may have lost acks or confirms.
        if let Some(Err(cause)) = self.channels.retire_if_closed(key)
            && matches!(self.stage, Stage::Draining { .. })
        {
            self.close_failure.get_or_insert(cause);
        }
    }
}

/// Leaves out the frames that wait to be sent, which may hold a password.
impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine")
            .field("stage", &self.stage)
            .field("tuning", &self.tuning)
            .field("blocked", &self.blocked)
            .field("channels", &self.channels)
            .finish_non_exhaustive()
    }
}
