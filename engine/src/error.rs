//! The one cause that a call, a channel or a connection ends with.

use std::sync::Arc;
use std::{fmt, io};

use amqp_codec::method::MethodId;
use amqp_codec::{DecodeError, EncodeError, ReplyCode, ShortStr};

/// Why a call failed. It never holds a password or a token.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URI or the options cannot be used.
    #[error("invalid connection settings: {0}")]
    InvalidOptions(Arc<str>),
    /// The name did not resolve, or none of its addresses accepted a connection.
    #[error("cannot reach {address}: {cause}")]
    Unreachable {
        /// The host and port.
        address: Arc<str>,
        /// The last failure.
        cause: Arc<io::Error>,
    },
    /// We refused the broker's certificate, or it refused ours.
    #[error("TLS certificate refused: {0}")]
    Certificate(Arc<rustls::Error>),
    /// TLS failed for a reason other than a certificate.
    #[error("TLS failed: {0}")]
    Tls(Arc<rustls::Error>),
    /// Something answered, but not in AMQP 0-9-1.
    #[error("the server does not speak AMQP 0-9-1: {0}")]
    NotAmqp(Arc<str>),
    /// The broker refused the user, the password or the way of logging in.
    #[error("login refused: {0}")]
    LoginRefused(Arc<str>),
    /// The virtual host is missing, or this user may not use it.
    #[error("cannot open virtual host {name:?}: {reason}")]
    VirtualHostRefused {
        /// The name that was asked for. A URI that ends in a bare `/` asks for the empty name.
        name: Arc<str>,
        /// The broker's words.
        reason: Arc<CloseReason>,
    },
    /// The socket failed, or the broker dropped it.
    #[error("connection lost: {0}")]
    Io(Arc<io::Error>),
    /// Nothing arrived for two heartbeat intervals.
    #[error("connection lost: the broker missed its heartbeats")]
    HeartbeatTimeout,
    /// The broker broke the protocol.
    #[error("protocol violation by the broker: {0}")]
    Protocol(Arc<str>),
    /// The broker closed the connection.
    #[error("the broker closed the connection: {0}")]
    ConnectionClosed(Arc<CloseReason>),
    /// The broker closed the channel.
    #[error("the broker closed the channel: {0}")]
    ChannelClosed(Arc<CloseReason>),
    /// The broker cancelled the consumer: its queue is gone or down, or it held a message too long.
    #[error("the broker cancelled the consumer")]
    ConsumerCancelled,
    /// A consumer that no prefetch holds back fell too far behind, while the connection had to
    /// keep reading for a reply or a confirm. All that it had received was handed over first.
    #[error("the consumer fell too far behind; give it a prefetch, or a connection of its own")]
    ConsumerOverrun,
    /// This side closed the channel or the connection.
    #[error("closed by the application")]
    Closed,
    /// The caller [took the publish back](crate::Confirm::withdraw).
    #[error("withdrawn by the application")]
    Withdrawn,
    /// A deadline passed; the text says of what.
    #[error("timed out {0}")]
    Timeout(&'static str),
    /// Every channel number is in use.
    #[error("all {0} channels of the connection are in use")]
    ChannelLimit(u16),
    /// The publisher is at its limits, and was asked not to wait.
    #[error("the publisher is at its limit")]
    Full,
    /// A body is over the configured limit.
    #[error("a body of {size} bytes is over the limit of {limit}")]
    BodyTooLarge {
        /// The body's size.
        size: usize,
        /// The largest size allowed.
        limit: usize,
    },
    /// An argument cannot be put on the wire. Nothing was sent, and the channel is unharmed.
    #[error(transparent)]
    Encode(#[from] EncodeError),
    /// The layer above could not build the message. Nothing was sent.
    #[error("invalid message: {0}")]
    InvalidMessage(Arc<dyn std::error::Error + Send + Sync>),
    /// The call makes no sense here. Nothing was sent.
    #[error("{0}")]
    Misuse(&'static str),
}

impl Error {
    /// The broker's own reason, if it closed the channel or the connection.
    pub fn close_reason(&self) -> Option<&CloseReason> {
        match self {
            Self::ConnectionClosed(reason)
            | Self::ChannelClosed(reason)
            | Self::VirtualHostRefused { reason, .. } => Some(reason),
            _ => None,
        }
    }

    pub(crate) fn protocol(violation: impl fmt::Display) -> Self {
        Self::Protocol(violation.to_string().into())
    }

    pub(crate) fn invalid_options(problem: impl fmt::Display) -> Self {
        Self::InvalidOptions(problem.to_string().into())
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::protocol(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(tls) if concerns_certificate(tls) => Self::Certificate(Arc::new(tls.clone())),
            Some(tls) => Self::Tls(Arc::new(tls.clone())),
            None => Self::Io(Arc::new(error)),
        }
    }
}

/// What the broker said when it closed a channel or a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseReason {
    /// The reply code.
    pub code: ReplyCode,
    /// The broker's text, with control characters escaped. It varies between versions.
    pub text: String,
    /// The method at fault, or zeros.
    pub cause: MethodId,
}

impl CloseReason {
    pub(crate) fn new(code: ReplyCode, text: ShortStr<'_>, cause: MethodId) -> Arc<Self> {
        Arc::new(Self { code, text: text.to_string(), cause })
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.code, self.text)
    }
}

fn concerns_certificate(error: &rustls::Error) -> bool {
    use rustls::AlertDescription as Alert;
    matches!(
        error,
        rustls::Error::InvalidCertificate(_)
            | rustls::Error::NoCertificatesPresented
            | rustls::Error::AlertReceived(
                Alert::BadCertificate
                    | Alert::CertificateExpired
                    | Alert::CertificateRequired
                    | Alert::CertificateRevoked
                    | Alert::CertificateUnknown
                    | Alert::UnknownCA
                    | Alert::UnsupportedCertificate
            )
    )
}
