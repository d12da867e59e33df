//! One-off connections with a link's settings.

use amqp_engine::Connection;

use super::Link;
use crate::Error;

impl Link {
    pub(crate) fn virtual_host(&self) -> &str {
        self.dialer.nodes.first().map_or("/", |node| &node.virtual_host)
    }

    /// Connects to `vhost` on the first node that answers. Nothing recovers this connection.
    pub(crate) async fn visit(&self, vhost: &str) -> Result<Connection, Error> {
        let login = self.dialer.login().await?;
        let mut failure = Error::ShutDown;
        for mut options in self.dialer.nodes.iter().cloned() {
            options.virtual_host = vhost.into();
            if let Some(login) = &login {
                options.credentials = login.credentials.clone();
            }
            match Connection::connect(&options).await.map_err(Error::from) {
                Err(cause) if !cause.is_permanent() => failure = cause,
                settled => return settled,
            }
        }
        Err(failure)
    }
}
