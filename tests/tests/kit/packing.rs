//! A publisher that packs.

use broker_kit::engine::codec::method::{BasicAck, BasicPublish};
use broker_kit::engine::{Error as Amqp, Message};
use broker_kit::{
    Array, Binding, Broker, Error, Exchange, Outgoing, Packing, PublishError, Publisher, Queue,
    Receipt, Refusal, Unpacker, Value, WhenFull, millis, secs,
};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::scripted::{Greeting, Listener};
use broker_kit_tests::{Proxy, assert_matches, python, soon};

use crate::flow::{count_until_full, unanswered};
use crate::support::*;

/// A publisher whose first messages go unanswered, so that the next ones gather.
async fn gathering(packing: Packing) -> (Rig, Proxy, Publisher) {
    unanswered(|builder| builder.packing(packing)).await
}

/// Lets the confirms through, and takes the messages from the queue as the broker holds them.
async fn deliver(rig: &Rig, proxy: &Proxy, receipts: Vec<Receipt>) -> Vec<Message> {
    proxy.resume();
    all_confirmed(receipts).await;
    rig.take_all(&rig.queue).await
}

fn items(message: &Message) -> Vec<Message> {
    match Unpacker::is_pack(message) {
        true => Unpacker::new(message).unwrap().collect(),
        false => vec![message.clone()],
    }
}

fn bodies(messages: &[Message]) -> Vec<String> {
    messages.iter().flat_map(items).map(|item| text(&item)).collect()
}

#[tokio::test]
async fn a_lone_message_leaves_at_once_as_an_ordinary_one() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let publisher = rig.broker.publisher(rig.exchange()).packing(Packing::ordered()).await.unwrap();
    for body in numbers(10) {
        publisher.publish("key", &body).await.unwrap();
        let message = rig.take(&rig.queue).await;
        assert_eq!((text(&message), message.properties().headers), (body, None));
    }
}

#[tokio::test]
async fn under_load_items_gather_in_order_and_the_stats_count_them() {
    let (rig, proxy, publisher) = gathering(Packing::ordered()).await;
    let receipts = send_all(&publisher, numbers(2000)).await;
    assert_eq!((publisher.stats().accepted, publisher.stats().in_flight), (2000, 2000));
    let messages = deliver(&rig, &proxy, receipts).await;
    assert_eq!(bodies(&messages), numbers(2000));
    assert!(messages.len() < 100, "{} messages", messages.len());
    assert_eq!((publisher.stats().confirmed, publisher.stats().in_flight), (2000, 0));
}

#[tokio::test]
async fn packs_keep_to_their_caps_and_a_large_message_travels_alone_in_its_place() {
    let (rig, proxy, publisher) = gathering(Packing::ordered().max_items(10).max_bytes(1000)).await;
    let sizes = [[1; 30], [200; 30], [600; 30], [1; 30]].concat();
    let sent: Vec<_> = sizes.iter().enumerate().map(|(n, size)| format!("{n:size$}")).collect();
    let messages = deliver(&rig, &proxy, send_all(&publisher, &sent).await).await;
    assert_eq!(bodies(&messages), sent);
    assert!(messages.iter().all(|pack| pack.body().len() <= 1000 && items(pack).len() <= 10));
    assert_eq!(messages.iter().filter(|message| message.body().len() == 600).count(), 30);
    assert!(messages.len() < 70, "{} messages", messages.len());
}

/// Messages that differ in all that can differ within a pack.
async fn send_varied(publisher: &Publisher) -> Vec<Receipt> {
    let names = numbers(60);
    let varied = names.iter().enumerate().map(|(n, name)| match n / 20 {
        0 => Outgoing::new(name),
        1 => Outgoing::new(name).message_id(name).correlation_id(name),
        _ => Outgoing::new(name).header("n", name),
    });
    send_all(publisher, varied).await
}

fn describe(item: &Message) -> String {
    let properties = item.properties();
    let header = properties.header("n").and_then(Value::as_str).unwrap_or("-");
    let correlation_id = properties.correlation_id.unwrap_or("-".into());
    format!("{} {correlation_id} {header} {}", text(item), properties.message_id.unwrap())
}

