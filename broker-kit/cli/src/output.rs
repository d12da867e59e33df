//! Everything that reaches the terminal. Text from messages, files and the broker stays text.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use broker_kit::Error;
use broker_kit::admin::AdminError;
use broker_kit::engine::{Error as AmqpError, ReplyCode};
use indicatif::{ProgressBar, ProgressStyle};
use tracing_subscriber::filter::LevelFilter;

use crate::options::Global;

/// Shows a value on one line, with whatever a terminal would act on escaped.
pub struct Safe<T>(pub T);

impl<T: Display> Display for Safe<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for character in self.0.to_string().chars() {
            match is_active(character) {
                true => write!(text, "{}", character.escape_default())?,
                false => text.push(character),
            }
        }
        f.pad(&text)
    }
}

/// Control characters, and those that reorder or break the text around them.
fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Prints a result: as JSON if that was asked for, and otherwise as `text`.
pub fn report(global: &Global, json: &serde_json::Value, text: impl Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if !global.json {
        return writeln!(out, "{text}");
    }
    // JSON escapes only the first 32 control characters.
    let mut line = String::new();
    for character in json.to_string().chars() {
        match is_active(character) {
            true => line.push_str(&format!("\\u{:04x}", u32::from(character))),
            false => line.push(character),
        }
    }
    writeln!(out, "{line}")
}

/// Reports that one part of a longer job failed: in JSON with the results, and otherwise as a note.
pub fn report_failure(
    global: &Global,
    bar: &ProgressBar,
    json: &serde_json::Value,
    text: impl Display,
) {
    bar.suspend(|| match global.json {
        true => _ = report(global, json, text),
        false => note(text),
    });
}

/// Tells the user something on standard error, on one line.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", Safe(text));
}

/// Logs what the kit reports, from `level` up, to standard error.
pub fn log(level: LevelFilter) {
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .with_max_level(level)
        .init();
}

/// A bar on standard error, which draws only at a terminal and goes when it is dropped.
pub fn progress(total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => "{wide_bar} {human_pos}/{human_len} {msg} ({eta} left)",
        None => "{spinner} {human_pos} {msg} ({elapsed})",
    };
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    )
    .with_finish(indicatif::ProgressFinish::AndClear)
}

/// Prints the cause of a failure and, where it is known, the fix.
pub fn print_error(error: &anyhow::Error) {
    // The reader has all that it wanted, as with `| head`.
    if error.chain().filter_map(io_kind).any(|kind| kind == io::ErrorKind::BrokenPipe) {
        return;
    }
    let mut text = String::new();
    for cause in error.chain().map(ToString::to_string) {
        if !text.contains(&cause) {
            text += if text.is_empty() { "" } else { ": " };
            text += &cause;
        }
    }
    note(format_args!("error: {}", without_logins(&text)));
    if let Some(fix) = error.chain().find_map(|cause| {
        cause.downcast_ref().and_then(fix).or_else(|| admin_fix(cause.downcast_ref()?))
    }) {
        note(format_args!("hint: {fix}"));
    }
}

fn io_kind(error: &(dyn std::error::Error + 'static)) -> Option<io::ErrorKind> {
    match error.downcast_ref() {
        Some(AdminError::Io(cause)) => Some(cause.kind()),
        _ => error.downcast_ref().map(io::Error::kind),
    }
}

/// Ends the program with the parser's help or complaint, which may quote a misplaced URL.
pub fn exit_with_usage(error: &clap::Error) -> ! {
    if !error.use_stderr() {
        error.exit();
    }
    without_logins(&error.to_string()).lines().for_each(note);
    std::process::exit(error.exit_code())
}

/// Hides what stands between `://` and the last `@` of each line.
fn without_logins(text: &str) -> String {
    let hide = |line: &str| {
        let (scheme, rest) = line.split_once("://")?;
        Some(format!("{scheme}://***@{}", rest.rsplit_once('@')?.1))
    };
    text.lines()
        .map(|line| hide(line).unwrap_or_else(|| line.into()))
        .collect::<Vec<_>>()
        .join("\n")
}

fn admin_fix(error: &AdminError) -> Option<&'static str> {
    Some(match error {
        AdminError::NoQueue(name) if name.ends_with(".dlq.dlq") => {
            "name the work queue, without .dlq"
        }
        AdminError::NoQueue(_) => {
            "check the name and the URL's virtual host; a worker declares its queues when it starts"
        }
        AdminError::NoExchange(_) => {
            "check the name and the URL's virtual host; `work --bind` declares an exchange"
        }
        AdminError::OtherLayout { .. } => {
            "--layout rabbitkit goes through the default exchange, and suits any QUEUE with a QUEUE.dlq"
        }
        AdminError::DeliveryLimit { .. } | AdminError::UnknownDeliveryLimit { .. } => {
            "`dlq replay` without a filter puts back one message at most; to read it all the same, as when a worker declared it or a policy lifts the limit, pass --ignore-delivery-limit"
        }
        _ => return None,
    })
}

fn fix(error: &Error) -> Option<&'static str> {
    let (Error::Amqp(cause) | Error::Declare { cause, .. }) = error else { return None };
    Some(match (cause, cause.close_reason().map(|reason| reason.code)) {
        (
            AmqpError::Unreachable { .. } | AmqpError::InvalidOptions(_) | AmqpError::NotAmqp(_),
            _,
        ) => "name the broker with --url or AMQP_URL",
        (AmqpError::LoginRefused(_), _) => "check the user and password in --url or AMQP_URL",
        (AmqpError::VirtualHostRefused { .. }, _) => {
            "the virtual host is the URL's path; leave it out for the default one"
        }
        (_, Some(ReplyCode::ACCESS_REFUSED)) => {
            "this user lacks a permission; see `rabbitmqctl list_user_permissions`"
        }
        (_, Some(ReplyCode::PRECONDITION_FAILED)) => {
            "it exists with other settings: name those (--layout, --queue-type, --retry), or use it as it is with --attach"
        }
        _ => return None,
    })
}
