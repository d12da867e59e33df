//! Spans, trace context, metrics and the probe endpoint. `docs/telemetry.md` is their manual.
//!
//! A message pays for none of it unless it is [watched](watch): because a subscriber wants its
//! span, or because it was picked to be timed. All other figures are counts that publishers and
//! workers keep anyway.

#[cfg(feature = "http")]
mod http;
#[cfg_attr(not(feature = "metrics"), path = "metrics/off.rs")]
mod metrics;
mod spans;
#[cfg(feature = "opentelemetry")]
mod trace_context;
mod watch;

#[cfg(feature = "http")]
pub use self::http::{ProbeServer, Probes};
pub(crate) use self::metrics::{BrokerMetrics, Meter};
pub(crate) use self::watch::{PublishWatch, RunWatch, TracedReceipt};
