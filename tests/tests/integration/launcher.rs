//! The launcher does to real servers what it says, as another client (pika) sees it.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use broker_kit_tests::launcher::{Alarm, Permissions, QueueCounts, Tls};
use broker_kit_tests::{
    Cluster, Postgres, RabbitMq, Redis, eventually, python, unique, wait_until,
};

/// A child process that a test talks to by lines.
struct Talker {
    child: Child,
    lines: BufReader<ChildStdout>,
}

impl Talker {
    fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap());
        Self { child, lines }
    }

    /// Runs `script` with pika imported, `url` and `name` set, and `connect()` giving a channel.
    fn pika(url: &str, name: &str, script: &str) -> Self {
        let prelude = "
import signal, ssl, sys, pika
signal.alarm(60)  # so that a test that waits for a line fails instead of hanging
url, name = sys.argv[1:]
parameters = pika.URLParameters(url)
parameters.client_properties = {'connection_name': name}
def connect() -> pika.channel.Channel:
    channel = pika.BlockingConnection(parameters).channel()
    channel.confirm_delivery()
    return channel
def quorum() -> pika.channel.Channel:
    channel = connect()
    channel.queue_declare(name, durable=True, arguments={'x-queue-type': 'quorum'})
    return channel
";
        Self::spawn(python().args(["-u", "-c", &format!("{prelude}{script}"), url, name]))
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.lines.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }
}

impl Drop for Talker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn listens(address: SocketAddr) -> bool {
    TcpStream::connect(address).is_ok()
}

#[tokio::test]
async fn counts_queues_and_closes_connections_from_inside_a_runtime() {
    let broker = RabbitMq::shared();
    for kind in ["quorum", "classic"] {
        let name = unique("it's \"é\", quoted;");
        assert_eq!(broker.queue(&name), None);
        let script = format!(
            "
channel = connect()
channel.queue_declare(name, durable=True, arguments={{'x-queue-type': '{kind}'}})
for _ in range(5): channel.basic_publish('', name, b'')
channel.basic_qos(prefetch_count=2)
channel.basic_consume(name, lambda *_: None)
print('consuming')
try: channel.start_consuming()
except pika.exceptions.ConnectionClosedByBroker as closed: print(closed.reply_code)"
        );
        let mut client = Talker::pika(&broker.url(), &name, &script);
        assert_eq!(client.line(), "consuming");
        let counts = |ready, unacked, consumers| Some(QueueCounts { ready, unacked, consumers });
        eventually("two are unacked", async || broker.queue(&name) == counts(3, 2, 1)).await;

        let connections = broker.connections();
        let ours = connections.iter().find(|connection| connection.name == name).unwrap();
        assert_eq!((&*ours.user, &*ours.vhost, ours.channels), ("guest", "/", 1));
        assert_eq!(broker.close_connections_named(&name), 1);
        assert_eq!(client.line(), "320");
        eventually("all are back", async || broker.queue(&name) == counts(5, 0, 0)).await;
        broker.delete_queue(&name);
        assert_eq!(broker.queue(&name), None);
    }
}

#[test]
fn adds_users_vhosts_and_permissions() {
    let broker = RabbitMq::shared();
    let (user, vhost) = (unique("user"), unique("vhost"));
    broker.add_user(&user, "old");
    broker.add_user(&user, "secret");
    broker.add_vhost(&vhost);
    broker.set_permissions(&user, &vhost, Permissions { configure: "^mine$", ..Permissions::ALL });
    let script = "
channel = connect()
print(channel.queue_declare('mine', durable=True).method.queue)
try: channel.queue_declare('theirs', durable=True)
except pika.exceptions.ChannelClosedByBroker as closed: print(closed.reply_code)";
    let mut client = Talker::pika(&broker.url_for(&user, "secret", &vhost), "", script);
    assert_eq!([client.line(), client.line()], ["mine", "403"]);
    assert!(broker.queue_in(&vhost, "mine").is_some());
    assert!(broker.ctl(&["list_vhosts"]).contains(&vhost));
}

#[test]
#[should_panic(expected = "badarith")]
fn a_failed_eval_names_its_cause() {
    assert_eq!(RabbitMq::shared().eval("X = 20, {ok, X + 1}"), "{ok,21}");
    RabbitMq::shared().eval("1 / length([])");
}

#[test]
fn a_client_certificate_logs_in_by_its_common_name() {
    let broker = RabbitMq::shared();
    let Tls { ca, client_certificate, client_key, .. } = broker.tls();
    let script = format!(
        "
context = ssl.create_default_context(cafile={ca:?})
context.load_cert_chain({client_certificate:?}, {client_key:?})
parameters.ssl_options = pika.SSLOptions(context, 'localhost')
parameters.credentials = pika.credentials.ExternalCredentials()
channel = connect()
print('connected')
input()"
    );
    let name = unique("external");
    let mut client = Talker::pika(&format!("amqps://{}", broker.tls_address()), &name, &script);
    assert_eq!(client.line(), "connected");
    let ours = broker.connections().into_iter().find(|connection| connection.name == name);
    assert_eq!(ours.unwrap().user, Tls::CLIENT_NAME);
}

