//! W3C trace context in the headers `traceparent` and `tracestate`.
//!
//! Headers pass through retries and belong to single items in a pack, so nothing else is needed.

use amqp_engine::{Properties, Table, Value};
use opentelemetry::Context;
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{Message, Outgoing};

impl Outgoing<'_> {
    /// Has the message carry the current span's trace context, unless it has one. A publisher
    /// adds its own span's otherwise, so this is for a message that is sent later or elsewhere.
    pub fn in_current_trace(self) -> Self {
        let has_context = self.to_publish("", "").is_ok_and(|it| has_context(&it.properties));
        let context = Some(context_headers(&Span::current())).filter(|_| !has_context);
        context.iter().flatten().fold(self, |message, (key, value)| message.header(key, value))
    }
}

/// The message's headers with the context of `span`. `None` if the span has none, or if the
/// message has its own: that tells where it was made, which is what a consumer wants to know.
pub(super) fn headers_with(span: &Span, properties: &Properties<'_>) -> Option<Table> {
    let context = context_headers(span);
    if context.is_empty() || has_context(properties) {
        return None;
    }
    let mut headers = Table::from(properties.headers.unwrap_or_default());
    context.iter().for_each(|(key, value)| headers.insert(key.as_str(), value));
    Some(headers)
}

fn has_context(properties: &Properties<'_>) -> bool {
    properties.header("traceparent").is_some()
}

fn context_headers(span: &Span) -> Vec<(String, String)> {
    let mut headers = Writer(Vec::new());
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.0
}

pub(super) fn set_parent(span: &Span, message: &Message) {
    let _no_opentelemetry_layer = span.set_parent(context_of(message));
}

pub(super) fn link(span: &Span, message: &Message) {
    span.add_link(context_of(message).span().span_context().clone());
}

/// Empty if the headers are missing or malformed.
fn context_of(message: &Message) -> Context {
    let headers = Reader(message.properties());
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

struct Writer(Vec<(String, String)>);

impl Injector for Writer {
    fn set(&mut self, key: &str, value: String) {
        if !value.is_empty() {
            self.0.push((key.to_owned(), value));
        }
    }
}

struct Reader<'a>(Properties<'a>);

impl Extractor for Reader<'_> {
    /// Some clients send text as a byte array. What a producer sends is passed on to every
    /// publish of the handler, so it is held to the 512 characters that W3C asks to be kept.
    fn get(&self, key: &str) -> Option<&str> {
        let bytes = self.0.header(key).and_then(Value::as_bytes)?;
        std::str::from_utf8(bytes).ok().filter(|text| text.len() <= 512)
    }

    fn keys(&self) -> Vec<&str> {
        let headers = self.0.headers.unwrap_or_default();
        headers.iter().flatten().filter_map(|(key, _)| key.to_str()).collect()
    }
}
