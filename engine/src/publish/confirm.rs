//! The awaitable outcome of one publish.

use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use super::ring::Stage;
use super::{PublishError, PublishLog};
use crate::wakes::remember;
use crate::{Error, lock};

const COLLECTED_TWICE: PublishError =
    PublishError::Unknown(Error::Misuse("the confirm was awaited a second time"));

/// Resolves once the broker has taken responsibility for the message, or it is known not to have.
///
/// Dropping it does not [withdraw](Self::withdraw) the message; if that then fails, the failure is
/// logged and counted. On a channel without confirms, `Ok` only says that the message went to the
/// socket.
#[derive(Debug)]
#[must_use = "await it to learn whether the broker has the message"]
pub struct Confirm {
    /// `None` once the outcome is collected.
    log: Option<PublishLog>,
    id: u64,
}

impl Confirm {
    #[inline]
    pub(super) fn new(log: PublishLog, id: u64) -> Self {
        Self { log: Some(log), id }
    }

    /// Resolves once this message and all before it have their outcomes, and leaves its own to
    /// whoever awaits the confirm.
    #[doc(hidden)]
    pub fn settled(&self) -> impl Future<Output = ()> + Send + use<> {
        let (log, id) = (self.log.clone(), self.id);
        async move {
            if let Some(log) = log {
                log.wait_until(|ring| ring.first_id > id).await;
            }
        }
    }

    /// Ends the message now, as its deadline would: it is not sent, or sent again, from here on.
    /// Gives its outcome, which it may have had already.
    pub fn withdraw(mut self) -> Result<(), PublishError> {
        let log = self.log.take().ok_or(COLLECTED_TWICE)?;
        let failure = log.give_up(|ring, wakes| {
            ring.give_up(self.id, Error::Withdrawn, wakes);
            ring.failures.remove(&self.id)
        });
        failure.map_or(Ok(()), Err)
    }

    #[inline]
    fn is_known_confirmed(&self, log: &PublishLog) -> bool {
        self.id < log.0.confirmed_below.load(Ordering::Acquire)
    }
}

impl Future for Confirm {
    type Output = Result<(), PublishError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let log = self.log.as_ref().ok_or(COLLECTED_TWICE)?;
        let mut failure = None;
        if !self.is_known_confirmed(log) {
            let mut ring = lock(&log.0.ring);
            if let Some(entry) = ring.entry(self.id).filter(|entry| entry.stage != Stage::Settled) {
                remember(&mut entry.waker, cx.waker());
                return Poll::Pending;
            }
            failure = ring.failures.remove(&self.id);
        }
        self.log = None;
        Poll::Ready(failure.map_or(Ok(()), Err))
    }
}

impl Drop for Confirm {
    #[inline]
    fn drop(&mut self) {
        let Some(log) = self.log.as_ref().filter(|log| !self.is_known_confirmed(log)) else {
            return;
        };
        log.update_and_wake(|ring, wakes| {
            if let Some(entry) = ring.entry(self.id) {
                entry.receipt_dropped = true;
                entry.waker = None;
            }
            if let Some(error) = ring.failures.remove(&self.id) {
                ring.stats.failed_unobserved += 1;
                wakes.report_unobserved(error);
            }
        });
    }
}
