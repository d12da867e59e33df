use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Mutex, Once};

use amqp_engine::{Properties, Table};
use broker_kit::{BatchItem, Bytes, Context, Exchange, Failure, Outgoing, Packing, millis};
use broker_kit_tests::eventually;
use opentelemetry::trace::{SpanId, SpanKind, Status, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::{Instrument, info_span};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;

use crate::support::{Scene, Seen, accept};

static ENDED: Mutex<Vec<SpanData>> = Mutex::new(Vec::new());

thread_local!(static IS_TRACED: Cell<bool> = const { Cell::new(false) });

#[derive(Debug)]
struct Collector;

impl SpanExporter for Collector {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        ENDED.lock().unwrap().extend(batch);
        Ok(())
    }
}

/// Turns spans on for this test's thread, on which its whole runtime runs.
async fn traced_scene() -> Scene {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let provider = SdkTracerProvider::builder().with_simple_exporter(Collector).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("tests"));
        let subscriber = tracing_subscriber::registry()
            .with(layer.with_filter(dynamic_filter_fn(|_, _| IS_TRACED.get())));
        tracing::subscriber::set_global_default(subscriber).unwrap();
    });
    IS_TRACED.set(true);
    Scene::new().await
}

/// Waits until `count` spans of this name have ended.
async fn spans(name: String, count: usize) -> Vec<SpanData> {
    let named =
        || Vec::from_iter(ENDED.lock().unwrap().iter().filter(|span| span.name == name).cloned());
    eventually(&format!("{count} spans {name:?} have ended"), async || named().len() >= count)
        .await;
    let spans = named();
    assert_eq!(spans.len(), count);
    spans
}

fn attribute(span: &SpanData, key: &str) -> String {
    let found = span.attributes.iter().find(|attribute| attribute.key.as_str() == key);
    found.map(|attribute| attribute.value.to_string()).unwrap_or_default()
}

#[tokio::test]
async fn one_trace_runs_from_the_request_through_a_retry_to_what_the_handler_publishes() {
    let scene = traced_scene().await;
    let (name, next) = (&scene.queue, format!("{}.next", scene.queue));
    scene.broker.publisher(Exchange::fanout(&next)).await.unwrap();
    let target = next.clone();
    let handler = move |context: Context| async move {
        if context.attempt() == 1 {
            return Err(Failure::transient("the warehouse is busy"));
        }
        Ok(context.publish(&target, "", Outgoing::new("").allow_unroutable()).await?)
    };
    scene.worker().retry([millis(10)]).start(handler).await.unwrap();
    let publisher = scene.publisher().await.unwrap();
    let publish = publisher.publish("key", Outgoing::new("order").message_id("7"));
    publish.instrument(info_span!("request", otel.name = name)).await.unwrap();

    let request = spans(name.clone(), 1).await.remove(0);
    let sent = spans(format!("publish {name}"), 1).await.remove(0);
    let runs = spans(format!("process {name}"), 2).await;
    let passed_on = spans(format!("publish {next}"), 1).await.remove(0);
    for (child, parent) in
        [(&sent, &request), (&runs[0], &sent), (&runs[1], &sent), (&passed_on, &runs[1])]
    {
        assert_eq!(child.parent_span_id, parent.span_context.span_id(), "{}", child.name);
        assert_eq!(child.span_context.trace_id(), request.span_context.trace_id());
    }
    assert_eq!((&sent.span_kind, &runs[0].span_kind), (&SpanKind::Producer, &SpanKind::Consumer));
    assert_eq!(
        (&runs[0].status, &runs[1].status),
        (&Status::error("the warehouse is busy"), &Status::Unset)
    );
    let fields = ["attempt", "messaging.message.id", "messaging.rabbitmq.destination.routing_key"];
    assert_eq!(fields.map(|key| attribute(&runs[1], key)), ["2", "7", "key"]);
}

