//! The handle to a connection.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::driver::{Driver, Shared};
use crate::machine::{Machine, PendingReply, Reply, Tuning};
use crate::transport::{dial, tls};
use crate::{Channel, ChannelMode, ConnectOptions, Error, Status, Table};

/// One connection to a broker. Clones share it; it closes cleanly when the last clone, channel,
/// consumer and delivery are gone.
#[derive(Clone)]
pub struct Connection(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    status: watch::Receiver<Status>,
    call_timeout: Duration,
}

impl Connection {
    /// Connects and logs in, within [`connect_timeout`](ConnectOptions::connect_timeout).
    pub async fn connect(options: &ConnectOptions) -> Result<Self, Error> {
        let connect = async {
            let Some(settings) = &options.tls else {
                return Self::log_in(dial(options).await?, options).await;
            };
            let connector = tls::Connector::new(settings, &options.host).await?;
            Self::log_in(connector.secure(dial(options).await?).await?, options).await
        };
        // TLS makes this future large, and it is polled only a few times.
        timeout(options.connect_timeout, Box::pin(connect)).await.unwrap_or(Err(CONNECT_TIMEOUT))
    }

    /// Logs in over a stream that the caller opened. The options' host, port and TLS are unused.
    pub async fn connect_over<S>(stream: S, options: &ConnectOptions) -> Result<Self, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        timeout(options.connect_timeout, Self::log_in(stream, options))
            .await
            .unwrap_or(Err(CONNECT_TIMEOUT))
    }

    /// Opens a channel whose publishes are confirmed.
    pub async fn open_channel(&self) -> Result<Channel, Error> {
        self.open_channel_with(ChannelMode::Confirmed).await
    }

    /// Opens a channel in any mode.
    pub async fn open_channel_with(&self, mode: ChannelMode) -> Result<Channel, Error> {
        // The handle comes first, so that dropping this future closes the channel again.
        let (channel, opened) =
            Channel::new(self.clone(), self.request(|machine| machine.open_channel(mode))?);
        self.reply(opened).await.map(|_| channel)
    }

    /// Replaces the password or token that the connection logged in with, before it expires.
    /// If the broker refuses it, it closes the connection.
    pub async fn update_secret(&self, secret: &str, reason: &str) -> Result<(), Error> {
        let reply = self.request(|machine| machine.update_secret(secret.as_bytes(), reason))?;
        self.reply(reply).await.map(drop)
    }

    /// Where the connection stands now.
    pub fn status(&self) -> Status {
        self.0.status.borrow().clone()
    }

    /// Follows the status, to hear of blocking, unblocking and the end.
    pub fn watch_status(&self) -> watch::Receiver<Status> {
        self.0.status.clone()
    }

    /// Waits for the connection to end, and gives the cause.
    pub async fn closed(&self) -> Error {
        let mut status = self.watch_status();
        match status.wait_for(|status| matches!(status, Status::Closed(_))).await.as_deref() {
            Ok(Status::Closed(cause)) => cause.clone(),
            _ => Error::Closed,
        }
    }

    /// What was agreed in the handshake.
    pub fn tuning(&self) -> Tuning {
        self.request(|machine| machine.tuning())
    }

    /// What the broker said of itself: `product`, `version`, `cluster_name` and more.
    pub fn server_properties(&self) -> Table {
        self.request(|machine| machine.server_properties().clone())
    }

    /// [Closes](Channel::close) every channel, then the connection. After
    /// [`close_timeout`](ConnectOptions::close_timeout) it drops the socket instead.
    ///
    /// `Ok` means that every publish was answered and every ack is safe. Closing twice is harmless.
    pub async fn close(&self) -> Result<(), Error> {
        self.request(|machine| machine.close(crate::now()));
        match self.closed().await {
            Error::Closed => Ok(()),
            cause => Err(cause),
        }
    }

    /// Drops the socket without a word, and gives every waiter `cause`.
    pub fn abort(&self, cause: Error) {
        self.request(|machine| machine.abort(cause));
    }

    #[inline]
    pub(super) fn request<T>(&self, request: impl FnOnce(&mut Machine) -> T) -> T {
        self.0.shared.request(request)
    }

    pub(super) async fn reply(
        &self,
        reply: impl Future<Output = <PendingReply as Future>::Output>,
    ) -> Result<Reply, Error> {
        match timeout(self.0.call_timeout, reply).await {
            Ok(reply) => reply.unwrap_or(Err(Error::Closed)),
            Err(_) => Err(Error::Timeout("waiting for the broker's reply")),
        }
    }

    async fn log_in<S>(stream: S, options: &ConnectOptions) -> Result<Self, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let machine = Machine::new(options);
        let mut status = machine.status();
        let shared = Arc::new(Shared::new(machine));
        tokio::spawn(Driver::new(shared.clone(), stream).run());
        let handle = Handle { shared, status: status.clone(), call_timeout: options.call_timeout };
        let connection = Self(Arc::new(handle));

        let _ = status.wait_for(|status| !matches!(status, Status::Opening)).await;
        match connection.status() {
            Status::Closed(cause) => Err(cause),
            _ => Ok(connection),
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("status", &self.status()).finish_non_exhaustive()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.request(|machine| machine.close(crate::now()));
    }
}

const CONNECT_TIMEOUT: Error = Error::Timeout("connecting");
