//! A minimal server that confirms and delivers at once, so that the client is the limit.
//!
//! It stores and routes nothing. It checks each publish and throws it away, and makes deliveries
//! up. Each connection has a blocking thread.

mod channel;
mod connection;

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};
use serde::{Deserialize, Serialize};

use crate::protocol::socket::{self, Socket};
use crate::scenario::Shape;

/// What the server expects and delivers.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub shape: Shape,
    /// The messages that each queue holds when it is first consumed.
    pub backlog: u64,
    pub identity: Option<Identity>,
}

/// The server's PEM files, for TLS.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// What the server saw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Whole messages of the scenario's size.
    pub published: u64,
    /// Whole 1 MiB messages of the mixed workload.
    pub bulk: u64,
    /// Whole copies of failed messages.
    pub retried: u64,
    pub acked: u64,
    /// Deliveries that were nacked or rejected, or were unsettled when their channel closed.
    pub refused: u64,
}

pub struct Wire {
    port: u16,
    shared: Arc<Shared>,
}

impl Wire {
    /// Listens on a free loopback port for as long as the process lives.
    pub fn start(plan: Plan) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let shared = Arc::new(Shared {
            tls: plan.identity.as_ref().map(tls_config).transpose()?,
            plan,
            queues: Mutex::default(),
            books: Mutex::default(),
            connection_ended: Condvar::new(),
        });
        let server = Self { port, shared: shared.clone() };
        thread::spawn(move || {
            for tcp in listener.incoming().map_while(Result::ok) {
                shared.books.lock().unwrap().open_connections += 1;
                let shared = shared.clone();
                thread::spawn(move || shared.serve(tcp));
            }
        });
        Ok(server)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Waits for the connections to end, and returns their sum or the first breach of the rules.
    pub fn finish(self) -> Result<Tally> {
        let books = self.shared.books.lock().unwrap();
        let (mut books, wait) = (self.shared.connection_ended)
            .wait_timeout_while(books, Duration::from_secs(5), |books| books.open_connections > 0)
            .unwrap();
        if let Some(fault) = books.fault.take() {
            return Err(anyhow!("the wire server saw a fault: {fault:#}"));
        }
        ensure!(!wait.timed_out(), "a connection to the wire server is still open");
        Ok(books.tally)
    }
}

struct Shared {
    plan: Plan,
    tls: Option<Arc<ServerConfig>>,
    queues: Mutex<HashMap<Vec<u8>, Backlog>>,
    books: Mutex<Books>,
    connection_ended: Condvar,
}

/// The number of messages that wait in a queue.
type Backlog = Arc<AtomicU64>;

#[derive(Default)]
struct Books {
    open_connections: usize,
    tally: Tally,
    fault: Option<anyhow::Error>,
}

impl Shared {
    fn backlog(&self, queue: &[u8]) -> Backlog {
        let mut queues = self.queues.lock().unwrap();
        queues.entry(queue.to_vec()).or_insert_with(|| Arc::new(self.plan.backlog.into())).clone()
    }

    /// Deliveries wait for this, so that subscribing to many queues is not part of the measure.
    fn all_queues_are_consumed(&self) -> bool {
        self.queues.lock().unwrap().len() >= self.plan.shape.queues
    }

    fn serve(&self, tcp: TcpStream) {
        let outcome = self.secure(tcp).and_then(|socket| connection::serve(socket, self));
        let mut books = self.books.lock().unwrap();
        match outcome {
            Ok(tally) => {
                books.tally.published += tally.published;
                books.tally.bulk += tally.bulk;
                books.tally.retried += tally.retried;
                books.tally.acked += tally.acked;
                books.tally.refused += tally.refused;
            }
            Err(fault) => drop(books.fault.get_or_insert(fault)),
        }
        books.open_connections -= 1;
        self.connection_ended.notify_all();
    }

    fn secure(&self, tcp: TcpStream) -> Result<Socket> {
        let tls = self.tls.clone().map(ServerConnection::new).transpose()?;
        Ok(Socket::new(tcp, tls.map(Into::into))?)
    }
}

fn tls_config(identity: &Identity) -> Result<Arc<ServerConfig>> {
    let chain = CertificateDer::pem_file_iter(&identity.certificate)?.collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_file(&identity.key)?;
    Ok(Arc::new(
        ServerConfig::builder_with_provider(socket::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?,
    ))
}
