//! The clients under test. Each is a thin adapter to the shared [workloads](crate::workload).

mod amqprs;
mod blocking;
mod engine;
mod engine_rpc;
mod kit;
pub(crate) mod lapin;
#[cfg(feature = "parts")]
mod parts;
pub mod raw;

use ::lapin::uri::AMQPUri;
use anyhow::{Result, anyhow};

use crate::scenario::Client;
use crate::workload::meter::Sample;
use crate::workload::{self, Job};

/// Does the job in this process.
pub fn run(job: Job) -> Result<Sample> {
    let job = workload::forever(job);
    match job.client {
        Client::Raw => raw::run(job),
        Client::Engine => workload::run::<engine::Engine>(job),
        Client::Kit => workload::run::<kit::Kit>(job),
        Client::Blocking => blocking::run(job),
        Client::Lapin => workload::run::<lapin::Lapin>(job),
        Client::Amqprs => workload::run::<amqprs::Amqprs>(job),
        #[cfg(feature = "parts")]
        Client::Outbox => parts::outbox::run(job),
        #[cfg(feature = "parts")]
        _ => workload::run::<parts::WithPart>(job),
        #[cfg(not(feature = "parts"))]
        _ => Err(anyhow!("this client needs `scripts/bench --parts`")),
    }
}

/// The parser's own message is left out, since it can quote the password.
pub(crate) fn parse_url(url: &str) -> Result<AMQPUri> {
    url.parse().map_err(|_| anyhow!("the broker's URL is not a valid AMQP URI"))
}
