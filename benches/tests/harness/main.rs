//! The harness's own checks, and what the wire server shows about the engine.

mod allocations;
mod command_line;
mod wire;

use amqp_engine::{Channel, Connection, Properties, Publish};
use broker_kit_benches::message::{self, CONTENT_TYPE, Id};
use broker_kit_benches::scenario::catalog::PUBLISH;
use broker_kit_benches::wire::{Plan, Wire};

/// A wire server for 256-byte messages, and the engine connected to it.
async fn connect(backlog: u64) -> (Wire, Connection, Channel) {
    let server = Wire::start(Plan { shape: PUBLISH, backlog, identity: None }).unwrap();
    let options = format!("amqp://127.0.0.1:{}", server.port()).parse().unwrap();
    let connection = Connection::connect(&options).await.unwrap();
    let channel = connection.open_channel().await.unwrap();
    (server, connection, channel)
}

/// A message as the wire server expects it.
fn whole(id: &Id) -> Publish<'_> {
    Publish::new("bench", "key", message::body(256)).properties(Properties {
        content_type: Some(CONTENT_TYPE.into()),
        message_id: Some(id.as_bytes().into()),
        timestamp: Some(message::timestamp()),
        ..Properties::default()
    })
}
