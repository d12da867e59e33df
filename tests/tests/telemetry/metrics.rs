use broker_kit::dedup::Dedup;
use broker_kit::{Broker, Exchange, Failure, Outgoing, Packing, ProbeServer, Probes, millis};
use broker_kit_tests::launcher::Alarm;
use broker_kit_tests::{Proxy, RabbitMq, eventually};
use tokio::sync::watch;

use crate::support::{Scene, request};

struct Scraper(ProbeServer);

impl Scraper {
    fn of(broker: &Broker) -> Self {
        Self(Probes::new(broker).unwrap().serve("127.0.0.1:0").unwrap())
    }

    /// The series of `broker_kit_<name>` whose one label has this value.
    fn read(&self, name: &str, label: &str) -> Option<f64> {
        let (_, page) = request(self.0.address(), "GET", "/metrics");
        let (name, label) = (format!("broker_kit_{name}{{"), format!("=\"{label}\"}} "));
        let mut series = page.lines().filter(|line| line.starts_with(&name));
        series.find_map(|line| line.split_once(&label)?.1.parse().ok())
    }

    async fn reaches(&self, name: &str, label: &str, value: u32) {
        let what = format!("{name} of {label} is {value}");
        eventually(&what, async || self.read(name, label) == Some(value.into())).await;
    }
}

#[tokio::test]
async fn every_outcome_is_counted_once_and_timed() {
    let scene = Scene::new().await;
    let (scraper, name) = (Scraper::of(&scene.broker), &scene.queue);
    let handler = |body: String| async move {
        match &*body {
            "fails" => return Err(Failure::transient("no")),
            "slow" => tokio::time::sleep(millis(60)).await,
            _ => {}
        }
        Ok(())
    };
    let worker = scene.worker().retry([millis(10)]).layer(Dedup::in_memory(100));
    let worker = worker.start(handler).await.unwrap();

    // Two publishers on one exchange add up, and one that is gone still counts.
    for bodies in [["slow", "twice"], ["twice", "fails"]] {
        let publisher = scene.publisher().await.unwrap();
        for body in bodies {
            publisher.publish("", Outgoing::new(body).message_id(body)).await.unwrap();
        }
    }
    let nowhere = format!("{name}.nowhere");
    let unbound = scene.broker.publisher(Exchange::fanout(&nowhere)).await.unwrap();
    drop(unbound.send("", "lost").await.unwrap());
    eventually("all is settled", async || {
        (worker.stats().handled, worker.stats().dead_lettered) == (3, 1)
    })
    .await;
    scraper.reaches("confirm_duration_seconds_count", &nowhere, 1).await;
    assert_eq!(unbound.stats().failed_unobserved, 1, "timing a publish is not observing it");
    scene.broker.shutdown().await;

    for (metric, expected) in [
        ("published_total", 4.0),
        ("confirmed_total", 4.0),
        ("publish_failed_total", 0.0),
        ("publishes_in_flight", 0.0),
        ("confirm_duration_seconds_count", 4.0),
        ("consumed_total", 5.0),
        ("handled_total", 3.0),
        ("duplicates_total", 1.0),
        ("retried_total", 1.0),
        ("dead_lettered_total", 1.0),
        ("handlers_in_flight", 0.0),
        ("parked", 0.0),
        ("handler_duration_seconds_count", 5.0),
    ] {
        assert_eq!(scraper.read(metric, name), Some(expected), "{metric}");
    }
    assert_eq!(scraper.read("publish_failed_total", &nowhere), Some(1.0));
    assert!(scraper.read("handler_duration_seconds_sum", name).unwrap() >= 0.06);
}

#[tokio::test]
async fn a_packed_flood_is_counted_exactly_and_timed_in_part() {
    const MESSAGES: u32 = 20_000;
    let scene = Scene::new().await;
    let (scraper, name) = (Scraper::of(&scene.broker), &scene.queue);
    scene.worker().start(|_: String| async { Ok(()) }).await.unwrap();
    let publisher = scene.publisher().packing(Packing::ordered()).await.unwrap();
    for _ in 0..MESSAGES {
        drop(publisher.send("", "item").await.unwrap());
    }
    for metric in ["published_total", "confirmed_total", "consumed_total", "handled_total"] {
        scraper.reaches(metric, name, MESSAGES).await;
    }
    for metric in ["confirm_duration_seconds_count", "handler_duration_seconds_count"] {
        let timed = scraper.read(metric, name).unwrap();
        assert!((500.0..MESSAGES.into()).contains(&timed), "{metric} is {timed}");
    }
}

#[tokio::test]
async fn depths_and_running_handlers_are_shown_until_the_worker_stops() {
    let scene = Scene::new().await;
    let name = &scene.queue;
    let (release, gate) = watch::channel(false);
    let handler = move |body: String| async move {
        if body == "bad" {
            return Err(Failure::permanent("bad"));
        }
        gate.clone().wait_for(|open| *open).await?;
        Ok(())
    };
    let worker = scene.worker().concurrency(2).prefetch(2).start(handler).await.unwrap();
    let publisher = scene.publisher().await.unwrap();
    for body in ["bad", "1", "2", "3", "4", "5"] {
        publisher.publish("", body).await.unwrap();
    }
    eventually("two are held", async || {
        (worker.stats().running, worker.stats().dead_lettered) == (2, 1)
    })
    .await;

    let scraper = Scraper::of(&scene.broker);
    scraper.reaches("handlers_in_flight", name, 2).await;
    scraper.reaches("queue_depth", name, 3).await;
    scraper.reaches("dlq_depth", name, 1).await;
    release.send_replace(true);
    worker.stop().await;
    assert_eq!(scraper.read("handlers_in_flight", name), Some(0.0));
    assert!(scraper.read("queue_depth", name).unwrap().is_nan());
}

/// The one test whose connections fail, since their series carry no name of its own.
#[tokio::test]
async fn outages_and_alarms_show_in_the_metrics_and_in_readiness() {
    let rabbit = RabbitMq::launch().unwrap();
    let proxy = Proxy::start(rabbit.address()).unwrap();
    let broker = Broker::connect(RabbitMq::url_at(proxy.address())).await.unwrap();
    let scraper = Scraper::of(&broker);
    let probe = |path| request(scraper.0.address(), "GET", path);

    proxy.refuse();
    proxy.cut_all();
    scraper.reaches("disconnected", "consume", 1).await;
    assert_eq!(probe("/readyz"), (503, "the consume connection is down\n".into()));
    assert_eq!(probe("/livez").0, 200);
    proxy.accept();
    scraper.reaches("disconnected", "consume", 0).await;
    assert_eq!(scraper.read("reconnects_total", "consume"), Some(1.0));
    assert_eq!(probe("/readyz").0, 200);

    let publisher = broker.publisher(Exchange::fanout("alarmed")).await.unwrap();
    rabbit.raise_alarm(Alarm::Memory);
    let receipt = publisher.send("", Outgoing::new("held").allow_unroutable()).await.unwrap();
    scraper.reaches("blocked", "publish", 1).await;
    assert_eq!(scraper.read("publishes_in_flight", "alarmed"), Some(1.0));
    rabbit.clear_alarm(Alarm::Memory);
    scraper.reaches("blocked", "publish", 0).await;
    // The confirm is timed when it comes, though nobody has looked at the receipt.
    scraper.reaches("confirm_duration_seconds_count", "alarmed", 1).await;
    receipt.await.unwrap();
}
