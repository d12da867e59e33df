//! The async handles over the machine. Each keeps the one above it alive.

mod channel;
mod connection;
mod consumer;
mod delivery;

pub use channel::Channel;
pub use connection::Connection;
pub use consumer::Consumer;
pub use delivery::{Acker, Delivery};
