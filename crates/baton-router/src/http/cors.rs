//! Lets web pages of the origins that the operator lists call the HTTP routes.

use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Method, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::exchange::REVISION;

/// What clients read of a reply, beyond the headers that browsers always show.
const EXPOSED: [&str; 6] =
    [REVISION, "request-id", "retry-after", "retry-after-ms", "x-request-id", "x-should-retry"];
const PREFLIGHT_LASTS: Duration = Duration::from_secs(600);

pub(crate) struct Cors(Option<CorsLayer>);

impl Cors {
    /// With no origins, browsers keep every page from reading replies.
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

    /// This goes outside the check of API keys, since a browser's preflight has none.
    pub(crate) fn apply(self, routes: Router) -> Router {
        match self.0 {
            Some(layer) => routes.layer(layer),
            None => routes,
        }
    }
}

/// An origin as browsers write it in their `Origin` header.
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
