//! `POST /v1/responses`, OpenAI's Responses API without its stored state.

mod events;
mod input;
mod response;

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use baton_proto::v1;

use super::blocks::{Blocks, Change};
use super::route::RouteContext;
use super::sse;
use crate::api::{Completed, CompletedChoice};
use crate::protocol::http::Result;
use events::Events;
pub(super) use input::translate;
use response::{ResponseBuilder, Settings};

pub(super) struct ParsedRequest {
    request: v1::GenerateRequest,
    settings: Settings,
    is_streamed: bool,
}

pub(super) async fn respond(route: RouteContext, parsed: ParsedRequest) -> Result<Response> {
    let RouteContext { api, call, .. } = &route;
    let mut response = ResponseBuilder::new(parsed.settings, call);
    if parsed.is_streamed {
        return sse::generate(&route, vec![parsed.request], Events::new(response)).await;
    }
    let charge = Arc::new(call.account.charge(0));
    let Completed { started, choices, summary, .. } = api.complete(call, parsed.request, &charge).await?;
    response.start(&started);
    for CompletedChoice { choice, logprobs } in choices {
        response.add_logprobs(logprobs);
        response.finish_reason = choice.finished.as_ref().map(v1::Finished::reason);
        for change in Blocks::of_choice(choice) {
            match change {
                Change::Open(kind) => response.open(kind),
                Change::Append(text) => {
                    response.append(&text);
                }
                Change::Close => {}
            }
        }
    }
    response.summary = Some(summary);
    Ok(response.into_json(None).into_response())
}
