//! Time, CPU, memory and latency of the measured part of a run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// What a client process reports.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub messages: u64,
    /// 1 MiB messages sent beside the others, in the mixed workload.
    pub bulk_messages: u64,
    pub elapsed: Duration,
    /// Of the whole process, user and system.
    pub cpu: Duration,
    pub p50: Option<Duration>,
    pub p99: Option<Duration>,
    /// Known on Linux only.
    pub peak_rss_kib: Option<u64>,
}

impl Sample {
    pub fn rate(&self) -> f64 {
        self.messages as f64 / self.elapsed.as_secs_f64()
    }
}

pub struct Meter {
    start: OnceLock<Reading>,
    stop: OnceLock<(Reading, u64)>,
    bulk_messages: AtomicU64,
    nanoseconds: Mutex<Histogram<u32>>,
}

struct Reading {
    at: Instant,
    cpu: Duration,
}

impl Reading {
    fn now() -> Self {
        Self { at: Instant::now(), cpu: cpu_time(ClockId::ProcessCPUTime) }
    }
}

impl Meter {
    /// Starts the clock unless it is running, and returns when it started.
    #[inline]
    pub fn start(&self) -> Instant {
        self.start.get_or_init(Reading::now).at
    }

    pub fn stop(&self, messages: u64) {
        self.stop.get_or_init(|| (Reading::now(), messages));
    }

    /// Sleeps, and measures everything but this thread, whose own waking costs over 100 µs.
    pub fn watch_other_threads(&self, time: Duration) {
        let read = || {
            let own = cpu_time(ClockId::ThreadCPUTime);
            let all = Reading::now();
            Reading { cpu: all.cpu.saturating_sub(own), ..all }
        };
        self.start.get_or_init(read);
        std::thread::sleep(time);
        self.stop.get_or_init(|| (read(), 0));
    }

    pub fn count_bulk(&self, messages: u64) {
        self.bulk_messages.fetch_add(messages, Relaxed);
    }

    pub fn record_latency(&self, since: Instant) {
        let latency = since.elapsed().as_nanos() as u64;
        self.nanoseconds.lock().unwrap().saturating_record(latency);
    }

    pub fn sample(&self) -> Result<Sample> {
        let start = self.start.get().context("the run never started")?;
        let (stop, messages) = self.stop.get().context("the run never finished")?;
        let latencies = self.nanoseconds.lock().unwrap();
        let quantile = |quantile| {
            (!latencies.is_empty())
                .then(|| Duration::from_nanos(latencies.value_at_quantile(quantile)))
        };
        Ok(Sample {
            messages: *messages,
            bulk_messages: self.bulk_messages.load(Relaxed),
            elapsed: stop.at - start.at,
            cpu: stop.cpu.saturating_sub(start.cpu),
            p50: quantile(0.5),
            p99: quantile(0.99),
            peak_rss_kib: peak_rss_kib(),
        })
    }
}

impl Default for Meter {
    fn default() -> Self {
        const MINUTE: u64 = 60_000_000_000;
        Self {
            start: OnceLock::new(),
            stop: OnceLock::new(),
            bulk_messages: AtomicU64::new(0),
            nanoseconds: Mutex::new(Histogram::new_with_max(MINUTE, 3).expect("valid bounds")),
        }
    }
}

pub fn cpu_time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().expect("CPU time is not negative")
}

/// `getrusage` would not do: its figure is inherited from the parent process.
fn peak_rss_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    line.split_whitespace().next()?.parse().ok()
}
