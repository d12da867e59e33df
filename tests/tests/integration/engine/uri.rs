//! URIs.

use std::time::Duration;

use amqp_engine::{ConnectOptions, Credentials, Error, Heartbeat};

use super::support::*;

fn parse(uri: &str) -> ConnectOptions {
    uri.parse().unwrap_or_else(|error| panic!("{uri}: {error}"))
}

fn refusal(uri: &str) -> String {
    match uri.parse::<ConnectOptions>() {
        Err(Error::InvalidOptions(problem)) => problem.to_string(),
        other => panic!("{uri} gave {other:?}"),
    }
}

#[test]
fn each_part_is_decoded_once_and_absent_ones_take_their_defaults() {
    for (uri, user, password, host, port, virtual_host) in [
        ("amqp://bo%62:p%23w@h%6fst:9/a%2fb", "bob", "p#w", "host", 9, "a/b"),
        ("amqp://", "guest", "guest", "localhost", 5672, "/"),
        ("amqp://:@/", "", "", "localhost", 5672, ""),
        ("amqp://bob@", "bob", "guest", "localhost", 5672, "/"),
        ("amqp://:9", "guest", "guest", "localhost", 9, "/"),
        ("amqp:///v", "guest", "guest", "localhost", 5672, "v"),
        ("amqp://h/", "guest", "guest", "h", 5672, ""),
        ("amqp://h/%2f", "guest", "guest", "h", 5672, "/"),
        ("amqp://[::1]", "guest", "guest", "::1", 5672, "/"),
        ("amqp://u:%2540+a:b@h/%252f%40", "u", "%40+a:b", "h", 5672, "%2f@"),
        (" AMQPS://h\r\n", "guest", "guest", "h", 5671, "/"),
    ] {
        let options = parse(uri);
        assert_eq!(options.credentials, Credentials::plain(user, password), "{uri}");
        assert_eq!((&*options.host, options.port), (host, port), "{uri}");
        assert_eq!(options.virtual_host, virtual_host, "{uri}");
        assert_eq!(options.tls.is_some(), port == 5671, "{uri}");
    }
}

#[test]
fn the_query_sets_the_options() {
    let options = parse("amqp://h?heartbeat=5&connection_timeout=250&channel_max=7&frame_max=9000");
    assert_eq!(options.heartbeat, Heartbeat::Every(5 * SECOND));
    assert_eq!(options.connect_timeout, Duration::from_millis(250));
    assert_eq!((options.channel_max, options.frame_max), (7, 9000));
    assert_eq!(parse("amqp://h?heartbeat=0").heartbeat, Heartbeat::Off);
    let external = parse("amqps://h?auth_mechanism=EXTERNAL&auth_mechanism=plain");
    assert_eq!(external.credentials, Credentials::External);
}

#[test]
fn a_bad_uri_is_refused_with_the_cause() {
    for (uri, cause) in [
        ("amqp://h/a/b", "%2f"),
        ("http://h", "amqp://"),
        ("localhost:5672", "amqp://"),
        ("", "not a URI"),
        ("amqp://h:65536", "65535"),
        ("amqp://h/%ff", "UTF-8"),
        ("amqp://h?heartbeat=soon", "heartbeat"),
        ("amqp://h?hartbeat=5", "hartbeat"),
        ("amqp://h?cacertfile=ca.pem", "amqps://"),
        ("amqps://h?keyfile=key.pem", "certfile"),
        ("amqps://h?verify=no", "verify_peer"),
        ("amqps://h?password=x", "encrypted"),
    ] {
        assert!(refusal(uri).contains(cause), "{uri}: {}", refusal(uri));
    }
}

#[test]
fn an_unencoded_password_is_refused_and_never_quoted() {
    for password in [
        "a@hush", "a/hush", "a#hush", "a?hush", "12/hush", "1?hush", "a%hush", "a@b/hush",
        "a@b?hush",
    ] {
        let problem = refusal(&format!("amqp://user:{password}@host"));
        assert!(problem.contains("percent-encode") && !problem.contains("hush"), "{problem}");
    }
}
