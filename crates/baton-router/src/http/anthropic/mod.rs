//! `POST /v1/messages` and `/v1/messages/count_tokens`, Anthropic's Messages API.

mod input;
mod output;

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use serde_json::json;

use super::json::Json;
use super::route::RouteContext;
use super::sse;
use crate::protocol::http::Result;
pub(super) use input::{translate, translate_count};

pub(super) struct ParsedRequest {
    request: v1::GenerateRequest,
    is_streamed: bool,
}

pub(super) async fn respond(route: RouteContext, parsed: ParsedRequest) -> Result<Response> {
    if parsed.is_streamed {
        return sse::generate(&route, vec![parsed.request], output::Events::new(Arc::clone(&route.call.log)))
            .await;
    }
    let charge = Arc::new(route.call.account.charge(0));
    let completed = route.api.complete(&route.call, parsed.request, &charge).await?;
    let mut message = output::whole(completed);
    message["timings"] = route.call.log.timings().json();
    Ok(Json::Value(message).into_response())
}

pub(super) async fn count(
    RouteContext { api, call, .. }: RouteContext,
    request: v1::TokenizeRequest,
) -> Result<Response> {
    let v1::TokenizeResponse { token_ids, revision, .. } = api.tokenize(&call, request).await?;
    Ok(Json::Value(json!({ "input_tokens": token_ids.len(), "revision": revision })).into_response())
}
