//! Telemetry, large bodies and configuration, against a real broker.
//!
//! The process has one metrics recorder and one subscriber, so each test looks only at what
//! carries its own names.

mod claim_check;
mod compression;
mod config;
mod metrics;
mod permissions;
mod probes;
mod support;
mod traces;
