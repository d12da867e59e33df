//! Publishing from a handler.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use crate::body::Bodies;
use crate::broker::Core;
use crate::publisher::{Lease, Outflow, Settings};
use crate::{Message, Outgoing, PublishError, Receipt, Topology};

/// A handler's [`Message`], and a publisher tied to it.
///
/// What is published here inherits the message's `correlation_id`, and is confirmed before the
/// message is acked, whether or not the handler waits for it. If it fails, so does the message:
/// for good if it is unroutable or invalid, and otherwise to be retried.
#[derive(Debug, Clone)]
pub struct Context(pub(crate) Message);

impl Context {
    /// Publishes to an exchange that exists already, and waits for the confirm.
    pub async fn publish<'a>(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<(), PublishError> {
        self.send(exchange, routing_key, message).await?.await
    }

    /// Waits only for room. The receipt may be dropped: the worker waits for the confirm.
    pub fn send<'a>(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> impl Future<Output = Result<Receipt, PublishError>> {
        let message = message.into();
        async move {
            let mut message: Outgoing<'_> = message;
            let inherited = self.properties().correlation_id;
            message.properties.correlation_id = message.properties.correlation_id.or(inherited);

            let sent = async {
                self.0.0.origin.outlet.outflow()?.send(exchange, routing_key, message).await
            };
            match sent.await {
                Ok(receipt) => {
                    let (receipt, for_the_worker) = receipt.split();
                    self.leave_receipt(for_the_worker);
                    Ok(receipt)
                }
                Err(error) => {
                    self.leave_receipt(Receipt::settled(Err(error.clone())));
                    Err(error)
                }
            }
        }
    }
}

impl Deref for Context {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.0
    }
}

/// Where one worker's handlers publish. It opens a channel only if they do.
pub(crate) struct Outlet {
    core: Arc<Core>,
    outflow: OnceLock<Option<Lease>>,
}

impl Outlet {
    pub(crate) fn new(core: Arc<Core>) -> Self {
        Self { core, outflow: OnceLock::new() }
    }

    pub(crate) fn bodies(&self) -> &Arc<Bodies> {
        &self.core.bodies
    }

    pub(crate) fn outflow(&self) -> Result<&Outflow, PublishError> {
        let start = || Outflow::start(&self.core, Settings::default(), Topology::new()).ok();
        self.outflow
            .get_or_init(start)
            .as_deref()
            .ok_or(PublishError::NotSent(amqp_engine::Error::Closed))
    }
}
