//! A publisher's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{Exchange, ExchangeKind, PublishLimits};
use futures_util::future::BoxFuture;

use super::{Outflow, Publisher, Shared};
use crate::broker::Core;
use crate::error::require_positive;
use crate::rpc::Switchboard;
use crate::{Compression, Error, Topology, secs};

/// The settings of a [`Publisher`]. Await it to get one.
#[must_use = "await it to get the publisher"]
pub struct PublisherBuilder {
    core: Arc<Core>,
    exchange: Exchange,
    declares: bool,
    settings: Settings,
}

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(super) limits: PublishLimits,
    pub(super) timeout: Duration,
    pub(super) when_full: WhenFull,
    pub(super) rate: Option<u32>,
    pub(super) packing: Option<Packing>,
    pub(super) compression: Option<Compression>,
    /// The one exchange that it publishes to, if there is only one.
    pub(super) exchange: Option<String>,
    /// Who takes the replies, if the messages are requests.
    pub(super) replies: Option<Arc<Switchboard>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limits: PublishLimits::default(),
            timeout: secs(30),
            when_full: WhenFull::Wait,
            rate: None,
            packing: None,
            compression: None,
            exchange: None,
            replies: None,
        }
    }
}

impl PublisherBuilder {
    pub(crate) fn new(core: Arc<Core>, exchange: Exchange) -> Self {
        Self { core, exchange, declares: true, settings: Settings::default() }
    }

    /// The one deadline of each publish. Default: 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How many messages may await their confirms. Default: 10,000.
    pub fn max_in_flight(mut self, messages: usize) -> Self {
        self.settings.limits.messages = messages;
        self
    }

    /// How many bytes may await their confirms. Default: 32 MiB.
    pub fn max_bytes_in_flight(mut self, bytes: usize) -> Self {
        self.settings.limits.bytes = bytes;
        self
    }

    /// The largest body. Default: 16 MiB, which is RabbitMQ 4's own limit.
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        self.settings.limits.body_size = bytes;
        self
    }

    /// Publishes at most this many messages a second, evenly spaced. Default: no limit.
    pub fn rate(mut self, per_second: u32) -> Self {
        self.settings.rate = Some(per_second);
        self
    }

    /// What a publish does at one of the limits. Default: [`WhenFull::Wait`].
    pub fn when_full(mut self, choice: WhenFull) -> Self {
        self.settings.when_full = choice;
        self
    }

    /// Lets messages travel in packs under load. Every consumer must be able to read them.
    pub fn packing(mut self, packing: impl Into<Option<Packing>>) -> Self {
        self.settings.packing = packing.into();
        self
    }

    /// Compresses bodies, where that makes them smaller, and says so in `content_encoding`. Every
    /// consumer must be able to read them. [`max_body_size`](Self::max_body_size) then limits
    /// what is left, and a compressed message is never packed.
    pub fn compress(mut self, compression: impl Into<Option<Compression>>) -> Self {
        self.settings.compression = compression.into();
        self
    }

    /// Uses an exchange that someone else declares, which needs no configure permission. If it
    /// is missing, publishes are refused.
    pub fn attach(mut self) -> Self {
        self.declares = false;
        self
    }

    pub(crate) fn replies_to(mut self, switchboard: Arc<Switchboard>) -> Self {
        self.settings.replies = Some(switchboard);
        self
    }

    async fn start(self) -> Result<Publisher, Error> {
        let Self { core, exchange, declares, mut settings } = self;
        require_positive("timeout", settings.timeout)?;
        require_positive("max_in_flight", settings.limits.messages)?;
        require_positive("max_bytes_in_flight", settings.limits.bytes)?;
        settings.rate.map_or(Ok(()), |rate| require_positive("rate", rate))?;
        if let Some(packing) = &mut settings.packing {
            packing.fit_to(&exchange.kind)?;
        }

        let name = exchange.name.clone();
        settings.exchange = Some(name.clone());
        let topology = if declares { Topology::new().exchange(exchange) } else { Topology::new() };
        // On the connection that an alarm cannot block, so that a conflict shows at once.
        if !core.is_offline() {
            core.declare_once(&topology).await?;
        }

        let outflow = Outflow::start(&core, settings, topology)?;
        outflow.ready(&core).await;
        Ok(Publisher(Arc::new(Shared { exchange: name, outflow })))
    }
}

impl IntoFuture for PublisherBuilder {
    type Output = Result<Publisher, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

impl fmt::Debug for PublisherBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("PublisherBuilder");
        builder
            .field("exchange", &self.exchange)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

/// What a publish does when its publisher is at a limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Waits for room, until its deadline.
    Wait,
    /// Ends at once as not sent, with [`Full`](amqp_engine::Error::Full).
    Fail,
}

/// How a publisher packs many messages into one.
///
/// Nothing lingers: a lone message leaves at once as an ordinary one, and items gather only
/// while earlier messages await their confirms. Each keeps its own outcome, id and properties,
/// and workers unpack by themselves.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Packing {
    pub(super) max_bytes: usize,
    pub(super) max_items: usize,
    /// How many routing keys may gather at once. With one, all order is kept.
    pub(super) open_packs: usize,
    pub(super) routed_headers: RoutedHeaders,
}

/// The headers that the broker acts on, which only items that agree on them may share.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum RoutedHeaders {
    Named(Vec<String>),
    All,
}

impl Packing {
    /// Keeps all order: only consecutive messages with one routing key share a pack.
    pub fn ordered() -> Self {
        let routed = ["CC", "BCC", "x-stream-filter-value"].map(String::from).to_vec();
        Self {
            max_bytes: 64 << 10,
            max_items: 256,
            open_packs: 1,
            routed_headers: RoutedHeaders::Named(routed),
        }
    }

    /// Keeps order only within each routing key, and so packs up to 64 interleaved keys too.
    pub fn ordered_by_key() -> Self {
        Self { open_packs: 64, ..Self::ordered() }
    }

    /// The largest body of a pack. Default: 64 KiB. A message over half of it travels alone.
    #[must_use]
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// The most items in a pack. Default: 256.
    #[must_use]
    pub fn max_items(self, max_items: usize) -> Self {
        Self { max_items, ..self }
    }

    /// Names a header that a headers exchange further on routes by. On a publisher's own headers
    /// exchange, every header counts as one.
    #[must_use]
    pub fn routed_header(mut self, name: impl Into<String>) -> Self {
        if let RoutedHeaders::Named(names) = &mut self.routed_headers {
            names.push(name.into());
        }
        self
    }

    fn fit_to(&mut self, exchange: &ExchangeKind) -> Result<(), Error> {
        /// Well under the least that any RabbitMQ takes by default.
        const MAX_BYTES: usize = 8 << 20;
        if !(1..=MAX_BYTES).contains(&self.max_bytes) {
            return Err(Error::setting("max_bytes", "a pack holds from 1 byte to 8 MiB"));
        }
        if !(1..=crate::pack::MAX_ITEMS).contains(&self.max_items) {
            return Err(Error::setting(
                "max_items",
                format!("a pack holds from 1 to {} items", crate::pack::MAX_ITEMS),
            ));
        }
        if matches!(exchange, ExchangeKind::Headers | ExchangeKind::Plugin(_)) {
            self.routed_headers = RoutedHeaders::All;
        }
        Ok(())
    }
}
