//! A TCP proxy on loopback that damages the stream, on command or at seeded offsets. It never looks
//! at the bytes, so it works under TLS too. It has its own thread, and no call needs a runtime.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::launcher::Port;

/// Which half of the stream something applies to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// What the client sends.
    ToServer,
    /// What the server sends.
    ToClient,
    /// Each of the two.
    Both,
}

impl Direction {
    fn includes(self, half: Self) -> bool {
        self == half || self == Self::Both
    }
}

/// What happens to a connection at an offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Both sockets close.
    Cut,
    /// This direction passes nothing for a time.
    Stall(Duration),
    /// The next bytes pass singly, about a millisecond apart.
    Dribble {
        /// How many.
        bytes: u64,
    },
}

/// Faults at random offsets. The same seed gives the n-th connection the same faults at the same offsets.
#[derive(Debug, Clone)]
pub struct Schedule {
    /// Fixes every choice.
    pub seed: u64,
    /// Where faults strike. With [`Direction::Both`], each half draws its own.
    pub direction: Direction,
    /// How many bytes pass before the first fault, and between one and the next.
    pub gap: RangeInclusive<u64>,
    /// Each fault is one of these.
    pub faults: Vec<Fault>,
}

/// What the proxy has seen and done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    /// Connections accepted.
    pub connections: u64,
    /// Those of them that are still open.
    pub open: u64,
    /// Connections cut, by schedule or on command.
    pub cuts: u64,
    /// Stalls, by schedule or on command.
    pub stalls: u64,
    /// Dribbles.
    pub dribbles: u64,
    /// Bytes passed to the server.
    pub bytes_to_server: u64,
    /// Bytes passed to clients.
    pub bytes_to_client: u64,
}

/// The proxy. Dropping it closes its connections.
#[derive(Debug)]
pub struct Proxy {
    shared: Arc<Shared>,
    listener: Mutex<Option<JoinHandle<()>>>,
    runtime: Handle,
    _stop: oneshot::Sender<()>,
    port: Port,
}

#[derive(Debug)]
struct Shared {
    server: SocketAddr,
    rules: watch::Sender<Rules>,
    counts: Mutex<Counts>,
    connections: Mutex<JoinSet<()>>,
}

#[derive(Debug, Default)]
struct Rules {
    schedule: Option<Schedule>,
    stalled: Option<Direction>,
    /// Connections with a lower number pass nothing.
    abandoned_below: u64,
}

impl Proxy {
    /// Starts a proxy that passes everything on to `server` until told otherwise.
    pub fn start(server: SocketAddr) -> Result<Self> {
        Self::launch(server, Rules::default())
    }

    /// Starts a proxy that follows `schedule`.
    pub fn with_schedule(server: SocketAddr, schedule: Schedule) -> Result<Self> {
        anyhow::ensure!(!schedule.faults.is_empty(), "the schedule has no faults");
        anyhow::ensure!(!schedule.gap.is_empty(), "the schedule's gap is an empty range");
        Self::launch(server, Rules { schedule: Some(schedule), ..Rules::default() })
    }

    fn launch(server: SocketAddr, rules: Rules) -> Result<Self> {
        let port = Port::reserve()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (_stop, stopped) = oneshot::channel();
        let proxy = Self {
            shared: Arc::new(Shared {
                server,
                rules: watch::Sender::new(rules),
                counts: Mutex::default(),
                connections: Mutex::default(),
            }),
            listener: Mutex::default(),
            runtime: runtime.handle().clone(),
            _stop,
            port,
        };
        std::thread::spawn(move || runtime.block_on(stopped));
        proxy.accept();
        Ok(proxy)
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The counts so far.
    pub fn counts(&self) -> Counts {
        *lock(&self.shared.counts)
    }

    /// Closes every open connection before it returns.
    pub fn cut_all(&self) {
        let shared = self.shared.clone();
        self.run(async move {
            let mut connections = std::mem::take(&mut *lock(&shared.connections));
            shared.count(|counts| counts.cuts += counts.open);
            connections.shutdown().await;
        });
    }

    /// Holds back one direction or both, on open and new connections, until [`Self::resume`].
    pub fn stall(&self, direction: Direction) {
        self.shared.count(|counts| counts.stalls += 1);
        self.shared.rules.send_modify(|rules| rules.stalled = Some(direction));
    }

    /// Silences the open connections until [`Self::resume`], while new ones work: a firewall has
    /// forgotten them. Neither end learns that the other has closed.
    pub fn stall_open_connections(&self) {
        self.shared.count(|counts| counts.stalls += 1);
        let accepted = self.counts().connections;
        self.shared.rules.send_modify(|rules| rules.abandoned_below = accepted);
    }

    /// Ends the stalls that were commanded. What they held back is passed on.
    pub fn resume(&self) {
        self.shared.rules.send_modify(|rules| {
            rules.stalled = None;
            rules.abandoned_below = 0;
        });
    }

    /// Stops following the schedule, so that a drill can come to rest. A stall under way runs out.
    pub fn end_schedule(&self) {
        self.shared.rules.send_modify(|rules| rules.schedule = None);
    }

    /// Stops listening, so that new connections are refused. Open ones go on.
    pub fn refuse(&self) {
        if let Some(listener) = lock(&self.listener).take() {
            listener.abort();
            let _cancelled = self.run(listener);
        }
    }

    /// Listens again, on the same address. Returns the instant from which it does.
    pub fn accept(&self) -> Instant {
        lock(&self.listener).get_or_insert_with(|| {
            let mut bound = None;
            // A process that another thread is spawning can hold the old socket for a moment.
            crate::wait_until("the proxy's port is free", || {
                bound = self.run(TcpListener::bind(self.address())).ok();
                bound.is_some()
            });
            self.runtime.spawn(listen(bound.expect("the wait ended"), self.shared.clone()))
        });
        Instant::now()
    }

    /// Runs a future on the proxy's thread and waits for it.
    fn run<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> T {
        let (done, result) = mpsc::channel();
        self.runtime.spawn(async move { done.send(future.await) });
        result.recv().expect("the proxy's thread runs")
    }
}

impl Shared {
    fn count(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut lock(&self.counts));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn listen(listener: TcpListener, shared: Arc<Shared>) {
    loop {
        let (client, _) = listener.accept().await.expect("the proxy accepts connections");
        let connection = Connection::open(shared.clone());
        let mut connections = lock(&shared.connections);
        while connections.try_join_next().is_some() {}
        connections.spawn(async move {
            // An error on one socket closes the other, which is all that a peer would see of it.
            let _ = connection.relay(client).await;
        });
    }
}

struct Connection {
    number: u64,
    shared: Arc<Shared>,
}

impl Connection {
    fn open(shared: Arc<Shared>) -> Self {
        let mut number = 0;
        shared.count(|counts| {
            number = counts.connections;
            counts.connections += 1;
            counts.open += 1;
        });
        Self { number, shared }
    }

