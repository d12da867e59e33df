//! Checks a handler with its state, middleware and ladder, without a broker. In a service, each
//! part of `main` would be a `#[tokio::test]`.

use broker_kit::middleware::{self, Next};
use broker_kit::testing::{Incoming, Outcome, TestBroker};
use broker_kit::{
    BoxError, Context, Failure, Json, Message, Outgoing, PublishError, Refusal, State, secs,
};

async fn require_tenant(message: Message, next: Next) -> Result<(), Failure> {
    message.header("tenant").ok_or("no tenant header")?;
    next.run(message).await
}

async fn invoice(units: Json<u64>, context: Context, price: State<u64>) -> Result<(), Failure> {
    Ok(context.publish("billing.events", "invoice.issued", Json(units.0 * price.0)).await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let broker = TestBroker::new();
    let worker = broker
        .worker("billing.invoice")
        .retry([secs(10)])
        .state(3)
        .layer(middleware::from_fn(require_tenant))
        .test(invoice)?;
    let order = Outgoing::new(Json(14)).header("tenant", "acme");

    let run = worker.handle(order.clone()).await;
    assert_eq!(run.outcome, Outcome::Handled);
    assert_eq!(run.published[0].routing_key(), "invoice.issued");
    assert_eq!(run.published[0].json::<u64>()?, 42);

    assert_eq!(worker.handle(Json(14)).await.outcome, Outcome::DeadLettered);

    for (attempt, outcome) in [(1, Outcome::Retried(secs(10))), (2, Outcome::DeadLettered)] {
        broker.fail_next_publish(PublishError::Refused(Refusal::Nacked));
        let run = worker.handle(Incoming::new(order.clone()).attempt(attempt)).await;
        assert_eq!(run.outcome, outcome);
    }
    println!("the handler invoices, needs a tenant, and retries a refused publish once");
    Ok(())
}
