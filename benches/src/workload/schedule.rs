//! Offering messages at a fixed rate, whether or not the client keeps up.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Messages fall due on ticks this far apart: ten at a time at 100,000 a second.
const TICK: Duration = Duration::from_micros(100);
const TICKS_PER_SECOND: u64 = 10_000;

#[derive(Clone, Copy)]
pub struct Schedule {
    start: Instant,
    rate: u64,
    cut_off: Instant,
}

impl Schedule {
    pub fn new(start: Instant, rate: u64, count: u64) -> Self {
        let planned = Duration::from_secs_f64(count as f64 / rate as f64);
        Self { start, rate, cut_off: start + 2 * planned }
    }

    pub fn due(&self, message: u64) -> Instant {
        self.start + TICK * (1 + message * TICKS_PER_SECOND / self.rate) as u32
    }

    /// A client that cannot keep up is offered nothing more after twice the planned time.
    /// That bounds the run, and flatters the latency of such a client.
    pub fn is_cut_off(&self, now: Instant) -> bool {
        now > self.cut_off
    }
}

/// Wakes a task on a schedule's ticks. tokio's own timer, at a millisecond, would drown the latency.
#[cfg(target_os = "linux")]
pub struct Ticker(tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>);

#[cfg(target_os = "linux")]
impl Ticker {
    pub fn new(schedule: &Schedule) -> Result<Self> {
        use rustix::time::{
            ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, clock_gettime,
            timerfd_create, timerfd_settime,
        };
        use tokio::io::{Interest, unix::AsyncFd};

        // Read in this order, the clocks put a tick just after its due time and never before it.
        let elapsed = schedule.start.elapsed();
        let start = Duration::try_from(clock_gettime(ClockId::Monotonic))? - elapsed;
        let ticks =
            Itimerspec { it_value: (start + TICK).try_into()?, it_interval: TICK.try_into()? };
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?;
        timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &ticks)?;
        // SAFETY: `timer` owns its descriptor, which stays open and the same until it is dropped.
        let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) };
        Ok(Self(timer.map_err(std::io::Error::from)?))
    }

    pub async fn tick(&self) -> Result<()> {
        self.0.readable().await?.clear_ready();
        match rustix::io::read(&self.0, &mut [0; 8]) {
            Ok(_) | Err(rustix::io::Errno::AGAIN) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Without a timer file, waiting precisely means spinning, and the CPU figure includes that.
#[cfg(not(target_os = "linux"))]
pub struct Ticker;

#[cfg(not(target_os = "linux"))]
impl Ticker {
    pub fn new(_: &Schedule) -> Result<Self> {
        Ok(Self)
    }

    pub async fn tick(&self) -> Result<()> {
        tokio::task::yield_now().await;
        Ok(())
    }
}