#[tokio::test]
async fn each_item_of_a_pack_keeps_its_own_trace() {
    const ITEMS: usize = 200;
    let scene = traced_scene().await;
    let name = &scene.queue;
    scene.worker().start(|_: Bytes| async { Ok(()) }).await.unwrap();
    // A second queue shows how many messages the broker was given.
    let tap = format!("{name}.tap");
    scene.channel.declare_queue(&amqp_engine::Queue::classic(&tap)).await.unwrap();
    scene.channel.bind(&amqp_engine::Binding::queue(name, &tap, "")).await.unwrap();

    let publisher = scene.publisher().packing(Packing::ordered()).await.unwrap();
    for _ in 0..ITEMS {
        drop(publisher.send("", "item").await.unwrap());
    }
    publisher.flush().await;
    assert!(scene.channel.inspect_queue(&tap).await.unwrap().messages < ITEMS as u32 / 2);

    let id = |span: &SpanData| attribute(span, "messaging.message.id");
    let sent = spans(format!("publish {name}"), ITEMS).await;
    let mut sent: HashMap<_, _> = sent.iter().map(|span| (id(span), &span.span_context)).collect();
    for run in spans(format!("process {name}"), ITEMS).await {
        let parent = sent.remove(&id(&run)).unwrap();
        assert_eq!(
            (run.span_context.trace_id(), run.parent_span_id),
            (parent.trace_id(), parent.span_id())
        );
    }
}

#[tokio::test]
async fn a_batch_is_linked_to_the_traces_of_its_messages() {
    let scene = traced_scene().await;
    let name = &scene.queue;
    scene.worker().start_batch(100, |_: Vec<BatchItem<Bytes>>| async { Ok(()) }).await.unwrap();
    let publisher = scene.publisher().packing(Packing::ordered()).await.unwrap();
    for _ in 0..50 {
        drop(publisher.send("", "item").await.unwrap());
    }
    let sent = spans(format!("publish {name}"), 50).await;
    eventually("each is the parent of a run, or linked to one", async || {
        let ended = ENDED.lock().unwrap();
        let links =
            ended.iter().flat_map(|run| run.links.iter()).map(|link| link.span_context.span_id());
        let causes: Vec<_> = links.chain(ended.iter().map(|run| run.parent_span_id)).collect();
        sent.iter().all(|span| causes.contains(&span.span_context.span_id()))
    })
    .await;
    let is_batch = |run: &SpanData| run.name.ends_with(name) && run.links.len() > 1;
    assert!(ENDED.lock().unwrap().iter().any(is_batch));
}

#[tokio::test]
async fn another_clients_context_is_followed_and_a_malformed_one_is_ignored() {
    let scene = traced_scene().await;
    let mut seen = Seen::by(scene.worker(), accept).await;
    let foreign = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    for traceparent in [foreign, "00-nonsense"] {
        let headers = Table::new().with("traceparent", traceparent).with("tracestate", "a=b");
        scene
            .publish_raw(Properties { headers: Some(headers.view()), ..Properties::default() }, b"")
            .await;
        seen.next().await;
    }
    let runs = spans(format!("process {}", scene.queue), 2).await;
    assert_eq!(runs[0].span_context.trace_id().to_string(), foreign[3..35]);
    assert_eq!(runs[0].parent_span_id.to_string(), foreign[36..52]);
    assert_eq!(runs[0].span_context.trace_state().header(), "a=b");
    assert_eq!(runs[1].parent_span_id, SpanId::INVALID);

    let publisher = scene.publisher().await.unwrap();
    publisher.publish("", Outgoing::new("").header("traceparent", foreign)).await.unwrap();
    assert_eq!(seen.next().await.header("traceparent").unwrap().as_str(), Some(foreign));
}

#[tokio::test]
async fn a_message_can_stay_in_the_trace_where_it_was_made() {
    let scene = traced_scene().await;
    let name = &scene.queue;
    scene.worker().start(|_: Bytes| async { Ok(()) }).await.unwrap();
    let message =
        info_span!("made", otel.name = name).in_scope(|| Outgoing::new("").in_current_trace());
    let message = info_span!("later").in_scope(|| message.in_current_trace());
    scene.publisher().await.unwrap().publish("", message).await.unwrap();
    let (made, run) = (spans(name.clone(), 1).await, spans(format!("process {name}"), 1).await);
    assert_eq!(run[0].parent_span_id, made[0].span_context.span_id());
}

#[tokio::test]
async fn a_failed_publish_marks_its_span() {
    let scene = traced_scene().await;
    let error = scene.publisher().await.unwrap().publish("", "nobody listens").await.unwrap_err();
    let sent = spans(format!("publish {}", scene.queue), 1).await;
    assert_eq!(sent[0].status, Status::error(error.to_string()));
}

#[tokio::test]
async fn without_a_span_no_header_is_added() {
    let scene = Scene::new().await;
    let mut seen = Seen::by(scene.worker(), accept).await;
    scene.publisher().await.unwrap().publish("", "plain").await.unwrap();
    assert!(seen.next().await.header("traceparent").is_none());
}
