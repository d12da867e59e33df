//! Just enough AMQP for the `wire` server and the `raw` client.
//!
//! It shares no code with the product, so that it can check it.

pub mod content;
pub mod frame;
pub mod ledger;
pub mod socket;
