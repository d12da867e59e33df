//! Running the command, and setting up queues for it.

use std::io::{Seek, Write};
use std::process::{Child, Command, Stdio};

use broker_kit::engine::{Channel, Connection, ConsumeOptions, Message, Publish};
use broker_kit::{Broker, Bytes};
use broker_kit_tests::{RabbitMq, unique, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

pub fn node() -> &'static RabbitMq {
    RabbitMq::shared()
}

/// The command with `line` split at spaces, aimed at the shared node.
pub fn kit(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_broker-kit"));
    command.env("AMQP_URL", node().url()).args(line.split_whitespace());
    command
}

pub fn run(line: &str) -> Ended {
    run_with(line, "")
}

pub fn run_with(line: &str, input: impl AsRef<[u8]>) -> Ended {
    Running::with_input(&mut kit(line), input.as_ref()).wait()
}

/// A process that is killed when this is dropped.
pub struct Running {
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self::with_input(command, b"")
    }

    pub fn with_input(command: &mut Command, input: &[u8]) -> Self {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        Self::reading(command, stdin.into())
    }

    pub fn reading(command: &mut Command, stdin: Stdio) -> Self {
        let [out, err] =
            [(); 2].map(|()| tempfile::Builder::new().append(true).tempfile().unwrap());
        let to = |file: &NamedTempFile| Stdio::from(file.as_file().try_clone().unwrap());
        let child = command.stdin(stdin).stdout(to(&out)).stderr(to(&err)).spawn().unwrap();
        Self { child, out, err }
    }

    /// `broker-kit work LINE -- sh -c SCRIPT`, once it consumes.
    pub fn worker(line: &str, script: &str) -> Self {
        let mut worker = Self::start(kit(&format!("work {line} -- sh -c")).arg(script));
        worker.wait_for("consuming \"");
        worker
    }

    pub fn out(&self) -> String {
        read(&self.out)
    }

    pub fn err(&self) -> String {
        read(&self.err)
    }

    /// Waits until it has printed `text` on either stream.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        wait_until(&format!("it prints {text:?}"), || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let printed = self.out() + &self.err();
            assert!(printed.contains(text) || !has_ended, "it ended without {text:?}:\n{printed}");
            printed.contains(text)
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn terminate(self) -> Ended {
        self.signal(Signal::TERM);
        self.wait()
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let limit = broker_kit_tests::PATIENCE * 3;
        broker_kit_tests::wait_until_within(limit, "it ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        Ended { code: self.child.wait().unwrap().code(), out: self.out(), err: self.err() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap()).into()
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ended {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// Checks that it failed, and said `cause`.
    #[track_caller]
    pub fn fails(self, cause: &str) -> Self {
        assert!(
            matches!(self.code, Some(1 | 2)) && self.err.contains(cause),
            "no {cause:?} in {self:#?}"
        );
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The last line, which is the report.
    pub fn json(&self) -> Value {
        self.json_lines().pop().unwrap()
    }
}

pub async fn channel() -> Channel {
    let connection = Connection::connect(&node().url().parse().unwrap()).await.unwrap();
    connection.open_channel().await.unwrap()
}

pub async fn send(publish: Publish<'_>) {
    channel().await.publish(&publish).await.unwrap().await.unwrap();
}

/// Declares a new work queue in our layout, without delay queues.
pub async fn work_queue() -> String {
    declare(broker_kit::Queue::quorum(unique("cli"))).await
}

pub async fn declare(queue: broker_kit::Queue) -> String {
    let broker = Broker::connect(node().url()).await.unwrap();
    let worker = broker.worker(queue).retry([]).start(|_: Bytes| async { Ok(()) }).await.unwrap();
    broker.shutdown().await;
    worker.queue()
}

/// Puts `count` messages into the DLQ, with the ids `m0` and so on, and the errors `even` and `odd`.
pub fn fill_dlq(queue: &str, count: u64) {
    let line = |n| {
        let text = |text: &str| json!({ "string": text });
        let headers = json!([
            ["x-broker-kit-exchange", text("events")],
            ["x-broker-kit-routing-key", text("created")],
            ["x-broker-kit-error", text(if n % 2 == 0 { "even" } else { "odd" })],
        ]);
        let properties = json!({ "message_id": format!("m{n}") });
        format!("{}\n", json!({ "properties": properties, "headers": headers, "body": "x" }))
    };
    run_with(&format!("dlq import {queue}"), (0..count).map(line).collect::<String>()).ok();
}

/// The queue's ready messages.
pub async fn depth(queue: &str) -> u32 {
    channel().await.inspect_queue(queue).await.unwrap().messages
}

pub async fn wait_for_depth(queue: &str, count: u32) {
    let channel = channel().await;
    let has_count = async || channel.inspect_queue(queue).await.unwrap().messages == count;
    broker_kit_tests::eventually(&format!("{queue} holds {count}"), has_count).await;
}

/// Removes and gives all that is ready in the queue.
pub async fn take_all(queue: &str) -> Vec<Message> {
    let (channel, mut messages) = (channel().await, Vec::new());
    let count = channel.inspect_queue(queue).await.unwrap().messages;
    let mut consumer = channel.consume(queue, &ConsumeOptions::new().prefetch(1000)).await.unwrap();
    for _ in 0..count {
        let (message, acker) = consumer.recv().await.unwrap().unwrap().into_parts();
        acker.ack().unwrap();
        messages.push(message);
    }
    channel.close().await.unwrap();
    messages
}

pub fn ids(messages: &[Message]) -> Vec<String> {
    messages.iter().map(|message| message.properties().message_id.unwrap().to_string()).collect()
}

/// Runs `peers.py` with `line` split at spaces.
pub fn python(line: &str) -> Running {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/peers.py");
    let mut python = broker_kit_tests::python();
    Running::start(
        python.env("AMQP_URL", node().url()).args(["-u", script]).args(line.split_whitespace()),
    )
}
