//! The engine's steady state allocates nothing for each small message.
//!
//! Each test runs the engine's driver and its caller on one thread, and counts that thread's
//! allocations. The server has other threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::VecDeque;
use std::hint::black_box;

use amqp_engine::ConsumeOptions;
use broker_kit_benches::message::{self, Id};

use crate::{connect, whole};

const WINDOW: usize = 1000;
/// Long enough for buffers and rings to reach their size, for one round and for the measured one.
const MESSAGES: u64 = 50_000;
/// A pool may still grow when the timing brings a larger batch than any before. This is fewer than
/// one allocation for each read or write, of which there are hundreds.
const LATE_GROWTH: u64 = 20;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes unchanged to the system's allocator, and counting does not allocate.
// The provided `realloc` and `alloc_zeroed` go through `alloc`, so they are counted too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The allocations of a round of `step`, after a round to warm up.
async fn steady_allocations(mut step: impl AsyncFnMut(u64)) -> u64 {
    for index in 0..MESSAGES {
        step(index).await;
    }
    let before = ALLOCATIONS.get();
    for index in MESSAGES..2 * MESSAGES {
        step(index).await;
    }
    let count = ALLOCATIONS.get() - before;
    println!("{count} allocations for {MESSAGES} messages");
    count
}

#[tokio::test]
async fn the_allocator_counts() {
    let count = steady_allocations(async |index| drop(black_box(Box::new(index)))).await;
    assert_eq!(count, MESSAGES);
}

#[tokio::test]
async fn publishing_allocates_nothing_for_each_message() {
    let (server, connection, channel) = connect(0).await;
    let mut confirms = VecDeque::with_capacity(WINDOW);
    let count = steady_allocations(async |index| {
        confirms.push_back(channel.publish(&whole(&Id::new(index))).await.unwrap());
        if confirms.len() == WINDOW {
            confirms.pop_front().unwrap().await.unwrap();
        }
    })
    .await;
    connection.close().await.unwrap();

    assert_eq!(server.finish().unwrap().published, 2 * MESSAGES);
    assert!(count <= LATE_GROWTH, "{count} allocations");
}

#[tokio::test]
async fn consuming_allocates_nothing_for_each_message() {
    let (server, connection, channel) = connect(2 * MESSAGES).await;
    let mut consumer =
        channel.consume("queue", &ConsumeOptions::new().prefetch(200)).await.unwrap();
    let count = steady_allocations(async |_| {
        let delivery = consumer.recv().await.unwrap().unwrap();
        message::check_body(delivery.body(), 256).unwrap();
        assert!(delivery.properties().message_id.is_some());
        delivery.ack().unwrap();
    })
    .await;
    connection.close().await.unwrap();

    assert_eq!(server.finish().unwrap().acked, 2 * MESSAGES);
    assert!(count <= LATE_GROWTH, "{count} allocations");
}
