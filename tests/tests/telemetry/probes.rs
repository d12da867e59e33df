use std::io::{Read, Write};
use std::net::TcpStream;

use axum::Router;
use axum::routing::get;
use broker_kit::{Broker, Probes, millis};
use broker_kit_tests::{PATIENCE, eventually, wait_until};

use crate::support::{Scene, request};

#[tokio::test(flavor = "current_thread")]
async fn alone_it_answers_while_the_runtime_is_wedged() {
    let scene = Scene::with(Broker::builder().liveness_timeout(millis(400))).await;
    scene.worker().start(|_: String| async { Ok(()) }).await.unwrap();
    let address = Probes::new(&scene.broker).unwrap().serve("127.0.0.1:0").unwrap().address();
    let is_live = async || request(address, "GET", "/livez") == (200, "ok\n".into());
    eventually("it is live", is_live).await;

    // None of this yields, and the runtime has no other thread.
    wait_until("liveness fails", || request(address, "GET", "/livez").0 == 503);
    assert_eq!(request(address, "GET", "/readyz"), (503, "the async runtime is stuck\n".into()));
    assert!(request(address, "GET", "/metrics").1.contains(&scene.queue));

    eventually("it is live again", is_live).await;
}

#[tokio::test]
async fn it_outlives_bad_clients_and_the_shutdown_and_ends_when_stopped() {
    let scene = Scene::new().await;
    let probes = Probes::without_metrics(&scene.broker);
    let server = probes.serve("127.0.0.1:0").unwrap();
    let address = server.address();
    let taken = probes.serve(address).unwrap_err();
    assert!(taken.to_string().starts_with("invalid probe address: "), "{taken}");

    let mut idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    idle[99].write_all(b"\x16\x03\x01 not HTTP\r\n\r\n").unwrap();
    assert_eq!(request(address, "GET", "/readyz?verbose").0, 200);
    idle[0].set_read_timeout(Some(PATIENCE / 10)).unwrap();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest idle client made room");

    assert_eq!(request(address, "HEAD", "/livez"), (200, String::new()));
    assert_eq!(request(address, "POST", "/livez").0, 405);
    assert_eq!(request(address, "GET", "/metrics").0, 404);

    scene.broker.shutdown().await;
    assert_eq!(request(address, "GET", "/readyz"), (503, "shutting down\n".into()));
    assert_eq!(request(address, "GET", "/livez").0, 200);
    server.stop();
    eventually("the port is free", async || std::net::TcpListener::bind(address).is_ok()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn its_routes_merge_into_an_axum_app() {
    let scene = Scene::new().await;
    let _publisher = scene.publisher().await.unwrap();
    let app = Router::new()
        .route("/own", get(async || "own"))
        .merge(Probes::new(&scene.broker).unwrap().router())
        .with_state(7_u8);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());

    assert_eq!(request(address, "GET", "/own").1, "own");
    for path in ["/livez", "/readyz"] {
        assert_eq!(request(address, "GET", path), (200, "ok\n".into()));
    }
    let page = request(address, "GET", "/metrics").1;
    assert!(page.contains("# HELP broker_kit_published_total") && page.contains(&scene.queue));
}
