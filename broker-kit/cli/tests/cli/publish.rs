//! `publish`

use std::io::Write;

use broker_kit::engine::Overflow;
use broker_kit::{Binding, Exchange, Queue, Unpacker};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::unique;

use crate::support::*;

async fn bodies(queue: &str) -> Vec<Vec<u8>> {
    take_all(queue).await.iter().map(|message| message.body().to_vec()).collect()
}

#[tokio::test]
async fn lines_arrive_in_order_however_the_file_was_saved() {
    let queue = work_queue().await;
    for input in ["a\n b \nü\n", "\u{feff}a\r\n\r\n b \r\n  \r\nü", "a\r b \rü\r"] {
        let ended = run_with(&format!("publish -k {queue} -H region=a=b --json"), input).ok();
        assert_eq!(ended.json()["confirmed"], 3);
        let messages = take_all(&queue).await;
        assert_eq!(
            messages.iter().map(|message| message.body()).collect::<Vec<_>>(),
            ["a", " b ", "ü"]
        );
        assert_eq!(messages[2].properties().header("region"), Some("a=b".into()));
    }
}

#[tokio::test]
async fn what_is_not_text_is_refused_as_lines_and_sent_unchanged_as_a_whole() {
    let (queue, input) = (work_queue().await, b"fine\n\xff\xfeb\0\r\nnever");
    run_with(&format!("publish -k {queue}"), input)
        .fails("nothing after line 1 was sent: line 2: it is not UTF-8");
    run_with(&format!("publish -k {queue} --whole"), input).ok();
    assert_eq!(bodies(&queue).await, [&b"fine"[..], input]);
}

#[tokio::test]
async fn it_names_the_lines_that_did_not_arrive() {
    let full = Queue::classic(unique("full")).max_length(2).overflow(Overflow::RejectPublish);
    channel().await.declare_queue(&full).await.unwrap();
    let ended = run_with(&format!("publish -k {}", full.name), "a\nb\n\nc\nd\n")
        .fails("lines 4-5: the broker refused");
    assert_eq!(ended.out, "2 published, 2 failed\n");

    let ended = run_with("publish -e amq.direct -k nowhere --json", "a\n").fails("1 of 1");
    assert_eq!(ended.json_lines()[0]["outcome"], "unroutable");
    run_with("publish -e missing -k any", "a\n").fails("there is no exchange \"missing\"");
    run("publish -k any no-such-file").fails("cannot open \"no-such-file\"");
}

#[tokio::test]
async fn packs_keep_order_and_are_routed_by_their_headers() {
    let (queue, channel) = (work_queue().await, channel().await);
    channel.declare_exchange(&Exchange::headers(&queue)).await.unwrap();
    channel.bind(&Binding::queue(&queue, &queue, "").argument("region", "eu")).await.unwrap();
    let lines: Vec<_> = (0..2000).map(|n| n.to_string()).collect();
    run_with(&format!("publish -e {queue} -k any -H region=eu --pack"), lines.join("\n")).ok();

    let messages = take_all(&queue).await;
    assert!(messages.len() < lines.len());
    let unpack =
        |message| Unpacker::new(message).map_or_else(|_| vec![message.clone()], Iterator::collect);
    assert_eq!(
        messages.iter().flat_map(unpack).map(|item| item.into_body()).collect::<Vec<_>>(),
        lines
    );
}

#[tokio::test]
async fn it_gives_up_on_an_open_stream_when_the_exchange_is_forbidden() {
    let user = unique("reader");
    node().add_user(&user, "secret");
    node().set_permissions(&user, "/", Permissions { write: "^$", ..Permissions::ALL });
    let mut command =
        kit(&format!("publish -k any --url {}", node().url_for(&user, "secret", "%2f")));
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"first\n").unwrap();
    let ended = Running::reading(&mut command, reader.into()).wait();
    ended
        .fails("line 1: the broker refused the message: 403")
        .fails("nothing after line 1 was sent");
}
