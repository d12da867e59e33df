//! Leaving a node that is cut off from its cluster.
//!
//! On RabbitMQ 4.2, such a node keeps its connections and their heartbeats, but confirms and
//! delivers nothing. So whoever waits too long on a link casts *doubt* on it. Its supervisor then
//! asks every node for something that takes a majority, and moves only if another node answers
//! and its own does not. A queue that is merely slow, or down everywhere, costs no connection.
//!
//! With one node given there is nowhere to go, and none of this runs.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use amqp_engine::{ChannelMode, DeleteCondition, PublishLog, Queue};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::dialer::{Dialed, Dialer};
use super::{Link, Role, State};
use crate::{millis, secs};

/// A healthy cluster answers in a few milliseconds, and elects a leader in about this long.
const DOUBT_AFTER: Duration = millis(400);

/// How much later than another node a link's own may answer.
const GRACE: Duration = millis(600);

/// How long to wait for any node to answer.
const SURVEY_LIMIT: Duration = secs(5);

/// While nothing is found, the pauses between looks double up to this.
const LONGEST_PAUSE: Duration = secs(30);

impl Link {
    pub(crate) fn has_other_nodes(&self) -> bool {
        self.dialer.nodes.len() > 1
    }

    /// Runs a call to the broker, and casts doubt on the node for as long as it is overdue.
    pub(crate) async fn watching<T>(&self, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        while self.has_other_nodes() {
            match timeout(DOUBT_AFTER, &mut call).await {
                Ok(answer) => return answer,
                Err(_overdue) => self.cast_doubt(),
            }
        }
        call.await
    }

    /// Casts doubt on the node for as long as `log` waits for confirms and gets none.
    pub(crate) async fn watch_confirms(&self, log: &PublishLog) -> Infallible {
        let mut before = log.stats();
        while self.has_other_nodes() {
            sleep(DOUBT_AFTER).await;
            let now = log.stats();
            if before.in_flight > 0 && now.confirmed == before.confirmed {
                self.cast_doubt();
            }
            before = now;
        }
        pending().await
    }

    /// An alarm explains any wait, and holds on every node.
    fn cast_doubt(&self) {
        if matches!(*self.state.borrow(), State::Up(_)) {
            self.doubt.notify_waiters();
        }
    }
}

/// Resolves, with a connection to it, once another node has shown itself better than `own`.
pub(super) async fn better_node(
    dialer: &Arc<Dialer>,
    role: Role,
    own: usize,
    doubt: &Notify,
) -> Dialed {
    let mut pause = DOUBT_AFTER;
    loop {
        let since = Instant::now();
        doubt.notified().await;
        // A doubt that follows at once is the same trouble still.
        pause = if since.elapsed() > SURVEY_LIMIT { DOUBT_AFTER } else { pause * 2 };
        if let Some(better) = survey(dialer, role, own).await {
            return better;
        }
        pause = pause.min(LONGEST_PAUSE);
        sleep(pause).await;
    }
}

async fn survey(dialer: &Arc<Dialer>, role: Role, own: usize) -> Option<Dialed> {
    // On new connections, since the link's own may be held back by flow control.
    let ask = |node| reach_majority(dialer.clone(), node, role);
    let mut others: JoinSet<_> =
        (0..dialer.nodes.len()).filter(|node| *node != own).map(ask).collect();
    let another = timeout(SURVEY_LIMIT, async {
        loop {
            if let Ok(Answer::Served(dialed)) = others.join_next().await? {
                break Some(*dialed);
            }
        }
    });
    let another_first = async {
        let dialed = another.await.ok()??;
        sleep(GRACE).await;
        Some(dialed)
    };
    // As a task, like the others, since a credentials provider may panic.
    let mut ours: JoinSet<_> = [ask(own)].into_iter().collect();
    tokio::select! {
        // Even a refusal is an answer: a node that takes no new connections may serve its old ones.
        _ = ours.join_next() => None,
        better = another_first => better,
    }
}

enum Answer {
    Served(Box<Dialed>),
    Refused,
}

/// Declares and deletes a queue, which a node can do only with a majority of its cluster.
async fn reach_majority(dialer: Arc<Dialer>, node: usize, role: Role) -> Answer {
    let Ok(dialed) = dialer.attempt(node, role).await else { return Answer::Refused };
    let change = async {
        let channel = dialed.connection.open_channel_with(ChannelMode::Unconfirmed).await?;
        let queue = channel.declare_queue(&Queue::server_named()).await?;
        channel.delete_queue(&queue.name, DeleteCondition::Always).await
    };
    match change.await {
        Ok(_) => Answer::Served(Box::new(dialed)),
        Err(_) => Answer::Refused,
    }
}
