use amqp_engine::{Connection, ConsumeOptions, Publish, Queue};
use broker_kit_tests::launcher::QueueCounts;
use broker_kit_tests::{RabbitMq, unique};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn messages_of_every_size_make_the_round_trip() {
    let broker = RabbitMq::shared();
    let connection = Connection::connect(&broker.url().parse().unwrap()).await.unwrap();
    let channel = connection.open_channel().await.unwrap();
    let queue = unique("engine");
    channel.declare_queue(&Queue::quorum(&queue)).await.unwrap();
    let sizes = [0, 1, 16384, 16385, 131_064, 131_065, 262_128, 4 << 20].into_iter().chain(0..5000);
    let bodies: Vec<Vec<u8>> = sizes.map(|n| (0..n).map(|i| (i % 251) as u8).collect()).collect();
    let mut confirms = Vec::new();
    for body in &bodies {
        confirms.push(channel.publish(&Publish::new("", &queue, body)).await.unwrap());
    }
    for confirm in confirms {
        confirm.await.unwrap();
    }
    let mut consumer = channel.consume(&queue, &ConsumeOptions::new()).await.unwrap();
    for body in &bodies {
        let delivery = consumer.recv().await.unwrap().unwrap();
        assert!(delivery.body() == body);
        delivery.ack().unwrap();
    }
    connection.close().await.unwrap();
    assert_eq!(broker.queue(&queue), Some(QueueCounts::default()));
}
