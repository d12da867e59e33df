//! A program without async: threads that share a publisher, and a worker with a thread pool.

mod sandbox;

use std::sync::mpsc;
use std::thread;

use broker_kit::blocking::{Broker, Publisher};
use broker_kit::{BoxError, Exchange, Json, PublishError, millis, secs};

use crate::sandbox::Sandbox;

const THREADS: u64 = 4;
const EACH: u64 = 1000;

/// `send` does not wait for the confirm, so all of these are in flight together.
fn submit(jobs: &Publisher, queue: &str) -> Result<(), PublishError> {
    let receipts: Result<Vec<_>, _> = (0..EACH).map(|job| jobs.send(queue, Json(job))).collect();
    receipts?.into_iter().try_for_each(|receipt| receipt.wait())
}

fn main() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let broker = Broker::connect(&sandbox.url)?;
    let queue = sandbox.name("numbers.square");

    let (squares, results) = mpsc::channel();
    broker
        .worker(&queue)
        .retry([millis(100)])
        .concurrency(8)
        .start(move |Json(number): Json<u64>| Ok(squares.send(number * number)?))?;

    let jobs = broker.publisher(Exchange::default_exchange()).start()?;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(|| submit(&jobs, &queue))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })?;

    let sum: u64 =
        (0..THREADS * EACH).map(|_| results.recv_timeout(secs(30))).sum::<Result<_, _>>()?;
    println!("{}", broker.shutdown());
    broker.wait(sandbox.clean_up())?;

    assert_eq!(sum, THREADS * (0..EACH).map(|number| number * number).sum::<u64>());
    println!("{} jobs from {THREADS} threads were each done once", THREADS * EACH);
    Ok(())
}
