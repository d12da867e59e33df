//! Declaring a file's exchanges, queues and bindings over AMQP.

use std::collections::HashSet;

use amqp_engine::{
    Binding, Channel, ChannelMode, Connection, Destination, Error as AmqpError, Exchange,
    ExchangeKind, Lifetime, Queue,
};

use super::file::{self, DestinationType};
use super::{Definitions, Subject, VirtualHost};
use crate::error::inequivalent_argument;
use crate::link::Link;
use crate::{Broker, Error};

/// Which of a file's virtual hosts [`Definitions::apply`] changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Only the one that the broker handle is connected to. A file that names none goes there.
    Connected,
    /// Every one, each over a connection of its own with the handle's settings.
    AllVirtualHosts,
}

/// What [`Definitions::apply`] did, and what it left.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use = "it holds the conflicts and refusals"]
pub struct ApplyReport {
    /// One for each exchange, queue and binding, and for a virtual host that could not be reached.
    pub steps: Vec<Step>,
    /// The file's virtual hosts that lie outside the [`Scope`].
    pub other_vhosts: Vec<String>,
    /// The parts of the file that AMQP cannot set.
    pub unsettable: Vec<Unsettable>,
}

impl ApplyReport {
    /// The steps that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| step.outcome.is_failure())
    }
}

/// One entry of the file, and what became of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Step {
    /// The entry.
    pub subject: Subject,
    /// What became of it.
    pub outcome: Outcome,
}

/// What became of an entry.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Outcome {
    /// The exchange or queue is new.
    Created,
    /// The exchange or queue was there already, as the file has it.
    Unchanged,
    /// The binding is there. AMQP does not tell whether it was before.
    Bound,
    /// The exchange or queue is there with another setting, and was left alone.
    Conflict {
        /// The first setting that differs, such as `x-message-ttl` or `durable`.
        argument: String,
        /// The broker's answer, which has both values.
        cause: Error,
    },
    /// The broker refused it, or could not be reached.
    Failed(Error),
    /// The binding was left out, since its source or its destination failed.
    Skipped,
}

impl Outcome {
    /// Whether the broker now differs from the file in this entry.
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Created | Self::Unchanged | Self::Bound)
    }

    fn refused(cause: AmqpError) -> Self {
        let named = cause.close_reason().and_then(|reason| inequivalent_argument(&reason.text));
        match named.map(str::to_owned) {
            Some(argument) => Self::Conflict { argument, cause: cause.into() },
            None => Self::Failed(cause.into()),
        }
    }
}

/// A section of the file that takes `rabbitmqctl import_definitions` or the management API.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsettable {
    /// For people: `users`, `permissions`, `policies` and so on.
    pub section: &'static str,
    /// The names of its entries, or for permissions those of the users.
    pub names: Vec<String>,
}

impl Definitions {
    /// Declares the exchanges, queues and bindings, and tells `progress` of each.
    ///
    /// It deletes and changes nothing that exists, so it is safe to repeat, also after it was cut
    /// short. It goes on past an entry that fails: see [`ApplyReport::failures`]. It is an error
    /// if the file has entries, but none within `scope`.
    pub async fn apply(
        &self,
        broker: &Broker,
        scope: Scope,
        mut progress: impl FnMut(&Step),
    ) -> Result<ApplyReport, Error> {
        let link = &*broker.0.consuming;
        let own = link.virtual_host();
        let (within, outside): (Vec<_>, Vec<_>) =
            self.hosts.iter().filter(|host| host.size() > 0).partition(|host| {
                scope == Scope::AllVirtualHosts || host.name.as_ref().is_none_or(|name| name == own)
            });
        let other_vhosts: Vec<_> = outside.iter().filter_map(|host| host.name.clone()).collect();
        if within.is_empty() && !other_vhosts.is_empty() {
            let problem = format!("the file has nothing for {own:?}, only for {other_vhosts:?}");
            return Err(Error::setting("virtual host", problem));
        }

        let mut steps = Vec::new();
        let mut record = |subject, outcome| {
            let step = Step { subject, outcome };
            progress(&step);
            steps.push(step);
        };
        for host in within {
            let vhost = host.name.as_deref().unwrap_or(own);
            let mut session = Session { link, vhost, connection: None, channel: None };
            if let Err(cause) = session.apply(host, &mut record).await {
                let subject = Subject { kind: "virtual host", name: vhost.into(), vhost: None };
                record(subject, Outcome::Failed(cause));
            }
            if let Some(connection) = session.connection {
                // Every declaration has had its answer.
                let _ = connection.close().await;
            }
        }
        Ok(ApplyReport { steps, other_vhosts, unsettable: self.unsettable.clone() })
    }
}

