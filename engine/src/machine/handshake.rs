//! From the protocol header to `connection.open-ok`.

use std::time::Duration;

use amqp_codec::method::{
    ConnectionOpen, ConnectionStart, ConnectionStartOk, ConnectionTune, ConnectionTuneOk,
};
use amqp_codec::{FrameMax, Method, ReplyCode, Secret, Table};
use bytes::BytesMut;

use crate::{CloseReason, ConnectOptions, Credentials, Error, Heartbeat};

/// RabbitMQ 4.1 and later refuse a smaller `frame_max`.
const FRAME_MAX_FLOOR: u32 = 8192;

/// What both sides agreed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The highest channel number.
    pub channel_max: u16,
    /// The largest frame that we send.
    pub frame_max: FrameMax,
    /// The heartbeat interval, unless heartbeats are off.
    pub heartbeat: Option<Duration>,
}

impl Tuning {
    /// Before `tune`, nothing can be opened.
    pub(super) const NONE: Self =
        Self { channel_max: 0, frame_max: FrameMax::MIN, heartbeat: None };
}

#[derive(Debug)]
pub(super) struct Handshake {
    options: ConnectOptions,
    awaiting: Step,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    Start,
    Tune,
    OpenOk,
}

/// What one step brought.
pub(super) enum Progress {
    Greeted(Table),
    Tuned(Tuning),
    Opened,
}

impl Handshake {
    pub(super) fn new(options: ConnectOptions) -> Self {
        Self { options, awaiting: Step::Start }
    }

    /// Takes the broker's next method, and appends our answer to `out`.
    pub(super) fn handle(
        &mut self,
        method: Method<'_>,
        out: &mut BytesMut,
    ) -> Result<Progress, Error> {
        match (self.awaiting, method) {
            (Step::Start, Method::ConnectionStart(start)) => {
                self.log_in(&start, out)?;
                self.awaiting = Step::Tune;
                Ok(Progress::Greeted(start.server_properties.into()))
            }
            (Step::Tune, Method::ConnectionTune(offer)) => {
                let tuning = self.tune(offer, out)?;
                self.awaiting = Step::OpenOk;
                Ok(Progress::Tuned(tuning))
            }
            (Step::OpenOk, Method::ConnectionOpenOk(_)) => Ok(Progress::Opened),
            (_, method) => {
                Err(Error::protocol(format_args!("{} during the handshake", method.id())))
            }
        }
    }

    /// What it means that the broker closed the connection at this step.
    pub(super) fn refusal(&self, reason: std::sync::Arc<CloseReason>) -> Error {
        match (self.awaiting, reason.code) {
            (Step::Tune, ReplyCode::ACCESS_REFUSED) => {
                Error::LoginRefused(reason.text.as_str().into())
            }
            // The same code answers a connection limit, which passes.
            (Step::OpenOk, ReplyCode::NOT_ALLOWED) if !reason.text.contains("connection limit") => {
                Error::VirtualHostRefused {
                    name: self.options.virtual_host.as_str().into(),
                    reason,
                }
            }
            _ => Error::ConnectionClosed(reason),
        }
    }

    fn log_in(&self, start: &ConnectionStart<'_>, out: &mut BytesMut) -> Result<(), Error> {
        if (start.version_major, start.version_minor) != (0, 9) {
            let version =
                format!("it speaks version {}-{}", start.version_major, start.version_minor);
            return Err(Error::NotAmqp(version.into()));
        }
        let (mechanism, response) = match &self.options.credentials {
            Credentials::Plain { user, password }
                if user.contains('\0') || password.contains('\0') =>
            {
                return Err(Error::invalid_options(
                    "the user or the password holds a NUL character",
                ));
            }
            Credentials::Plain { user, password } => ("PLAIN", format!("\0{user}\0{password}")),
            Credentials::External => ("EXTERNAL", String::new()),
        };
        let mut offered = start.mechanisms.as_bytes().split(|&byte| byte == b' ');
        if !offered.any(|offer| offer == mechanism.as_bytes()) {
            let problem =
                format!("the broker does not offer {mechanism}, only {:?}", start.mechanisms);
            return Err(Error::LoginRefused(problem.into()));
        }

        let capabilities = Table::from_iter(CAPABILITIES.map(|name| (name, true)));
        let mut properties = Table::new()
            .with("product", "broker-kit")
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("platform", "Rust")
            .with("capabilities", &capabilities);
        if let Some(name) = &self.options.name {
            properties.insert("connection_name", name);
        }
        let answer = ConnectionStartOk {
            client_properties: properties.view(),
            mechanism: mechanism.into(),
            response: Secret::new(response.as_bytes()),
            locale: "en_US".into(),
        };
        // The limit before tuning is the broker's own, which operators raise for long tokens.
        Ok(answer.encode(0, FrameMax::DEFAULT, out)?)
    }

    fn tune(&self, offer: ConnectionTune, out: &mut BytesMut) -> Result<Tuning, Error> {
        let wanted_frame_max = match self.options.frame_max {
            0 => 0,
            size => size.max(FRAME_MAX_FLOOR),
        };
        let frame_max =
            lower_limit(wanted_frame_max, offer.frame_max).unwrap_or(FrameMax::DEFAULT.get());
        let frame_max = FrameMax::new(frame_max.min(super::MAX_FRAME_SIZE)).ok_or_else(|| {
            Error::protocol(format_args!("a frame_max of {frame_max}, under 4096"))
        })?;
        let channel_max =
            lower_limit(self.options.channel_max, offer.channel_max).unwrap_or(u16::MAX);
        let heartbeat = match self.options.heartbeat {
            Heartbeat::Off => 0,
            Heartbeat::BrokerDefault => offer.heartbeat,
            Heartbeat::Every(interval) => {
                let seconds =
                    u16::try_from(interval.as_millis().div_ceil(1000)).unwrap_or(u16::MAX);
                lower_limit(seconds.max(1), offer.heartbeat).unwrap_or(seconds)
            }
        };

        ConnectionTuneOk { channel_max, frame_max: frame_max.get(), heartbeat }
            .encode(0, frame_max, out)?;
        ConnectionOpen { virtual_host: (&self.options.virtual_host).into() }
            .encode(0, frame_max, out)?;
        let heartbeat = (heartbeat > 0).then(|| Duration::from_secs(heartbeat.into()));
        Ok(Tuning { channel_max, frame_max, heartbeat })
    }
}

/// The lower of two limits, where zero means none.
fn lower_limit<T: Ord + Default>(ours: T, theirs: T) -> Option<T> {
    [ours, theirs].into_iter().filter(|limit| *limit != T::default()).min()
}

/// Without the first three, the broker keeps those events to itself.
const CAPABILITIES: [&str; 6] = [
    "authentication_failure_close",
    "connection.blocked",
    "consumer_cancel_notify",
    "basic.nack",
    "exchange_exchange_bindings",
    "publisher_confirms",
];
