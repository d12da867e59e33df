//! Middleware, deduplication and the outbox, against RabbitMQ, Redis and PostgreSQL.

mod breaker;
mod dedup;
mod inbox;
mod middleware;
mod outbox;
mod outbox_drill;
mod redis;
mod support;
