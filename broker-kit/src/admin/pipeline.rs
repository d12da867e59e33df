//! Publishing many messages at once while following each one's outcome.

use std::time::Duration;

use amqp_engine::{
    Confirm, Error as AmqpError, Publish, PublishLimits, PublishLog, Refusal, ReplyCode,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::AdminError;
use crate::publisher::keep_attached;
use crate::{Broker, PublishError, Topology, secs};

/// How many outcomes may be awaited.
const WINDOW: usize = 4096;

const PUBLISH_TIMEOUT: Duration = secs(30);

/// The publishes under way, each with what its sender needs to know at its end.
pub(super) struct UnderWay<T, R>(mpsc::Sender<(T, Result<R, PublishError>)>);

/// The place for one more.
pub(super) type Room<'a, T, R> = mpsc::Permit<'a, (T, Result<R, PublishError>)>;

impl<T, R> UnderWay<T, R> {
    /// Waits for room. `None` once the broker takes nothing, so that sending more is pointless.
    pub(super) async fn room(&self) -> Option<Room<'_, T, R>> {
        self.0.reserve().await.ok()
    }

    /// Resolves once [`room`](Self::room) would give `None`.
    pub(super) async fn given_up(&self) {
        self.0.closed().await;
    }
}

/// Runs `send`, and gives `settle` the outcome of each publish that it starts, in order.
pub(super) async fn pipeline<T, R, F, Out>(
    send: impl FnOnce(UnderWay<T, R>) -> F,
    mut settle: impl FnMut(T, Result<(), PublishError>),
) -> Result<Out, AdminError>
where
    R: Future<Output = Result<(), PublishError>>,
    F: Future<Output = Result<Out, AdminError>>,
{
    let (sender, mut receiver) = mpsc::channel(WINDOW);
    let sending = send(UnderWay(sender));
    let settling = async {
        while let Some((tag, sent)) = receiver.recv().await {
            let outcome = async { sent?.await }.await;
            if outcome.as_ref().is_err_and(awaits_every_message) {
                receiver.close();
            }
            settle(tag, outcome);
        }
    };
    tokio::join!(sending, settling).0
}

/// Whether the cause is not this message: the broker is silent, or the exchange is gone or forbidden.
fn awaits_every_message(error: &PublishError) -> bool {
    match error {
        PublishError::Unknown(_)
        | PublishError::NotSent(AmqpError::Timeout(_) | AmqpError::Closed) => true,
        PublishError::Refused(Refusal::ChannelClosed(reason)) => {
            reason.code != ReplyCode::PRECONDITION_FAILED
        }
        _ => false,
    }
}

/// Publishes messages as they are, with no id or timestamp added, across reconnects.
pub(super) struct Verbatim {
    log: PublishLog,
    _keeper: JoinSet<()>,
}

impl Verbatim {
    pub(super) fn new(broker: &Broker) -> Self {
        // Whatever the broker delivered, it can take back.
        let mut limits = PublishLimits::default();
        limits.body_size = usize::MAX;
        let log = PublishLog::new(limits);

        let (core, kept, mut keeper) = (broker.0.clone(), log.clone(), JoinSet::new());
        keeper.spawn(async move {
            let nothing = Topology::new();
            tokio::select! {
                () = keep_attached(&core.publishing, &kept, &nothing, None, || ()) => kept.abort(&AmqpError::Closed),
                never = kept.keep_deadlines() => match never {},
            }
        });
        Self { log, _keeper: keeper }
    }

    pub(super) async fn send(&self, mut publish: Publish<'_>) -> Result<Confirm, PublishError> {
        publish.deadline = Some((tokio::time::Instant::now() + PUBLISH_TIMEOUT).into_std());
        self.log.append(&publish).await
    }
}

impl Drop for Verbatim {
    fn drop(&mut self) {
        self.log.abort(&AmqpError::Closed);
    }
}
