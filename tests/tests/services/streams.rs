//! Reading streams.

use std::time::SystemTime;

use broker_kit::stream::{Diverged, Position, Reader, Start};
use broker_kit::{
    Broker, Error, Exchange, Json, Outgoing, Packing, Problem, Publisher, Queue, Topology, secs,
};
use broker_kit_tests::{PATIENCE, eventually, unique};
use tokio::time::timeout;

use crate::support::*;

async fn declared(broker: &Broker) -> String {
    let stream = Queue::stream(unique("stream")).max_age(secs(3600)).max_bytes(1 << 30);
    broker.declare(Topology::new().queue(stream.clone())).await.unwrap();
    stream.name
}

async fn open(broker: &Broker, stream: &str, start: Start) -> Reader {
    broker.stream(stream).attach().prefetch(4).start(start).await.unwrap()
}

async fn next(reader: &mut Reader) -> (u32, Position) {
    let record = timeout(PATIENCE, reader.recv()).await.unwrap().unwrap().unwrap();
    (record.extract::<Json<u32>>().unwrap().0, record.position())
}

async fn packer(broker: &Broker) -> Publisher {
    let packing = Packing::ordered().max_items(20);
    broker.publisher(Exchange::default_exchange()).packing(packing).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn it_starts_where_it_is_told() {
    let (broker, publisher) = (connect().await, to_queues().await);
    let stream = declared(&broker).await;
    publish(&publisher, &stream, 0..5).await;
    // Times count in whole seconds.
    let later = SystemTime::now() + secs(1);
    eventually("a second has passed", async || SystemTime::now() > later).await;
    publish(&publisher, &stream, [5]).await;
    publish(&publisher, &stream, [6]).await;

    let starts = [
        (Start::First, 0),
        (Start::Offset(3), 3),
        (Start::After(Position { offset: 3, item: 0 }), 4),
        (Start::Time(later), 5),
        (Start::Last, 6),
        (Start::Next, 7),
        (Start::Offset(8), 8),
    ];
    let mut readers = Vec::new();
    for (start, _) in starts {
        readers.push(open(&broker, &stream, start).await);
    }
    publish(&publisher, &stream, 7..9).await;
    for (mut reader, (start, first)) in readers.into_iter().zip(starts) {
        let expected = (first, Position { offset: first.into(), item: 0 });
        assert_eq!(next(&mut reader).await, expected, "{start:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn reconnects_leave_no_gap_and_no_repeat_even_inside_packs() {
    let (direct, (broker, proxy)) = (connect().await, connect_by_proxy().await);
    let stream = declared(&direct).await;
    publish(&packer(&direct).await, &stream, 0..1000).await;

    let mut reader = open(&broker, &stream, Start::First).await;
    let (mut cuts_inside_packs, mut previous) = (0, None);
    for expected in 0..1000 {
        let (number, position) = next(&mut reader).await;
        assert_eq!(number, expected);
        assert!(previous.replace(position) < Some(position));
        if expected % 157 == 7 {
            proxy.cut_all();
            cuts_inside_packs += u32::from(position.item > 0);
        }
    }
    assert!(cuts_inside_packs > 0 && proxy.counts().connections > 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_reader_goes_on_in_the_middle_of_a_pack() {
    let broker = connect().await;
    let stream = declared(&broker).await;
    publish(&packer(&broker).await, &stream, 0..300).await;
    let mut first = open(&broker, &stream, Start::First).await;
    let (last_read, position) = loop {
        match next(&mut first).await {
            (number, position) if position.item == 3 => break (number, position),
            _ => {}
        }
    };
    let mut second = open(&broker, &stream, Start::After(position)).await;
    for expected in last_read + 1..300 {
        assert_eq!(next(&mut second).await.0, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_shows_in_health_and_loses_nothing_before_the_first_record() {
    let (broker, proxy) = connect_by_proxy().await;
    let stream = declared(&connect().await).await;
    let mut reader = open(&broker, &stream, Start::Next).await;
    assert!(broker.health().is_ready());

    proxy.refuse();
    proxy.cut_all();
    let missing = Problem::ConsumerMissing(stream.clone());
    eventually("it is missed", async || broker.health().problems().contains(&missing)).await;
    publish(&to_queues().await, &stream, 0..20).await;
    proxy.accept();
    eventually("it is back, though nobody reads", async || broker.health().is_ready()).await;
    assert_eq!(next(&mut reader).await.0, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_ends_it() {
    let (broker, exchange) = (connect().await, Exchange::topic(unique("events")));
    let reader = broker.stream(unique("stream")).bind(exchange.clone(), "#");
    let mut reader = reader.start(Start::First).await.unwrap();
    publish(&broker.publisher(exchange).await.unwrap(), "key", 0..10).await;
    assert_eq!(next(&mut reader).await.0, 0);

    assert!(broker.shutdown().await.is_clean());
    assert!(timeout(PATIENCE, reader.recv()).await.unwrap().is_none());
    let late = broker.stream("late").start(Start::First).await;
    assert!(matches!(late, Err(Error::ShutDown)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_pack_is_an_error_of_its_own() {
    let (broker, publisher) = (connect().await, to_queues().await);
    let stream = declared(&broker).await;
    let malformed = Outgoing::new("not a pack").header("springBatchFormat", "lengthHeader4");
    publisher.publish(&stream, malformed).await.unwrap();
    publish(&publisher, &stream, [1]).await;

    let mut reader = open(&connect_restricted("^$", &stream).await, &stream, Start::First).await;
    let unreadable = reader.recv().await.unwrap().unwrap_err();
    assert!(unreadable.to_string().starts_with("at offset 0: malformed pack"));
    assert_eq!(unreadable.record.body(), "not a pack");
    assert_eq!(next(&mut reader).await.0, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_kind_of_queue_is_refused_and_keeps_its_messages() {
    let (broker, queue) = (connect().await, Queue::classic(unique("classic")));
    broker.declare(Topology::new().queue(queue.clone())).await.unwrap();
    publish(&to_queues().await, &queue.name, 0..3).await;

    assert!(broker.stream(queue.clone()).start(Start::First).await.is_err());
    assert!(broker.stream(&queue.name).start(Start::First).await.is_err());
    let attached = broker.stream(&queue.name).attach().start(Start::First).await;
    assert!(attached.unwrap_err().to_string().contains("x-stream-offset"));
    holds(&queue.name, 3).await;
}

/// Checks that the next item says that the stream has changed since the offset 2.
async fn diverges(reader: &mut Reader) {
    let error = timeout(PATIENCE, reader.recv()).await.unwrap().unwrap().unwrap_err();
    assert_eq!(error.cause.downcast_ref::<Diverged>().unwrap().reached, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_was_replaced_is_an_error_once() {
    // The new stream is shorter than the old one, or longer.
    for written_meanwhile in [0, 4] {
        let (direct, (broker, proxy)) = (connect().await, connect_by_proxy().await);
        let (stream, publisher) = (declared(&direct).await, to_queues().await);
        publish(&publisher, &stream, 0..3).await;
        let mut reader = open(&broker, &stream, Start::First).await;
        for expected in 0..3 {
            assert_eq!(next(&mut reader).await.0, expected);
        }

        proxy.refuse();
        proxy.cut_all();
        let missing = Problem::ConsumerMissing(stream.clone());
        eventually("it is missed", async || broker.health().problems().contains(&missing)).await;
        rabbitmq().delete_queue(&stream);
        direct.declare(Topology::new().queue(Queue::stream(&stream))).await.unwrap();
        publish(&publisher, &stream, 100..100 + written_meanwhile).await;
        proxy.accept();
        eventually("it is back", async || broker.health().is_ready()).await;
        publish(&publisher, &stream, [100 + written_meanwhile]).await;

        diverges(&mut reader).await;
        publish(&publisher, &stream, 101 + written_meanwhile..105).await;
        assert_eq!(next(&mut reader).await.0, 103);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saved_position_beyond_the_end_is_an_error() {
    let broker = connect().await;
    let stream = declared(&broker).await;
    let mut reader = open(&broker, &stream, Start::After(Position { offset: 2, item: 0 })).await;
    publish(&to_queues().await, &stream, [0]).await;
    diverges(&mut reader).await;
}
