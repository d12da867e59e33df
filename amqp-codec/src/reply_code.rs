//! The codes in a close or a return.

use std::fmt;

/// Why the broker closed something or returned a message. Unknown codes survive.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ReplyCode(pub u16);

macro_rules! reply_codes {
    ($($(#[$doc:meta])* $name:ident = $code:literal,)*) => {
        impl ReplyCode {
            $($(#[$doc])* pub const $name: Self = Self($code);)*

            /// The code's name in the protocol, if it has one.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($code => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

reply_codes! {
    /// A normal close.
    REPLY_SUCCESS = 200,
    /// Unused by RabbitMQ, which refuses a large body with 406.
    CONTENT_TOO_LARGE = 311,
    /// A mandatory message reached no queue.
    NO_ROUTE = 312,
    /// Unused by RabbitMQ.
    NO_CONSUMERS = 313,
    /// The broker is shutting down, or an operator closed the connection.
    CONNECTION_FORCED = 320,
    /// Unused by RabbitMQ.
    INVALID_PATH = 402,
    /// A wrong login, or a missing permission.
    ACCESS_REFUSED = 403,
    /// A queue or exchange is missing, or its node is down.
    NOT_FOUND = 404,
    /// Another connection owns the exclusive queue.
    RESOURCE_LOCKED = 405,
    /// An argument is invalid, or differs from an earlier declaration.
    PRECONDITION_FAILED = 406,
    /// A malformed or oversize frame.
    FRAME_ERROR = 501,
    /// A malformed field.
    SYNTAX_ERROR = 502,
    /// A method that the broker does not take.
    COMMAND_INVALID = 503,
    /// A method on a channel that is not open.
    CHANNEL_ERROR = 504,
    /// A message's frames came out of order.
    UNEXPECTED_FRAME = 505,
    /// The broker could not hand a message to a queue.
    RESOURCE_ERROR = 506,
    /// A missing or forbidden virtual host, or a limit.
    NOT_ALLOWED = 530,
    /// An operation that this broker or queue type lacks.
    NOT_IMPLEMENTED = 540,
    /// A fault in the broker.
    INTERNAL_ERROR = 541,
}

impl fmt::Display for ReplyCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for ReplyCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0, self.name().unwrap_or("(unknown)"))
    }
}