#[test]
fn a_node_of_ones_own_is_configured_alarmed_frozen_and_restarted() {
    let timeout = Duration::from_secs(2);
    let broker = RabbitMq::builder().mutual_tls().consumer_timeout(timeout).launch().unwrap();
    let setting = |key| broker.eval(&format!("application:get_env(rabbit, {key})"));
    assert_eq!(setting("consumer_timeout"), "{ok,2000}");
    assert_eq!(setting("channel_tick_interval"), "{ok,500}");
    assert!(setting("ssl_options").contains("{fail_if_no_peer_cert,true}"));

    for alarm in [Alarm::Memory, Alarm::Disk] {
        broker.raise_alarm(alarm);
        let script = "quorum().basic_publish('', name, b''); print('confirmed')";
        let mut client = Talker::pika(&broker.url(), "kept", script);
        wait_until("the publisher is blocked", || {
            broker.connections().iter().any(|connection| connection.state == "blocked")
        });
        broker.clear_alarm(alarm);
        assert_eq!(client.line(), "confirmed");
    }

    let script = "
channel = connect()
print('connected')
try: channel.connection.sleep(60)
except pika.exceptions.ConnectionClosedByBroker as closed: print(closed.reply_code)";
    let mut client = Talker::pika(&broker.url(), "idle", script);
    assert_eq!(client.line(), "connected");
    assert!(broker.close_all_connections() >= 1);
    assert_eq!(client.line(), "320");

    broker.freeze();
    let mut stream = TcpStream::connect(broker.address()).unwrap();
    stream.write_all(b"AMQP\0\0\x09\x01").unwrap();
    stream.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    broker.thaw();
    stream.set_read_timeout(Some(broker_kit_tests::PATIENCE)).unwrap();
    stream.read_exact(&mut [0]).unwrap();
    drop(stream);

    for end in [RabbitMq::stop, RabbitMq::kill] {
        end(&broker);
        wait_until("the port is closed", || !listens(broker.address()));
        broker.start();
        let script = "print(quorum().queue_declare(name, passive=True).method.message_count)";
        wait_until("the messages are back", || {
            Talker::pika(&broker.url(), "kept", script).line() == "2"
        });
    }

    let (address, authority) = (broker.address(), broker.tls().ca.clone());
    drop(broker);
    assert!(!listens(address) && !authority.exists());
}

#[test]
fn a_cluster_elects_another_leader_after_a_partition_and_a_kill() {
    let cluster = Cluster::launch().unwrap();
    let publish = |node: usize| {
        let script = "quorum().basic_publish('', name, b''); print('confirmed')";
        assert_eq!(Talker::pika(&cluster.node(node).url(), "work", script).line(), "confirmed");
    };
    publish(0);
    let first = cluster.leader("work");
    cluster.partition(first);
    let second = cluster.leader("work");
    assert_ne!(second, first);
    publish(second);
    cluster.heal(first);

    let second = cluster.leader("work");
    cluster.node(second).kill();
    let third = cluster.leader("work");
    assert_ne!(third, second);
    publish(third);
    assert_eq!(cluster.node(third).queue("work").unwrap().ready, 3);
}

fn with_broker(script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_with-broker"));
    command.args(["sh", "-c", script]).env_remove("AMQP_URL");
    command
}

#[test]
fn nothing_is_left_after_kill_9_even_when_a_pull_failed_first() {
    let scratch = std::env::temp_dir().join(unique("broker-kit-leftovers"));
    std::fs::create_dir(&scratch).unwrap();
    // A proxy that refuses connections stands for a registry that cannot be reached.
    let nobody = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let registry = broker_kit_tests::Proxy::start(nobody.local_addr().unwrap()).unwrap();
    registry.refuse();
    let mut launcher = Talker::spawn(
        with_broker(r#"echo "$AMQP_URL"; read _"#)
            .env("TMPDIR", &scratch)
            .env("BROKER_KIT_SERVERS", "auto")
            .env("RABBITMQ_IMAGE", format!("{}/rabbitmq", registry.address())),
    );
    let address = launcher.line().split(['@', '/']).nth(3).unwrap().parse().unwrap();
    // The VM, epmd and the guards of their files all have the directory in their environment.
    let processes = || {
        let marker = scratch.to_str().unwrap();
        let environments = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        environments
            .filter_map(|process| std::fs::read(process.path().join("environ")).ok())
            .filter(|environment| String::from_utf8_lossy(environment).contains(marker))
            .count()
    };
    assert!(listens(address));
    assert!(!cfg!(target_os = "linux") || processes() > 3);

    drop(launcher);
    wait_until("the broker is gone", || !listens(address) && processes() == 0);
    wait_until("its files are gone", || std::fs::remove_dir(&scratch).is_ok());
}

#[test]
fn with_broker_uses_amqp_url_and_passes_on_the_exit_code() {
    let url = RabbitMq::shared().url();
    let output =
        with_broker(r#"printf %s "$AMQP_URL"; exit 7"#).env("AMQP_URL", &url).output().unwrap();
    assert_eq!((output.status.code(), output.stdout), (Some(7), url.into_bytes()));
}

#[test]
fn redis_keeps_its_data_over_a_kill() {
    let redis = Redis::launch().unwrap();
    redis.command(&["SET", "key", "kept"]);
    redis.kill();
    wait_until("the port is closed", || !listens(redis.address()));
    redis.start();
    assert_eq!(redis.command(&["GET", "key"]), "kept");
}

#[test]
fn postgres_keeps_its_data_over_a_kill() {
    let postgres = Postgres::launch().unwrap();
    postgres.query("CREATE TABLE kept AS SELECT 1 AS number, 'one' AS word");
    postgres.kill();
    wait_until("the port is closed", || !listens(postgres.address()));
    postgres.start();
    assert_eq!(postgres.query("SELECT * FROM kept"), "1|one");
}

#[test]
fn python_has_the_other_clients() {
    assert!(python().args(["-c", "import pika, rabbitkit"]).status().unwrap().success());
}
