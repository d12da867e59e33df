//! The kit's own means of testing handlers. No broker runs here.

use broker_kit::blocking::{self, Plain};
use broker_kit::middleware::{self, Next};
use broker_kit::testing::{Incoming, Outcome, TestBroker};
use broker_kit::{
    Context, Exchange, Failure, FailureKind, Json, Message, Outgoing, PublishError, Publisher,
    Refusal, State, secs,
};

async fn misbehave(body: String) -> Result<(), Failure> {
    match body.as_str() {
        "transient" => Err(Failure::transient("not yet")),
        "permanent" => Err(Failure::permanent("never")),
        "panic" => panic!("oh no"),
        "hang" => std::future::pending().await,
        _ => Ok(()),
    }
}

#[tokio::test(start_paused = true)]
async fn outcomes_follow_the_ladder_and_the_rule() {
    let broker = TestBroker::new();
    let worker = broker.worker("jobs").retry([secs(1), secs(9)]).test(misbehave).unwrap();
    let cases = [
        ("fine", 1, Outcome::Handled, ""),
        ("transient", 1, Outcome::Retried(secs(1)), "not yet"),
        ("transient", 2, Outcome::Retried(secs(9)), "not yet"),
        ("transient", 3, Outcome::DeadLettered, "not yet"),
        ("permanent", 1, Outcome::DeadLettered, "never"),
        ("panic", 1, Outcome::DeadLettered, "the handler panicked: oh no"),
        ("hang", 1, Outcome::Retried(secs(1)), "the handler timed out after 300s"),
    ];
    for (body, attempt, outcome, reason) in cases {
        let run = worker.handle(Incoming::new(body).attempt(attempt)).await;
        let failure = run.failure.map(|failure| failure.to_string()).unwrap_or_default();
        assert_eq!((run.outcome, failure.as_str()), (outcome, reason));
    }

    let lenient = broker.worker("jobs").classify(|_| FailureKind::Transient).test(misbehave);
    assert_eq!(lenient.unwrap().handle("permanent").await.outcome, Outcome::Retried(secs(5)));
    assert!(broker.worker("jobs").concurrency(0).test(misbehave).is_err());
    assert!(broker.worker("jobs").start(misbehave).await.is_err());
}

#[tokio::test]
async fn middleware_state_and_both_ways_of_publishing_take_part() {
    let broker = TestBroker::new();
    let audit = broker.publisher(Exchange::topic("audit")).await.unwrap();
    audit.publish("before", "not part of a run").await.unwrap();
    let require_tenant = async |message: Message, next: Next| match message.header("tenant") {
        Some(_) => next.run(message).await,
        None => Err(Failure::permanent("no tenant")),
    };
    let handler = async |Json(id): Json<u32>, context: Context, State(audit): State<Publisher>| {
        drop(context.send("orders", "stored", Json(id)).await?);
        Ok(audit.publish(&context.routing_key().to_string(), "seen").await?)
    };
    let worker =
        broker.worker("orders.store").state(audit).layer(middleware::from_fn(require_tenant));
    let worker = worker.test(handler).unwrap();

    let refused = worker.handle(Json(7)).await;
    assert_eq!((refused.outcome, refused.published.len()), (Outcome::DeadLettered, 0));

    let message = Outgoing::new(Json(7)).header("tenant", "acme").correlation_id("saga-1");
    let run = worker.handle(Incoming::new(message.clone()).route("orders", "created")).await;
    let [stored, seen] = &run.published[..] else { panic!("{run:?}") };
    assert_eq!((stored.exchange(), stored.json::<u32>().unwrap()), ("orders".into(), 7));
    assert_eq!(stored.properties().correlation_id.unwrap(), "saga-1");
    assert_eq!((seen.exchange(), seen.routing_key()), ("audit".into(), "created".into()));
    assert_eq!(broker.take_published().len(), 1);

    // The handler drops this receipt, and its message fails all the same.
    broker.fail_next_publish(PublishError::Refused(Refusal::Nacked));
    assert_eq!(worker.handle(message).await.outcome, Outcome::Retried(secs(5)));
}

#[tokio::test]
async fn replies_and_blocking_handlers_can_be_tested() {
    let halve = |Json(number): Json<u32>, context: blocking::Context| {
        context.publish("audit", "asked", Json(number))?;
        if number % 2 == 0 { Ok(Json(number / 2)) } else { Err(Failure::transient("odd")) }
    };
    let worker = TestBroker::new().worker("halve").test_serve(Plain(halve)).unwrap();
    let ask = |number: u32| worker.handle(Outgoing::new(Json(number)).reply_to("caller"));

    let reply = ask(8).await.published.pop().unwrap();
    assert_eq!((reply.routing_key(), reply.json::<u32>().unwrap()), ("caller".into(), 4));
    let refused = ask(7).await;
    assert_eq!(refused.outcome, Outcome::DeadLettered);
    let reason = refused.published[1].properties().header("x-broker-kit-reply-error");
    assert_eq!(reason.unwrap().as_str(), Some("odd"));
}
