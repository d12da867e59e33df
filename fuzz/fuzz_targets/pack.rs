//! Any pack is either refused, or gives every one of its bodies, with headers that a broker could
//! parse: a failed item is published again as it is.

#![no_main]

use broker_kit::engine::{Message, TableRef};
use broker_kit::{Properties, Table, Unpacker};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(5, |byte| *byte == b'|');
    let [choices, runs, body, id, common] = std::array::from_fn(|_| parts.next().unwrap_or(&[]));
    let &[choices, count, ..] = choices else { return };
    // Only headers that a broker has parsed can stand on the pack itself.
    let mut headers = Table::from(TableRef::validate(common).unwrap_or_default());
    headers.insert("springBatchFormat", "lengthHeader4");
    if choices & 1 != 0 {
        headers.insert("amqp_batchSize", count);
    }
    if choices & 2 != 0 {
        headers.insert("x-broker-kit-items", runs);
    }
    // A fuzzer seldom keeps many lengths right, so the body can also be so many empty items.
    let body = if choices & 4 != 0 { vec![0; 4 * usize::from(count)] } else { body.to_vec() };

    let properties = Properties {
        headers: Some(headers.view()),
        message_id: Some(id.into()),
        ..Default::default()
    };
    let Ok(pack) = Message::new("exchange", "key", &properties, body.into()) else { return };
    if let Ok(items) = Unpacker::new(&pack) {
        check(items, &pack);
    }
});

fn check(mut items: Unpacker, pack: &Message) {
    let mut framed = Vec::new();
    for _ in 0..items.len() {
        let item = items.next().expect("as many items as announced");
        assert_eq!((item.exchange(), item.routing_key()), (pack.exchange(), pack.routing_key()));
        let headers = item.properties().headers.unwrap_or_default();
        TableRef::validate(headers.as_bytes()).expect("headers that a broker can parse");
        framed.extend((item.body().len() as u32).to_be_bytes());
        framed.extend(item.body());
    }
    assert!(items.next().is_none());
    assert_eq!(framed, pack.body()[..]);
}
