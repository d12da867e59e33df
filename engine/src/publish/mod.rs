//! Publishing: the log that holds a message from the call until its confirm.
//!
//! ```text
//!  append ──▶ queued ──commit──▶ in flight ──ack / nack──▶ settled ──▶ freed
//!               │  ▲                 │
//!               │  └─────────────────┤ the channel died, and the log outlives it
//!               └──▶ not sent        └──▶ unknown            (deadline, or the log closed)
//! ```
//!
//! [`PublishLog`] is the callers' side, `ring` the state under its lock, `outflow` the side that
//! a channel drives, and `store` the encoded bytes.

mod confirm;
mod log;
mod outcome;
mod outflow;
mod request;
mod returns;
mod ring;
mod store;

pub use confirm::Confirm;
pub use log::{PublishLimits, PublishLog, PublishStats};
pub use outcome::{PublishError, Refusal};
pub(crate) use outflow::{Answer, Attachment, Confirms};
pub use request::{Body, Publish};
pub(crate) use store::Framing;
