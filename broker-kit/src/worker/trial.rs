//! A worker without a queue, which runs one message and says what it would do with it.

use std::sync::Arc;
use std::time::Duration;

use super::Worker;
use super::history::Failed;
use super::layout::Step;
use super::slot::Slot;
use crate::handler::Origin;
use crate::middleware::Service;
use crate::testing::Outcome;
use crate::{Failure, Message, rpc};

pub(crate) struct Trial(pub(super) Worker);

impl Trial {
    pub(crate) fn origin(&self) -> &Arc<Origin> {
        &self.0.0.origin
    }

    pub(crate) async fn run(
        &self,
        service: impl Service,
        message: Message,
    ) -> (Outcome, Option<Failure>) {
        let worker = &self.0.0;
        let mut slot = Slot::new(worker.clone(), 0);
        let handling = async {
            if message.is_sealed() {
                message.open().await?;
            }
            service.run(message.clone()).await?;
            message.confirm_publishes().await
        };
        let watch = slot.watch(std::iter::once(&message));
        let Err(failure) = slot.guard(handling, Some(&message), watch).await else {
            return (Outcome::Handled, None);
        };
        let (kind, failure) = slot.classify(failure);
        let outcome = match worker.origin.layout.after_failure(kind, message.attempt() - 1) {
            _ if worker.excuses(kind, &failure) => Outcome::PutOff,
            Step::Retry(delay) => Outcome::Retried(delay),
            Step::Return => Outcome::Retried(Duration::ZERO),
            Step::Dead => Outcome::DeadLettered,
        };
        if outcome == Outcome::DeadLettered && worker.settings.replies {
            rpc::report_failure(message, Failed::new(&failure, 1, 0).reason).await;
        }
        (outcome, Some(failure))
    }
}
