//! The service layer, as its users see it, against RabbitMQ. A module for each topic.

mod alarms;
mod batches;
mod connecting;
mod copies;
mod flow;
mod handlers;
mod health;
#[cfg(target_os = "linux")]
mod names;
mod ordering;
mod packing;
mod poison;
mod publishing;
mod rabbitmq_4_3;
mod recovery;
mod retry;
mod shutdown;
mod support;
mod topology;
mod unpacking;
