//! Finding a node that answers.

use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{ConnectOptions, Connection};
use tokio::task::{self, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Login, Provider, Role};
use crate::backoff::Backoff;
use crate::{Error, millis};

/// How long an attempt has to itself. A silent node must not hold up the others, nor a lost
/// packet the next try, so further attempts then run beside it.
const HEAD_START: Duration = millis(1000);

/// Where and how a broker's links connect.
pub(crate) struct Dialer {
    pub(crate) nodes: Vec<ConnectOptions>,
    pub(crate) provider: Option<Provider>,
    /// Bounds one attempt, and all attempts of a first connect together.
    pub(crate) timeout: Duration,
    pub(crate) blocked_timeout: Duration,
}

pub(super) struct Dialed {
    pub(super) connection: Connection,
    /// Which of the dialer's nodes, and its address.
    pub(super) index: usize,
    pub(super) node: String,
    pub(super) login: Option<Login>,
}

impl Dialer {
    /// Tries the nodes in shuffled rounds, without end.
    pub(super) async fn dial(
        self: &Arc<Self>,
        role: Role,
        backoff: &mut Backoff,
        mut failed: impl FnMut(Error),
    ) -> Dialed {
        let mut attempts = JoinSet::new();
        loop {
            // An attempt that is still under way may succeed during the pause.
            let pause = Instant::now() + backoff.next_delay();
            if let Some(dialed) = first_success(&mut attempts, pause, None, &mut failed).await {
                return dialed;
            }
            let mut nodes: Vec<usize> = (0..self.nodes.len()).collect();
            fastrand::shuffle(&mut nodes);
            for node in nodes {
                let latest = attempts.spawn(self.clone().attempt(node, role)).id();
                let moves_on = Instant::now() + HEAD_START;
                if let Some(dialed) =
                    first_success(&mut attempts, moves_on, Some(latest), &mut failed).await
                {
                    return dialed;
                }
            }
        }
    }

    /// Asks the provider, if there is one.
    pub(super) async fn login(&self) -> Result<Option<Login>, Error> {
        let Some(provider) = &self.provider else { return Ok(None) };
        match timeout(self.timeout, provider()).await {
            Ok(login) => login.map(Some).map_err(|cause| Error::Credentials(cause.into())),
            Err(elapsed) => Err(Error::Credentials(Arc::new(elapsed))),
        }
    }

    pub(super) async fn attempt(self: Arc<Self>, node: usize, role: Role) -> Result<Dialed, Error> {
        let mut options = self.nodes[node].clone();
        options.name =
            Some(format!("{} ({role})", options.name.as_deref().unwrap_or("broker-kit")));
        let login = self.login().await?;
        if let Some(login) = &login {
            options.credentials = login.credentials.clone();
        }
        let connection = Connection::connect(&options).await?;
        Ok(Dialed { connection, index: node, node: options.address(), login })
    }
}

/// Listens to the attempts until one succeeds, `until` passes, or the attempt `latest` fails.
async fn first_success(
    attempts: &mut JoinSet<Result<Dialed, Error>>,
    until: Instant,
    latest: Option<task::Id>,
    failed: &mut impl FnMut(Error),
) -> Option<Dialed> {
    while Instant::now() < until {
        let (id, result) = tokio::select! {
            // Only the provider, which is the application's code, can panic.
            Some(joined) = attempts.join_next_with_id() => {
                joined.unwrap_or_else(|panic| (panic.id(), Err(Error::Credentials(Arc::new(panic)))))
            }
            () = sleep_until(until) => break,
        };
        match result {
            Ok(dialed) => return Some(dialed),
            Err(cause) => failed(cause),
        }
        if Some(id) == latest {
            break;
        }
    }
    None
}
