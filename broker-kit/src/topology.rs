//! Exchanges, queues and bindings as one value. Recovering is applying it again.

use amqp_engine::{Binding, ChannelMode, Connection, Destination, Exchange, Queue, QueueInfo};

use crate::Error;

/// Exchanges, queues and bindings to declare together. See [`Broker::declare`](crate::Broker::declare).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// Declared first. The broker's own (`amq.*`) are left as they are.
    pub exchanges: Vec<Exchange>,
    /// Declared next.
    pub queues: Vec<Queue>,
    /// Added last. One that leads to the empty queue name leads to the server-named queue.
    pub bindings: Vec<Binding>,
    /// The queues that are left as they are if they exist.
    lenient: Vec<String>,
}

impl Topology {
    /// An empty topology.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an exchange.
    #[must_use]
    pub fn exchange(mut self, exchange: Exchange) -> Self {
        if !self.exchanges.contains(&exchange) {
            self.exchanges.push(exchange);
        }
        self
    }

    /// Adds a queue.
    #[must_use]
    pub fn queue(mut self, queue: Queue) -> Self {
        if !self.queues.contains(&queue) {
            self.queues.push(queue);
        }
        self
    }

    /// Adds a queue whose arguments apply only if it has to be created.
    pub(crate) fn queue_unless_present(mut self, queue: Queue) -> Self {
        self.lenient.push(queue.name.clone());
        self.queue(queue)
    }

    /// Adds a binding.
    #[must_use]
    pub fn binding(mut self, binding: Binding) -> Self {
        self.bindings.push(binding);
        self
    }

    /// Adds both exchanges, and routes what matches `key` from `source` on to `destination`.
    #[must_use]
    pub fn forward(self, source: Exchange, key: impl Into<String>, destination: Exchange) -> Self {
        let binding = Binding::exchange(&source.name, &destination.name, key);
        self.exchange(source).exchange(destination).binding(binding)
    }

    /// Adds a queue's binding, with its `source`.
    pub(crate) fn bound(self, source: Exchange, binding: Binding) -> Self {
        // The default exchange routes to every queue already, and takes no bindings.
        if source.name.is_empty() { self } else { self.exchange(source).binding(binding) }
    }

    /// Adds all of `other`.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.exchanges.extend(other.exchanges);
        self.queues.extend(other.queues);
        self.bindings.extend(other.bindings);
        self.lenient.extend(other.lenient);
        self
    }

    /// Declares everything on a spare channel, which a refusal closes. Gives the queues in order.
    pub(crate) async fn apply(&self, connection: &Connection) -> Result<Vec<QueueInfo>, Error> {
        if *self == Self::default() {
            return Ok(Vec::new());
        }
        let refused = |what: String| move |cause| Error::Declare { what, cause };
        let channel = connection.open_channel_with(ChannelMode::Unconfirmed).await?;
        for exchange in self.exchanges.iter().filter(|exchange| !exchange.is_built_in()) {
            let declared = channel.declare_exchange(exchange).await;
            declared.map_err(refused(format!("exchange {:?}", exchange.name)))?;
        }

        let mut queues = Vec::new();
        let mut server_named = String::new();
        for queue in &self.queues {
            if self.lenient.contains(&queue.name) {
                let spare = connection.open_channel_with(ChannelMode::Unconfirmed).await?;
                if let Ok(info) = spare.inspect_queue(&queue.name).await {
                    queues.push(info);
                    continue;
                }
            }
            let info = channel
                .declare_queue(queue)
                .await
                .map_err(refused(format!("queue {:?}", queue.name)))?;
            if queue.name.is_empty() {
                server_named.clone_from(&info.name);
            }
            queues.push(info);
        }

        for mut binding in self.bindings.iter().cloned() {
            if binding.destination == Destination::Queue(String::new()) {
                binding.destination = Destination::Queue(server_named.clone());
            }
            let (Destination::Queue(to) | Destination::Exchange(to)) = &binding.destination;
            let what = format!("the binding {:?} from {:?} to {to:?}", binding.key, binding.source);
            channel.bind(&binding).await.map_err(refused(what))?;
        }
        Ok(queues)
    }
}
