//! The first connect, several nodes, and credentials that change.

use broker_kit::engine::Error as Amqp;
use broker_kit::engine::codec::Method;
use broker_kit::engine::codec::method::ConnectionUpdateSecret;
use broker_kit::{BoxError, Broker, Error, Event, Login, Role, millis, secs};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::scripted::{Greeting, Listener};
use broker_kit_tests::{RabbitMq, assert_matches, eventually, soon, unique};

use crate::support::*;

#[tokio::test]
async fn a_wrong_password_or_virtual_host_fails_the_first_connect_at_once() {
    let rabbit = RabbitMq::shared();
    let connect = |url| soon(Broker::builder().uri(url).connect_timeout(secs(600)).connect());

    let error = connect(rabbit.url_for("guest", "hunter2", "%2f")).await.unwrap_err();
    assert!(!format!("{error} {error:?}").contains("hunter2"));
    assert_matches!(error, Error::Amqp(Amqp::LoginRefused(_)));
    let error = connect(rabbit.url_for("guest", "guest", "nowhere")).await.unwrap_err();
    assert_matches!(error, Error::Amqp(Amqp::VirtualHostRefused { .. }));
}

#[tokio::test]
async fn bad_settings_are_refused_and_no_secret_shows() {
    assert_matches!(Broker::builder().connect().await, Err(Error::Setting { setting: "uri", .. }));
    assert_matches!(Broker::connect("not a uri").await, Err(Error::Amqp(Amqp::InvalidOptions(_))));
    let builder = Broker::builder().uri("amqp://me:hunter2@mq.invalid");
    assert!(!format!("{builder:?} {:?}", Login::new("me", "hunter2")).contains("hunter2"));
}

#[tokio::test]
async fn the_first_connect_waits_for_a_broker_that_starts_late() {
    let (proxy, url) = proxy();
    proxy.refuse();
    let mut connecting = tokio::spawn(Broker::connect(url));
    still_waits(&mut connecting).await;
    proxy.accept();
    assert!(soon(connecting).await.unwrap().unwrap().health().is_ready());
}

#[tokio::test]
async fn the_first_connect_gives_up_at_its_deadline_and_names_the_cause() {
    let (proxy, url) = proxy();
    let connect = || Broker::builder().uri(&url).connect_timeout(millis(300)).connect();
    proxy.stall(Direction::Both);
    assert_matches!(ends_after(millis(300), connect()).await, Err(Error::Amqp(Amqp::Timeout(_))));
    proxy.refuse();
    let refused = ends_after(millis(300), connect()).await;
    assert_matches!(refused, Err(Error::Amqp(Amqp::Unreachable { .. })));
}

#[tokio::test]
async fn dead_and_silent_nodes_do_not_hold_up_a_live_one() {
    let [(dead, first), (silent, second), (_live, third)] = [proxy(), proxy(), proxy()];
    dead.refuse();
    silent.stall(Direction::Both);
    let connect =
        || Broker::builder().uri(&first).uri(&second).uri(&third).connect_timeout(secs(20));
    let brokers: tokio::task::JoinSet<_> = (0..8).map(|_| connect().connect()).collect();
    assert!(brokers.join_all().await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn clients_spread_over_the_nodes_and_move_when_theirs_dies() {
    let [(first, first_url), (second, second_url)] = [proxy(), proxy()];
    let mut brokers = Vec::new();
    while first.counts().open == 0 || second.counts().open == 0 {
        assert!(brokers.len() < 40, "all chose the same node");
        brokers.push(Broker::builder().uri(&first_url).uri(&second_url).connect().await.unwrap());
    }
    begin_outage(&first);
    let have_moved = async || {
        second.counts().open == brokers.len() as u64
            && brokers.iter().all(|broker| broker.health().is_ready())
    };
    eventually("all are on the second node", have_moved).await;
}

#[tokio::test]
async fn connections_are_apart_by_role_and_open_when_first_needed() {
    let rig = Rig::new().await;
    let roles = || rig.connections().into_iter().map(|(role, _)| role).collect::<Vec<_>>();
    rig.worker().start(fail_for_good).await.unwrap();
    assert_eq!(roles(), ["(consume)"]);
    rig.publisher().await.publish("key", "x").await.unwrap();
    rig.take(&rig.dlq()).await;
    assert_eq!(roles(), ["(consume)", "(publish)", "(retry)"]);
}

#[tokio::test]
async fn dropping_every_handle_closes_the_connections_and_ends_every_task() {
    let (proxy, url) = proxy();
    let builder = Broker::builder().uri(url).liveness_timeout(millis(400));
    let rig = Rig::on(RabbitMq::shared(), builder).await;
    let mut events = rig.broker.events();
    let topology = broker_kit::Topology::new().exchange(rig.exchange());
    rig.broker.declare(topology).await.unwrap();
    let worker = rig.worker().start(fail_for_good).await.unwrap();
    rig.publisher().await.publish("key", "x").await.unwrap();
    rig.take(&rig.dlq()).await;
    worker.stop().await;

    drop((worker, rig));
    soon(async { while events.recv().await.is_some() {} }).await;
    let runtime = tokio::runtime::Handle::current().metrics();
    eventually("nothing is left", async || {
        proxy.counts().open + runtime.num_alive_tasks() as u64 == 0
    })
    .await;
}

#[tokio::test]
async fn the_provider_is_asked_at_each_connect_and_its_failures_are_retried() {
    let (rabbit, user, asked) = (RabbitMq::shared(), unique("rotating"), Seen::new());
    rabbit.add_user(&user, "secret-3");
    rabbit.set_permissions(&user, "/", Permissions::ALL);
    let provider = {
        let (user, asked) = (user.clone(), asked.clone());
        move || {
            std::future::ready(match asked.push(()) {
                1 => Err(BoxError::from("the vault is sealed")),
                2 => panic!("the vault is on fire"),
                turn => Ok(Login::new(&user, if turn == 3 { "secret-3" } else { "rotated" })),
            })
        }
    };
    let rig = Rig::with(|builder| builder.credentials_provider(provider)).await;
    let mut events = rig.broker.events();

    rabbit.add_user(&user, "rotated");
    rabbit.close_connections_named(&rig.queue);
    event(&mut events, |event| matches!(event, Event::Connected { role: Role::Consume, .. })).await;
    let is_in = async || rabbit.connections().iter().any(|connection| connection.user == user);
    eventually("the provider's user is logged in", is_in).await;
}

#[tokio::test]
async fn a_secret_is_renewed_on_the_live_connection_before_it_expires() {
    let (listener, asked) = (Listener::bind().await, Seen::new());
    let provider = move || {
        std::future::ready(match asked.push(()) {
            2 => Err(BoxError::from("the vault is sealed")),
            turn => Ok(Login::new("me", format!("token-{turn}")).valid_for(millis(300))),
        })
    };
    let connect = Broker::builder().uri(listener.url()).credentials_provider(provider).connect();
    let greeting = Greeting::default();
    let (_broker, (mut peer, login)) = tokio::join!(connect, listener.accept(&greeting));
    assert_eq!(login.response, b"\0me\0token-1");

    for token in ["token-3", "token-4"] {
        let sent = peer.answer(0, ConnectionUpdateSecret::ID).await;
        assert_matches!(sent.method(), Method::ConnectionUpdateSecret(update) if update.new_secret.expose() == token.as_bytes());
    }
}
