//! A task that is only a flag.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

pub struct Signal {
    woken: Arc<Flag>,
    pub waker: Waker,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Signal {
    /// Like a task, it starts out woken.
    pub fn new() -> Self {
        let woken = Arc::new(Flag(AtomicBool::new(true)));
        Self { waker: woken.clone().into(), woken }
    }

    pub fn take(&self) -> bool {
        self.woken.0.swap(false, Ordering::Relaxed)
    }

    /// Polls `future`, but only if it was woken.
    pub fn poll<F: Future + Unpin>(&self, future: &mut F) -> Option<F::Output> {
        let mut context = self.take().then(|| Context::from_waker(&self.waker))?;
        match std::pin::Pin::new(future).poll(&mut context) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }
}
