//! Ending in order.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use broker_kit::{Broker, Context, Error, Event, Problem, PublishError, Queue, millis, secs};
use broker_kit_tests::proxy::Direction;
use broker_kit_tests::{RabbitMq, assert_matches, eventually, soon};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

#[tokio::test]
async fn shutdown_gives_back_what_waits_drains_what_runs_and_reports_it() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    gate.guard(rig.worker().concurrency(5).prefetch(20)).await;
    rig.fill(30).await;
    rig.until_holds(&rig.queue, 10, 20).await;
    gate.arrived.until(5).await;

    let (broker, mut events) = (rig.broker.clone(), rig.broker.events());
    let waiting = tokio::spawn(async move { broker.run_until_signal().await });
    // It goes on although this call is dropped.
    still_waits(rig.broker.shutdown()).await;
    event(&mut events, |event| matches!(event, Event::ShuttingDown)).await;
    rig.until_holds(&rig.queue, 25, 5).await;
    let health = rig.broker.health();
    assert!(health.problems().contains(&Problem::Draining) && health.is_live());

    gate.open();
    let report = soon(waiting).await.unwrap().unwrap();
    assert_eq!((report.finished, report.released, report.is_clean()), (5, 15, true));
    assert_eq!(rig.broker.shutdown().await.elapsed, report.elapsed);
    rig.until_holds(&rig.queue, 25, 0).await;
    eventually("the connections are closed", async || rig.connections().is_empty()).await;
}

#[tokio::test]
async fn acks_that_finish_out_of_order_during_the_drain_all_stick() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let waiting = gate.clone();
    let handler = move |body: String| async move {
        let position: u64 = body.parse()?;
        waiting.pass(body).await?;
        tokio::time::sleep(millis((200 - position) / 20)).await;
        Ok(())
    };
    rig.worker().concurrency(200).start(handler).await.unwrap();
    rig.fill(200).await;
    gate.arrived.until(200).await;
    still_waits(rig.broker.shutdown()).await;
    gate.open();
    assert_eq!(soon(rig.broker.shutdown()).await.finished, 200);
    rig.until_settled().await;
}

#[tokio::test]
async fn a_draining_handler_can_still_publish_and_fail() {
    let (rig, gate) = (Rig::new().await, Gate::new());
    let (waiting, output) = (gate.clone(), rig.name("output"));
    rig.admin.declare_queue(&Queue::classic(&output)).await.unwrap();
    let handler = move |body: String, context: Context| async move {
        waiting.pass(body.clone()).await?;
        drop(context.send("", &output, body.parse::<u8>()?.to_string()).await?);
        Ok(())
    };
    rig.worker().start(handler).await.unwrap();
    rig.put("7").await;
    rig.put("seven").await;
    gate.arrived.until(2).await;
    still_waits(rig.broker.shutdown()).await;
    gate.open();

    assert!(soon(rig.broker.shutdown()).await.is_clean());
    assert_eq!(rig.take_bodies(&rig.name("output")).await, ["7"]);
    assert_eq!(rig.take_bodies(&rig.dlq()).await, ["seven"]);
    rig.until_settled().await;
}

#[tokio::test]
async fn shutdown_waits_for_confirms_and_then_nothing_more_starts() {
    let rig = Rig::new().await;
    rig.sink("#").await;
    let publisher = rig.publisher().await;
    drop(send_all(&publisher, numbers(500)).await);
    assert!(soon(rig.broker.shutdown()).await.is_clean());
    assert_eq!(publisher.stats().confirmed, 500);

    assert_matches!(publisher.publish("key", "late").await, Err(PublishError::NotSent(_)));
    assert_matches!(rig.broker.publisher(rig.exchange()).await, Err(Error::ShutDown));
    assert_matches!(rig.worker().start(succeed).await, Err(Error::ShutDown));
}

#[tokio::test]
async fn a_handler_that_the_deadline_cuts_off_is_redelivered_and_the_others_are_not() {
    let rig = Rig::with(|builder| builder.shutdown_timeout(secs(2))).await;
    let (stuck, slow) = (Gate::new(), Gate::new());
    let gates = (stuck.clone(), slow.clone());
    let handler = move |body: String| if body == "0" { gates.0 } else { gates.1 }.pass(body);
    rig.worker().start(handler).await.unwrap();
    rig.fill(10).await;
    slow.arrived.until(9).await;

    let (report, ()) =
        tokio::join!(ends_after(millis(1600), rig.broker.shutdown()), async { slow.open() });
    assert_eq!((report.cut_off, report.is_clean()), (1, false));
    rig.until_holds(&rig.queue, 1, 0).await;
    assert_eq!(rig.take_bodies(&rig.queue).await, ["0"]);
}

#[tokio::test]
async fn a_handler_that_awaits_the_shutdown_does_not_hang_it() {
    let rig = Rig::with(|builder| builder.shutdown_timeout(millis(500))).await;
    let broker = rig.broker.clone();
    let handler = move |_: String| async move {
        broker.shutdown().await;
        Ok(())
    };
    rig.worker().start(handler).await.unwrap();
    let (report, ()) = tokio::join!(soon(rig.broker.run_until_signal()), rig.put("x"));
    assert_eq!(report.unwrap().cut_off, 1);
}

