//! One connection's machine, run only when a real driver's task would be.

use std::time::Instant;

use amqp_engine::machine::{Machine, Reader, Transmit, Wakes};
use amqp_engine::{ConnectOptions, Error, Status};
use bytes::{Buf, BufMut, BytesMut};

use crate::Dice;
use crate::signal::Signal;

/// The bytes between the two sides.
pub struct Socket {
    pub to_broker: BytesMut,
    pub to_client: BytesMut,
    /// How much the client can write before the broker reads.
    pub capacity: usize,
}

pub struct Driver {
    machine: Machine,
    reader: Reader,
    reading: bool,
    transmit: Transmit,
    wakes: Wakes,
    signal: Signal,
    pub deadline: Option<Instant>,
    last_read: Instant,
    last_write: Instant,
    pub has_logged_in: bool,
    /// Set once the driver has seen the connection end.
    pub cause: Option<Error>,
}

impl Driver {
    pub fn new(options: &ConnectOptions, now: Instant) -> Self {
        Self {
            machine: Machine::new(options),
            reader: Reader::new(),
            reading: true,
            transmit: Transmit::default(),
            wakes: Wakes::default(),
            signal: Signal::new(),
            deadline: None,
            last_read: now,
            last_write: now,
            has_logged_in: false,
            cause: None,
        }
    }

    /// The machine, for a request that the driver has to hear of.
    pub fn request(&mut self) -> &mut Machine {
        self.signal.waker.wake_by_ref();
        &mut self.machine
    }

    /// The machine, for taking deliveries, which concerns the driver only if it stopped reading.
    pub fn deliveries(&mut self) -> &mut Machine {
        if self.reading { &mut self.machine } else { self.request() }
    }

    /// One round of reading and writing. Says whether there was any reason for it.
    pub fn run(&mut self, socket: &mut Socket, now: Instant, dice: &mut Dice) -> bool {
        let is_readable = self.reading && !socket.to_client.is_empty();
        let room = socket.capacity.saturating_sub(socket.to_broker.len());
        let is_writable = room > 0 && self.transmit.has_remaining();
        let is_due = self.deadline.is_some_and(|deadline| deadline <= now);
        if self.cause.is_some() || !(self.signal.take() || is_readable || is_writable || is_due) {
            return false;
        }

        self.machine.register_driver(&self.signal.waker);
        if is_readable {
            self.read(socket, now, dice);
        }
        self.machine.handle_timeout(now);
        let had_backlog = self.transmit.has_remaining();
        let has_more = !had_backlog && self.machine.poll_transmit(now, &mut self.transmit);
        self.reading = self.machine.poll_read_interest(now);
        self.deadline = self.machine.poll_timeout();
        self.machine.poll_wakes(&mut self.wakes);
        self.wakes.run();
        self.has_logged_in |= matches!(*self.machine.status().borrow(), Status::Open);
        self.cause = self.machine.cause().cloned();
        self.check_heartbeats(now, had_backlog);

        let written = match self.cause {
            Some(Error::ConnectionClosed(_)) => {
                self.machine.poll_transmit(now, &mut self.transmit);
                self.transmit.remaining()
            }
            Some(_) => 0,
            None => dice.part_of(room.min(self.transmit.remaining())),
        };
        socket.to_broker.put((&mut self.transmit).take(written));
        if !self.transmit.has_remaining() && (has_more || had_backlog) {
            self.signal.waker.wake_by_ref();
        }
        true
    }

    fn read(&mut self, socket: &mut Socket, now: Instant, dice: &mut Dice) {
        let buffer = self.reader.buffer();
        let room = buffer.capacity() - buffer.len();
        assert!(room > 0, "the reader offers no room");
        buffer.put(socket.to_client.split_to(dice.part_of(room.min(socket.to_client.len()))));
        self.last_read = now;

        let mut commands = Vec::new();
        let result = self.reader.read(&mut commands);
        self.machine.handle_input(commands, now);
        result.unwrap_or_else(|cause| self.machine.abort(cause));
    }

    fn check_heartbeats(&mut self, now: Instant, had_backlog: bool) {
        let Some(interval) = self.machine.tuning().heartbeat else { return };
        if self.transmit.has_remaining() || had_backlog {
            self.last_write = now;
        }
        let is_silent = self.last_read + interval * 2 <= now;
        match self.cause {
            Some(Error::HeartbeatTimeout) => assert!(is_silent, "a live broker was given up"),
            Some(_) => {}
            None => {
                assert!(!is_silent || !self.reading, "a silent broker was not given up");
                assert!(now < self.last_write + interval / 2, "a heartbeat is overdue");
            }
        }
    }
}
