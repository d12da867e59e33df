//! Running futures on plain threads, while the runtime keeps their sockets and timers.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;

use crate::Error;

/// Polls `future` on this thread, and sleeps while it waits.
///
/// Unlike tokio's `block_on` it may be nested, and a future that is ready at once costs no
/// allocation and no system call.
#[inline]
pub(crate) fn wait<F: Future>(future: F) -> F::Output {
    // Inside a task, a spent budget would put off the wake-up until this call has returned.
    let mut future = pin!(unconstrained(future));
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return output;
    }
    let sleeper = Arc::new(Sleeper { thread: thread::current(), woken: AtomicBool::new(false) });
    let waker = Waker::from(sleeper.clone());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        while !sleeper.woken.swap(false, Ordering::Acquire) {
            thread::park();
        }
    }
}

/// [`wait`], for a future that may set a timer or spawn a task.
#[inline]
pub(crate) fn wait_on<F: Future>(runtime: &Handle, future: F) -> F::Output {
    let _context = runtime.enter();
    wait(future)
}

/// Runs `work` on a new thread. Dropping the future that this gives drops `work` when it next waits.
pub(crate) fn spawn<F: Future<Output = ()> + Send + 'static>(
    work: F,
) -> Result<impl Future<Output = ()> + Send + use<F>, Error> {
    let (mut wanted, dropped) = oneshot::channel::<()>();
    let runtime = Handle::current();
    start("broker-kit-work", move || {
        wait_on(&runtime, async {
            tokio::select! {
                biased;
                _ = dropped => {}
                () = work => {}
            }
        });
    })?;
    Ok(async move { wanted.closed().await })
}

pub(crate) fn start(
    name: &str,
    run: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>, Error> {
    thread::Builder::new().name(name.into()).spawn(run).map_err(|cause| Error::Thread(cause.into()))
}

struct Sleeper {
    thread: Thread,
    /// The thread's own token will not do, since a handler that blocks may use it up.
    woken: AtomicBool,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.woken.swap(true, Ordering::Release) {
            self.thread.unpark();
        }
    }
}
