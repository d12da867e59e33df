//! The awaitable outcome of one publish.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use amqp_engine::Confirm;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use crate::telemetry::TracedReceipt;
use crate::{PublishError, lock};

/// Resolves when a message is confirmed, or by its deadline with the reason why not.
///
/// Dropping it does not withdraw the message. If that then fails, the failure is logged, and
/// counted in [`PublishStats::failed_unobserved`](crate::PublishStats::failed_unobserved).
#[derive(Debug)]
#[must_use = "await it to learn whether the broker has the message"]
pub struct Receipt(Kind);

#[derive(Debug)]
enum Kind {
    Whole(Confirm),
    Item(ItemReceipt),
    /// Also awaited by the worker whose handler published it.
    Shared(Shared<Box<Receipt>>),
    Traced(Box<TracedReceipt>),
}

impl Receipt {
    #[inline]
    pub(super) fn whole(confirm: Confirm) -> Self {
        Self(Kind::Whole(confirm))
    }

    #[inline]
    pub(super) fn item(pack: Arc<PackOutcome>) -> Self {
        Self(Kind::Item(ItemReceipt { pack, waker_index: None, seen: false }))
    }

    /// One that has its outcome already.
    pub(crate) fn settled(outcome: Result<(), PublishError>) -> Self {
        let pack = PackOutcome::new(Arc::default());
        pack.resolve(outcome);
        Self(Kind::Item(ItemReceipt { pack, waker_index: None, seen: true }))
    }

    pub(crate) fn traced(receipt: TracedReceipt) -> Self {
        Self(Kind::Traced(Box::new(receipt)))
    }

    /// Resolves with a fresh receipt, without counting as having seen its outcome.
    pub(crate) fn shadow(&self) -> Option<BoxFuture<'static, ()>> {
        match &self.0 {
            Kind::Whole(confirm) => Some(confirm.settled().boxed()),
            Kind::Item(ItemReceipt { pack, .. }) => {
                let twin = ItemReceipt { pack: pack.clone(), waker_index: None, seen: true };
                Some(Self(Kind::Item(twin)).map(drop).boxed())
            }
            Kind::Shared(_) | Kind::Traced(_) => None,
        }
    }

    /// Two receipts with this one's outcome.
    pub(crate) fn split(self) -> (Self, Self) {
        let shared = Box::new(self).shared();
        (Self(Kind::Shared(shared.clone())), Self(Kind::Shared(shared)))
    }
}

impl Future for Receipt {
    type Output = Result<(), PublishError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            Kind::Whole(confirm) => confirm.poll_unpin(cx),
            Kind::Item(item) => item.poll(cx.waker()),
            Kind::Shared(shared) => shared.poll_unpin(cx),
            Kind::Traced(traced) => traced.poll_unpin(cx),
        }
    }
}

/// The outcome that the items of one pack share.
#[derive(Debug)]
pub(super) struct PackOutcome {
    result: OnceLock<Result<(), PublishError>>,
    waiting: Mutex<Waiting>,
    failed_unobserved: Arc<AtomicU64>,
}

#[derive(Debug, Default)]
struct Waiting {
    wakers: Vec<Waker>,
    dropped_receipts: u64,
}

impl PackOutcome {
    pub(super) fn new(failed_unobserved: Arc<AtomicU64>) -> Arc<Self> {
        Arc::new(Self { result: OnceLock::new(), waiting: Mutex::default(), failed_unobserved })
    }

    pub(super) fn resolve(&self, result: Result<(), PublishError>) {
        let _ = self.result.set(result);
        let waiting = std::mem::take(&mut *lock(&self.waiting));
        waiting.wakers.into_iter().for_each(Waker::wake);
        self.report_unobserved(waiting.dropped_receipts);
    }

    fn report_unobserved(&self, count: u64) {
        if let Some(Err(error)) = self.result.get().filter(|_| count > 0) {
            self.failed_unobserved.fetch_add(count, Ordering::Relaxed);
            tracing::error!(count, %error, "publishes failed after their receipts were dropped");
        }
    }
}

#[derive(Debug)]
struct ItemReceipt {
    pack: Arc<PackOutcome>,
    waker_index: Option<usize>,
    seen: bool,
}

impl ItemReceipt {
    #[inline]
    fn poll(&mut self, waker: &Waker) -> Poll<Result<(), PublishError>> {
        if self.pack.result.get().is_none() {
            let mut waiting = lock(&self.pack.waiting);
            // The result is set before the wakers are taken, so under the lock this cannot miss it.
            if self.pack.result.get().is_none() {
                match self.waker_index {
                    Some(index) => waiting.wakers[index].clone_from(waker),
                    None => {
                        self.waker_index = Some(waiting.wakers.len());
                        waiting.wakers.push(waker.clone());
                    }
                }
                return Poll::Pending;
            }
        }
        self.seen = true;
        self.pack.result.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for ItemReceipt {
    #[inline]
    fn drop(&mut self) {
        if self.seen {
            return;
        }
        let mut waiting = lock(&self.pack.waiting);
        if self.pack.result.get().is_none() {
            waiting.dropped_receipts += 1;
        } else {
            drop(waiting);
            self.pack.report_unobserved(1);
        }
    }
}
