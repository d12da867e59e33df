//! Handling a message by running another program.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use amqp_engine::{ShortStr, TableRef, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};

use crate::{Error, Failure, Message, millis};

/// `EX_TEMPFAIL` in sysexits.h.
const RETRY_STATUS: i32 = 75;

/// Leaves room for the exit status in the error that a dead letter keeps.
const TAIL_BYTES: usize = 900;

/// How long to read on after the exit. A process that it left behind may hold the pipe open.
const LAST_WORDS: Duration = millis(200);

/// Well under the size at which the system refuses a variable, and with it the program.
const MAX_VARIABLE_BYTES: usize = 64 << 10;

const HEADER_PREFIX: &str = "AMQP_HEADER_";

/// A program that handles one message on each run. No shell stands in between.
///
/// The body is its standard input, and the metadata its environment: `AMQP_MESSAGE_ID`,
/// `AMQP_ROUTING_KEY`, `AMQP_ATTEMPT`, `AMQP_HEADER_<NAME>` and so on. Exit status 0 is a success
/// and 75 a transient failure. Any other end is a permanent failure, with the tail of standard
/// error as the reason.
///
/// ```no_run
/// # use broker_kit::{Broker, Message, admin::Program};
/// # async fn run(broker: Broker) -> Result<(), broker_kit::Error> {
/// let resize = Program::new("convert", ["-", "-resize", "50%", "small.png"])?;
/// broker.worker("images").start(|message: Message| async move { resize.run(&message).await }).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
}

