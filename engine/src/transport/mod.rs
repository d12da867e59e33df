//! Getting a byte stream to the broker.

pub(crate) mod tls;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::{ConnectOptions, Error};

/// How long one address has to itself before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

/// The unsent bytes that the kernel may hold. Beyond them, messages wait in their logs, where
/// channels still take turns and an expired message can still be withdrawn.
#[cfg(any(target_os = "linux", target_os = "android"))]
const UNSENT_BACKLOG: u32 = 128 << 10;

/// Resolves the host afresh, and connects to the first of its addresses that answers.
pub(crate) async fn dial(options: &ConnectOptions) -> Result<TcpStream, Error> {
    let connect = async {
        let stream = race(lookup_host((options.host.as_str(), options.port)).await?).await?;
        stream.set_nodelay(true)?;
        // Only a matter of latency, and some sandboxes refuse it.
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BACKLOG);
        Ok(stream)
    };
    connect.await.map_err(|cause| Error::Unreachable {
        address: options.address().into(),
        cause: Arc::new(cause),
    })
}

async fn race(mut addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    loop {
        if let Some(address) = addresses.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        match timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(attempt)) => match attempt? {
                Ok(stream) => return Ok(stream),
                Err(error) => last_error = error,
            },
            Ok(None) => return Err(last_error),
            Err(_still_waiting) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn every_address_is_tried() {
        // Bound and not listening, so that connecting is refused and nobody else gets the port.
        let dead = TcpSocket::new_v4().unwrap();
        dead.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let dead = dead.local_addr().unwrap();
        let live = TcpListener::bind("127.0.0.1:0").await.unwrap();

        let stream = race([dead, dead, live.local_addr().unwrap()].into_iter()).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), live.local_addr().unwrap());

        let error = race([dead, dead].into_iter()).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }
}
