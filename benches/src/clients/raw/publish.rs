//! Writing batches of ready-made messages, and reading their confirms.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BufMut;
use rustix::event::{PollFd, PollFlags, poll};

use super::link::{self, CHANNEL, Link};
use crate::protocol::content::Encoded;
use crate::protocol::frame::{Encode, PREFIX, method};
use crate::protocol::ledger::{Cover, Ledger};
use crate::scenario::Workload;
use crate::workload::Job;
use crate::workload::meter::Meter;
use crate::workload::schedule::Schedule;

/// Small enough that the server reads one batch while the next is being written.
const BATCH_BYTES: usize = 128 * 1024;

pub(super) fn run(link: &mut Link, job: &Job, meter: &Meter) -> Result<()> {
    link.call(CHANNEL, method::CONFIRM_SELECT, |out| out.put_u8(0))?;
    let mut window = Window::new(link, job, meter);
    let start = meter.start();
    match job.shape.workload.rate() {
        Some(rate) => window.paced(Schedule::new(start, rate, job.count))?,
        None if job.shape.workload == Workload::RoundTrip => {
            while window.room() > 0 {
                let start = Instant::now();
                window.write(1)?;
                window.drain()?;
                meter.record_latency(start);
            }
        }
        None => {
            while window.sent < job.count {
                match window.room() {
                    0 => window.read_confirms()?,
                    room => window.write(room)?,
                }
            }
        }
    }
    window.drain()?;
    meter.stop(window.sent);
    Ok(())
}

struct Window<'a> {
    link: &'a mut Link,
    job: &'a Job,
    meter: &'a Meter,
    schedule: Option<Schedule>,
    /// Copies of one message. Only the id and the routing key are rewritten.
    batch: Vec<u8>,
    head_size: usize,
    message_size: usize,
    sent: u64,
    /// The index of each message in flight.
    unconfirmed: Ledger<u64>,
}

impl<'a> Window<'a> {
    fn new(link: &'a mut Link, job: &'a Job, meter: &'a Meter) -> Self {
        let mut head = Vec::new();
        head.put_method(CHANNEL, method::PUBLISH, |out| {
            out.put_u16(0);
            out.put_short(&job.names.exchange);
            out.put_short(job.names.key(0));
            out.put_u8(1);
        });
        let Encoded { head, body_frames } = Encoded::new(head, CHANNEL, &job.shape);
        let message = [&head[..], &body_frames].concat();
        Self {
            link,
            job,
            meter,
            schedule: None,
            batch: message.repeat(BATCH_BYTES.div_ceil(message.len())),
            head_size: head.len(),
            message_size: message.len(),
            sent: 0,
            unconfirmed: Ledger::default(),
        }
    }

    /// How many messages the next write may carry.
    fn room(&self) -> usize {
        let free = self.job.shape.window - self.unconfirmed.outstanding();
        let left = (self.job.count - self.sent) as usize;
        free.min(left).min(self.batch.len() / self.message_size)
    }

    fn write(&mut self, count: usize) -> Result<()> {
        let names = &self.job.names;
        let key_at = PREFIX + 4 + 2 + 1 + names.exchange.len() + 1;
        let batch = &mut self.batch[..count * self.message_size];
        for message in batch.chunks_exact_mut(self.message_size) {
            Encoded::set_id(&mut message[..self.head_size], self.sent);
            if names.keys.len() > 1 {
                let key = names.key(self.sent).as_bytes();
                message[key_at..][..key.len()].copy_from_slice(key);
            }
            self.unconfirmed.push(self.sent);
            self.sent += 1;
        }
        Ok(self.link.socket.write(batch)?)
    }

    fn read_confirms(&mut self) -> Result<()> {
        self.link.fill()?;
        while let Some(frame) = self.link.inbox.next_frame()? {
            let mut ack = link::expect(method::ACK, frame.payload)?;
            let cover = Cover::new(ack.u64()?, ack.u8()? != 0);
            match self.schedule {
                Some(schedule) => {
                    self.unconfirmed
                        .settle(cover, |index| self.meter.record_latency(schedule.due(index)))?;
                }
                None => self.unconfirmed.settle(cover, drop)?,
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while self.unconfirmed.outstanding() > 0 {
            self.read_confirms()?;
        }
        Ok(())
    }

    fn paced(&mut self, schedule: Schedule) -> Result<()> {
        // By default a sleep may last 50 µs longer than was asked.
        #[cfg(target_os = "linux")]
        rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1))?;

        self.schedule = Some(schedule);
        while self.sent < self.job.count && !schedule.is_cut_off(Instant::now()) {
            let now = Instant::now();
            let due = (self.sent..)
                .take(self.room())
                .take_while(|&index| schedule.due(index) <= now)
                .count();
            if due > 0 {
                self.write(due)?;
            }
            let pause = schedule.due(self.sent).saturating_duration_since(Instant::now());
            if self.unconfirmed.outstanding() == self.job.shape.window
                || self.is_readable_within(pause)?
            {
                self.read_confirms()?;
            }
        }
        Ok(())
    }

    fn is_readable_within(&self, time: Duration) -> Result<bool> {
        let mut socket = [PollFd::new(self.link.socket.tcp(), PollFlags::IN)];
        Ok(poll(&mut socket, Some(&time.try_into()?))? > 0)
    }
}
