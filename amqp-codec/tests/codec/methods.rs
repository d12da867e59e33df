//! Every method's ids, field order and flag bits.

use std::collections::BTreeSet;

use amqp_codec::method::*;
use amqp_codec::{DecodeError, Method, Payload, ReplyCode, Secret, Table, TableRef};

use crate::support::{decode, encode, framed};

/// A method as the protocol's tables have it.
struct Case<'a> {
    id: MethodId,
    name: &'static str,
    method: Method<'a>,
    fields: Vec<u8>,
}

impl Case<'_> {
    fn payload(&self) -> Vec<u8> {
        [&self.id.class.to_be_bytes(), &self.id.method.to_be_bytes(), &self.fields[..]].concat()
    }
}

/// No two fields of a method are alike, and `flags` is the byte that its flags must pack into.
#[rustfmt::skip]
fn cases(arguments: TableRef<'_>, flags: u8) -> Vec<Case<'_>> {
    const TABLE: &[u8] = b"\0\0\0\x04\x01kB\x07";
    const TAG: &[u8] = b"\x01\x02\x03\x04\x05\x06\x07\x08";
    const COUNT: &[u8] = b"\x0a\x0b\x0c\x0d";
    const CLOSE: &[u8] = b"\x01\x94\x03why\x00\x32\x00\x0a";
    const TUNE: &[u8] = b"\x07\xff\x00\x02\x00\x00\x00\x3c";
    let [b0, b1, b2, b3, b4] = [0x01, 0x02, 0x04, 0x08, 0x10].map(|bit| flags & bit != 0);
    let [one, two, four, five] = [0x01, 0x03, 0x0f, 0x1f].map(|mask| [flags & mask]);
    let three = [flags & 0x07];
    let (delivery_tag, message_count) = (0x0102_0304_0506_0708, 0x0a0b_0c0d);
    let [queue, exchange, routing_key, consumer_tag] = ["q", "ex", "key", "ctag"].map(Into::into);
    let [destination, source, text] = ["to", "from", "why"].map(Into::into);
    let (code, cause, secret) = (ReplyCode(404), MethodId { class: 50, method: 10 }, Secret::new(b"pw"));

    let mut cases = Vec::new();
    let mut case = |class, id, name, method, fields: &[&[u8]]| {
        cases.push(Case { id: MethodId { class, method: id }, name, method, fields: fields.concat() });
    };
    case(10, 10, "connection.start", ConnectionStart { version_major: 0, version_minor: 9, server_properties: arguments, mechanisms: "PLAIN".into(), locales: "en".into() }.into(), &[b"\0\x09", TABLE, b"\0\0\0\x05PLAIN\0\0\0\x02en"]);
    case(10, 11, "connection.start-ok", ConnectionStartOk { client_properties: arguments, mechanism: "PLAIN".into(), response: secret, locale: "en".into() }.into(), &[TABLE, b"\x05PLAIN\0\0\0\x02pw\x02en"]);
    case(10, 20, "connection.secure", ConnectionSecure { challenge: "who".into() }.into(), &[b"\0\0\0\x03who"]);
    case(10, 21, "connection.secure-ok", ConnectionSecureOk { response: secret }.into(), &[b"\0\0\0\x02pw"]);
    case(10, 30, "connection.tune", ConnectionTune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 }.into(), &[TUNE]);
    case(10, 31, "connection.tune-ok", ConnectionTuneOk { channel_max: 2047, frame_max: 131_072, heartbeat: 60 }.into(), &[TUNE]);
    case(10, 40, "connection.open", ConnectionOpen { virtual_host: "/".into() }.into(), &[b"\x01/\0\0"]);
    case(10, 41, "connection.open-ok", ConnectionOpenOk {}.into(), &[b"\0"]);
    case(10, 50, "connection.close", ConnectionClose { code, text, cause }.into(), &[CLOSE]);
    case(10, 51, "connection.close-ok", ConnectionCloseOk {}.into(), &[]);
    case(10, 60, "connection.blocked", ConnectionBlocked { reason: text }.into(), &[b"\x03why"]);
    case(10, 61, "connection.unblocked", ConnectionUnblocked {}.into(), &[]);
    case(10, 70, "connection.update-secret", ConnectionUpdateSecret { new_secret: secret, reason: text }.into(), &[b"\0\0\0\x02pw\x03why"]);
    case(10, 71, "connection.update-secret-ok", ConnectionUpdateSecretOk {}.into(), &[]);

    case(20, 10, "channel.open", ChannelOpen {}.into(), &[b"\0"]);
    case(20, 11, "channel.open-ok", ChannelOpenOk {}.into(), &[b"\0\0\0\0"]);
    case(20, 20, "channel.flow", ChannelFlow { active: b0 }.into(), &[&one]);
    case(20, 21, "channel.flow-ok", ChannelFlowOk { active: b0 }.into(), &[&one]);
    case(20, 40, "channel.close", ChannelClose { code, text, cause }.into(), &[CLOSE]);
    case(20, 41, "channel.close-ok", ChannelCloseOk {}.into(), &[]);

    case(30, 10, "access.request", AccessRequest { realm: "/data".into(), exclusive: b0, passive: b1, active: b2, write: b3, read: b4 }.into(), &[b"\x05/data", &five]);
    case(30, 11, "access.request-ok", AccessRequestOk { ticket: 1 }.into(), &[b"\0\x01"]);

    case(40, 10, "exchange.declare", ExchangeDeclare { exchange, kind: "topic".into(), passive: b0, durable: b1, auto_delete: b2, internal: b3, nowait: b4, arguments }.into(), &[b"\0\0\x02ex\x05topic", &five, TABLE]);
    case(40, 11, "exchange.declare-ok", ExchangeDeclareOk {}.into(), &[]);
    case(40, 20, "exchange.delete", ExchangeDelete { exchange, if_unused: b0, nowait: b1 }.into(), &[b"\0\0\x02ex", &two]);
    case(40, 21, "exchange.delete-ok", ExchangeDeleteOk {}.into(), &[]);
    case(40, 30, "exchange.bind", ExchangeBind { destination, source, routing_key, nowait: b0, arguments }.into(), &[b"\0\0\x02to\x04from\x03key", &one, TABLE]);
    case(40, 31, "exchange.bind-ok", ExchangeBindOk {}.into(), &[]);
    case(40, 40, "exchange.unbind", ExchangeUnbind { destination, source, routing_key, nowait: b0, arguments }.into(), &[b"\0\0\x02to\x04from\x03key", &one, TABLE]);
    case(40, 51, "exchange.unbind-ok", ExchangeUnbindOk {}.into(), &[]);

    case(50, 10, "queue.declare", QueueDeclare { queue, passive: b0, durable: b1, exclusive: b2, auto_delete: b3, nowait: b4, arguments }.into(), &[b"\0\0\x01q", &five, TABLE]);
    case(50, 11, "queue.declare-ok", QueueDeclareOk { queue, message_count, consumer_count: 2 }.into(), &[b"\x01q", COUNT, b"\0\0\0\x02"]);
    case(50, 20, "queue.bind", QueueBind { queue, exchange, routing_key, nowait: b0, arguments }.into(), &[b"\0\0\x01q\x02ex\x03key", &one, TABLE]);
    case(50, 21, "queue.bind-ok", QueueBindOk {}.into(), &[]);
    case(50, 30, "queue.purge", QueuePurge { queue, nowait: b0 }.into(), &[b"\0\0\x01q", &one]);
    case(50, 31, "queue.purge-ok", QueuePurgeOk { message_count }.into(), &[COUNT]);
    case(50, 40, "queue.delete", QueueDelete { queue, if_unused: b0, if_empty: b1, nowait: b2 }.into(), &[b"\0\0\x01q", &three]);
    case(50, 41, "queue.delete-ok", QueueDeleteOk { message_count }.into(), &[COUNT]);
    case(50, 50, "queue.unbind", QueueUnbind { queue, exchange, routing_key, arguments }.into(), &[b"\0\0\x01q\x02ex\x03key", TABLE]);
    case(50, 51, "queue.unbind-ok", QueueUnbindOk {}.into(), &[]);

    case(60, 10, "basic.qos", BasicQos { prefetch_size: message_count, prefetch_count: 200, global: b0 }.into(), &[COUNT, b"\0\xc8", &one]);
    case(60, 11, "basic.qos-ok", BasicQosOk {}.into(), &[]);
    case(60, 20, "basic.consume", BasicConsume { queue, consumer_tag, no_local: b0, no_ack: b1, exclusive: b2, nowait: b3, arguments }.into(), &[b"\0\0\x01q\x04ctag", &four, TABLE]);
    case(60, 21, "basic.consume-ok", BasicConsumeOk { consumer_tag }.into(), &[b"\x04ctag"]);
    case(60, 30, "basic.cancel", BasicCancel { consumer_tag, nowait: b0 }.into(), &[b"\x04ctag", &one]);
    case(60, 31, "basic.cancel-ok", BasicCancelOk { consumer_tag }.into(), &[b"\x04ctag"]);
    case(60, 40, "basic.publish", BasicPublish { exchange, routing_key, mandatory: b0, immediate: b1 }.into(), &[b"\0\0\x02ex\x03key", &two]);
    case(60, 50, "basic.return", BasicReturn { code, text, exchange, routing_key }.into(), &[b"\x01\x94\x03why\x02ex\x03key"]);
    case(60, 60, "basic.deliver", BasicDeliver { consumer_tag, delivery_tag, redelivered: b0, exchange, routing_key }.into(), &[b"\x04ctag", TAG, &one, b"\x02ex\x03key"]);
    case(60, 70, "basic.get", BasicGet { queue, no_ack: b0 }.into(), &[b"\0\0\x01q", &one]);
    case(60, 71, "basic.get-ok", BasicGetOk { delivery_tag, redelivered: b0, exchange, routing_key, message_count }.into(), &[TAG, &one, b"\x02ex\x03key", COUNT]);
    case(60, 72, "basic.get-empty", BasicGetEmpty {}.into(), &[b"\0"]);
    case(60, 80, "basic.ack", BasicAck { delivery_tag, multiple: b0 }.into(), &[TAG, &one]);
    case(60, 90, "basic.reject", BasicReject { delivery_tag, requeue: b0 }.into(), &[TAG, &one]);
    case(60, 100, "basic.recover-async", BasicRecoverAsync { requeue: b0 }.into(), &[&one]);
    case(60, 110, "basic.recover", BasicRecover { requeue: b0 }.into(), &[&one]);
    case(60, 111, "basic.recover-ok", BasicRecoverOk {}.into(), &[]);
    case(60, 120, "basic.nack", BasicNack { delivery_tag, multiple: b0, requeue: b1 }.into(), &[TAG, &two]);

    case(85, 10, "confirm.select", ConfirmSelect { nowait: b0 }.into(), &[&one]);
    case(85, 11, "confirm.select-ok", ConfirmSelectOk {}.into(), &[]);

    case(90, 10, "tx.select", TxSelect {}.into(), &[]);
    case(90, 11, "tx.select-ok", TxSelectOk {}.into(), &[]);
    case(90, 20, "tx.commit", TxCommit {}.into(), &[]);
    case(90, 21, "tx.commit-ok", TxCommitOk {}.into(), &[]);
    case(90, 30, "tx.rollback", TxRollback {}.into(), &[]);
    case(90, 31, "tx.rollback-ok", TxRollbackOk {}.into(), &[]);
    cases
}

