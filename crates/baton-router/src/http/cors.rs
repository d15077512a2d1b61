//! Lets web pages of the origins that the operator lists call the HTTP routes.

use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Method, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::route::{REVISION, SERVER_TIMING};
use crate::access::REQUEST_ID;

/// The response headers that pages may read, beyond those that browsers always expose.
const EXPOSED: [&str; 7] =
    [REVISION, SERVER_TIMING, "request-id", "retry-after", "retry-after-ms", REQUEST_ID, "x-should-retry"];
const PREFLIGHT_LASTS: Duration = Duration::from_secs(600);

pub(crate) struct Cors(Option<CorsLayer>);

impl Cors {
    /// With no origins there is no CORS layer, so browsers keep every page from reading replies.
    pub(crate) fn new(origins: &[String]) -> Result<Self, String> {
        let allowed = match origins {
            [] => return Ok(Self(None)),
            _ if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
            _ => origins.iter().map(|origin| as_sent(origin)).collect::<Result<Vec<_>, _>>()?.into(),
        };
        let layer = CorsLayer::new()
            .allow_origin(allowed)
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(EXPOSED.map(HeaderName::from_static))
            .max_age(PREFLIGHT_LASTS);
        Ok(Self(Some(layer)))
    }

    /// Adds the CORS layer. It must go outside the check of API keys, since a browser's preflight request has
    /// no key.
    pub(crate) fn apply(self, routes: Router) -> Router {
        match self.0 {
            Some(layer) => routes.layer(layer),
            None => routes,
        }
    }
}

/// Normalizes an origin to the form that browsers send in the `Origin` header.
fn as_sent(origin: &str) -> Result<HeaderValue, String> {
    let wrong =
        || format!("cors-origin is {origin:?}; it must be * or like https://chat.example.com, with no path");
    let uri: Uri = origin.to_lowercase().parse().map_err(|_| wrong())?;
    let (Some(scheme), Some(host), "/", None) = (uri.scheme_str(), uri.host(), uri.path(), uri.query())
    else {
        return Err(wrong());
    };
    let port = match (scheme, uri.port_u16()) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => String::new(),
        (_, Some(port)) => format!(":{port}"),
    };
    format!("{scheme}://{host}{port}").parse().ok().filter(|_| !host.contains('*')).ok_or_else(wrong)
}
