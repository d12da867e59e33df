//! A server that says and expects exactly what a test tells it to, for what a real broker cannot
//! be made to do. A test plays the [`Peer`] beside the client, and reads like a transcript:
//!
//! ```
//! use amqp_codec::method::BasicAck;
//! use amqp_engine::Publish;
//! use broker_kit_tests::scripted;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let (connection, mut peer) = scripted::connect(&scripted::options()).await;
//! let (channel, ()) = tokio::join!(connection.open_channel(), peer.accept_channel(1));
//!
//! let confirm = channel.unwrap().publish(&Publish::new("", "jobs", "hello")).await.unwrap();
//! assert_eq!(peer.expect_publish(1).await.body, "hello");
//! peer.send(1, BasicAck { delivery_tag: 1, multiple: false }).await;
//! confirm.await.unwrap();
//! # }
//! ```
//!
//! [`connect`] and [`pair`] work in memory, and so on tokio's paused clock. A [`Listener`] takes
//! any number of loopback connections, in real time. Whatever departs from the script panics.

mod handshake;
mod peer;
mod replies;

use std::net::{Ipv4Addr, SocketAddr};

use amqp_engine::{ConnectOptions, Connection};
use tokio::io::DuplexStream;
use tokio::net::TcpListener;

pub use handshake::{Greeting, Login};
pub use peer::{Peer, RawFrame, Sent};

use crate::{PATIENCE, RabbitMq};

/// How many bytes each direction of a [`pair`] holds before its writer has to wait.
pub const PIPE_CAPACITY: usize = 64 << 10;

/// The default settings, for a connection that is made in memory.
pub fn options() -> ConnectOptions {
    ConnectOptions::new("scripted.invalid", 5672)
}

/// The client's end of an in-memory connection, and the server's.
pub fn pair() -> (DuplexStream, Peer) {
    let (client, server) = tokio::io::duplex(PIPE_CAPACITY);
    (client, Peer::new(server))
}

/// An in-memory connection, after the usual handshake.
pub async fn connect(options: &ConnectOptions) -> (Connection, Peer) {
    let (connection, peer, _) = connect_with(options, &Greeting::default()).await;
    (connection, peer)
}

/// An in-memory connection to a server that greets as told, and what the client answered.
pub async fn connect_with(
    options: &ConnectOptions,
    greeting: &Greeting,
) -> (Connection, Peer, Login) {
    let (stream, mut peer) = pair();
    let (connection, login) =
        tokio::join!(Connection::connect_over(stream, options), peer.handshake(greeting));
    (connection.expect("the client accepts the handshake"), peer, login)
}

/// A scripted server on a free loopback port.
#[derive(Debug)]
pub struct Listener(TcpListener);

impl Listener {
    /// Starts to listen.
    pub async fn bind() -> Self {
        Self(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free loopback port"))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("the listener is bound")
    }

    /// The URL that leads here.
    pub fn url(&self) -> String {
        RabbitMq::url_at(self.address())
    }

    /// The next connection, before any byte is exchanged.
    pub async fn accept_raw(&self) -> Peer {
        let accepted = tokio::time::timeout(PATIENCE, self.0.accept()).await;
        let (stream, _) = accepted.expect("a client connects").expect("the socket is accepted");
        stream.set_nodelay(true).expect("the socket is open");
        Peer::new(stream)
    }

    /// The next connection, after the handshake.
    pub async fn accept(&self, greeting: &Greeting) -> (Peer, Login) {
        let mut peer = self.accept_raw().await;
        let login = peer.handshake(greeting).await;
        (peer, login)
    }
}
