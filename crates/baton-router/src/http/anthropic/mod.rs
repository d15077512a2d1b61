//! `POST /v1/messages` and `/v1/messages/count_tokens`, Anthropic's Messages API.

mod input;
mod output;

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use serde_json::json;

use super::exchange::Exchange;
use super::failure::Result;
use super::json::Json;
use super::sse;
pub(super) use input::{translate, translate_count};

pub(super) struct Asked {
    request: v1::GenerateRequest,
    is_streamed: bool,
}

pub(super) async fn answer(exchange: Exchange, asked: Asked) -> Result<Response> {
    if asked.is_streamed {
        return sse::generate(&exchange, vec![asked.request], output::Events::default()).await;
    }
    let charge = Arc::new(exchange.call.account.charge(0));
    let completed = exchange.api.complete(&exchange.call, asked.request, &charge).await?;
    Ok(Json::Value(output::whole(completed)).into_response())
}

pub(super) async fn count(
    Exchange { api, call, .. }: Exchange,
    request: v1::TokenizeRequest,
) -> Result<Response> {
    let v1::TokenizeResponse { token_ids, revision, .. } = api.tokenize(&call, request).await?;
    Ok(Json::Value(json!({ "input_tokens": token_ids.len(), "revision": revision })).into_response())
}
