//! What routers and workers share at their sockets: listeners, TLS, secrets, traces and metrics.

mod allocator;
mod link;
mod listener;
mod metrics;
mod serve;
mod telemetry;
mod tls;
mod watched;

pub use allocator::{limit_kept_memory, release_free_memory};
pub use link::{LinkDialler, LinkGuard, LinkSettings};
pub use listener::Listener;
pub use metrics::{include_child_metrics, latency_histogram, metrics_route};
pub use serve::{Arrived, is_open_path};
pub use telemetry::{LogFormat, Telemetry, begin_request, traceparent};
pub use tls::{ClientTls, ServerTls, TlsFiles};
pub use watched::Watched;

/// A result whose error is for the operator.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with a setting or a file, as one sentence that says what to do. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The innermost cause of an error. The outer layers of tonic's and reqwest's errors say little, such as "transport error".
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
