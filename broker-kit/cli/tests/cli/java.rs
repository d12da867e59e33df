//! Messages to and from RabbitMQ's Java client, with every header type that it has.

use broker_kit::{Broker, Exchange, Failure, Message, Outgoing, Properties, Table, millis};
use broker_kit_tests::{soon, unique};

use crate::pika::{all_headers, properties};
use crate::support::*;

/// Version 5.0 of the client neither writes nor reads unsigned integers.
fn javas_headers() -> Table {
    let mut headers = all_headers();
    headers.retain(|name| !name.as_bytes().starts_with(b"u"));
    headers
}

fn java(action: &str, queue: &str) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/JavaPeer.java");
    let mut java = broker_kit_tests::java();
    java.env("AMQP_URL", node().url()).args(["-XX:TieredStopAtLevel=1", source, action, queue]);
    Running::start(&mut java).wait().ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_reads_what_java_sends_and_java_reads_it_back_after_a_retry() {
    let (queue, broker) = (unique("java"), Broker::connect(node().url()).await.unwrap());
    let (seen, mut attempts) = tokio::sync::mpsc::unbounded_channel();
    let handler = move |message: Message| async move {
        seen.send(message).unwrap();
        Err::<(), _>(Failure::transient("not yet"))
    };
    broker.worker(&queue).retry([millis(10)]).start(handler).await.unwrap();
    java("send", &queue);

    let headers = javas_headers();
    for _ in 0..2 {
        let message = soon(attempts.recv()).await.unwrap();
        for (name, value) in headers.view().iter().flatten() {
            assert_eq!(message.properties().headers.unwrap().get(name), Some(value), "{name}");
        }
        let plain = Properties { headers: Some(headers.view()), ..message.properties() };
        assert_eq!(plain, properties(&headers));
        assert_eq!(message.body()[..], (0..=255).collect::<Vec<u8>>());
    }
    wait_for_depth(&format!("{queue}.dlq"), 1).await;
    java("receive", &format!("{queue}.dlq"));
    broker.shutdown().await;
}

#[tokio::test]
async fn java_reads_what_a_publisher_sends() {
    let (queue, headers) = (work_queue().await, javas_headers());
    let broker = Broker::connect(node().url()).await.unwrap();
    let publisher = broker.publisher(Exchange::default_exchange()).await.unwrap();
    let message = Outgoing::new((0..=255).collect::<Vec<u8>>()).properties(properties(&headers));
    publisher.publish(&queue, message).await.unwrap();
    java("receive", &queue);
}
