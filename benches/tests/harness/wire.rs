//! The wire server holds a client to the rules, so that no figure comes from skipped work.

use amqp_engine::{ConsumeOptions, DeliveryMode, Publish, Queue, Settlement};
use broker_kit_benches::message::{self, Id};
use broker_kit_benches::protocol::ledger::{Cover, Ledger};
use broker_kit_benches::wire::Tally;

use crate::{connect, whole};

async fn fault_after(second: Publish<'_>) -> String {
    let (server, _connection, channel) = connect(0).await;
    channel.publish(&whole(&Id::new(0))).await.unwrap().await.unwrap();
    channel.publish(&second).await.unwrap().await.unwrap_err();
    server.finish().unwrap_err().to_string()
}

#[tokio::test]
async fn a_message_that_is_not_whole_is_a_fault() {
    let id = Id::new(1);
    let mut damaged = message::body(256).to_vec();
    damaged[255] ^= 1;
    let with_body =
        |body: Vec<u8>| Publish::new("bench", "key", body).properties(whole(&id).properties);
    let mut transient = whole(&id);
    transient.properties.delivery_mode = Some(DeliveryMode::TRANSIENT);
    let mut untimed = whole(&id);
    untimed.properties.timestamp = None;

    for (publish, cause) in [
        (with_body(damaged), "damaged"),
        (with_body(message::body(255).to_vec()), "255 bytes"),
        (whole(&id).allow_unroutable(), "not mandatory"),
        (whole(&Id::new(0)), "same id"),
        (transient, "not persistent"),
        (untimed, "wrong set of properties"),
    ] {
        let fault = fault_after(publish).await;
        assert!(fault.contains(cause), "{fault:?} does not mention {cause:?}");
    }
}

#[tokio::test]
async fn each_consumer_gets_its_prefetch_and_no_more() {
    let (server, connection, channel) = connect(100).await;
    let mut narrow = channel.consume("a", &ConsumeOptions::new().prefetch(2)).await.unwrap();
    let mut wide = channel.consume("b", &ConsumeOptions::new().prefetch(5)).await.unwrap();
    // The server delivers all that it may after an answer, so it has done so before the next one.
    let catch_up = async || {
        for _ in 0..2 {
            channel.declare_queue(&Queue::quorum("a")).await.unwrap();
        }
    };
    catch_up().await;
    let mut held = vec![narrow.recv().await.unwrap().unwrap(), wide.recv().await.unwrap().unwrap()];
    held.extend(narrow.ready().chain(wide.ready()));
    assert_eq!(held.len(), 2 + 5);

    held.remove(0).settle(Settlement::Discard).unwrap();
    catch_up().await;
    held.push(narrow.recv().await.unwrap().unwrap());
    assert_eq!(narrow.ready().len() + wide.ready().len(), 0);

    narrow.cancel().await.unwrap();
    wide.cancel().await.unwrap();
    held.into_iter().for_each(|delivery| delivery.ack().unwrap());
    connection.close().await.unwrap();
    assert_eq!(server.finish().unwrap(), Tally { acked: 7, refused: 1, ..Tally::default() });
}

#[test]
fn a_delivery_is_settled_exactly_once() {
    let mut ledger = Ledger::default();
    let tags = ['a', 'b', 'c', 'd'].map(|entry| ledger.push(entry));
    assert_eq!(tags, [1, 2, 3, 4]);

    let mut settled = String::new();
    let mut settle = |cover| ledger.settle(cover, |entry| settled.push(entry)).is_ok();
    assert!(settle(Cover::Only(2)));
    assert!(!settle(Cover::Only(2)) && !settle(Cover::Through(2)) && !settle(Cover::Only(5)));
    assert!(settle(Cover::Through(3)));
    assert!(!settle(Cover::Only(1)));
    assert!(settle(Cover::Through(0)));
    assert_eq!((settled.as_str(), ledger.outstanding()), ("bacd", 0));
}
