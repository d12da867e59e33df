//! Reading files, as RabbitMQ writes them and as people save them.

use super::*;

#[test]
fn real_exports_give_the_findings_of_their_source_however_they_are_saved() {
    for name in ["shop.json", "exports/3.10.8.json", "exports/3.13.7.json", "exports/4.2.5.json"] {
        let text = std::fs::read_to_string(fixture(name)).unwrap();
        let windows = format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(found(Severity::Error, bytes), SHOP_ERRORS, "{name}");
        }
        assert!(found(Severity::Warning, &text).contains(&"all-access shop".into()), "{name}");
    }
}

#[test]
fn a_file_that_would_be_misread_is_refused_with_the_cause() {
    for (file, cause) in [
        (&b""[..], "not JSON"),
        (b"{\"queues\": [\n{},]}", "line 2"),
        (b"{\"queues\": [\"caf\xe9\"]}", "not UTF-8"),
        (br#"{"name": "a package"}"#, "no \"queues\""),
        (br#"{"Queues": [], "users": []}"#, "write \"queues\""),
        (br#"{"queues": [{"name": "a", "autoDelete": true}]}"#, "write \"auto_delete\""),
        (br#"{"queues": [{"name": "a", "durable": "false"}]}"#, "expected a boolean"),
        (br#"{"queues": [{"name": "a"}, {"name": "a", "durable": false}]}"#, "defined twice"),
        (br#"{"queues": [{"name": "a"}, {"name": "b", "vhost": "/"}]}"#, "no \"vhost\""),
    ] {
        let error = Definitions::parse(file).unwrap_err().to_string();
        assert!(error.contains(cause), "no {cause:?} in {error:?}");
    }
}

#[test]
fn secrets_are_not_kept() {
    let file = br#"{"users": [{"name": "a", "password": "s3cret"}], "parameters":
        [{"component": "shovel", "name": "b", "value": {"src-uri": "amqp://a:s3cret@h"}}]}"#;
    assert!(!format!("{:?}", Definitions::parse(file).unwrap()).contains("s3cret"));
}
