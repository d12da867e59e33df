//! Connecting and logging in.

use amqp_codec::method::{ConnectionClose, ConnectionStart, ConnectionUpdateSecret};
use amqp_codec::{Method, Secret};
use amqp_engine::machine::{Machine, Reader, Transmit};
use amqp_engine::{ConnectOptions, Connection, Credentials, Error, ReplyCode, Status, Value};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::scripted::{self, Greeting, Listener};
use broker_kit_tests::{RabbitMq, unique};
use bytes::Buf;
use tokio::net::TcpSocket;
use tokio::time::{Instant, sleep};

use super::support::*;

#[tokio::test]
async fn reserved_characters_in_the_password_and_the_virtual_host_reach_the_broker() {
    let (broker, user) = (RabbitMq::shared(), unique("user"));
    broker.add_user(&user, "p@ss/w#rd:%");
    broker.add_vhost(&format!("a/{user}"));
    broker.set_permissions(&user, &format!("a/{user}"), Permissions::ALL);

    let url = broker.url_for(&user, "p%40ss%2fw%23rd:%25", &format!("a%2f{user}"));
    let mut options: ConnectOptions = url.parse().unwrap();
    options.name = Some(user.clone());
    let connection = Connection::connect(&options).await.unwrap();

    let seen = broker.connections().into_iter().find(|seen| seen.name == user).unwrap();
    assert_eq!((seen.vhost, seen.heartbeat), (format!("a/{user}"), 30));
    let properties = connection.server_properties();
    assert_eq!(properties.get("product").and_then(Value::as_str), Some("RabbitMQ"));
}

