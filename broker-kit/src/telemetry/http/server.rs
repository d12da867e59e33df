//! The probes on a thread and a runtime of their own, so that they can tell of a stuck one.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ALLOW, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::{Probes, plain};
use crate::{Error, millis, secs};

/// One more ends the oldest, so that idle clients cannot keep a probe out.
const MAX_CONNECTIONS: usize = 64;

/// A connection carries one request, and has this long for it.
const CONNECTION_LIFE: Duration = secs(10);

const MAX_REQUEST_BYTES: usize = 16 << 10;

/// An accept fails at once for as long as the process is out of file descriptors.
const ACCEPT_PAUSE: Duration = millis(50);

/// A running endpoint. It goes on until it is [stopped](Self::stop) or the process ends, whether
/// or not this handle is kept, and so also answers while the broker shuts down.
#[derive(Debug)]
pub struct ProbeServer {
    address: SocketAddr,
    stop: Arc<Notify>,
}

impl ProbeServer {
    /// Where it listens, with the port that the system chose in place of 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Has it close its port and end its thread.
    pub fn stop(self) {
        self.stop.notify_one();
    }
}

impl Probes {
    /// Listens on `address`, on a thread of its own. It still answers when handlers block every
    /// thread of the service's runtime.
    pub fn serve(&self, address: impl ToSocketAddrs) -> Result<ProbeServer, Error> {
        self.start(address)
            .map_err(|cause| Error::setting("probe address", format!("cannot listen: {cause}")))
    }

    fn start(&self, address: impl ToSocketAddrs) -> io::Result<ProbeServer> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let server = ProbeServer { address: listener.local_addr()?, stop: Arc::default() };
        let (probes, stop) = (self.clone(), server.stop.clone());
        // The runtime is built on its thread, since dropping one inside another panics.
        let (started, outcome) = std::sync::mpsc::channel();
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let ready = runtime.and_then(|runtime| {
                Ok((runtime.block_on(async { TcpListener::from_std(listener) })?, runtime))
            });
            match ready {
                Ok((listener, runtime)) => {
                    drop(started);
                    runtime.block_on(probes.accept(listener, &stop));
                }
                Err(cause) => drop(started.send(cause)),
            }
        };
        std::thread::Builder::new().name("broker-kit-probes".into()).spawn(run)?;
        outcome.recv().map_or(Ok(server), Err)
    }

    async fn accept(self, listener: TcpListener, stop: &Notify) {
        let mut open = VecDeque::<JoinHandle<()>>::new();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = stop.notified() => return,
            };
            let Ok((socket, _)) = accepted else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            open.retain(|connection| !connection.is_finished());
            if open.len() == MAX_CONNECTIONS {
                open.pop_front().iter().for_each(JoinHandle::abort);
            }
            open.push_back(tokio::spawn(self.clone().converse(socket)));
            // Lets it be served, and the oldest be closed, before the next is taken.
            tokio::task::yield_now().await;
        }
    }

    async fn converse(self, socket: TcpStream) {
        let service =
            service_fn(|request| std::future::ready(Ok::<_, Infallible>(self.route(&request))));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        let _the_clients_concern = timeout(CONNECTION_LIFE, connection).await;
    }

    fn route<B>(&self, request: &Request<B>) -> Response<String> {
        match self.pages().find(|(path, _)| *path == request.uri().path()) {
            None => plain(StatusCode::NOT_FOUND, "not found\n"),
            Some((_, page)) if [Method::GET, Method::HEAD].contains(request.method()) => {
                self.answer(page)
            }
            Some(_) => {
                let mut refusal = plain(StatusCode::METHOD_NOT_ALLOWED, "");
                refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET,HEAD"));
                refusal
            }
        }
    }
}
