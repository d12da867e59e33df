//! Finding out whether a DLQ can be read without harm.
//!
//! AMQP cannot look at a message, only take it and put it back, and a quorum queue drops one that
//! comes back too often. Its count shows only on a delivery, which raises it, so no reader can stop
//! in time by watching it. The limit has to be known beforehand. The one place where AMQP shows a
//! queue's arguments is the refusal of a differing declaration, which names one at a time.

use amqp_engine::{Queue, ReplyCode, Value};

use super::{AdminError, QueueAdmin, spare_channel};
use crate::error::inequivalent_argument;
use crate::worker::{HARMLESS_DELIVERY_LIMIT, dead_letter_queue};

const LIMIT: &str = "x-delivery-limit";

/// What RabbitMQ 4 gives a quorum queue that names no limit.
const DEFAULT_LIMIT: i64 = 20;

/// More than the arguments that RabbitMQ compares.
const MAX_TRIES: usize = 24;

/// Fails unless the DLQ, which must exist, keeps its messages however often they are read.
pub(super) async fn require_none(admin: &QueueAdmin) -> Result<(), AdminError> {
    let mut guess = dead_letter_queue(admin.layout.queue());
    let mut tries = 0;
    loop {
        let Err(cause) = spare_channel(&admin.broker).await?.declare_queue(&guess).await else {
            break;
        };
        tries += 1;
        match cause.close_reason().map(|reason| (reason.code, correct(&mut guess, &reason.text))) {
            Some((ReplyCode::PRECONDITION_FAILED, Some(Lesson::Classic))) => return Ok(()),
            Some((ReplyCode::PRECONDITION_FAILED, Some(Lesson::Argument))) if tries < MAX_TRIES => {
            }
            Some(_) => return Err(AdminError::UnknownDeliveryLimit { queue: guess.name, cause }),
            None => return Err(cause.into()),
        }
    }

    let limit =
        match (guess.arguments.get(LIMIT).and_then(Value::as_i64), is_version_3(admin).await?) {
            (None, true) | (Some(..0), false) => return Ok(()),
            (limit, _) => limit.unwrap_or(DEFAULT_LIMIT).max(0),
        };
    match limit {
        HARMLESS_DELIVERY_LIMIT.. => Ok(()),
        _ => Err(AdminError::DeliveryLimit { queue: guess.name, limit }),
    }
}

async fn is_version_3(admin: &QueueAdmin) -> Result<bool, AdminError> {
    let connection =
        admin.broker.0.consuming.establish(|connection| async { Ok(connection) }).await?;
    let properties = connection.server_properties();
    Ok(properties
        .get("version")
        .and_then(Value::as_str)
        .is_some_and(|version| version.starts_with("3.")))
}

#[derive(Debug, PartialEq, Eq)]
enum Lesson {
    /// It counts no deliveries.
    Classic,
    /// The guess is one argument closer.
    Argument,
}

/// Learns from `inequivalent arg 'NAME' for queue ...: received ... but current is VALUE`.
fn correct(guess: &mut Queue, refusal: &str) -> Option<Lesson> {
    let name = inequivalent_argument(refusal)?;
    if matches!(name, "durable" | "auto_delete") {
        return Some(Lesson::Classic);
    }
    let current = refusal.rsplit_once(" but current is ")?.1;
    let value = match current.strip_prefix("the value ").unwrap_or(current) {
        "none" => None,
        quoted => {
            let quoted = quoted.split_once(" of type ").map_or(quoted, |(value, _)| value);
            Some(quoted.strip_prefix('\'')?.strip_suffix('\'')?)
        }
    };
    match (name, value) {
        ("x-queue-type", None | Some("classic")) => return Some(Lesson::Classic),
        ("x-queue-type", _) => return None,
        (_, None) => guess.arguments.remove(name),
        (_, Some(text)) => {
            let is_text = name.starts_with("x-dead-letter-");
            let typed = text.parse().map(Value::I64).or(text.parse().map(Value::Bool));
            guess.arguments.insert(name, typed.ok().filter(|_| !is_text).unwrap_or(text.into()));
        }
    }
    Some(Lesson::Argument)
}
