//! Why a broker, publisher or worker could not be set up.

use std::sync::Arc;

use amqp_engine::ReplyCode;

/// Any error, boxed.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why setting something up failed. Publishes fail with [`PublishError`](crate::PublishError).
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot be used.
    #[error("invalid {setting}: {problem}")]
    Setting {
        /// The setting's name.
        setting: &'static str,
        /// What is wrong with its value.
        problem: String,
    },
    /// The broker could not be reached, or refused.
    #[error(transparent)]
    Amqp(#[from] amqp_engine::Error),
    /// The broker refused part of a topology, most often because it exists with other arguments.
    #[error("cannot declare {what}: {cause}")]
    Declare {
        /// The exchange, queue or binding.
        what: String,
        /// The broker's answer, which names the argument.
        cause: amqp_engine::Error,
    },
    /// The credentials provider failed.
    #[error("cannot get credentials: {0}")]
    Credentials(Arc<dyn std::error::Error + Send + Sync>),
    /// A database that an outbox, an inbox or deduplication needs could not be reached, or refused.
    #[error("cannot use {what}: {cause}")]
    Store {
        /// The server or the table.
        what: String,
        /// The error of `sqlx` or `redis`.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// Signals cannot be listened for.
    #[error("cannot listen for signals: {0}")]
    Signal(Arc<std::io::Error>),
    /// A thread cannot be started.
    #[error("cannot start a thread: {0}")]
    Thread(Arc<std::io::Error>),
    /// The broker handle is shutting down, or has.
    #[error("the broker handle is shut down")]
    ShutDown,
}

impl Error {
    pub(crate) fn setting(setting: &'static str, problem: impl Into<String>) -> Self {
        Self::Setting { setting, problem: problem.into() }
    }

    /// Whether trying again is pointless until a person changes something. At start this fails
    /// at once; later, recovery keeps trying all the same.
    pub(crate) fn is_permanent(&self) -> bool {
        use amqp_engine::Error as Amqp;
        let cause = match self {
            Self::Amqp(cause) | Self::Declare { cause, .. } => cause,
            Self::Credentials(_) | Self::Store { .. } => return false,
            Self::Setting { .. } | Self::Signal(_) | Self::Thread(_) | Self::ShutDown => {
                return true;
            }
        };
        match cause {
            Amqp::ChannelClosed(reason) | Amqp::ConnectionClosed(reason) => match reason.code {
                ReplyCode::CONNECTION_FORCED | ReplyCode::NOT_ALLOWED => false,
                // The same codes answer a queue whose node is down or electing a leader.
                ReplyCode::NOT_FOUND => reason.text.starts_with("NOT_FOUND - no "),
                ReplyCode::INTERNAL_ERROR => reason.text.contains("deprecated"),
                _ => true,
            },
            Amqp::InvalidOptions(_)
            | Amqp::Certificate(_)
            | Amqp::Tls(_)
            | Amqp::NotAmqp(_)
            | Amqp::LoginRefused(_)
            | Amqp::VirtualHostRefused { .. }
            | Amqp::ChannelLimit(_)
            | Amqp::Encode(_)
            | Amqp::Misuse(_) => true,
            _ => false,
        }
    }
}

/// The name in the broker's `inequivalent arg 'NAME' for ...`, which refuses a differing declaration.
#[cfg(any(feature = "admin", feature = "definitions"))]
pub(crate) fn inequivalent_argument(refusal: &str) -> Option<&str> {
    Some(refusal.split_once("inequivalent arg '")?.1.split_once('\'')?.0)
}

/// Refuses a count or a duration of zero.
pub(crate) fn require_positive<T: Default + PartialEq>(
    setting: &'static str,
    value: T,
) -> Result<(), Error> {
    match value == T::default() {
        true => Err(Error::setting(setting, "must be more than zero")),
        false => Ok(()),
    }
}