#[tokio::test]
async fn shutdown_keeps_its_deadline_when_the_broker_is_silent() {
    let (rig, proxy) = Rig::proxied_with(|builder| builder.shutdown_timeout(millis(500))).await;
    rig.worker().start(succeed).await.unwrap();
    let publisher = rig.publisher().await;
    proxy.stall(Direction::Both);
    let receipt = publisher.send("key", "x").await.unwrap();
    let report = ends_after(millis(500), rig.broker.shutdown()).await;
    assert_eq!((report.unconfirmed, report.close_error.is_some()), (1, true));
    assert_matches!(soon(receipt).await, Err(PublishError::Unknown(_)));
}

#[tokio::test]
async fn shutdown_during_an_outage_ends_recovery() {
    let (rig, proxy) = Rig::proxied_with(|builder| builder.shutdown_timeout(secs(600))).await;
    rig.worker().start(succeed).await.unwrap();
    let mut events = rig.broker.events();
    begin_outage(&proxy);
    event(&mut events, |event| matches!(event, Event::ConnectFailed { .. })).await;
    soon(rig.broker.shutdown()).await;
    proxy.accept();
    still_waits(eventually("it reconnects", async || proxy.counts().open > 0)).await;
}

#[tokio::test]
async fn a_shutdown_that_cannot_ack_what_it_finished_is_not_clean() {
    let ((rig, proxy), gate) = (Rig::proxied().await, Gate::new());
    gate.guard(rig.worker()).await;
    rig.put("x").await;
    gate.arrived.until(1).await;
    let mut events = rig.broker.events();
    begin_outage(&proxy);
    event(&mut events, |event| matches!(event, Event::ConsumerLost { .. })).await;

    still_waits(rig.broker.shutdown()).await;
    gate.open();
    let report = soon(rig.broker.shutdown()).await;
    assert_eq!((report.finished, report.close_error.is_some()), (1, true));
    rig.until_holds(&rig.queue, 1, 0).await;
}

#[tokio::test]
async fn a_stuck_handler_does_not_cost_other_publishes_their_confirms() {
    let (rig, gate) = (Rig::with(|builder| builder.shutdown_timeout(secs(6))).await, Gate::new());
    gate.guard(rig.worker()).await;
    let publisher = rig.publisher().await;
    publisher.publish("key", "stuck").await.unwrap();
    gate.arrived.until(1).await;

    let publish_to_the_last = async {
        tokio::time::sleep(millis(4600)).await;
        while publisher.publish("key", "x").await.is_ok() {}
    };
    let (report, ()) = tokio::join!(soon(rig.broker.shutdown()), publish_to_the_last);
    assert_eq!((report.cut_off, report.unconfirmed), (1, 0));
}

#[tokio::test]
async fn stopping_one_worker_leaves_the_rest_running() {
    let (rig, seen) = (Rig::new().await, Seen::<String>::new());
    let stopped = rig.worker().start(succeed).await.unwrap();
    let other = rig.broker.worker(rig.name("other")).bind(rig.exchange(), "#").retry([]);
    other.start(seen.handler()).await.unwrap();
    assert!(soon(stopped.stop()).await.is_clean());

    rig.publisher().await.publish("key", "x").await.unwrap();
    seen.until(1).await;
    rig.until_holds(&rig.queue, 1, 0).await;
    assert!(rig.broker.health().is_ready());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_duplicates_nothing() {
    let (rig, seen) = (Rig::new().await, Seen::new());
    rig.declare_worker().await;
    rig.fill(3000).await;
    let log = seen.clone();
    let handler = move |body: String| async move {
        tokio::time::sleep(millis(body.parse::<u64>()? % 7)).await;
        log.push(body);
        Ok(())
    };
    let mut old: Option<Broker> = None;
    for generation in 1..=6 {
        let new = Broker::connect(rig.rabbit.url()).await.unwrap();
        new.worker(&rig.queue).retry([DELAY]).start(handler.clone()).await.unwrap();
        if let Some(old) = old.replace(new) {
            assert!(soon(old.shutdown()).await.is_clean());
        }
        seen.until(generation * 100).await;
    }
    rig.until_settled().await;
    assert_eq!(sorted(seen.all()), sorted(numbers(3000)));
}

/// Signals go to a whole process, so this test runs itself again as the service.
#[tokio::test]
async fn sigterm_and_sigint_shut_the_service_down() {
    const SERVICE_URL: &str = "BROKER_KIT_TEST_SERVICE_URL";
    if let Ok(url) = std::env::var(SERVICE_URL) {
        let broker = Broker::connect(url).await.unwrap();
        let announce = async { println!("\nservice: listening") };
        let (report, ()) = tokio::join!(biased; soon(broker.run_until_signal()), announce);
        return println!("service: {}", report.unwrap());
    }
    for signal in [Signal::TERM, Signal::INT] {
        let mut service = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "shutdown::sigterm_and_sigint_shut_the_service_down", "--nocapture"])
            .env(SERVICE_URL, RabbitMq::shared().url())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(service.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut said = lines.filter(|line| line.starts_with("service: "));
        assert_eq!(said.next().unwrap(), "service: listening");
        kill_process(Pid::from_child(&service), signal).unwrap();
        assert!(said.next().unwrap().starts_with("service: shut down in"));
        assert!(service.wait().unwrap().success());
    }
}
