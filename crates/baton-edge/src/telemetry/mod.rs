//! Logs and traces, both fed by `tracing`.

mod context;
mod logs;
mod otlp;

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Metadata};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::{Error, Result};
pub use context::{begin_request, traceparent};
pub use logs::LogFormat;

/// The longest that a dead collector can delay an exit.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// The process's logs and traces. Dropping it sends the spans that are left.
pub struct Telemetry(SdkTracerProvider);

impl Telemetry {
    /// Logs to stderr as `RUST_LOG` says, and exports spans if the `OTEL_*` variables name a
    /// collector. `service` is the default of `OTEL_SERVICE_NAME`. Call it once.
    pub fn start(service: &'static str, format: LogFormat) -> Result<Self> {
        let mut warnings = Vec::new();
        // Spans are made even without a collector, since their trace ids link a router's log to a worker's.
        let provider = otlp::provider(service, &mut warnings);
        let traces = tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("baton"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_context_activation(false)
            .with_filter(filter_fn(is_traced));
        tracing_subscriber::registry()
            .with(traces)
            .with(logs::layer(format)?)
            .try_init()
            .map_err(|error| Error(format!("cannot start logging: {error}")))?;
        // The tokenizer traces every character, and filtering those lines out would take 40% of its time.
        log::set_max_level(log::LevelFilter::Info);
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        Ok(Self(provider))
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if self.0.shutdown_with_timeout(FLUSH_TIME).is_err() {
            tracing::warn!("the collector did not take the last spans");
        }
    }
}

fn is_ours(metadata: &Metadata) -> bool {
    metadata.target().starts_with("baton")
}

/// Whether a span or an event goes into traces. This ignores `RUST_LOG`, so that quiet logs do not break traces.
fn is_traced(metadata: &Metadata) -> bool {
    is_ours(metadata) && *metadata.level() <= Level::INFO
}
