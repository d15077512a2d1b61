//! The layer that every call on either port passes, and what its API key allows.

mod call;
mod keys;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONNECTION};
use axum::http::{HeaderMap, HeaderValue, Version};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use baton_core::{Error, Priority, Reason, Result};
use baton_edge::{Watched, is_open_path};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::RouterConfig;
use crate::fleet::stopping;
use crate::limits::MESSAGE_BYTES;
use crate::memory::{Account, Budget, meter};
use crate::protocol::Protocol;
use crate::telemetry::Metrics;
pub(crate) use call::{Call, Settled};
use keys::{Key, Keys};

#[derive(Clone)]
pub(crate) struct Gate {
    keys: Option<Arc<Watched<Keys>>>,
    metrics: Arc<Metrics>,
    pub(crate) budget: Budget,
    /// The largest request that may hold images.
    pub(crate) message_bytes: usize,
    /// The calls that have passed and not ended.
    pub(crate) calls: TaskTracker,
}

impl Gate {
    /// With no keys file, every caller may do everything.
    pub(crate) fn new(config: &RouterConfig, metrics: Arc<Metrics>) -> baton_edge::Result<Self> {
        let keys_file = config.api_keys_file.as_deref();
        let keys = keys_file.map(|path| Watched::file("--api-keys-file", path, Keys::parse)).transpose()?;
        let budget = Budget::new(config.half_caller_memory(), metrics.caller_memory.clone());
        let message_bytes = config.message_bytes_with_images();
        Ok(Self { keys: keys.map(Arc::new), metrics, budget, message_bytes, calls: TaskTracker::new() })
    }

    /// Puts a [`Call`] in the extensions of each request but those for health and metrics, or refuses it.
    /// `protocol_of` says what the caller of a path speaks.
    pub(crate) fn guard(
        &self,
        routes: axum::Router,
        shutdown: &CancellationToken,
        protocol_of: fn(&str) -> Protocol,
    ) -> axum::Router {
        let (gate, shutdown) = (self.clone(), shutdown.clone());
        routes.layer(from_fn(move |request: Request, next: Next| {
            // HTTP/2 has GOAWAY to send its callers elsewhere.
            let is_late = shutdown.is_cancelled() && request.version() < Version::HTTP_2;
            let (gate, protocol) = (gate.clone(), protocol_of(request.uri().path()));
            async move {
                if is_open_path(request.uri().path()) {
                    return next.run(request).await;
                }
                if is_late {
                    let mut response = gate.refuse(protocol, stopping());
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                    return response;
                }
                gate.serve(protocol, request, next).await
            }
        }))
    }

    async fn serve(&self, protocol: Protocol, mut request: Request, next: Next) -> Response {
        let may_hold_images = protocol.may_hold_images(request.uri().path());
        let message_bytes = if may_hold_images { self.message_bytes } else { MESSAGE_BYTES };
        let account = match self.pass(&mut request, message_bytes) {
            Ok(account) => account,
            Err(error) => return self.refuse(protocol, error),
        };
        match meter(&account, protocol, message_bytes, request, next).await {
            Ok(response) => response,
            Err(error) if account.has_record() => protocol.refuse(error),
            Err(error) => self.refuse(protocol, error),
        }
    }

    /// For a request that has no record of its own to count it.
    fn refuse(&self, protocol: Protocol, error: Error) -> Response {
        self.metrics.refused(error.reason);
        protocol.refuse(error)
    }

    fn pass(&self, request: &mut Request, message_bytes: usize) -> Result<Account> {
        let credential = match &self.keys {
            Some(keys) => Some(Credential { keys: Arc::clone(keys), hash: key_hash(request.headers())? }),
            None => None,
        };
        let access = Access(credential);
        access.key()?;
        let account = self.budget.open();
        let call = Call::new(request, access, account.clone(), self.calls.token());
        request.extensions_mut().insert(Call { message_bytes, ..call });
        Ok(account)
    }
}

/// The hash of a request's API key. Anthropic's clients send it in a header of their own.
fn key_hash(headers: &HeaderMap) -> Result<blake3::Hash> {
    let header = |name| headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    let authorization = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer =
        authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    let missing =
        || Error::new(Reason::Unauthenticated, "the API key is missing; send `authorization: Bearer KEY`");
    Ok(blake3::hash(bearer.or(header("x-api-key")).ok_or_else(missing)?.trim().as_bytes()))
}

#[derive(Clone)]
struct Credential {
    keys: Arc<Watched<Keys>>,
    hash: blake3::Hash,
}

/// What a caller may do. Its key is looked up each time, since a Session can outlast it.
#[derive(Clone, Default)]
pub(crate) struct Access(Option<Credential>);

impl Access {
    /// `None` while no keys are configured.
    fn key(&self) -> Result<Option<Arc<Key>>> {
        let Some(Credential { keys, hash }) = &self.0 else { return Ok(None) };
        let unknown = || Error::new(Reason::Unauthenticated, "the API key is unknown");
        keys.current().0.get(hash).cloned().map(Some).ok_or_else(unknown)
    }

    /// `what` names the call or field that needs the right.
    pub(crate) fn check_admin(&self, what: &str) -> Result<()> {
        match self.key()? {
            Some(key) if !key.admin => {
                Err(Error::new(Reason::PermissionDenied, format!("{what} needs an admin key")))
            }
            _ => Ok(()),
        }
    }

    /// The tenant and the priority that apply to a request which asks for these.
    pub(crate) fn grant(&self, tenant: &str, priority: Option<Priority>) -> Result<(String, Priority)> {
        let Some(key) = self.key()? else { return Ok((tenant.to_owned(), priority.unwrap_or_default())) };
        let priority = priority.unwrap_or(key.max_priority.min(Priority::default()));
        if priority > key.max_priority {
            let [asked, most] = [priority, key.max_priority].map(class_name);
            let message = format!("priority is {asked}; this API key allows {most} at most");
            return Err(Error::new(Reason::PermissionDenied, message));
        }
        Ok((key.tenant.clone(), priority))
    }
}

/// A class as operators spell it.
pub(crate) fn class_name(class: Priority) -> &'static str {
    match class {
        Priority::Batch => "batch",
        Priority::Standard => "standard",
        Priority::Interactive => "interactive",
    }
}
