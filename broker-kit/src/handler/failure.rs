//! How a handler fails, and whether that is worth another try.

use std::any::Any;
use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

use crate::rpc::CallError;
use crate::{BoxError, PublishError};

/// Why a handler did not handle its message. `?` makes one from any error.
///
/// It is not an `Error` itself, which is what lets it convert from all of them.
pub struct Failure(Box<Inner>);

struct Inner {
    cause: Cause,
    mark: Option<FailureKind>,
}

enum Cause {
    Boxed(BoxError),
    /// Kept whole, since boxing it would hide the error that it wraps.
    Anyhow(anyhow::Error),
}

/// What becomes of a message whose handler failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// It is tried again after the ladder's next delay, and goes to the DLQ after the last.
    Transient,
    /// It goes to the DLQ at once.
    Permanent,
}

impl Failure {
    /// A failure that is worth another try.
    pub fn transient(cause: impl Into<Self>) -> Self {
        cause.into().marked(FailureKind::Transient)
    }

    /// A failure that no retry will cure.
    pub fn permanent(cause: impl Into<Self>) -> Self {
        cause.into().marked(FailureKind::Permanent)
    }

    /// The default rule. A mark decides, if there is one. Otherwise I/O errors, time-outs and
    /// publishes that may yet succeed are transient, wherever they stand in the chain of causes,
    /// and everything else is permanent.
    pub fn kind(&self) -> FailureKind {
        self.0
            .mark
            .unwrap_or_else(|| self.chain().find_map(known_kind).unwrap_or(FailureKind::Permanent))
    }

    /// The kind that the handler, or the kit for a panic, a time-out or an undecodable body, gave it.
    pub fn mark(&self) -> Option<FailureKind> {
        self.0.mark
    }

    /// The first error of type `E` in the chain of causes.
    pub fn find<E: Error + 'static>(&self) -> Option<&E> {
        self.chain().find_map(<dyn Error>::downcast_ref)
    }

    /// The error and its causes, outermost first.
    pub fn chain(&self) -> impl Iterator<Item = &(dyn Error + 'static)> {
        /// An error's `source` can lead back to itself.
        const MAX_DEPTH: usize = 32;
        let first: &(dyn Error + 'static) = match &self.0.cause {
            Cause::Boxed(error) => &**error,
            Cause::Anyhow(error) => &**error,
        };
        std::iter::successors(Some(first), |&error| error.source()).take(MAX_DEPTH)
    }

    pub(crate) fn panicked(payload: &(dyn Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<&str>()
            .copied()
            .or_else(|| Some(payload.downcast_ref::<String>()?));
        Self::permanent(format!("the handler panicked: {}", text.unwrap_or("(no message)")))
    }

    fn marked(mut self, kind: FailureKind) -> Self {
        self.0.mark = Some(kind);
        self
    }
}

impl<E: Into<BoxError> + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let mut error = Some(error);
        let anyhow =
            <dyn Any>::downcast_mut::<Option<anyhow::Error>>(&mut error).and_then(Option::take);
        let cause = match (anyhow, error) {
            (Some(error), _) => Cause::Anyhow(error),
            (None, error) => Cause::Boxed(error.map_or_else(|| "unknown error".into(), Into::into)),
        };
        Self(Box::new(Inner { cause, mark: None }))
    }
}

/// The whole chain of causes, without those that their wrappers quote already.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut previous: Option<String> = None;
        for text in self.chain().map(ToString::to_string) {
            match &previous {
                None => f.write_str(&text)?,
                Some(wrapper) if wrapper.ends_with(&text) => {}
                Some(_) => write!(f, ": {text}")?,
            }
            previous = Some(text);
        }
        Ok(())
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.kind(), self.to_string())
    }
}

/// Marks the error of a `Result`: `reserve(order).await.transient()?`.
pub trait Classify<T> {
    /// See [`Failure::transient`].
    fn transient(self) -> Result<T, Failure>;

    /// See [`Failure::permanent`].
    fn permanent(self) -> Result<T, Failure>;
}

impl<T, E: Into<Failure>> Classify<T> for Result<T, E> {
    fn transient(self) -> Result<T, Failure> {
        self.map_err(Failure::transient)
    }

    fn permanent(self) -> Result<T, Failure> {
        self.map_err(Failure::permanent)
    }
}

