//! `POST /v1/responses`, OpenAI's Responses API without its stored state.

mod events;
mod input;
mod response;

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use baton_proto::v1;

use super::blocks::{Blocks, Change};
use super::exchange::Exchange;
use super::failure::Result;
use super::sse;
use crate::api::{Completed, CompletedChoice};
use events::Events;
pub(super) use input::translate;
use response::{Draft, Settings};

pub(super) struct Asked {
    request: v1::GenerateRequest,
    settings: Settings,
    is_streamed: bool,
}

pub(super) async fn answer(exchange: Exchange, asked: Asked) -> Result<Response> {
    let Exchange { api, call, .. } = &exchange;
    let mut draft = Draft::new(asked.settings, call.account.charge(0));
    if asked.is_streamed {
        return sse::generate(&exchange, vec![asked.request], Events::new(draft)).await;
    }
    let charge = Arc::new(call.account.charge(0));
    let Completed { started, choices, summary, .. } = api.complete(call, asked.request, &charge).await?;
    draft.start(&started);
    for CompletedChoice { choice, logprobs } in choices {
        draft.add_logprobs(logprobs);
        draft.finish_reason = choice.finished.as_ref().map(v1::Finished::reason);
        for change in Blocks::of_choice(choice) {
            match change {
                Change::Open(kind) => draft.open(kind),
                Change::Append(text) => _ = draft.append(&text),
                Change::Close => {}
            }
        }
    }
    draft.summary = Some(summary);
    Ok(draft.into_json(None).into_response())
}