/// A connection apart from the handle's own, since some refusals close the whole connection.
struct Session<'a> {
    link: &'a Link,
    vhost: &'a str,
    connection: Option<Connection>,
    channel: Option<Channel>,
}

impl Session<'_> {
    /// An error means that the virtual host cannot be reached.
    async fn apply(
        &mut self,
        host: &VirtualHost,
        record: &mut impl FnMut(Subject, Outcome),
    ) -> Result<(), Error> {
        let mut failed = HashSet::new();
        let exchanges = host.exchanges.iter().map(exchange).filter(|it| !it.is_built_in());
        for exchange in exchanges {
            let found = self.channel().await?.inspect_exchange(&exchange.name).await;
            let outcome =
                if self.note(found).is_ok() { Outcome::Unchanged } else { Outcome::Created };
            let declared = self.channel().await?.declare_exchange(&exchange).await;
            let outcome = self.note(declared).map_or_else(Outcome::refused, |_| outcome);
            if outcome.is_failure() {
                failed.insert((DestinationType::Exchange, exchange.name.clone()));
            }
            record(host.subject("exchange", &exchange.name), outcome);
        }
        for queue in host.queues.iter().map(|entry| queue(entry, host)) {
            let found = self.channel().await?.inspect_queue(&queue.name).await;
            let outcome =
                if self.note(found).is_ok() { Outcome::Unchanged } else { Outcome::Created };
            let declared = self.channel().await?.declare_queue(&queue).await;
            let outcome = self.note(declared).map_or_else(Outcome::refused, |_| outcome);
            if outcome.is_failure() {
                failed.insert((DestinationType::Queue, queue.name.clone()));
            }
            record(host.subject("queue", &queue.name), outcome);
        }
        for entry in &host.bindings {
            let source = (DestinationType::Exchange, entry.source.clone());
            let destination = (entry.destination_type, entry.destination.clone());
            let outcome = match failed.contains(&source) || failed.contains(&destination) {
                true => Outcome::Skipped,
                false => {
                    let bound = self.channel().await?.bind(&binding(entry)).await;
                    self.note(bound).map_or_else(Outcome::refused, |()| Outcome::Bound)
                }
            };
            record(host.subject("binding", &entry.name()), outcome);
        }
        Ok(())
    }

    /// Gives up the channel or the connection that `answer` has spoilt. Their own status will not
    /// do: a connection fails its calls before it shows as closed, and a time-out closes nothing.
    fn note<T>(&mut self, answer: Result<T, AmqpError>) -> Result<T, AmqpError> {
        match answer {
            Ok(_) | Err(AmqpError::Encode(_)) => {}
            Err(AmqpError::ChannelClosed(_)) => self.channel = None,
            Err(_) => (self.channel, self.connection) = (None, None),
        }
        answer
    }

    async fn channel(&mut self) -> Result<&Channel, Error> {
        if let Some(channel) = self.channel.take() {
            return Ok(self.channel.insert(channel));
        }
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.link.visit(self.vhost).await?,
        };
        let connection = self.connection.insert(connection);
        Ok(self.channel.insert(connection.open_channel_with(ChannelMode::Unconfirmed).await?))
    }
}

fn exchange(entry: &file::Exchange) -> Exchange {
    // Only the type's name goes on the wire.
    let mut exchange = Exchange::new(&entry.name, ExchangeKind::Plugin(entry.kind.clone()));
    exchange.durable = entry.durable;
    exchange.auto_delete = entry.auto_delete;
    exchange.internal = entry.internal;
    exchange.arguments = entry.arguments.to_table();
    exchange
}

fn queue(entry: &file::Queue, host: &VirtualHost) -> Queue {
    let mut queue = Queue::classic(&entry.name);
    queue.lifetime = if entry.durable { Lifetime::Durable } else { Lifetime::Transient };
    queue.auto_delete = entry.auto_delete;
    queue.arguments = entry.arguments.to_table();
    if entry.type_argument().is_none() {
        let kind = entry.stated_type().unwrap_or(host.default_type());
        // To RabbitMQ 3, a classic queue without this argument conflicts with one that has it.
        match (kind, host.default_type()) {
            ("classic", "classic") => queue.arguments.remove("x-queue-type"),
            _ => queue.arguments.insert("x-queue-type", kind),
        }
    }
    queue
}

fn binding(entry: &file::Binding) -> Binding {
    let destination = match entry.destination_type {
        DestinationType::Queue => Destination::Queue(entry.destination.clone()),
        DestinationType::Exchange => Destination::Exchange(entry.destination.clone()),
    };
    let mut binding = Binding::new(&entry.source, destination, &entry.routing_key);
    binding.arguments = entry.arguments.to_table();
    binding
}