fn known_kind(error: &(dyn Error + 'static)) -> Option<FailureKind> {
    use amqp_engine::Error::{BodyTooLarge, Encode, InvalidMessage};
    #[cfg(feature = "postgres")]
    if error.downcast_ref().is_some_and(crate::postgres::is_transient) {
        return Some(FailureKind::Transient);
    }
    match error.downcast_ref() {
        Some(
            PublishError::Unroutable { .. }
            | PublishError::NotSent(Encode(_) | BodyTooLarge { .. } | InvalidMessage(_)),
        ) => Some(FailureKind::Permanent),
        Some(_) => Some(FailureKind::Transient),
        None => is_io_or_timeout(error).then_some(FailureKind::Transient),
    }
}

fn is_io_or_timeout(error: &(dyn Error + 'static)) -> bool {
    use amqp_engine::Error::{HeartbeatTimeout, Io, Timeout, Unreachable};
    // These wrappers, and the kit's own errors, leave what they hold out of the chain.
    let amqp = match error.downcast_ref() {
        Some(crate::Error::Amqp(cause) | crate::Error::Declare { cause, .. }) => Some(cause),
        _ => error.downcast_ref(),
    };
    matches!(amqp, Some(Io(_) | Unreachable { .. } | HeartbeatTimeout | Timeout(_)))
        || matches!(error.downcast_ref(), Some(CallError::TimedOut(_) | CallError::Interrupted(_)))
        || error.is::<Arc<io::Error>>()
        || error.is::<Box<io::Error>>()
        || error.is::<io::Error>()
        || error.is::<tokio::time::error::Elapsed>()
}

#[cfg(test)]
mod tests {
    use amqp_engine::{Error as Amqp, Refusal};

    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("cannot save")]
    struct Wrapper(#[source] io::Error);

    fn io() -> io::Error {
        io::Error::other("disk full")
    }

    #[test]
    fn io_errors_and_time_outs_are_transient_however_they_are_wrapped() {
        let failures: [Failure; 10] = [
            io().into(),
            Wrapper(io()).into(),
            BoxError::from(io()).into(),
            Box::new(io()).into(),
            Arc::new(io()).into(),
            anyhow::Error::from(io()).into(),
            anyhow::Error::from(Wrapper(io())).context("reserving").into(),
            Amqp::from(io()).into(),
            crate::Error::from(Amqp::Timeout("connecting")).into(),
            Failure::transient("marked"),
        ];
        for failure in failures {
            assert_eq!(failure.kind(), FailureKind::Transient, "{failure}");
        }
    }

    #[test]
    fn all_else_is_permanent_and_a_mark_decides() {
        let failures: [Failure; 5] = [
            "text".into(),
            anyhow::anyhow!("timed out").into(),
            fmt::Error.into(),
            Failure::permanent(io()),
            Failure::panicked(&7),
        ];
        for failure in failures {
            assert_eq!(failure.kind(), FailureKind::Permanent, "{failure}");
        }
    }

    #[test]
    fn a_publish_is_transient_if_it_may_yet_succeed() {
        let kind = |error: PublishError| Failure::from(error).kind();
        assert_eq!(kind(PublishError::NotSent(Amqp::Full)), FailureKind::Transient);
        assert_eq!(kind(PublishError::Unknown(Amqp::Closed)), FailureKind::Transient);
        assert_eq!(kind(PublishError::Refused(Refusal::Nacked)), FailureKind::Transient);
        let too_large = Amqp::BodyTooLarge { size: 2, limit: 1 };
        assert_eq!(kind(PublishError::NotSent(too_large)), FailureKind::Permanent);
        let unroutable = PublishError::Unroutable { exchange: "x".into(), routing_key: "k".into() };
        assert_eq!(kind(unroutable), FailureKind::Permanent);
    }

    #[test]
    fn the_text_gives_each_cause_once() {
        let failure = Failure::from(anyhow::Error::from(Wrapper(io())).context("reserving"));
        assert_eq!(failure.to_string(), "reserving: cannot save: disk full");
        assert!(failure.find::<Wrapper>().is_some());
        let quoting = PublishError::NotSent(Amqp::Full);
        assert_eq!(Failure::from(quoting.clone()).to_string(), quoting.to_string());
    }
}
