//! The engine, against RabbitMQ wherever that can produce the case, and otherwise against the
//! scripted server on a paused clock.

mod acks;
mod blocking;
mod cancellation;
mod channels;
mod clean_close;
mod confirms;
mod connect;
mod consumers;
mod flow;
mod frames;
mod heartbeats;
mod publish_log;
mod support;
mod tables;
mod tls;
mod topology;
mod transactions;
mod uri;
