//! The fault proxy, between two plain sockets.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use broker_kit_tests::proxy::{Direction, Fault, Schedule};
use broker_kit_tests::{PATIENCE, Proxy, wait_until};

struct Rig {
    proxy: Proxy,
    listener: TcpListener,
}

impl Rig {
    fn new(schedule: Option<Schedule>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let proxy = match schedule {
            Some(schedule) => Proxy::with_schedule(address, schedule),
            None => Proxy::start(address),
        };
        Self { proxy: proxy.unwrap(), listener }
    }

    /// The client's and the server's end of a new connection.
    fn connect(&self) -> (TcpStream, TcpStream) {
        let client = TcpStream::connect(self.proxy.address()).unwrap();
        (client, self.listener.accept().unwrap().0)
    }
}

fn read_within(limit: Duration, mut stream: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    stream.set_read_timeout(Some(limit)).unwrap();
    let mut buffer = [0; 4096];
    let length = stream.read(&mut buffer).map_err(|error| error.kind())?;
    Ok(buffer[..length].to_vec())
}

#[track_caller]
fn assert_passes(mut from: &TcpStream, to: &TcpStream) {
    from.write_all(b"x").unwrap();
    assert_eq!(read_within(PATIENCE, to).unwrap(), b"x");
}

#[track_caller]
fn assert_held(mut from: &TcpStream, to: &TcpStream) {
    from.write_all(b"h").unwrap();
    assert_eq!(read_within(Duration::from_millis(100), to), Err(ErrorKind::WouldBlock));
}

/// Sends `bytes`, closes, and returns what arrived.
fn transfer(bytes: &[u8], mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    from.write_all(bytes).unwrap();
    let _ = from.shutdown(Shutdown::Write);
    let mut arrived = Vec::new();
    to.set_read_timeout(Some(PATIENCE)).unwrap();
    to.read_to_end(&mut arrived).unwrap();
    arrived
}

#[test]
fn a_seed_fixes_the_offsets_of_cuts() {
    let offsets = |seed| {
        let rig = Rig::new(Some(Schedule {
            seed,
            direction: Direction::ToClient,
            gap: 10..=900,
            faults: vec![Fault::Cut],
        }));
        let offsets = [(); 4].map(|()| {
            let (client, server) = rig.connect();
            assert_eq!(transfer(&[1; 1000], &client, &server).len(), 1000);
            transfer(&[2; 1000], &server, &client).len()
        });
        assert_eq!((rig.proxy.counts().connections, rig.proxy.counts().cuts), (4, 4));

        let (client, server) = rig.connect();
        rig.proxy.end_schedule();
        assert_eq!(transfer(&[3; 1000], &server, &client).len(), 1000);
        offsets
    };
    let first = offsets(1);
    assert!(first.iter().all(|offset| (10..=900).contains(offset)));
    assert_ne!(first, [first[0]; 4]);
    assert_eq!(offsets(1), first);
    assert_ne!(offsets(2), first);
}

#[test]
fn stalls_and_dribbles_delay_bytes_and_lose_none() {
    let bytes: Vec<u8> = (0..=255).cycle().take(1050).collect();
    let stall = Fault::Stall(Duration::from_millis(10));
    for (fault, stalls, dribbles) in [(stall, 10, 0), (Fault::Dribble { bytes: 50 }, 0, 7)] {
        let rig = Rig::new(Some(Schedule {
            seed: 1,
            direction: Direction::Both,
            gap: 100..=100,
            faults: vec![fault],
        }));
        let (client, server) = rig.connect();
        let began = Instant::now();
        assert_eq!(transfer(&bytes, &client, &server), bytes);
        assert!(began.elapsed() >= Duration::from_millis(100));
        let counts = rig.proxy.counts();
        assert_eq!(
            (counts.stalls, counts.dribbles, counts.bytes_to_server),
            (stalls, dribbles, 1050)
        );
    }
}

#[test]
fn a_commanded_stall_holds_one_direction_until_resumed() {
    let rig = Rig::new(None);
    let (client, server) = rig.connect();
    rig.proxy.stall(Direction::ToServer);
    assert_held(&client, &server);
    assert_passes(&server, &client);
    rig.proxy.resume();
    assert_eq!(read_within(PATIENCE, &server).unwrap(), b"h");
}

#[test]
fn new_connections_work_while_old_ones_are_stalled() {
    let rig = Rig::new(None);
    let (client, server) = rig.connect();
    rig.proxy.stall_open_connections();
    assert_held(&server, &client);
    let (client, server) = rig.connect();
    assert_passes(&client, &server);
}

#[tokio::test]
async fn refuses_cuts_and_accepts_again_from_inside_a_runtime() {
    let rig = Rig::new(None);
    let (client, server) = rig.connect();
    rig.proxy.refuse();
    wait_until("connections are refused", || TcpStream::connect(rig.proxy.address()).is_err());
    assert_passes(&client, &server);

    rig.proxy.cut_all();
    assert_eq!((rig.proxy.counts().cuts, rig.proxy.counts().open), (1, 0));
    for end in [client, server] {
        assert_eq!(read_within(PATIENCE, &end), Ok(vec![]));
    }

    rig.proxy.accept();
    let (client, server) = rig.connect();
    assert_passes(&server, &client);
    drop(rig);
    assert_eq!(read_within(PATIENCE, &client), Ok(vec![]));
}
