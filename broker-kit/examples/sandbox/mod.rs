//! Lets an example run on a shared broker: it gets names of its own, and deletes them at the end.

use broker_kit::BoxError;
use broker_kit::engine::{Connection, DeleteCondition};

pub struct Sandbox {
    pub url: String,
    names: Vec<String>,
}

impl Sandbox {
    pub fn new() -> Self {
        let url = std::env::var("AMQP_URL").unwrap_or_else(|_| "amqp://localhost".into());
        Self { url, names: Vec::new() }
    }

    /// A name for an exchange or a queue.
    pub fn name(&mut self, name: &str) -> String {
        let name = format!("example-{}.{name}", std::process::id());
        self.names.push(name.clone());
        name
    }

    /// Deletes all that was named, and what workers put beside it. Their delay is 100 ms.
    pub async fn clean_up(self) -> Result<(), BoxError> {
        let connection = Connection::connect(&self.url.parse()?).await?;
        let channel = connection.open_channel().await?;
        for name in &self.names {
            for suffix in ["", ".retry.100ms", ".dlq"] {
                channel.delete_queue(&format!("{name}{suffix}"), DeleteCondition::Always).await?;
            }
            for suffix in ["", ".dlx"] {
                channel
                    .delete_exchange(&format!("{name}{suffix}"), DeleteCondition::Always)
                    .await?;
            }
        }
        Ok(connection.close().await?)
    }
}
