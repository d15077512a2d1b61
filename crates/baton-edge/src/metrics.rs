//! The Prometheus route.

use std::sync::{Arc, OnceLock};

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures::FutureExt;
use futures::future::BoxFuture;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// The bounds in seconds. They span one step on a GPU to a long wait in the queue.
const LATENCY_BUCKETS: [f64; 19] = [
    0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
    120.0, 300.0,
];

/// A histogram of seconds, from 1 ms to 5 minutes.
pub fn latency_histogram() -> Histogram {
    Histogram::new(LATENCY_BUCKETS)
}

/// Serves `registry` at `/metrics`, in Prometheus' text format.
pub fn metrics_route(registry: Registry) -> axum::Router {
    let registry = Arc::new(registry);
    axum::Router::new().route("/metrics", get(move || scrape(registry)))
}

async fn scrape(registry: Arc<Registry>) -> Result<impl IntoResponse, StatusCode> {
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    if let Some(scrape_children) = CHILD_METRICS.get() {
        text.push_str(&scrape_children().await);
    }
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

type ScrapeChildren = Box<dyn Fn() -> BoxFuture<'static, String> + Send + Sync>;

static CHILD_METRICS: OnceLock<ScrapeChildren> = OnceLock::new();

/// Appends the metrics of this process's children to its `/metrics`. `scrape_children` runs for each scrape, and gives
/// Prometheus text whose metric names differ from the process's own.
///
/// Like [`Telemetry`](crate::Telemetry), this applies to the whole process, and only the first call counts.
pub fn include_child_metrics<Text>(scrape_children: impl Fn() -> Text + Send + Sync + 'static)
where
    Text: Future<Output = String> + Send + 'static,
{
    CHILD_METRICS.get_or_init(|| Box::new(move || scrape_children().boxed()));
}