#[tokio::test]
async fn a_name_is_resolved_to_the_address_that_listens() {
    // `localhost` is often ::1 first, where the broker does not listen.
    let options = ConnectOptions::new("localhost", RabbitMq::shared().address().port());
    Connection::connect(&options).await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn a_wrong_password_a_missing_virtual_host_and_a_dead_port_are_told_apart() {
    let broker = RabbitMq::shared();
    let connect = async |url: String| Connection::connect(&url.parse().unwrap()).await;
    assert_matches!(
        connect(broker.url_for("guest", "wrong", "%2f")).await,
        Err(Error::LoginRefused(_))
    );
    for missing in ["absent", ""] {
        assert_matches!(
            connect(broker.url_for("guest", "guest", missing)).await,
            Err(Error::VirtualHostRefused { name, .. }) if *name == *missing
        );
    }
    let bound_only = TcpSocket::new_v4().unwrap();
    bound_only.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    assert_matches!(
        connect(RabbitMq::url_at(bound_only.local_addr().unwrap())).await,
        Err(Error::Unreachable { .. })
    );
}

#[tokio::test]
async fn a_server_of_another_protocol_is_named_as_such() {
    let listener = Listener::bind().await;
    let options = listener.url().parse().unwrap();
    for (answer, hint) in [
        (&b"HTTP/1.1 400 Bad Request\r\n"[..], "that is HTTP"),
        (b"\x15\x03\x03\x00\x02\x02\x0a", "amqps://"),
        (b"AMQP\x03\x01\x00\x00", "AMQP"),
        (b"-ERR \x1b[2Junknown\r\n", "\\x1b"),
    ] {
        let (refused, _peer) = tokio::join!(Connection::connect(&options), async {
            let mut peer = listener.accept_raw().await;
            peer.send_bytes(answer).await;
            peer
        });
        assert_matches!(refused, Err(Error::NotAmqp(problem)) if problem.contains(hint));
    }
}

#[tokio::test(start_paused = true)]
async fn one_deadline_covers_the_whole_handshake() {
    let ((stream, mut peer), mut options) = (scripted::pair(), scripted::options());
    options.connect_timeout = 10 * SECOND;
    let start = Instant::now();
    let (connected, ()) = tokio::join!(Connection::connect_over(stream, &options), async {
        sleep(4 * SECOND).await;
        let mut login = peer.greet(&Greeting::default()).await;
        sleep(4 * SECOND).await;
        peer.tune(&Greeting::default(), &mut login).await;
        peer.expect_hang_up().await;
    });
    assert_matches!(connected, Err(Error::Timeout(_)));
    assert_elapsed(start, 10 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn the_client_asks_for_the_events_that_are_otherwise_silent() {
    let (_connection, _peer, login) =
        scripted::connect_with(&scripted::options(), &Greeting::default()).await;
    assert_eq!((&*login.mechanism, &*login.response), ("PLAIN", &b"\0guest\0guest"[..]));
    let capabilities = login.properties.get("capabilities").and_then(Value::as_table).unwrap();
    for name in ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"] {
        assert_eq!(capabilities.get(name), Some(Value::Bool(true)), "{name}");
    }
}

#[tokio::test]
async fn a_mechanism_that_the_broker_lacks_is_a_refused_login() {
    let mut options = options();
    options.credentials = Credentials::External;
    // Without TLS there is no certificate to log in with.
    assert_matches!(Connection::connect(&options).await, Err(Error::LoginRefused(_)));
}

#[tokio::test]
async fn a_live_connection_takes_a_new_secret() {
    let real = Real::classic().await;
    real.connection.update_secret("guest", "renewed").await.unwrap();
    real.assert_usable().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_secret_ends_the_connection_with_the_brokers_reason() {
    let Script { connection, mut peer, channel: _channel } = Script::start().await;
    let (updated, ()) = tokio::join!(connection.update_secret("token", "expiry"), async {
        let update =
            ConnectionUpdateSecret { new_secret: Secret::new(b"token"), reason: "expiry".into() };
        peer.expect(0, Method::from(update)).await;
        peer.close_connection(ReplyCode::NOT_ALLOWED, "New secret was refused").await;
    });
    assert_matches!(updated, Err(Error::ConnectionClosed(why)) if why.code == ReplyCode::NOT_ALLOWED);
    assert_matches!(connection.status(), Status::Closed(Error::ConnectionClosed(_)));
}

#[tokio::test]
async fn the_brokers_reason_is_read_although_a_write_fails_first() {
    let listener = Listener::bind().await;
    let (options, greeting) = (listener.url().parse().unwrap(), Greeting::default());
    let (connection, (mut peer, _)) =
        tokio::join!(Connection::connect(&options), listener.accept(&greeting));
    let connection = connection.unwrap();
    // The peer leaves this unread, so that its hang-up is a reset.
    let unanswered = tokio::time::timeout(SECOND / 20, connection.open_channel());
    assert!(unanswered.await.is_err());

    // Nothing yields from here to the next write, so the runtime has heard of neither.
    let (code, cause) = (ReplyCode::CONNECTION_FORCED, Default::default());
    peer.send(0, ConnectionClose { code, text: "shutdown".into(), cause }).await;
    drop(peer);
    assert_matches!(connection.open_channel().await, Err(Error::ConnectionClosed(_)));
}

#[tokio::test]
async fn secrets_show_in_no_debug_output_log_or_error() {
    let (broker, user, logs) = (RabbitMq::shared(), unique("user"), Logs::capture());
    broker.add_user(&user, "hush-right");
    broker.set_permissions(&user, "/", Permissions::ALL);
    let with = |password, host| broker.url_for(&user, password, host).parse().unwrap();

    let options: ConnectOptions = with("hush-right", "%2f");
    let connection = Connection::connect(&options).await.unwrap();
    let channel = connection.open_channel().await.unwrap();
    let updated = connection.update_secret("hush-right", "renewed").await;
    let mut shown = format!("{options:?} {connection:?} {channel:?} {updated:?}");
    connection.close().await.unwrap();
    for options in [with("hush-wrong", "%2f"), with("hush-right", "absent"), with("hush%00", "")] {
        let error = Connection::connect(&options).await.unwrap_err();
        shown += &format!("{error} {error:?}");
    }

    assert!(logs.text().contains("connection ended"), "{}", logs.text());
    shown += &logs.text();
    assert!(!shown.contains("hush"), "{shown}");
}

#[test]
fn the_state_machine_does_not_show_the_password_that_it_is_about_to_send() {
    let mut options = scripted::options();
    options.credentials = Credentials::plain("user", "hush");
    let (mut machine, mut reader) = (Machine::new(&options), Reader::new());
    let start =
        ConnectionStart { version_minor: 9, mechanisms: "PLAIN".into(), ..Default::default() };
    start.encode(0, amqp_codec::FrameMax::MIN, reader.buffer()).unwrap();
    let (mut commands, now) = (Vec::new(), std::time::Instant::now());
    reader.read(&mut commands).unwrap();
    machine.handle_input(commands, now);
    assert!(!format!("{machine:?}").contains("hush"));

    let mut transmit = Transmit::default();
    machine.poll_transmit(now, &mut transmit);
    assert!(transmit.chunk().escape_ascii().to_string().contains("hush"));
    assert!(!format!("{transmit:?}").contains("hush"));
}
