//! The steps that every POST route shares: read the body, translate it, respond, and add Baton's headers.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use axum::routing::MethodRouter;
use futures::TryStreamExt;

use super::fields::Fields;
use super::names::FieldNames;
use crate::access::REQUEST_ID;
use crate::api::{Api, Call, RequestSize};
use crate::error_summary::InvalidKind;
use crate::json_size::JsonSize;
use crate::limits::{self, MESSAGE_BYTES};
use crate::protocol::http::{Failure, HttpApi, Result};

/// In a request this header pins a revision, and in a reply it names the revision that served.
pub(super) const REVISION: &str = "baton-revision";
pub(super) const SERVER_TIMING: &str = "server-timing";
pub(super) const EVENT_STREAM: &str = "text/event-stream";

/// What a route needs in order to respond, beside the request itself.
#[derive(Clone)]
pub(super) struct RouteContext {
    pub(super) api: Api,
    pub(super) call: Call,
    pub(super) names: Arc<FieldNames>,
}

struct Translated<T> {
    parsed: T,
    names: FieldNames,
}

/// Makes a POST route. `translate` must take every field that it knows out of the body, since the rest are refused.
pub(super) fn post<T: Send + 'static, Reply: Future<Output = Result<Response>> + Send + 'static>(
    translate: fn(&mut Fields) -> Result<T>,
    respond: fn(RouteContext, T) -> Reply,
) -> MethodRouter<Api> {
    axum::routing::post(
        move |State(api): State<Api>, Extension(call): Extension<Call>, request: Request| async move {
            let http_api = HttpApi::of(request.uri().path());
            let Translated { parsed, names } = match read(&api, &call, request, translate).await {
                Ok(translated) => translated,
                Err(failure) => return failure.response(http_api),
            };
            let names = Arc::new(names);
            let route = RouteContext { api, call: call.clone(), names: Arc::clone(&names) };
            let reply = respond(route, parsed).await;
            let mut response = reply.unwrap_or_else(|failure| names.apply_to(failure).response(http_api));
            add_headers(&mut response, &call);
            response
        },
    )
}

fn add_headers(response: &mut Response, call: &Call) {
    let headers = response.headers_mut();
    if let Some(revision) = call.model().and_then(|model| model.revision().try_into().ok()) {
        headers.insert(REVISION, revision);
    }
    // A stream's headers go out before its timings are known, so its last events carry them instead.
    if headers.get(CONTENT_TYPE).is_none_or(|kind| kind != EVENT_STREAM)
        && let Ok(timings) = call.log.timings().server_timing().try_into()
    {
        headers.insert(SERVER_TIMING, timings);
    }
}

/// Parses and translates a request's body, away from the threads that relay tokens.
async fn read<T: Send + 'static>(
    api: &Api,
    call: &Call,
    request: Request,
    translate: fn(&mut Fields) -> Result<T>,
) -> Result<Translated<T>> {
    let header_id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).map(str::to_owned);
    let header_revision = request.headers().get(REVISION).cloned();
    let body = body_of(request, call.message_bytes).await?;
    let size = RequestSize { json: JsonSize::of([body.as_slice()]), ..RequestSize::plain(body.len()) };
    limits::check_json("the body", size.json, limits::PARSED_BODY_BYTES)
        .map_err(|error| Failure::from(error).with_kind(InvalidKind::TooLarge))?;
    let log = Arc::clone(&call.log);
    let work = move || {
        let mut fields = Fields::parse(&body)?;
        let body_id = fields.take_or_default("request_id")?;
        let chosen_id = header_id.filter(|id| !id.is_empty()).unwrap_or(body_id);
        limits::NAME_BYTES.check("request_id", chosen_id.len())?;
        log.set_request_id(&chosen_id);
        fields.request_id = log.request_id();
        fields.revision = pinned_revision(header_revision.as_ref(), &mut fields)?;
        let parsed = translate(&mut fields)?;
        if body.len().saturating_sub(fields.image_bytes) > MESSAGE_BYTES {
            return Err(too_large(&format!("{MESSAGE_BYTES} bytes apart from any images")));
        }
        fields.refuse_unknown()?;
        Ok(Translated { parsed, names: fields.names })
    };
    api.compute(call, size, move || Ok(work())).await?
}

/// Empty if neither the header nor the body pins one.
fn pinned_revision(header: Option<&HeaderValue>, fields: &mut Fields) -> Result<String> {
    let in_body: String = fields.take_or_default("revision")?;
    let in_header = String::from_utf8_lossy(header.map_or(&[], HeaderValue::as_bytes));
    if !in_body.is_empty() && !in_header.is_empty() && in_body != in_header {
        return Err(
            fields.error_at("revision", &format!("is not that of the {REVISION} header; set only one"))
        );
    }
    let revision = if in_body.is_empty() { in_header.into_owned() } else { in_body };
    limits::NAME_BYTES.check("revision", revision.len())?;
    Ok(revision)
}

fn too_large(limit: &str) -> Failure {
    Failure::invalid(None, format!("the body has over {limit}, which is the limit"))
        .with_kind(InvalidKind::TooLarge)
        .with_status(StatusCode::PAYLOAD_TOO_LARGE)
}

/// Reads the whole body. That ends the body's own charge on the account, and `Api::compute` charges for the bytes from
/// then on.
async fn body_of(request: Request, max_bytes: usize) -> Result<Vec<u8>> {
    let too_large = || too_large(&format!("{max_bytes} bytes"));
    let length = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.unwrap_or(0);
    if length > max_bytes {
        return Err(too_large());
    }
    let mut chunks = request.into_body().into_data_stream();
    let mut body = Vec::with_capacity(length);
    let cut_off = |error| {
        Failure::invalid(None, format!("the body was cut off: {error}")).with_kind(InvalidKind::Truncated)
    };
    while let Some(chunk) = chunks.try_next().await.map_err(cut_off)? {
        if body.len() + chunk.len() > max_bytes {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
