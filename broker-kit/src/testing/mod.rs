//! Testing handlers without a broker.
//!
//! Build the worker as the service does, with its state, middleware and ladder, and end with
//! [`test`](crate::WorkerBuilder::test) in place of `start`.
//!
//! ```
//! use broker_kit::testing::{Outcome, TestBroker};
//! use broker_kit::{Context, Failure, Json};
//!
//! async fn double(Json(number): Json<u64>, context: Context) -> Result<(), Failure> {
//!     Ok(context.publish("numbers", "doubled", Json(number * 2)).await?)
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), broker_kit::Error> {
//! let worker = TestBroker::new().worker("numbers.double").test(double)?;
//!
//! let run = worker.handle(Json(21)).await;
//! assert_eq!(run.outcome, Outcome::Handled);
//! assert_eq!(run.published[0].body(), "42");
//! assert_eq!(worker.handle("not a number").await.outcome, Outcome::DeadLettered);
//! # Ok(()) }
//! ```

mod incoming;
mod recorder;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub use self::incoming::Incoming;
pub use self::recorder::Published;
pub(crate) use self::recorder::Recorder;
use crate::middleware::Service;
use crate::worker::Trial;
use crate::{Broker, Failure, PublishError};

/// A [`Broker`] that connects to nothing. What its publishers and handlers publish is recorded,
/// and confirmed at once. Whatever needs a real broker fails as if it were shut down.
#[derive(Debug, Clone)]
pub struct TestBroker {
    broker: Broker,
    recorder: Arc<Recorder>,
}

impl TestBroker {
    /// Call it inside a runtime, as in a `#[tokio::test]`. With tokio's clock paused, time-outs
    /// take no real time.
    #[expect(clippy::new_without_default, reason = "it needs a runtime")]
    pub fn new() -> Self {
        let recorder = Arc::new(Recorder::default());
        Self { broker: Broker::builder().offline(recorder.clone()), recorder }
    }

    /// Takes what was published and is in no [`Run`], oldest first.
    pub fn take_published(&self) -> Vec<Published> {
        self.recorder.take_from(0)
    }

    /// Has the next publish end with `error`, unrecorded. Each call fails one more.
    pub fn fail_next_publish(&self, error: PublishError) {
        self.recorder.fail_next(error);
    }
}

impl Deref for TestBroker {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

/// A worker that is given its messages by hand. Its state and middleware last from one to the next.
pub struct TestWorker<S> {
    pub(crate) trial: Trial,
    pub(crate) service: S,
    pub(crate) recorder: Arc<Recorder>,
}

impl<S: Service> TestWorker<S> {
    /// Runs the handler once on a body, an [`Outgoing`](crate::Outgoing) or an [`Incoming`].
    /// A panic or a time-out in it counts as it would in a running worker.
    ///
    /// # Panics
    ///
    /// If the message is one that could not be published, such as one with a 256-byte id.
    pub async fn handle<'a>(&self, message: impl Into<Incoming<'a>>) -> Run {
        let message = message.into().deliver(self.trial.origin());
        let message = message.unwrap_or_else(|cause| panic!("invalid test message: {cause}"));
        let earlier = self.recorder.len();
        let (outcome, failure) = self.trial.run(self.service.clone(), message).await;
        Run { outcome, failure, published: self.recorder.take_from(earlier) }
    }
}

impl<S> fmt::Debug for TestWorker<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = self.trial.origin().layout.queue();
        f.debug_struct("TestWorker").field("queue", &queue).finish_non_exhaustive()
    }
}

/// What one run of a handler came to.
#[derive(Debug)]
#[non_exhaustive]
pub struct Run {
    /// What the worker would do with the message.
    pub outcome: Outcome,
    /// Why, unless it was handled.
    pub failure: Option<Failure>,
    /// What was published on the broker during the run, replies included, oldest first.
    pub published: Vec<Published>,
}

/// What becomes of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is acked.
    Handled,
    /// It is tried again after this delay.
    Retried(Duration),
    /// Middleware has it wait, as an open circuit breaker does, at the cost of no retry.
    PutOff,
    /// It goes to the dead-letter queue.
    DeadLettered,
}