/// Each method, with each combination of its flags.
fn for_each_case(mut check: impl FnMut(&Case<'_>)) {
    let arguments = Table::new().with("k", 7_u8);
    (0..32).flat_map(|flags| cases(arguments.view(), flags)).for_each(|case| check(&case));
}

#[test]
fn every_method_is_written_and_read_as_the_protocol_says() {
    for_each_case(|case| {
        let wire = framed(1, &case.payload());
        assert_eq!(encode(Payload::Method(case.method)), wire, "{}", case.name);
        assert_eq!(decode(&wire), Ok(Payload::Method(case.method)));
        assert_eq!((case.method.id(), case.id.to_string()), (case.id, case.name.to_owned()));
    });
}

#[test]
fn there_is_no_other_method() {
    let mut listed = BTreeSet::new();
    for_each_case(|case| _ = listed.insert((case.id.class, case.id.method)));
    for (class, method) in (0..128).flat_map(|class| (0..256).map(move |method| (class, method))) {
        let error = Method::decode(&[0, class as u8, 0, method as u8]).err();
        let is_unknown = error == Some(DecodeError::UnknownMethod { class, method });
        assert_eq!(is_unknown, !listed.contains(&(class, method)), "{class}.{method}");
    }
}

#[test]
fn a_method_cut_anywhere_or_with_a_byte_too_many_is_an_error() {
    for_each_case(|case| {
        let mut payload = case.payload();
        for len in 0..payload.len() {
            assert_eq!(Method::decode(&payload[..len]), Err(DecodeError::Truncated));
        }
        payload.push(0);
        assert_eq!(Method::decode(&payload), Err(DecodeError::TrailingBytes), "{}", case.name);
    });
}

#[test]
fn reserved_fields_and_unused_flags_are_ignored() {
    let get = BasicGet { queue: "q".into(), no_ack: false };
    assert_eq!(Method::decode(b"\0\x3c\0\x46\xff\xff\x01q\xfe"), Ok(get.into()));
    assert_eq!(Method::decode(b"\0\x14\0\x0b\0\0\0\x02id"), Ok(ChannelOpenOk {}.into()));
}

#[test]
fn secrets_stay_out_of_debug() {
    let mut secrets = 0;
    for_each_case(|case| {
        let payload = Payload::Method(case.method);
        let shown = format!("{payload:?} {payload:#?} {payload:x?}");
        for spelling in ["pw", "112", "70, 77"] {
            assert!(!shown.contains(spelling), "{shown}");
        }
        secrets += usize::from(shown.contains("<secret>"));
    });
    assert_eq!(secrets, 3 * 32);
}
