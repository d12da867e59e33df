//! The calling side.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{LongStr, Value};
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::{CallError, FAILURE_HEADER, REPLY_TO, Switchboard};
use crate::handler::Origin;
use crate::publisher::expiration;
use crate::{
    Broker, Error, Exchange, FromMessage, Message, Outgoing, Publisher, PublisherBuilder, after,
    secs,
};

const DEFAULT_TIMEOUT: Duration = secs(30);

impl Broker {
    /// A [client](Client) that sends requests to `exchange`, which is declared. Await it, after
    /// any settings.
    pub fn rpc(&self, exchange: Exchange) -> ClientBuilder {
        ClientBuilder {
            publisher: self.publisher(exchange),
            origin: Origin::without_worker(self.0.clone(), REPLY_TO),
            timeout: DEFAULT_TIMEOUT,
        }
    }
}

/// The settings of a [`Client`]. Await it to get one.
#[must_use = "await it to get the client"]
pub struct ClientBuilder {
    publisher: PublisherBuilder,
    origin: Arc<Origin>,
    timeout: Duration,
}

impl ClientBuilder {
    /// The one deadline of each call, unless its request [has its own](Outgoing::timeout).
    /// Default: 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// See [`PublisherBuilder::attach`].
    pub fn attach(self) -> Self {
        Self { publisher: self.publisher.attach(), ..self }
    }
}

impl IntoFuture for ClientBuilder {
    type Output = Result<Client, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { publisher, origin, timeout } = self;
        Box::pin(async move {
            let switchboard = Arc::new(Switchboard::new());
            let requests = publisher.timeout(timeout).replies_to(switchboard.clone()).await?;
            let expiration = expiration(timeout);
            Ok(Client(Arc::new(Shared { requests, switchboard, origin, timeout, expiration })))
        })
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

/// Sends requests and waits for their replies. Clones share it, and any number of calls can run
/// at once. It stays valid across reconnects.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    requests: Publisher,
    switchboard: Arc<Switchboard>,
    origin: Arc<Origin>,
    timeout: Duration,
    expiration: String,
}

impl Client {
    /// Publishes `request`, and gives the reply as [`Json<T>`](crate::Json), `String`, `Bytes`,
    /// [`Message`] or any other [`FromMessage`].
    ///
    /// The call sets the request's `reply_to` and `correlation_id`, and has it expire unhandled
    /// once it has waited in its queue for the call's timeout. If this future is dropped, the
    /// reply goes to nobody.
    pub async fn call<'a, T: FromMessage>(
        &self,
        routing_key: &str,
        request: impl Into<Outgoing<'a>>,
    ) -> Result<T, CallError> {
        let request = request.into();
        let timeout = request.timeout.unwrap_or(self.0.timeout);
        let deadline = after(Instant::now(), timeout);
        let reply = self.exchange(routing_key, request, deadline).await?;
        if let Some(text) = reply.properties().header(FAILURE_HEADER).and_then(Value::as_bytes) {
            return Err(CallError::Handler(LongStr::from(text).to_string()));
        }
        let reply = Message::new(reply, false, 0, self.0.origin.clone());
        let unreadable = |failure: crate::Failure| CallError::Unreadable(failure.to_string());
        if reply.is_sealed() {
            let opened = timeout_at(deadline, reply.open()).await;
            opened.map_err(|_| CallError::TimedOut(timeout))?.map_err(unreadable)?;
        }
        T::from_message(&reply, &()).map_err(unreadable)
    }

    async fn exchange(
        &self,
        routing_key: &str,
        request: Outgoing<'_>,
        deadline: Instant,
    ) -> Result<amqp_engine::Message, CallError> {
        let shared = &*self.0;
        let own_expiration = request.timeout.map(expiration);
        let timeout = request.timeout.unwrap_or(shared.timeout);

        let (call, mut reply) = shared.switchboard.open();
        let id = call.id();
        let mut request = request.reply_to(REPLY_TO).correlation_id(&id);
        let expiration = own_expiration.as_ref().unwrap_or(&shared.expiration);
        request.properties.expiration.get_or_insert(expiration.into());

        // The publish has the same deadline, and says more than that it passed.
        let receipt = shared.requests.send(routing_key, request).await?;
        let answer = tokio::select! {
            biased;
            answer = &mut reply => answer,
            confirmed = receipt => {
                confirmed?;
                call.bind_to_channel()?;
                timeout_at(deadline, &mut reply).await.map_err(|_| CallError::TimedOut(timeout))?
            }
        };
        answer.unwrap_or(Err(amqp_engine::Error::Closed)).map_err(CallError::Interrupted)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exchange = self.0.requests.exchange();
        f.debug_struct("Client").field("exchange", &exchange).finish_non_exhaustive()
    }
}
