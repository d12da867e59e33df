//! `dlq export` and `dlq import`

use broker_kit::engine::{Publish, Settlement, TableRef};
use broker_kit::{Array, Properties, Value};

use crate::pika::{all_headers, properties};
use crate::support::*;

#[tokio::test]
async fn every_byte_and_type_survives_the_round_trip() {
    let (from, to, folder) = (work_queue().await, work_queue().await, tempfile::tempdir().unwrap());
    let headers = all_headers()
        .with(b"\xff", Value::String(b"\xfe".into()))
        .with("f32", 0.1f32)
        .with("f64", 1.0e-301f64 / 3.0)
        .with("i64", i64::MIN)
        .with("timestamp", Value::Timestamp(u64::MAX));
    send(Publish::new("", &from, b"\xff\x00\r\n").properties(properties(&headers))).await;
    send(Publish::new("", &from, "")).await;
    let channel = channel().await;
    for _ in 0..2 {
        channel.get(&from).await.unwrap().unwrap().settle(Settlement::Discard).unwrap();
    }
    wait_for_depth(&format!("{from}.dlq"), 2).await;

    let file = folder.path().join("dead.jsonl").display().to_string();
    assert_eq!(run(&format!("dlq export {from} {file}")).ok().out, "2 exported\n");
    run(&format!("dlq export {from} {file}")).fails("exists");
    assert_eq!(run(&format!("dlq import {to} {file}")).ok().out, "2 imported, 0 failed\n");
    assert_eq!(run(&format!("dlq export {to}")).ok().out, std::fs::read_to_string(&file).unwrap());

    let (originals, copies) =
        (take_all(&format!("{from}.dlq")).await, take_all(&format!("{to}.dlq")).await);
    assert_eq!((originals.len(), copies.len()), (2, 2));
    for (original, copy) in originals.iter().zip(&copies) {
        assert_eq!((original.body(), original.properties()), (copy.body(), copy.properties()));
    }
}

#[tokio::test]
async fn what_the_broker_would_act_on_moves_into_headers() {
    let queue = work_queue().await;
    let line = r#"{"routing_key":"first","properties":{"expiration":"1","user_id":"other"},"headers":[["CC",{"array":[{"string":"return"}]}]],"body":"x"}"#;
    run_with(&format!("dlq import {queue}"), format!("\u{feff}\r\n{line}\r\n")).ok();

    let copy = take_all(&format!("{queue}.dlq")).await.remove(0);
    let Properties {
        expiration: None,
        user_id: None,
        message_id: None,
        headers: Some(headers),
        ..
    } = copy.properties()
    else {
        panic!("{:?}", copy.properties());
    };
    assert_eq!(headers.get("x-broker-kit-user-id"), Some("other".into()));
    assert_eq!(headers.get("x-broker-kit-routing-key"), Some("first".into()));
    assert_eq!(headers.get("x-broker-kit-cc"), Some((&Array::from_iter(["return"])).into()));
    assert_eq!(depth(&queue).await, 0);
}

#[tokio::test]
async fn a_damaged_file_imports_nothing_and_a_damaged_stream_says_how_far_it_came() {
    let (queue, file) = (work_queue().await, tempfile::NamedTempFile::new().unwrap());
    for (damaged, cause) in [
        (r#"{"body":"cut of"#, "EOF"),
        (r#"{"Body":"x"}"#, "unknown field `Body`"),
        (r#"{"body":{"base64":"!"}}"#, "base64"),
        (r#"{"raw_headers":"\u0001nU","body":""}"#, "raw_headers"),
        (r#"{"headers":[["n",{"u8":300}]],"body":""}"#, "300"),
    ] {
        std::fs::write(&file, format!("{{\"body\":\"fine\"}}\n{damaged}")).unwrap();
        run(&format!("dlq import {queue} {}", file.path().display()))
            .fails("nothing was imported: line 2")
            .fails(cause);
    }
    assert_eq!(depth(&format!("{queue}.dlq")).await, 0);
    run_with(&format!("dlq import {queue}"), std::fs::read(&file).unwrap())
        .fails("nothing after line 1 was sent");
    assert_eq!(depth(&format!("{queue}.dlq")).await, 1);
}

#[tokio::test]
async fn a_killed_export_leaves_the_dlq_whole() {
    let queue = work_queue().await;
    fill_dlq(&queue, 2000);
    // Nobody reads the pipe, so the export stands still midway.
    let mut export =
        kit(&format!("dlq export {queue}")).stdout(std::process::Stdio::piped()).spawn().unwrap();
    broker_kit_tests::eventually("it holds messages", async || {
        depth(&format!("{queue}.dlq")).await < 1500
    })
    .await;
    export.kill().unwrap();
    assert_eq!(export.wait().unwrap().code(), None);
    wait_for_depth(&format!("{queue}.dlq"), 2000).await;
}

#[tokio::test]
async fn headers_that_nest_past_our_limit_survive_the_round_trip() {
    let (from, to) = (work_queue().await, work_queue().await);
    let nest =
        |inner: Vec<u8>, _| [&b"A"[..], &(inner.len() as u32).to_be_bytes(), &inner].concat();
    let deep = [&b"\x04deep"[..], &(0..100).fold(b"V".to_vec(), nest)].concat();
    let headers = TableRef::validate_at_any_depth(&deep).unwrap();
    let dlq = format!("{from}.dlq");
    send(
        Publish::new("", &dlq, "x")
            .properties(Properties { headers: Some(headers), ..Properties::default() }),
    )
    .await;

    let export = run(&format!("dlq export {from}")).ok().out;
    assert!(export.contains("raw_headers"));
    run_with(&format!("dlq import {to}"), export).ok();
    let copy = take_all(&format!("{to}.dlq")).await.remove(0);
    assert_eq!(copy.properties().header("deep"), headers.get("deep"));
}
