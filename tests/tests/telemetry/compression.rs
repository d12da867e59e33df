use amqp_engine::{Binding, Properties, Queue, Table};
use broker_kit::stream::Start;
use broker_kit::{BatchItem, Broker, Bytes, Compression, Outgoing, PublishError, Topology, millis};
use broker_kit_tests::{RabbitMq, python, soon};

use crate::support::{Scene, Seen, accept, encoded, encoding_of, fail_for_now, noise};

fn codecs() -> [(Compression, &'static str); 2] {
    [(Compression::gzip(), "gzip"), (Compression::zstd(), "zstd")]
}

/// A scene whose queue no worker reads.
async fn unread() -> Scene {
    let scene = Scene::new().await;
    let topology = Topology::new()
        .exchange(scene.exchange())
        .queue(Queue::classic(&scene.queue))
        .binding(Binding::queue(&scene.queue, &scene.queue, ""));
    scene.broker.declare(topology).await.unwrap();
    scene
}

/// `body` as it travels.
async fn compressed(compression: Compression, body: &[u8]) -> Bytes {
    let scene = unread().await;
    let publisher = scene.publisher().compress(compression.min_size(0)).await.unwrap();
    publisher.publish("", body).await.unwrap();
    let message = scene.take(&scene.queue).await;
    assert!(message.properties().content_encoding.is_some());
    message.into_body()
}

/// Runs `code` with pika's `channel` open, and the scene's `name` set.
async fn pika(scene: &Scene, code: &str) {
    let script = format!(
        "import gzip, pika, struct, sys\nname = sys.argv[2]\n\
         connection = pika.BlockingConnection(pika.URLParameters(sys.argv[1]))\n\
         channel = connection.channel()\nchannel.confirm_delivery()\n{code}\nconnection.close()"
    );
    let arguments = [script, RabbitMq::shared().url(), scene.queue.clone()];
    let run = move || python().arg("-c").args(arguments).output().unwrap();
    let output = tokio::task::spawn_blocking(run).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// What Spring's `BatchingRabbitTemplate` sends through a `GZipPostProcessor`, between two
/// ordinary messages.
const SPRING_BATCH: &str = "
items = [b'item %d' % index for index in range(5)]
body = b''.join(struct.pack('>I', len(item)) + item for item in items)
headers = {'springBatchFormat': 'lengthHeader4', 'amqp_batchSize': 5, 'springAutoDecompress': True}
properties = pika.BasicProperties(content_encoding='gzip, UTF-8', message_id='b', headers=headers)
channel.basic_publish(name, '', b'before')
channel.basic_publish(name, '', gzip.compress(body), properties)
channel.basic_publish(name, '', b'after')";

const SPRING_BODIES: [&str; 7] =
    ["before", "item 0", "item 1", "item 2", "item 3", "item 4", "after"];

#[tokio::test]
async fn the_handler_sees_the_body_and_copies_keep_it_compressed() {
    for ((compression, name), size) in codecs().into_iter().zip([2000, 300_000]) {
        let scene = Scene::new().await;
        let mut seen = Seen::by(scene.worker().retry([millis(20)]), fail_for_now).await;
        let body = "order ".repeat(size);
        let publisher = scene.publisher().compress(compression).await.unwrap();
        publisher.publish("", Outgoing::new(&body).content_encoding("UTF-8")).await.unwrap();

        for attempt in [1, 2] {
            let message = seen.next().await;
            assert!(message.body() == &body);
            assert_eq!(message.attempt(), attempt);
            assert_eq!(encoding_of(message.properties()).unwrap(), "UTF-8");
        }
        let (copy, _) = scene.dead_letter().await;
        assert_eq!(encoding_of(copy.properties()).unwrap(), format!("{name}, UTF-8"));
        assert_eq!(copy.body(), &compressed(compression, body.as_bytes()).await);
    }
}

#[tokio::test]
async fn what_compressing_would_not_help_travels_as_it_is() {
    let scene = unread().await;
    let publisher = scene.publisher().compress(Compression::zstd()).await.unwrap();
    for (body, encoding) in
        [(vec![0; 1023], None), (noise(5000), None), (vec![0; 5000], Some("gzip"))]
    {
        let mut message = Outgoing::new(&body);
        if let Some(encoding) = encoding {
            message = message.content_encoding(encoding);
        }
        publisher.publish("", message).await.unwrap();
        let sent = scene.take(&scene.queue).await;
        assert!(sent.body() == &body);
        assert_eq!(encoding_of(sent.properties()).as_deref(), encoding);
    }
}

#[tokio::test]
async fn python_reads_our_gzip() {
    let scene = unread().await;
    let publisher = scene.publisher().compress(Compression::gzip()).await.unwrap();
    publisher.publish("", "abc".repeat(1000)).await.unwrap();
    let check = "_, properties, body = channel.basic_get(name, auto_ack=True)\n\
                 assert properties.content_encoding == 'gzip'\n\
                 assert gzip.decompress(body) == b'abc' * 1000";
    pika(&scene, check).await;
}

#[tokio::test]
async fn a_bomb_or_a_corrupt_body_is_dead_lettered_as_it_came() {
    let scene = Scene::with(Broker::builder().max_inflated_size(1 << 20)).await;
    let mut seen = Seen::by(scene.worker(), accept).await;
    for (compression, name) in codecs() {
        let at_the_cap = compressed(compression, &vec![0; 1 << 20]).await;
        // Gigabytes, which could not be inflated within the test's patience.
        let bomb = at_the_cap.repeat((4 << 20) / at_the_cap.len());
        let cut_short = &at_the_cap[..at_the_cap.len() - 3];
        for (body, cause) in [(&bomb[..], "over 1048576 bytes"), (cut_short, "cannot inflate")] {
            scene.publish_raw(encoded(name), body).await;
            let (copy, reason) = scene.dead_letter().await;
            assert!(reason.contains(cause), "{reason}");
            assert!(copy.body() == body);
        }
        assert!(seen.is_empty());
        scene.publish_raw(encoded(name), &at_the_cap).await;
        assert_eq!(seen.next().await.body().len(), 1 << 20);
    }
}

#[tokio::test]
async fn a_publisher_refuses_what_its_workers_would() {
    let scene = Scene::with(Broker::builder().max_inflated_size(4096)).await;
    let publisher = scene.publisher().compress(Compression::zstd()).await.unwrap();
    let error = publisher.publish("", vec![0; 4097]).await.unwrap_err();
    assert!(matches!(error, PublishError::NotSent(amqp_engine::Error::BodyTooLarge { .. })));
}

#[tokio::test(flavor = "current_thread")]
async fn a_small_message_passes_a_large_one_that_is_being_inflated() {
    let scene = Scene::new().await;
    let mut seen = Seen::by(scene.worker(), accept).await;
    let large = compressed(Compression::gzip(), &vec![0; 1 << 20]).await.repeat(60);
    let publisher = scene.publisher().await.unwrap();
    let large = publisher.send("", Outgoing::new(large).content_encoding("gzip")).await.unwrap();
    publisher.publish("", "small").await.unwrap();
    large.await.unwrap();
    assert_eq!(seen.next().await.body().len(), 5);
    assert_eq!(seen.next().await.body().len(), 60 << 20);
}

#[tokio::test]
async fn a_compressed_spring_batch_is_unpacked_in_order_and_an_item_fails_alone() {
    let scene = Scene::new().await;
    let refuse_one = |message: &broker_kit::Message| match &message.body()[..] {
        b"before" | b"item 2" => fail_for_now(message),
        _ => Ok(()),
    };
    let mut seen = Seen::by(scene.worker().ordered(), refuse_one).await;
    pika(&scene, SPRING_BATCH).await;
    for expected in SPRING_BODIES {
        assert_eq!(seen.next().await.body(), expected);
    }
    assert_eq!(scene.dead_letter().await.0.body(), "before");
    let (copy, _) = scene.dead_letter().await;
    assert_eq!(copy.body(), "item 2");
    assert_eq!(copy.properties().message_id.unwrap(), "b:2");
    assert_eq!(encoding_of(copy.properties()).unwrap(), "UTF-8");

    assert!(scene.broker.shutdown().await.is_clean());
    assert_eq!(scene.channel.inspect_queue(&scene.queue).await.unwrap().messages, 0);
}

#[tokio::test]
async fn a_compressed_batch_that_keeps_coming_back_is_split() {
    let scene = Scene::new().await;
    scene.worker().start(async |_: broker_kit::Bytes| Ok(())).await.unwrap().stop().await;
    let headers = Table::new().with("springBatchFormat", "lengthHeader4");
    let properties = Properties { headers: Some(headers.view()), ..encoded("gzip") };
    let items = compressed(Compression::gzip(), &b"\0\0\0\x01x".repeat(100)).await;
    scene.publish_raw(properties, &items).await;
    for _ in 0..8 {
        let requeue = async || scene.channel.get(&scene.queue).await.unwrap().is_some();
        broker_kit_tests::eventually("the batch is back", requeue).await;
    }

    let mut seen = Seen::by(scene.worker(), accept).await;
    for _ in 0..100 {
        assert_eq!(seen.next().await.body(), "x");
    }
}

#[tokio::test]
async fn a_compressed_batch_that_cannot_be_read_is_dead_lettered_whole() {
    let scene = Scene::new().await;
    let seen = Seen::by(scene.worker(), accept).await;
    let headers = Table::new().with("springBatchFormat", "lengthHeader4");
    let properties = Properties { headers: Some(headers.view()), ..encoded("gzip") };
    let no_items = compressed(Compression::gzip(), &[0xff; 1000]).await;
    for (body, cause) in
        [(&b"not gzip at all"[..], "cannot inflate"), (&no_items, "malformed pack")]
    {
        scene.publish_raw(properties, body).await;
        let (copy, reason) = scene.dead_letter().await;
        assert!(reason.contains(cause), "{reason}");
        assert_eq!(copy.body(), body);
    }
    assert!(seen.is_empty());
}

#[tokio::test]
async fn a_batch_handler_gets_open_bodies_and_never_a_corrupt_one() {
    let scene = Scene::new().await;
    let (sender, mut bodies) = tokio::sync::mpsc::unbounded_channel();
    let (release, gate) = tokio::sync::watch::channel(false);
    let handler = move |batch: Vec<BatchItem<String>>| async move {
        // Held, so that the later messages gather into one batch.
        gate.clone().wait_for(|open| *open).await?;
        batch.into_iter().for_each(|item| sender.send(item.value).unwrap());
        Ok(())
    };
    let worker = scene.worker().concurrency(1).start_batch(10, handler).await.unwrap();
    let long = "x".repeat(100);
    pika(&scene, SPRING_BATCH).await;
    scene.publish_raw(encoded("zstd"), b"corrupt").await;
    scene
        .publish_raw(encoded("zstd"), &compressed(Compression::zstd(), long.as_bytes()).await)
        .await;
    release.send_replace(true);

    for expected in SPRING_BODIES.into_iter().chain([&*long]) {
        assert_eq!(soon(bodies.recv()).await.unwrap(), expected);
    }
    assert_eq!(scene.dead_letter().await.0.body(), "corrupt");
    assert_eq!(worker.stats().consumed, 9);
}

#[tokio::test]
async fn a_stream_reader_inflates_too() {
    let scene = Scene::new().await;
    let stream = scene.broker.stream(&scene.queue).bind(scene.exchange(), "");
    let mut reader = stream.start(Start::First).await.unwrap();
    scene.publish_raw(encoded("gzip"), b"corrupt, and long enough").await;
    pika(&scene, SPRING_BATCH).await;
    let large = vec![1; 1 << 20];
    let publisher = scene.publisher().compress(Compression::zstd()).await.unwrap();
    publisher.publish("", &large).await.unwrap();

    let error = soon(reader.recv()).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("cannot inflate"), "{error}");
    for expected in SPRING_BODIES.map(str::as_bytes).into_iter().chain([&large[..]]) {
        assert!(soon(reader.recv()).await.unwrap().unwrap().body() == expected);
    }
}
