//! What every POST goes through: its body is read and translated, and its errors are put in its own words.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::MethodRouter;
use axum::{Extension, Router};
use futures::TryStreamExt;

use super::Front;
use super::failure::{Failure, Result};
use super::fields::Fields;
use super::names::Names;
use crate::api::{Api, Call, Size, new_request_id};
use crate::json_size::JsonSize;
use crate::limits::{self, MESSAGE_BYTES};

const REQUEST_ID: &str = "x-request-id";
/// In a request it pins a revision, and in a reply it says which one served.
pub(super) const REVISION: &str = "baton-revision";

/// A request that has been translated, as its route sees it.
#[derive(Clone)]
pub(super) struct Exchange {
    pub(super) api: Api,
    pub(super) call: Call,
    pub(super) names: Arc<Names>,
}

struct Translated<T> {
    asked: T,
    names: Names,
    request_id: String,
}

/// A route whose `translate` takes all the fields of a body, and whose `answer` serves what that made of them.
pub(super) fn post<T: Send + 'static, Answer: Future<Output = Result<Response>> + Send + 'static>(
    translate: fn(&mut Fields) -> Result<T>,
    answer: fn(Exchange, T) -> Answer,
) -> MethodRouter<Api> {
    axum::routing::post(
        move |State(api): State<Api>, Extension(call): Extension<Call>, request: Request| async move {
            let front = Front::of(request.uri().path());
            let Translated { asked, names, request_id } = match read(&api, &call, request, translate).await {
                Ok(translated) => translated,
                Err(failure) => return failure.response(front),
            };
            let names = Arc::new(names);
            let answered =
                answer(Exchange { api, call: call.clone(), names: Arc::clone(&names) }, asked).await;
            let mut response = answered.unwrap_or_else(|failure| failure.named(&names).response(front));
            if let Ok(id) = HeaderValue::from_str(&request_id) {
                response.headers_mut().insert(REQUEST_ID, id);
            }
            if let Some(revision) = call.model().and_then(|model| model.revision().try_into().ok()) {
                response.headers_mut().insert(REVISION, revision);
            }
            response
        },
    )
}

/// Gives an id to the replies that have none, as their request was refused before it had been read.
pub(crate) fn with_request_ids(routes: Router) -> Router {
    routes.layer(from_fn(async |request: Request, next: Next| {
        let front = Front::of(request.uri().path());
        let given = given_id(request.headers()).filter(|id| limits::NAME_BYTES.check("", id.len()).is_ok());
        let mut response = next.run(request).await;
        let headers = response.headers_mut();
        let own = || HeaderValue::try_from(given.unwrap_or_else(new_request_id)).ok();
        if let Some(id) = headers.get(REQUEST_ID).cloned().or_else(own) {
            if front == Front::Anthropic {
                headers.insert("request-id", id.clone());
            }
            headers.insert(REQUEST_ID, id);
        }
        response
    }))
}

fn given_id(headers: &HeaderMap) -> Option<String> {
    headers.get(REQUEST_ID)?.to_str().ok().filter(|id| !id.is_empty()).map(str::to_owned)
}

/// Parses and translates a request's body away from the threads that relay tokens.
async fn read<T: Send + 'static>(
    api: &Api,
    call: &Call,
    request: Request,
    translate: fn(&mut Fields) -> Result<T>,
) -> Result<Translated<T>> {
    let header_id = given_id(request.headers());
    let header_revision = request.headers().get(REVISION).cloned();
    let body = body_of(request, call.message_bytes).await?;
    let size = Size { json: JsonSize::of([body.as_slice()]), ..Size::plain(body.len()) };
    limits::check_json("the body", size.json, limits::PARSED_BODY_BYTES)?;
    let work = move || {
        let mut fields = Fields::parse(&body)?;
        let body_id = fields.take::<String>("request_id")?.filter(|id| !id.is_empty());
        let request_id = header_id.or(body_id).unwrap_or_else(new_request_id);
        limits::NAME_BYTES.check("request_id", request_id.len())?;
        fields.request_id.clone_from(&request_id);
        fields.revision = pinned_revision(header_revision.as_ref(), &mut fields)?;
        let asked = translate(&mut fields)?;
        if body.len().saturating_sub(fields.image_bytes) > MESSAGE_BYTES {
            return Err(too_large(&format!("{MESSAGE_BYTES} bytes apart from any images")));
        }
        fields.refuse_the_rest()?;
        Ok(Translated { asked, names: fields.names, request_id })
    };
    api.compute(call, size, move || Ok(work())).await?
}

/// Empty if neither the header nor the body pins one.
fn pinned_revision(header: Option<&HeaderValue>, fields: &mut Fields) -> Result<String> {
    let in_body: String = fields.take_or_default("revision")?;
    let in_header = String::from_utf8_lossy(header.map_or(&[], HeaderValue::as_bytes));
    if !in_body.is_empty() && !in_header.is_empty() && in_body != in_header {
        return Err(fields.fault("revision", &format!("is not that of the {REVISION} header; set only one")));
    }
    let revision = if in_body.is_empty() { in_header.into_owned() } else { in_body };
    limits::NAME_BYTES.check("revision", revision.len())?;
    Ok(revision)
}

fn too_large(limit: &str) -> Failure {
    Failure::invalid(None, format!("the body has over {limit}, which is the limit"))
        .with_status(StatusCode::PAYLOAD_TOO_LARGE)
}

/// The upload's charge ends with this, as the wait for a thread has its own.
async fn body_of(request: Request, most_bytes: usize) -> Result<Vec<u8>> {
    let too_large = || too_large(&format!("{most_bytes} bytes"));
    let length = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.unwrap_or(0);
    if length > most_bytes {
        return Err(too_large());
    }
    let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::with_capacity(length));
    let cut_off = |error| Failure::invalid(None, format!("the body was cut off: {error}"));
    while let Some(chunk) = chunks.try_next().await.map_err(cut_off)? {
        if body.len() + chunk.len() > most_bytes {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