impl Program {
    /// Fails if there is no such program, which would otherwise fail every message.
    pub fn new(
        name: impl Into<OsString>,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> Result<Self, Error> {
        let name = name.into();
        if !can_run(&name) {
            return Err(Error::setting(
                "command",
                format!("{name:?} is not an executable file, or is not on the PATH"),
            ));
        }
        Ok(Self { name, arguments: arguments.into_iter().map(Into::into).collect() })
    }

    /// Runs it on `message`. Its output goes where this process's does. If this future is dropped,
    /// as at a time-out, the program is killed with all that it started.
    pub async fn run(&self, message: &Message) -> Result<(), Failure> {
        let mut command = Command::new(&self.name);
        command
            .args(&self.arguments)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        describe(message, &mut command);
        // Ctrl-C reaches the terminal's whole group, and must not fail the messages that it drains.
        #[cfg(unix)]
        command.process_group(0);
        let cannot_run =
            |cause: io::Error| Failure::transient(format!("cannot run {:?}: {cause}", self.name));
        let mut child = Group(command.spawn().map_err(cannot_run)?);

        let (stdin, stderr) = (child.0.stdin.take(), child.0.stderr.take());
        let mut tail = Vec::new();
        let status = {
            let feed = async {
                if let Some(mut stdin) = stdin {
                    let _need_not_be_read = stdin.write_all(message.body()).await;
                }
            };
            let mut talk = pin!(async { tokio::join!(feed, pass_on(stderr, &mut tail)) });
            tokio::select! {
                status = child.0.wait() => {
                    let _ = tokio::time::timeout(LAST_WORDS, talk).await;
                    status
                }
                _ = &mut talk => child.0.wait().await,
            }
        };

        let status = status.map_err(cannot_run)?;
        let reason = || match last_words(&tail) {
            words if words.is_empty() => status.to_string(),
            words => format!("{status}: {words}"),
        };
        match status.code() {
            Some(0) => Ok(()),
            Some(RETRY_STATUS) => Err(Failure::transient(reason())),
            _ => Err(Failure::permanent(reason())),
        }
    }
}

/// Kills a child that is still running, with its process group.
struct Group(Child);

#[cfg(unix)]
impl Drop for Group {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

#[cfg(unix)]
fn can_run(name: &OsStr) -> bool {
    use std::os::unix::fs::PermissionsExt;
    let is_executable = |path: &Path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if name.as_encoded_bytes().contains(&b'/') {
        return is_executable(name.as_ref());
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&path).any(|folder| is_executable(&folder.join(name)))
}

/// Other systems have their own ways to find a program.
#[cfg(not(unix))]
fn can_run(name: &OsStr) -> bool {
    !Path::new(name).is_dir()
}

/// Copies the program's standard error to ours, and keeps its end.
async fn pass_on(stderr: Option<ChildStderr>, tail: &mut Vec<u8>) {
    let Some(mut stderr) = stderr else { return };
    let (mut chunk, mut ours) = (vec![0; 64 << 10], tokio::io::stderr());
    while let Ok(count @ 1..) = stderr.read(&mut chunk).await {
        tail.extend_from_slice(&chunk[..count]);
        tail.drain(..tail.len().saturating_sub(4 * TAIL_BYTES));
        let _ = ours.write_all(&chunk[..count]).await;
    }
    let _ = ours.flush().await;
}

fn last_words(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr.trim_ascii());
    match (text.len().saturating_sub(TAIL_BYTES)..).find(|start| text.is_char_boundary(*start)) {
        Some(start @ 1..) => format!("…{}", &text[start..]),
        _ => text.into(),
    }
}

/// Puts the message's metadata into the environment, under names that a producer cannot leave.
fn describe(message: &Message, command: &mut Command) {
    let properties = message.properties();
    let text = |text: Option<ShortStr<'_>>| text.map(|text| text.to_string_lossy().into_owned());
    let fixed = [
        ("AMQP_QUEUE", Some(message.queue().to_owned())),
        ("AMQP_EXCHANGE", text(Some(message.exchange()))),
        ("AMQP_ROUTING_KEY", text(Some(message.routing_key()))),
        ("AMQP_ATTEMPT", Some(message.attempt().to_string())),
        ("AMQP_REDELIVERED", Some(message.redelivered().to_string())),
        ("AMQP_MESSAGE_ID", text(properties.message_id)),
        ("AMQP_CORRELATION_ID", text(properties.correlation_id)),
        ("AMQP_CONTENT_TYPE", text(properties.content_type)),
        ("AMQP_CONTENT_ENCODING", text(properties.content_encoding)),
        ("AMQP_REPLY_TO", text(properties.reply_to)),
        ("AMQP_TYPE", text(properties.kind)),
        ("AMQP_APP_ID", text(properties.app_id)),
        ("AMQP_PRIORITY", properties.priority.map(|priority| priority.to_string())),
        ("AMQP_TIMESTAMP", properties.timestamp.map(|seconds| seconds.to_string())),
    ];
    // What this process inherited must not pass for the message's.
    let inherited = std::env::vars_os().map(|(name, _)| name);
    for name in
        inherited.filter(|name| name.as_encoded_bytes().starts_with(HEADER_PREFIX.as_bytes()))
    {
        command.env_remove(name);
    }

    let headers = properties.headers.and_then(|table| TableRef::validate(table.as_bytes()).ok());
    let headers = headers.unwrap_or_default().iter().flatten().map(|(name, value)| {
        let letter = |byte: &u8| {
            if byte.is_ascii_alphanumeric() { char::from(byte.to_ascii_uppercase()) } else { '_' }
        };
        let value = match plain(value) {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        (HEADER_PREFIX.chars().chain(name.as_bytes().iter().map(letter)).collect(), Some(value))
    });
    for (name, value) in
        fixed.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(headers)
    {
        match value
            .map(|value| value.replace('\0', "\u{fffd}"))
            .filter(|value| value.len() <= MAX_VARIABLE_BYTES)
        {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// A validated header as JSON, without its AMQP type.
fn plain(value: Value<'_>) -> serde_json::Value {
    match value {
        Value::Bool(truth) => truth.into(),
        Value::F32(number) => number.into(),
        Value::F64(number) => number.into(),
        Value::Decimal(number) => {
            (f64::from(number.value) / 10f64.powi(number.scale.into())).into()
        }
        Value::Timestamp(seconds) => seconds.into(),
        Value::String(_) | Value::Bytes(_) => value.as_bytes().map(String::from_utf8_lossy).into(),
        Value::Table(table) => table
            .iter()
            .flatten()
            .map(|(key, value)| (key.to_string_lossy(), plain(value)))
            .collect(),
        Value::Array(array) => array.iter().flatten().map(plain).collect(),
        integer_or_void => integer_or_void.as_i64().into(),
    }
}
