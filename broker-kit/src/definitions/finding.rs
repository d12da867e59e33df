//! What a check reports.

use std::fmt;

use super::Subject;

/// One thing that is wrong with a file.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// Whether messages can be lost by it.
    pub severity: Severity,
    /// The rule that it breaks.
    pub rule: Rule,
    /// The entry at fault.
    pub subject: Subject,
    /// What is wrong, and the argument or policy that makes it so.
    pub problem: String,
    /// What to change.
    pub fix: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { severity, rule, subject, problem, .. } = self;
        write!(f, "{}[{}] {subject}: {problem}", severity.as_str(), rule.as_str())
    }
}

/// How much a [`Finding`] matters. Errors sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// Messages can be lost, or the check cannot tell.
    Error,
    /// Worth changing.
    Warning,
}

impl Severity {
    /// `error` or `warning`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
        }
    }
}

macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident = $name:literal,)*) => {
        /// What a [`Finding`] is about.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[$doc])* $rule,)*
        }

        impl Rule {
            /// Every rule.
            pub const ALL: &[Self] = &[$(Self::$rule),*];

            /// Its name in reports, such as `not-durable`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$rule => $name,)*
                }
            }
        }
    };
}

rules! {
    /// A queue or an exchange goes at a restart, or a queue is deleted when it is not in use.
    NotDurable = "not-durable",
    /// A work queue has no dead-letter exchange.
    NoDeadLetterRoute = "no-dead-letter-route",
    /// Dead letters reach no queue. A warning, if that depends on the message.
    DeadLetterUnrouted = "dead-letter-unrouted",
    /// The broker can lose a message on its way to the dead-letter queue.
    AtMostOnce = "at-most-once",
    /// A full queue gives up its oldest messages.
    DropHead = "drop-head",
    /// A dead-letter queue expires or drops what it holds.
    DlqLoses = "dlq-loses",
    /// Dead letters come back to a queue that they died in.
    DeadLetterCycle = "dead-letter-cycle",
    /// A value that RabbitMQ refuses, or a pattern that the check cannot evaluate.
    Invalid = "invalid",
    /// A classic queue, which lives on one node.
    Classic = "classic",
    /// A classic queue with mirrors, which RabbitMQ 4 no longer has.
    Mirrored = "mirrored",
    /// A work queue or a stream without a limit on its size.
    Unbounded = "unbounded",
    /// The user `guest`.
    Guest = "guest",
    /// A user who may configure, write and read everything.
    AllAccess = "all-access",
    /// A name that is not lower-case and dotted.
    Name = "name",
    /// Policies of equal priority match, so that RabbitMQ takes any one of them.
    PolicyTie = "policy-tie",
    /// A binding names an exchange or a queue that the file lacks.
    DanglingBinding = "dangling-binding",
}
