//! Sends the service orders, and watches it from outside as Kubernetes and Prometheus would.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use broker_kit::{BoxError, Broker, Exchange, Json, WorkerConfig, millis, secs};

use crate::Names;
use crate::inventory::Order;
use crate::sandbox::Sandbox;

const ARTICLES: [(&str, u64); 3] = [("in stock", 90), ("being restocked", 8), ("unheard of", 2)];

const EXPECTED: [(&str, u64); 3] = [("handled", 98), ("retried", 8), ("dead_lettered", 2)];

pub async fn run() -> Result<(), BoxError> {
    let mut sandbox = Sandbox::new();
    let names = Names {
        orders: Exchange::topic(sandbox.name("orders.events")),
        events: Exchange::topic(sandbox.name("inventory.events")),
        queue: sandbox.name("inventory.reserve"),
    };
    let broker = Broker::connect(&sandbox.url).await?;
    let outcome = tokio::time::timeout(secs(60), rehearse(&broker, &names)).await;
    broker.shutdown().await;
    sandbox.clean_up().await?;
    outcome?
}

async fn rehearse(broker: &Broker, names: &Names) -> Result<(), BoxError> {
    let settings = WorkerConfig::default().with_vars("RESERVE", [("RESERVE_RETRY", "100ms")])?;
    let probes = crate::start(broker, names, &settings, "127.0.0.1:0").await?.address();
    assert!(get(probes, "/readyz")?.starts_with("HTTP/1.1 200"));

    let orders = broker.publisher(names.orders.clone()).await?;
    let articles = ARTICLES.iter().flat_map(|&(article, count)| (0..count).map(move |_| article));
    for (id, article) in (0..).zip(articles) {
        orders.publish("orders.order.created", Json(Order { id, article: article.into() })).await?;
    }
    for (outcome, count) in EXPECTED {
        let line = format!("broker_kit_{outcome}_total{{queue=\"{}\"}} {count}\n", names.queue);
        while !get(probes, "/metrics")?.contains(&line) {
            tokio::time::sleep(millis(20)).await;
        }
        print!("{line}");
    }

    let report = broker.shutdown().await;
    println!("{report}");
    assert!(report.is_clean() && get(probes, "/readyz")?.starts_with("HTTP/1.1 503"));
    Ok(())
}

fn get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let mut socket = TcpStream::connect(address)?;
    socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    Ok(response)
}
