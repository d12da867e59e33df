//! RabbitMQ for Rust services: confirmed publishing, workers, retry, DLQ and recovery.