#[tokio::test]
async fn each_item_keeps_its_own_id_and_properties() {
    let (rig, proxy, publisher) = gathering(Packing::ordered()).await;
    let messages = deliver(&rig, &proxy, send_varied(&publisher).await).await;
    assert!(messages.len() < 20, "{} messages", messages.len());

    let all: Vec<_> = messages.iter().flat_map(items).collect();
    let ids =
        std::collections::BTreeSet::from_iter(all.iter().map(|item| item.properties().message_id));
    assert_eq!(ids.len(), 60);
    for (n, item) in all.iter().enumerate() {
        let expected = [format!("{n} - - "), format!("{n} {n} - {n}"), format!("{n} - {n} ")];
        assert!(describe(item).starts_with(&expected[n / 20]), "{}", describe(item));
        assert_eq!(item.properties().content_type, Some("text/plain".into()));
        assert_eq!(item.properties().header("springBatchFormat"), None);
    }
}

#[tokio::test]
async fn the_manuals_python_reader_reads_our_packs() {
    let (rig, proxy, publisher) = gathering(Packing::ordered()).await;
    let twin = rig.name("twin");
    proxy.resume();
    rig.bind(Queue::classic(&twin), "#").await;
    proxy.stall(Direction::ToClient);
    let messages = deliver(&rig, &proxy, send_varied(&publisher).await).await;
    assert!(messages.iter().any(Unpacker::is_pack));

    let manual = include_str!("../../../docs/packs.md");
    let reader = manual.split("```python").nth(1).unwrap().split("```").next().unwrap();
    let script = format!(
        r#"{reader}
import sys
channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
while (got := channel.basic_get(sys.argv[2], auto_ack=True))[0]:
    for body, id, correlation_id, headers in unpack(got[1], got[2]):
        print(body.decode(), correlation_id or "-", headers.get("n", "-"), id)
"#
    );
    let output = python().args(["-c", &script, &rig.rabbit.url(), &twin]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let expected: Vec<_> = messages.iter().flat_map(items).map(|item| describe(&item)).collect();
    assert_eq!(String::from_utf8(output.stdout).unwrap().lines().collect::<Vec<_>>(), expected);
}

/// Sends `0` to `399` under four routing keys in turn, and gives what the broker holds.
async fn interleaved(packing: Packing) -> Vec<Message> {
    let (rig, proxy, publisher) = gathering(packing).await;
    let mut receipts = Vec::new();
    for n in 0..400 {
        receipts.push(publisher.send(&format!("key{}", n % 4), n.to_string()).await.unwrap());
    }
    deliver(&rig, &proxy, receipts).await
}

#[tokio::test]
async fn interleaved_keys_keep_their_whole_order_by_default() {
    let messages = interleaved(Packing::ordered()).await;
    assert_eq!(messages.iter().map(text).collect::<Vec<_>>(), numbers(400));
}

#[tokio::test]
async fn packing_by_key_packs_interleaved_keys_and_keeps_the_order_within_each() {
    let mut messages = interleaved(Packing::ordered_by_key()).await;
    assert!(messages.len() < 100, "{} messages", messages.len());
    messages.sort_by_key(|message| message.routing_key().to_string());
    let expected = (0..4).flat_map(|key| (key..400).step_by(4)).map(|n| n.to_string());
    assert_eq!(bodies(&messages), expected.collect::<Vec<_>>());
}

#[tokio::test]
async fn only_items_that_look_the_same_to_the_broker_share_a_pack() {
    let (rig, proxy, publisher) = gathering(Packing::ordered().routed_header("region")).await;
    let (copied, cc) = (rig.name("copied"), Array::from_iter(["cc"]));
    rig.bind(Queue::classic(&copied), "cc").await;
    let sent = numbers(100);
    let messages = sent.iter().enumerate().map(|(n, body)| match n / 20 {
        1 => Outgoing::new(body).header("CC", &cc),
        2 => Outgoing::new(body).priority(5),
        3 => Outgoing::new(body).header("region", "eu").header("own", body),
        _ => Outgoing::new(body),
    });
    let messages = deliver(&rig, &proxy, send_all(&publisher, messages).await).await;

    assert!(messages.len() < 30, "{} messages", messages.len());
    assert_eq!(bodies(&rig.take_all(&copied).await), sent[20..40]);
    let those = |has: fn(&Message) -> bool| {
        bodies(&messages.iter().filter(|message| has(message)).cloned().collect::<Vec<_>>())
    };
    assert_eq!(those(|pack| pack.properties().priority == Some(5)), sent[40..60]);
    assert_eq!(those(|pack| pack.properties().header("region").is_some()), sent[60..80]);
}

#[tokio::test]
async fn a_headers_exchange_routes_packs_as_it_would_their_items() {
    let rig = Rig::new().await;
    let exchange = Exchange::headers(rig.name("headers"));
    let publisher = rig.broker.publisher(exchange).packing(Packing::ordered()).await.unwrap();
    for region in ["eu", "us"] {
        rig.admin.declare_queue(&Queue::classic(rig.name(region))).await.unwrap();
        let binding = Binding::queue(publisher.exchange(), rig.name(region), "");
        rig.admin.bind(&binding.argument("region", region)).await.unwrap();
    }
    let sent = numbers(100);
    let region = |n: usize| if n < 50 { "eu" } else { "us" };
    let messages =
        sent.iter().enumerate().map(|(n, body)| Outgoing::new(body).header("region", region(n)));
    all_confirmed(send_all(&publisher, messages).await).await;

    let (eu, us) = (rig.take_all(&rig.name("eu")).await, rig.take_all(&rig.name("us")).await);
    assert_eq!((bodies(&eu), bodies(&us)), (sent[..50].to_vec(), sent[50..].to_vec()));
    assert!(eu.iter().chain(&us).any(Unpacker::is_pack));
}

#[tokio::test]
async fn a_return_or_a_nack_fails_every_item_of_its_pack_and_no_other() {
    let (rig, proxy) = Rig::proxied().await;
    rig.sink("bound").await;
    let full = Queue::classic(rig.name("full")).argument("x-max-length", 0);
    rig.bind(full.argument("x-overflow", "reject-publish"), "full").await;
    let publisher = rig.broker.publisher(rig.exchange()).packing(Packing::ordered()).await.unwrap();
    proxy.stall(Direction::ToClient);
    let mut receipts = Vec::new();
    for key in [["bound"; 20], ["astray"; 20], ["full"; 20], ["bound"; 20]].concat() {
        receipts.push((key, publisher.send(key, "x").await.unwrap()));
    }
    drop(receipts.drain(20..25));
    proxy.resume();

    for (key, receipt) in receipts {
        assert_matches!(
            (key, soon(receipt).await),
            ("bound", Ok(()))
                | ("astray", Err(PublishError::Unroutable { .. }))
                | ("full", Err(PublishError::Refused(Refusal::Nacked)))
        );
    }
    let stats = publisher.stats();
    assert_eq!((stats.confirmed, stats.failed, stats.failed_unobserved), (40, 40, 5));
}

#[tokio::test]
async fn an_item_that_cannot_be_sent_fails_alone() {
    let (rig, proxy, publisher) = gathering(Packing::ordered()).await;
    let (sent, long) = (numbers(20), "x".repeat(256));
    let mut receipts = send_all(&publisher, &sent[..10]).await;
    for bad in [Outgoing::new("").message_id(&long), Outgoing::new("").header("ratio", f32::NAN)] {
        assert_matches!(
            publisher.send("key", bad).await,
            Err(PublishError::NotSent(Amqp::Encode(_)))
        );
    }
    receipts.extend(send_all(&publisher, &sent[10..]).await);
    assert_eq!(bodies(&deliver(&rig, &proxy, receipts).await), sent);
}

#[tokio::test]
async fn an_item_that_expires_while_it_waits_for_company_is_never_sent() {
    let (rig, proxy, publisher) = gathering(Packing::ordered()).await;
    let first = send_all(&publisher, numbers(4)).await;
    let expire = async {
        let hasty = publisher.publish("key", Outgoing::new("expires").timeout(millis(20))).await;
        assert_matches!(hasty, Err(PublishError::NotSent(Amqp::Timeout(_))));
    };
    ends_after(millis(20), expire).await;
    assert_eq!(bodies(&deliver(&rig, &proxy, first).await), numbers(4));
}

#[tokio::test]
async fn a_pack_is_sent_again_unchanged_after_a_reconnect() {
    let (rig, proxy, publisher) = gathering(Packing::ordered().max_items(8)).await;
    let receipts = send_all(&publisher, numbers(44)).await;
    rig.take(&rig.queue).await;
    proxy.cut_all();
    let all: Vec<_> = deliver(&rig, &proxy, receipts).await.iter().flat_map(items).collect();
    let distinct = std::collections::BTreeSet::from_iter(all.iter().map(describe));
    assert_eq!(distinct.len(), 44);
    assert_eq!(bodies(&all[all.len() - 44..]), numbers(44));
}

#[tokio::test]
async fn the_limits_count_items() {
    let failing = |builder: broker_kit::PublisherBuilder| {
        builder.packing(Packing::ordered()).when_full(WhenFull::Fail)
    };
    for limit in [1, 3, 100] {
        let (_rig, proxy, publisher) =
            unanswered(|builder| failing(builder).max_in_flight(limit)).await;
        assert_eq!(count_until_full(&publisher, b"x").await, limit);
        proxy.resume();
        soon(publisher.flush()).await;
        publisher.publish("key", "more").await.unwrap();
    }
    let (_rig, _proxy, publisher) =
        unanswered(|builder| failing(builder).max_bytes_in_flight(100_000)).await;
    assert_matches!(count_until_full(&publisher, &[0; 1000]).await, 95..=105);
}

#[tokio::test]
async fn at_the_limit_an_item_waits_for_room_until_its_deadline() {
    let (rig, proxy, publisher) =
        unanswered(|builder| builder.packing(Packing::ordered()).max_in_flight(20)).await;
    let sent = numbers(200);
    let mut receipts = send_all(&publisher, &sent[..20]).await;
    let late = publisher.send("key", Outgoing::new("late").timeout(millis(100)));
    assert_matches!(
        ends_after(millis(100), late).await,
        Err(PublishError::NotSent(Amqp::Timeout(_)))
    );
    proxy.resume();
    receipts.extend(send_all(&publisher, &sent[20..]).await);
    assert_eq!(bodies(&deliver(&rig, &proxy, receipts).await), sent);
}

/// As when one of an exchange's queues has lost its majority.
#[tokio::test]
async fn one_unanswered_message_neither_holds_back_the_others_nor_lets_them_pile_up() {
    let listener = Listener::bind().await;
    let url = listener.url();
    tokio::spawn(async move {
        loop {
            let (mut peer, _) = listener.accept(&Greeting::default()).await;
            tokio::spawn(async move {
                for delivery_tag in 1.. {
                    let channel = peer.answer_until(BasicPublish::ID).await.channel;
                    if delivery_tag > 1 {
                        peer.send(channel, BasicAck { delivery_tag, multiple: false }).await;
                    }
                }
            });
        }
    });
    let broker = Broker::connect(url).await.unwrap();
    let publisher = broker.publisher(Exchange::topic("events")).packing(Packing::ordered());
    let publisher = publisher.max_in_flight(20).when_full(WhenFull::Fail).await.unwrap();

    let _unanswered = publisher.send("key", Outgoing::new("x").timeout(secs(600))).await.unwrap();
    for _ in 1..20 {
        soon(publisher.publish("key", "x")).await.unwrap();
    }
    assert_matches!(publisher.send("key", "x").await, Err(PublishError::NotSent(Amqp::Full)));
}

#[tokio::test]
async fn shutdown_sends_what_has_gathered() {
    let (rig, proxy, publisher) = gathering(Packing::ordered()).await;
    drop(send_all(&publisher, numbers(100)).await);
    still_waits(rig.broker.shutdown()).await;
    assert_matches!(publisher.send("key", "late").await, Err(PublishError::NotSent(Amqp::Closed)));
    proxy.resume();
    assert!(soon(rig.broker.shutdown()).await.is_clean());
    assert_eq!(bodies(&rig.take_all(&rig.queue).await), numbers(100));
}

#[tokio::test(flavor = "multi_thread")]
async fn many_tasks_share_a_packing_publisher_and_a_worker_sees_each_item_once() {
    let (rig, seen) = (Rig::new().await, Seen::<String>::new());
    rig.worker().start(seen.handler()).await.unwrap();
    let publisher = rig.broker.publisher(rig.exchange()).packing(Packing::ordered());
    let publisher = publisher.max_in_flight(500).await.unwrap();
    let tap = rig.name("tap");
    rig.bind(Queue::classic(&tap), "#").await;
    let mut tasks = tokio::task::JoinSet::new();
    for share in numbers(10_000).chunks(500).map(<[_]>::to_vec) {
        let publisher = publisher.clone();
        tasks.spawn(async move { all_confirmed(send_all(&publisher, share).await).await });
    }
    tasks.join_all().await;
    rig.until_settled().await;
    assert_eq!(sorted(seen.all()), sorted(numbers(10_000)));
    assert!(rig.rabbit.queue(&tap).unwrap().ready < 5000);
}

#[tokio::test]
async fn caps_that_cannot_work_are_refused_by_name() {
    let rig = Rig::new().await;
    let ordered = Packing::ordered;
    for (name, packing) in
        [("max_items", ordered().max_items(0)), ("max_bytes", ordered().max_bytes(1 << 30))]
    {
        let started = rig.broker.publisher(rig.exchange()).packing(packing).await;
        assert_matches!(started, Err(Error::Setting { setting, .. }) if setting == name);
    }
}
