//! Telemetry, large bodies and configuration.
