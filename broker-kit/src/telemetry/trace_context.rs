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

use crate::Message;

/// The message's headers with the context of `span`. `None` if the span has none, or if the
/// message has its own: that tells where it was made, which is what a consumer wants to know.
pub(super) fn headers_with(span: &Span, properties: &Properties<'_>) -> Option<Table> {
    let context = span.context();
    if !context.span().span_context().is_valid() || properties.header("traceparent").is_some() {
        return None;
    }
    let mut headers = Writer(properties.headers.unwrap_or_default().into());
    TraceContextPropagator::new().inject_context(&context, &mut headers);
    Some(headers.0)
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

struct Writer(Table);

impl Injector for Writer {
    fn set(&mut self, key: &str, value: String) {
        if !value.is_empty() {
            self.0.insert(key, &value);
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
