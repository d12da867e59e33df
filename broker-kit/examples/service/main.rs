//! The reference service: it reserves stock for orders, with all that production asks for.
//! Settings come from the environment, failures are retried and dead-lettered, probes and metrics
//! are served, and SIGTERM drains it. `docs/kubernetes.md` deploys it.
//!
//! With the argument `serve` it runs until it is signalled, with probes on `PROBES_ADDRESS`.
//! Without, it runs a rehearsal on names of its own, and ends.

mod inventory;
mod rehearsal;
#[path = "../sandbox/mod.rs"]
mod sandbox;

use std::process::ExitCode;

use broker_kit::{BoxError, Broker, Exchange, ProbeServer, Probes, Topology, WorkerConfig};

use self::inventory::Inventory;

struct Names {
    orders: Exchange,
    events: Exchange,
    queue: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("serve") => serve().await,
        _ => rehearsal::run().await,
    };
    // An error returned from `main` would be shown by `Debug`.
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn serve() -> Result<(), BoxError> {
    tracing_subscriber::fmt().init();
    let names = Names {
        orders: Exchange::topic("orders.events"),
        events: Exchange::topic("inventory.events"),
        queue: "inventory.reserve".into(),
    };
    // A bad setting ends the process before it has touched the broker.
    let settings = WorkerConfig::from_env("RESERVE")?;
    let address = std::env::var("PROBES_ADDRESS").unwrap_or_else(|_| "0.0.0.0:9090".into());

    let broker = Broker::from_env().await?;
    start(&broker, &names, &settings, &address).await?;
    let report = broker.run_until_signal().await?;
    if report.is_clean() { Ok(()) } else { Err(report.to_string().into()) }
}

async fn start(
    broker: &Broker,
    names: &Names,
    settings: &WorkerConfig,
    probes_address: &str,
) -> Result<ProbeServer, BoxError> {
    let probes = Probes::new(broker)?;
    broker
        .worker(&names.queue)
        .bind(names.orders.clone(), "orders.order.created")
        .declare(Topology::new().exchange(names.events.clone()))
        .config(settings)
        .state(Inventory::new(&names.events.name))
        .start(inventory::reserve)
        .await?;
    // Last, so that the service is not ready before its worker is.
    Ok(probes.serve(probes_address)?)
}
