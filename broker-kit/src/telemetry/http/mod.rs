//! `/livez`, `/readyz` and `/metrics`.

mod server;

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

pub use self::server::ProbeServer;
use crate::{BoxError, Broker, Error, Health, lock, secs};

/// From a confirm on loopback to a handler's default time-out, in seconds.
const BUCKETS: [f64; 18] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    10.0, 30.0, 60.0, 300.0,
];

/// How often the recorder sums up its samples, which would pile up if nobody scraped.
const UPKEEP: Duration = secs(5);

/// The HTTP endpoint for Kubernetes and Prometheus: `/livez`, `/readyz` and `/metrics`.
///
/// ```no_run
/// # fn run(broker: broker_kit::Broker) -> Result<(), broker_kit::Error> {
/// broker_kit::Probes::new(&broker)?.serve("0.0.0.0:9090")?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Probes {
    broker: Broker,
    render: Option<Arc<dyn Fn() -> String + Send + Sync>>,
}

#[derive(Debug, Clone, Copy)]
enum Page {
    Liveness,
    Readiness,
    Metrics,
}

const PAGES: [(&str, Page); 3] =
    [("/livez", Page::Liveness), ("/readyz", Page::Readiness), ("/metrics", Page::Metrics)];

impl Probes {
    /// Installs a Prometheus recorder as the process's global one, and
    /// [records](Broker::record_metrics) the broker's metrics. The application's own are served too.
    ///
    /// It fails if the application has installed a recorder itself.
    pub fn new(broker: &Broker) -> Result<Self, Error> {
        let recorder = global_recorder().map_err(|cause| {
            Error::setting("metrics recorder", format!("{cause}; use Probes::with_recorder"))
        })?;
        Ok(Self::with_recorder(broker, move || recorder.render()))
    }

    /// For an application that has installed its own recorder. `render` gives the text of `/metrics`.
    pub fn with_recorder(
        broker: &Broker,
        render: impl Fn() -> String + Send + Sync + 'static,
    ) -> Self {
        broker.record_metrics();
        Self { broker: broker.clone(), render: Some(Arc::new(render)) }
    }

    /// Only `/livez` and `/readyz`.
    pub fn without_metrics(broker: &Broker) -> Self {
        Self { broker: broker.clone(), render: None }
    }

    /// The routes, to [merge](axum::Router::merge) into an application.
    ///
    /// If its runtime is stuck, probes time out; [`serve`](Self::serve) would answer, and say why.
    #[cfg(feature = "axum")]
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> axum::Router<S> {
        self.pages().fold(axum::Router::new(), |router, (path, page)| {
            let probes = self.clone();
            router.route(path, axum::routing::get(move || async move { probes.answer(page) }))
        })
    }

    fn pages(&self) -> impl Iterator<Item = (&'static str, Page)> {
        PAGES
            .into_iter()
            .filter(|(_, page)| self.render.is_some() || !matches!(page, Page::Metrics))
    }

    /// Needs no runtime, and takes no lock that is held while a handler runs.
    fn answer(&self, page: Page) -> Response<String> {
        match page {
            Page::Liveness => verdict(&self.broker.health(), Health::is_live),
            Page::Readiness => verdict(&self.broker.health(), Health::is_ready),
            Page::Metrics => {
                self.broker.record_metrics();
                let body = self.render.as_ref().map(|render| render()).unwrap_or_default();
                respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", body)
            }
        }
    }
}

impl fmt::Debug for Probes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Probes").field("broker", &self.broker).finish_non_exhaustive()
    }
}

fn verdict(health: &Health, passes: fn(&Health) -> bool) -> Response<String> {
    if passes(health) {
        return plain(StatusCode::OK, "ok\n");
    }
    let mut lines = String::new();
    for problem in health.problems() {
        let _infallible = writeln!(lines, "{problem}");
    }
    plain(StatusCode::SERVICE_UNAVAILABLE, lines)
}

fn plain(status: StatusCode, body: impl Into<String>) -> Response<String> {
    respond(status, "text/plain; charset=utf-8", body.into())
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Installed on first use, and shared by all brokers of the process.
fn global_recorder() -> Result<PrometheusHandle, BoxError> {
    static INSTALLED: Mutex<Option<PrometheusHandle>> = Mutex::new(None);
    let mut installed = lock(&INSTALLED);
    if let Some(recorder) = &*installed {
        return Ok(recorder.clone());
    }
    let recorder = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Prefix("broker_kit_".into()), &BUCKETS)?
        .install_recorder()?;
    let kept = recorder.clone();
    std::thread::Builder::new().name("metrics-upkeep".into()).spawn(move || {
        loop {
            std::thread::sleep(UPKEEP);
            kept.run_upkeep();
        }
    })?;
    Ok(installed.insert(recorder).clone())
}
