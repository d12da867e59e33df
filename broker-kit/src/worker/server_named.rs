//! A queue that the broker names. It lives as long as its connection, which can be longer than
//! a consumer or the worker, and nobody else knows its name: one that is left behind fills up.

use amqp_engine::{Channel, ChannelMode, Connection, DeleteCondition, Destination, QueueInfo};

use super::Shared;
use crate::{Error, Topology, lock};

impl Shared {
    pub(super) fn is_server_named(&self) -> bool {
        self.settings.declares && self.origin.layout.queue().is_empty()
    }

    /// Declares the topology, with a new queue only if the last one is gone.
    pub(super) async fn declare_server_named(
        &self,
        connection: &Connection,
    ) -> Result<Vec<QueueInfo>, Error> {
        let mut rest = self.topology.clone();
        let queue = Topology::new().queue(rest.queues.remove(0));
        let declared = match self.surviving_queue(connection).await {
            Some(survivor) => vec![survivor],
            None => queue.apply(connection).await?,
        };
        let name = declared.first().map_or("", |queue| &queue.name);
        name.clone_into(&mut lock(&self.queue_name));

        for binding in &mut rest.bindings {
            if binding.destination == Destination::Queue(String::new()) {
                binding.destination = Destination::Queue(name.to_owned());
            }
        }
        rest.apply(connection).await?;
        Ok(declared)
    }

    /// Closes the consumer's channel for good.
    pub(super) async fn leave(&self, channel: &Channel) -> Result<(), amqp_engine::Error> {
        if self.is_server_named() {
            let name = lock(&self.queue_name).clone();
            channel.delete_queue(&name, DeleteCondition::Always).await?;
        }
        self.close_in_order(channel).await
    }

    async fn surviving_queue(&self, connection: &Connection) -> Option<QueueInfo> {
        let name = Some(lock(&self.queue_name).clone()).filter(|name| !name.is_empty())?;
        let channel = connection.open_channel_with(ChannelMode::Unconfirmed).await.ok()?;
        channel.inspect_queue(&name).await.ok()
    }
}
