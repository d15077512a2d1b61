//! What a caller's API key allows.

use std::sync::Arc;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue};
use baton_core::{Error, Priority, Reason, Result};
use baton_edge::Watched;

use super::keys::{Key, Keys};
use crate::telemetry::class_name;

/// The hash of a request's API key. Anthropic's clients send the key in `x-api-key`.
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

/// What a caller may do. The key is looked up on each use, since a Session can stay open after its key is
/// revoked.
#[derive(Clone, Default)]
pub(crate) struct Access(Option<Credential>);

impl Access {
    /// The access of a caller that sent these headers. Without a keys file, every caller may do everything.
    pub(super) fn of(headers: &HeaderMap, keys: Option<&Arc<Watched<Keys>>>) -> Result<Self> {
        let Some(keys) = keys else { return Ok(Self::default()) };
        Ok(Self(Some(Credential { keys: Arc::clone(keys), hash: key_hash(headers)? })))
    }

    /// The caller's key, or `None` if no keys are configured. Fails if the file does not list the key.
    pub(super) fn key(&self) -> Result<Option<Arc<Key>>> {
        let Some(Credential { keys, hash }) = &self.0 else { return Ok(None) };
        let unknown = || Error::new(Reason::Unauthenticated, "the API key is unknown");
        keys.current().0.get(hash).cloned().map(Some).ok_or_else(unknown)
    }

    /// Fails unless the caller has an admin key. `what` names the call or field that needs one.
    pub(crate) fn check_admin(&self, what: &str) -> Result<()> {
        match self.key()? {
            Some(key) if !key.admin => {
                Err(Error::new(Reason::PermissionDenied, format!("{what} needs an admin key")))
            }
            _ => Ok(()),
        }
    }

    /// The tenant and the priority that a request gets, given those that it asks for. A key's tenant
    /// overrides the request's.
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
