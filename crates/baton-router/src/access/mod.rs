//! The middleware that every call on either port passes. It gives the call an id, checks its API key, charges its
//! memory, and reports its refusal.

mod call;
mod keys;
mod permissions;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Version};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use baton_core::Result;
use baton_edge::{Arrived, Watched, is_open_path};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::RouterConfig;
use crate::fleet::stopping;
use crate::limits::MESSAGE_BYTES;
use crate::memory::{Budget, meter};
use crate::protocol::Protocol;
use crate::protocol::http::HttpApi;
use crate::telemetry::{CallLog, Metrics};
pub(crate) use call::{Call, ChosenModel};
use keys::Keys;
use permissions::Access;

/// The header that names a request, in the request and in its response.
pub(crate) const REQUEST_ID: &str = "x-request-id";

#[derive(Clone)]
pub(crate) struct Gate {
    keys: Option<Arc<Watched<Keys>>>,
    metrics: Arc<Metrics>,
    pub(crate) budget: Budget,
    /// The size limit of a request that may hold images.
    pub(crate) message_bytes: usize,
    /// The calls that have passed and not ended.
    pub(crate) calls: TaskTracker,
}

impl Gate {
    pub(crate) fn new(config: &RouterConfig, metrics: Arc<Metrics>) -> baton_edge::Result<Self> {
        let keys_file = config.api_keys_file.as_deref();
        let keys = keys_file.map(|path| Watched::file("--api-keys-file", path, Keys::parse)).transpose()?;
        let budget = Budget::new(config.half_caller_memory(), metrics.caller_memory.clone());
        let message_bytes = config.message_bytes_with_images();
        Ok(Self { keys: keys.map(Arc::new), metrics, budget, message_bytes, calls: TaskTracker::new() })
    }

    /// Puts the gate before `routes`. A request that passes has a [`Call`] in its extensions, unless it is for health
    /// or metrics. `protocol_of` says what the callers of a path speak.
    pub(crate) fn guard(
        &self,
        routes: axum::Router,
        shutdown: &CancellationToken,
        protocol_of: fn(&str) -> Protocol,
    ) -> axum::Router {
        let gate = self.clone();
        let shutdown = shutdown.clone();
        routes.layer(from_fn(move |request: Request, next: Next| {
            let gate = gate.clone();
            let protocol = protocol_of(request.uri().path());
            let is_stopping = shutdown.is_cancelled();
            async move {
                let log = Arc::new(gate.open_log(protocol, &request));
                let mut response = if is_open_path(request.uri().path()) {
                    next.run(request).await
                } else {
                    gate.serve(protocol, &log, is_stopping, request, next).await
                };
                add_request_id(&mut response, protocol, &log.request_id());
                response
            }
        }))
    }

    fn open_log(&self, protocol: Protocol, request: &Request) -> CallLog {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let arrived = request.extensions().get().map_or_else(Instant::now, |&Arrived(at)| at);
        let route = match protocol {
            Protocol::Grpc => request.uri().path(),
            Protocol::Http(_) => &format!("{} {}", request.method(), request.uri().path()),
        };
        let log = CallLog::new(Arc::clone(&self.metrics), arrived, route, header("traceparent"));
        log.set_request_id(header(REQUEST_ID).unwrap_or_default());
        log
    }

    /// Serves a request that needs a key, and reports it if it is refused.
    async fn serve(
        &self,
        protocol: Protocol,
        log: &Arc<CallLog>,
        is_stopping: bool,
        request: Request,
        next: Next,
    ) -> Response {
        // On HTTP/2, a router that is stopping sends its callers elsewhere with GOAWAY.
        let response = if is_stopping && request.version() < Version::HTTP_2 {
            let mut response = protocol.refuse(stopping());
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            response
        } else {
            self.admit_and_run(protocol, log, request, next)
                .await
                .unwrap_or_else(|error| protocol.refuse(error))
        };
        if let Some(error) = protocol.error_in(&response) {
            log.report_refusal(&error);
        }
        response
    }

    async fn admit_and_run(
        &self,
        protocol: Protocol,
        log: &Arc<CallLog>,
        mut request: Request,
        next: Next,
    ) -> Result<Response> {
        let access = Access::of(request.headers(), self.keys.as_ref())?;
        if let Some(key) = access.key()? {
            log.set_key_tenant(&key.tenant);
        }
        let may_hold_images = protocol.may_hold_images(request.uri().path());
        let message_bytes = if may_hold_images { self.message_bytes } else { MESSAGE_BYTES };
        let account = self.budget.open();
        let call = Call::new(&request, Arc::clone(log), access, account.clone(), self.calls.token());
        request.extensions_mut().insert(Call { message_bytes, ..call });
        meter(&account, protocol, message_bytes, request, next).await
    }
}

/// An id from a request's body may have characters that no header can hold. Those are percent-encoded.
fn add_request_id(response: &mut Response, protocol: Protocol, id: &str) {
    let id = percent_encoding::utf8_percent_encode(id, percent_encoding::CONTROLS).to_string();
    let Ok(id) = HeaderValue::try_from(id) else { return };
    if matches!(protocol, Protocol::Http(HttpApi::Anthropic)) {
        response.headers_mut().insert("request-id", id.clone());
    }
    response.headers_mut().insert(REQUEST_ID, id);
}
