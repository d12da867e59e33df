//! What RabbitMQ 4.3 does differently, on the scripted server.

use broker_kit::engine::codec::Method;
use broker_kit::engine::codec::method::*;
use broker_kit::engine::{Lifetime, ReplyCode};
use broker_kit::{Broker, Error, Queue, WorkerBuilder};
use broker_kit_tests::scripted::{Greeting, Listener, Peer};
use broker_kit_tests::{assert_matches, soon};

use crate::support::*;

async fn connect() -> (Broker, Peer, Listener) {
    let (listener, greeting) =
        (Listener::bind().await, Greeting { version: "4.3.5", ..Greeting::default() });
    let (broker, (peer, _)) =
        tokio::join!(Broker::connect(listener.url()), listener.accept(&greeting));
    (broker.unwrap(), peer, listener)
}

/// Answers until a consumer has started, and gives its channel and tag.
async fn accept_worker(peer: &mut Peer) -> (u16, String) {
    let qos = peer.answer_until(BasicQos::ID).await;
    assert_matches!(qos.method(), Method::BasicQos(qos) if !qos.global && qos.prefetch_count > 0);
    peer.reply_to(&qos).await;
    (qos.channel, peer.accept_consumer(qos.channel).await)
}

async fn start(gate: &Gate, worker: WorkerBuilder, peer: &mut Peer) -> (u16, String) {
    tokio::join!(gate.guard(worker), accept_worker(peer)).1
}

#[tokio::test]
async fn a_consumer_time_out_is_answered_with_a_cancel_of_our_own_and_a_new_consumer() {
    let ((broker, mut peer, _listener), gate) = (connect().await, Gate::new());
    let worker = broker.worker(Queue::quorum("q").single_active_consumer()).attach();
    let (channel, tag) = start(&gate, worker, &mut peer).await;
    peer.deliver(channel, &tag, 1, b"slow").await;
    gate.arrived.until(1).await;

    peer.send(channel, BasicCancel { consumer_tag: (&tag).into(), nowait: true }).await;
    let ours =
        peer.expect(channel, BasicCancel { consumer_tag: (&tag).into(), nowait: false }).await;
    peer.reply_to(&ours).await;
    let renewed = accept_worker(&mut peer).await;
    assert_ne!(renewed, (channel, tag));

    peer.deliver(renewed.0, &renewed.1, 1, b"slow").await;
    gate.open();
    gate.arrived.until(2).await;
}

#[tokio::test]
async fn what_no_handler_began_goes_back_with_a_nack_which_is_not_counted() {
    let ((broker, mut peer, _listener), gate) = (connect().await, Gate::new());
    let (channel, tag) = start(&gate, broker.worker("q").concurrency(1), &mut peer).await;
    peer.deliver(channel, &tag, 1, b"runs").await;
    gate.arrived.until(1).await;

    let script = async {
        let cancel = peer.answer_until(BasicCancel::ID).await;
        peer.deliver(channel, &tag, 2, b"crosses the cancel").await;
        peer.reply_to(&cancel).await;
        peer.expect(channel, BasicNack { delivery_tag: 2, multiple: false, requeue: true }).await;
        gate.open();
        peer.expect_any(channel, BasicAck::ID).await;
        peer.answer_all().await;
    };
    let (report, ()) = soon(async { tokio::join!(broker.shutdown(), script) }).await;
    assert_eq!((report.finished, report.released, report.is_clean()), (1, 1, true));
}

#[tokio::test]
async fn a_refused_transient_queue_fails_the_start_and_is_not_declared_again() {
    let (broker, mut peer, listener) = connect().await;
    let mut queue = Queue::classic("q");
    queue.lifetime = Lifetime::Transient;
    let script = async {
        peer.answer_until(QueueDeclare::ID).await;
        let text = "INTERNAL_ERROR - Feature `transient_nonexcl_queues` is deprecated.";
        peer.close_connection(ReplyCode::INTERNAL_ERROR, text).await;
    };
    let (started, ()) = tokio::join!(soon(broker.worker(queue).start(succeed)), script);
    assert_matches!(started, Err(error @ Error::Declare { .. }) if error.to_string().contains("deprecated"));

    let (mut peer, _) = listener.accept(&Greeting::default()).await;
    peer.expect_silence(broker_kit::millis(200)).await;
}