    async fn relay(&self, mut client: TcpStream) -> io::Result<((), ())> {
        let mut server = TcpStream::connect(self.shared.server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::try_join!(
            self.pump(Direction::ToServer, from_client, to_server),
            self.pump(Direction::ToClient, from_server, to_client),
        )
    }

    async fn pump(
        &self,
        half: Direction,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<()> {
        let mut faults = self.faults(half);
        let mut buffer = vec![0; 64 * 1024];
        let mut to_dribble = 0;
        loop {
            let (mut gap, fault) =
                faults.next().map_or((u64::MAX, None), |(gap, fault)| (gap, Some(fault)));
            // The gap begins where a dribble ends.
            while gap > 0 || to_dribble > 0 {
                let limit = if to_dribble > 0 { 1 } else { gap.min(buffer.len() as u64) as usize };
                let read = from.read(&mut buffer[..limit]).await;
                self.passage(half).await;
                let bytes = &buffer[..read?];
                if bytes.is_empty() {
                    return to.shutdown().await;
                }
                to.write_all(bytes).await?;
                let passed = bytes.len() as u64;
                self.shared.count(|counts| match half {
                    Direction::ToServer => counts.bytes_to_server += passed,
                    _ => counts.bytes_to_client += passed,
                });
                if to_dribble > 0 {
                    to_dribble -= 1;
                    tokio::time::sleep(Duration::from_micros(1)).await;
                } else {
                    gap -= passed;
                }
            }
            let scheduled = self.shared.rules.borrow().schedule.is_some();
            match fault.filter(|_| scheduled) {
                None => faults = Box::new(std::iter::empty()),
                Some(Fault::Cut) => {
                    self.shared.count(|counts| counts.cuts += 1);
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                Some(Fault::Stall(time)) => {
                    self.shared.count(|counts| counts.stalls += 1);
                    tokio::time::sleep(time).await;
                }
                Some(Fault::Dribble { bytes }) => {
                    self.shared.count(|counts| counts.dribbles += 1);
                    to_dribble = bytes;
                }
            }
        }
    }

    /// The faults of one half of this connection, each with the number of bytes before it.
    fn faults(&self, half: Direction) -> Box<dyn Iterator<Item = (u64, Fault)> + Send> {
        let schedule = self.shared.rules.borrow().schedule.clone();
        let Some(schedule) = schedule.filter(|schedule| schedule.direction.includes(half)) else {
            return Box::new(std::iter::empty());
        };
        let stream = self.number * 2 + half as u64;
        let mut random =
            fastrand::Rng::with_seed(fastrand::Rng::with_seed(schedule.seed).u64(..) ^ stream);
        Box::new(std::iter::from_fn(move || {
            Some((random.u64(schedule.gap.clone()), *random.choice(&schedule.faults)?))
        }))
    }

    /// Waits while a commanded stall holds this half.
    async fn passage(&self, half: Direction) {
        let open = |rules: &Rules| {
            self.number >= rules.abandoned_below
                && !rules.stalled.is_some_and(|stalled| stalled.includes(half))
        };
        // The sender lives as long as this connection.
        let _ = self.shared.rules.subscribe().wait_for(open).await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.count(|counts| counts.open -= 1);
    }
}
