//! The two spans. Their fields follow OpenTelemetry's conventions for messaging.

use std::fmt::Display;

use amqp_engine::Publish;
use tracing::field::Empty;
use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::{Level, Span, info_span};

use crate::Message;

/// One load. The macros alone would do more: with tracing's `log` feature, which any dependency
/// can turn on, they work out the fields of a disabled span.
#[inline]
pub(super) fn may_be_wanted() -> bool {
    Level::INFO <= STATIC_MAX_LEVEL && Level::INFO <= LevelFilter::current()
}

pub(super) fn publish(publish: &Publish<'_>) -> Span {
    info_span!(
        target: "broker_kit::publish",
        "publish",
        otel.name = %format_args!("publish {}", publish.exchange),
        otel.kind = "producer",
        otel.status_description = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "publish",
        messaging.destination.name = %publish.exchange,
        messaging.rabbitmq.destination.routing_key = %publish.routing_key,
        messaging.message.id = publish.properties.message_id.map(tracing::field::display),
        messaging.message.conversation_id = publish.properties.correlation_id.map(tracing::field::display),
    )
}

/// The span of one run of a handler, on one message or on a batch.
pub(super) fn handle<'a>(messages: impl ExactSizeIterator<Item = &'a Message> + Clone) -> Span {
    let Some(first) = messages.clone().next() else { return Span::none() };
    let only = (messages.len() == 1).then_some(first);
    let span = info_span!(
        target: "broker_kit::handle",
        parent: None,
        "handle",
        otel.name = %format_args!("process {}", first.queue().escape_debug()),
        otel.kind = "consumer",
        otel.status_description = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        messaging.destination.name = first.queue(),
        messaging.rabbitmq.destination.routing_key = only.map(|it| tracing::field::display(it.routing_key())),
        messaging.message.id = only.and_then(Message::id).map(tracing::field::display),
        messaging.message.conversation_id =
            only.and_then(|it| it.properties().correlation_id).map(tracing::field::display),
        messaging.batch.message_count = only.is_none().then_some(messages.len() as i64),
        attempt = only.map(|it| i64::from(it.attempt())),
    );
    #[cfg(feature = "opentelemetry")]
    if !span.is_disabled() {
        match only {
            Some(message) => super::trace_context::set_parent(&span, message),
            None => messages.for_each(|message| super::trace_context::link(&span, message)),
        }
    }
    span
}

/// A description is what gives an OpenTelemetry span the status of an error.
pub(super) fn record_error(span: &Span, error: &dyn Display) {
    if !span.is_disabled() {
        span.record("otel.status_description", crate::worker::bounded_text(error));
    }
}
