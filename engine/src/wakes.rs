//! Waking tasks: noted under a lock, done after it.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use tokio::sync::Notify;

use crate::{PublishError, lock};

/// The tasks to wake once the locks are released.
#[derive(Debug, Default)]
pub struct Wakes {
    pub(crate) tasks: Vec<Waker>,
    pub(crate) watchers: Vec<Arc<Notify>>,
    /// Failed publishes that nobody waits for: how many, and the last one's error.
    unobserved: Option<(u64, PublishError)>,
}

impl Wakes {
    /// Wakes the tasks, and logs the failures that nobody waits for.
    pub fn run(&mut self) {
        self.tasks.drain(..).for_each(Waker::wake);
        self.watchers.drain(..).for_each(|watchers| watchers.notify_waiters());
        if let Some((count, error)) = self.unobserved.take() {
            tracing::error!(count, %error, "publishes failed after their receipts were dropped");
        }
    }

    pub(crate) fn report_unobserved(&mut self, error: PublishError) {
        let earlier = self.unobserved.take().map_or(0, |(count, _)| count);
        self.unobserved = Some((earlier + 1, error));
    }
}

/// How handles and publish logs wake the driver, without the machine's lock.
#[derive(Debug, Default)]
pub(crate) struct Doorbell(Mutex<Callers>);

#[derive(Debug, Default)]
struct Callers {
    /// Channels whose logs have something new.
    channels: Vec<usize>,
    /// Taken by the first ring, so that the driver is woken once for each sleep.
    driver: Option<Waker>,
}

impl Doorbell {
    pub(crate) fn ring(&self, channel: Option<usize>) {
        let driver = {
            let mut callers = lock(&self.0);
            callers.channels.extend(channel);
            callers.driver.take()
        };
        if let Some(driver) = driver {
            driver.wake();
        }
    }

    /// Has the next ring wake `driver`.
    pub(crate) fn listen(&self, driver: &Waker) {
        remember(&mut lock(&self.0).driver, driver);
    }

    /// Hands over the channels that rang.
    pub(crate) fn answer(&self, each: impl FnMut(usize)) {
        lock(&self.0).channels.drain(..).for_each(each);
    }
}

/// Stores `waker` in `slot`, without a clone if it is there already.
#[inline]
pub(crate) fn remember(slot: &mut Option<Waker>, waker: &Waker) {
    match slot {
        Some(stored) => stored.clone_from(waker),
        None => *slot = Some(waker.clone()),
    }
}
