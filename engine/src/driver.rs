//! The task that moves bytes between a socket and the machine.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Sleep, sleep, timeout};

use crate::machine::{Command, Machine, Reader, Transmit, Wakes};
use crate::wakes::Doorbell;
use crate::{Error, lock};

/// Rounds of reading and writing before the tasks that they woke get the thread.
const ROUNDS_PER_POLL: usize = 8;

/// How long the last `close-ok` and the TLS goodbye may take.
const FAREWELL: Duration = Duration::from_secs(1);

/// How long a failed write waits for the runtime to notice what the broker said before it hung up.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// What the driver and the handles share.
#[derive(Debug)]
pub(crate) struct Shared {
    machine: Mutex<Machine>,
    doorbell: Arc<Doorbell>,
}

impl Shared {
    pub(crate) fn new(machine: Machine) -> Self {
        Self { doorbell: machine.doorbell(), machine: Mutex::new(machine) }
    }

    /// Makes a request under the lock, and wakes the driver after it if there is work.
    #[inline]
    pub(crate) fn request<T>(&self, request: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = lock(&self.machine);
        let result = request(&mut machine);
        let wants_driver = machine.take_wants_driver();
        drop(machine);
        if wants_driver {
            self.doorbell.ring(None);
        }
        result
    }
}

pub(crate) struct Driver<S> {
    shared: Arc<Shared>,
    socket: S,
    reader: Reader,
    commands: Vec<Command>,
    reading: bool,
    transmit: Transmit,
    /// Whether TLS may still hold some of what was written.
    unflushed: bool,
    /// After a failed write we read on until a deadline, since the broker's reason may be waiting.
    write_error: Option<(Error, Instant)>,
    timer: Pin<Box<Sleep>>,
    armed: Option<Instant>,
    wakes: Wakes,
}

/// What one visit to the machine found.
struct Visit {
    has_more: bool,
    deadline: Option<Instant>,
    cause: Option<Error>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Driver<S> {
    pub(crate) fn new(shared: Arc<Shared>, socket: S) -> Self {
        Self {
            shared,
            socket,
            reader: Reader::new(),
            commands: Vec::new(),
            reading: true,
            transmit: Transmit::default(),
            unflushed: false,
            write_error: None,
            timer: Box::pin(sleep(Duration::ZERO)),
            armed: None,
            wakes: Wakes::default(),
        }
    }

    pub(crate) async fn run(mut self) {
        let cause = std::future::poll_fn(|cx| self.poll_until_closed(cx)).await;
        tracing::debug!(%cause, "connection ended");
        let _ = timeout(FAREWELL, async {
            // Only a broker that closed the connection itself waits for a last word.
            if matches!(
                cause,
                Error::ConnectionClosed(_)
                    | Error::LoginRefused(_)
                    | Error::VirtualHostRefused { .. }
            ) {
                lock(&self.shared.machine).poll_transmit(crate::now(), &mut self.transmit);
                self.socket.write_all_buf(&mut self.transmit).await?;
            }
            self.socket.shutdown().await
        })
        .await;
    }

    fn poll_until_closed(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let mut has_woken = false;
        for _ in 0..ROUNDS_PER_POLL {
            let was_reading = self.reading;
            let input = if was_reading { self.poll_read(cx) } else { Poll::Pending };
            let has_read = input.is_ready();
            let had_backlog = self.transmit.has_remaining();

            let visit = self.visit_machine(input, cx);
            has_woken |= !self.wakes.tasks.is_empty();
            self.wakes.run();
            if let Some(cause) = visit.cause {
                return Poll::Ready(cause);
            }

            let written = self.poll_write(cx);
            let can_refill = written.is_ready() && (visit.has_more || had_backlog);
            if let Poll::Ready(Err(error)) = written {
                self.write_error.get_or_insert((error.into(), crate::now() + LAST_WORDS));
                (self.transmit, self.unflushed) = (Transmit::default(), false);
            }
            let give_up_at = self.write_error.as_ref().map(|(_, at)| *at);
            let deadline = visit.deadline.into_iter().chain(give_up_at).min();
            let is_due = self.poll_timer(deadline, cx).is_ready();
            if !(has_read || can_refill || is_due || self.reading != was_reading) {
                return Poll::Pending;
            }
            // A woken task may be waiting for this very thread, with a small message to send.
            if has_woken && can_refill {
                break;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if ready!(pin!(self.socket.read_buf(self.reader.buffer())).poll(cx))? == 0 {
            let closed =
                io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the socket");
            return Poll::Ready(Err(closed.into()));
        }
        Poll::Ready(self.reader.read(&mut self.commands))
    }

    /// The only place where the driver takes the lock: no system call, TLS or wake happens in it.
    fn visit_machine(&mut self, input: Poll<Result<(), Error>>, cx: &Context<'_>) -> Visit {
        let now = crate::now();
        let mut machine = lock(&self.shared.machine);
        machine.register_driver(cx.waker());
        match input {
            Poll::Ready(result) => {
                machine.handle_input(self.commands.drain(..), now);
                result.unwrap_or_else(|cause| machine.abort(cause));
            }
            Poll::Pending => {
                if let Some((cause, _)) = self.write_error.take_if(|(_, at)| *at <= now) {
                    machine.abort(cause);
                }
            }
        }
        machine.handle_timeout(now);
        let may_fill = !self.transmit.has_remaining() && self.write_error.is_none();
        let has_more = may_fill && machine.poll_transmit(now, &mut self.transmit);
        self.reading = machine.poll_read_interest(now);
        machine.poll_wakes(&mut self.wakes);
        Visit { has_more, deadline: machine.poll_timeout(), cause: machine.cause().cloned() }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut socket = Pin::new(&mut self.socket);
        while self.transmit.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 64];
            let written = match self.transmit.chunks_vectored(&mut slices) {
                1 => ready!(socket.as_mut().poll_write(cx, &slices[0]))?,
                count => ready!(socket.as_mut().poll_write_vectored(cx, &slices[..count]))?,
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.transmit.advance(written);
            self.unflushed = true;
        }
        if self.unflushed {
            // Waiting for the flush holds nothing up: it wakes us, and is tried again then.
            self.unflushed = socket.poll_flush(cx)?.is_pending();
        }
        Poll::Ready(Ok(()))
    }

    /// Deadlines mostly move later, so the timer is left to fire early instead of being reset.
    fn poll_timer(&mut self, deadline: Option<Instant>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(deadline) = deadline.filter(|&next| self.armed.is_none_or(|armed| next < armed))
        {
            self.timer.as_mut().reset(deadline.into());
            self.armed = Some(deadline);
        }
        if self.armed.is_none() {
            return Poll::Pending;
        }
        self.timer.as_mut().poll(cx).map(|()| self.armed = None)
    }
}

/// If the runtime drops the task, those who wait elsewhere still get an answer.
impl<S> Drop for Driver<S> {
    fn drop(&mut self) {
        let mut machine = lock(&self.shared.machine);
        machine.abort(io::Error::other("the connection's runtime shut down").into());
        machine.poll_wakes(&mut self.wakes);
        drop(machine);
        self.wakes.run();
    }
}
