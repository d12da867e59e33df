//! The real binary against a real broker.
#![cfg(unix)]

mod dlq_files;
mod dlq_peek;
mod dlq_replay;
mod java;
mod load;
mod pika;
mod publish;
mod rabbitkit;
mod support;
mod topology;
mod usage;
mod work;
