//! A prompt as `echo` puts it before each of its choices. It is written as JSON once, and they all share that.

use std::pin::pin;

use axum::body::Bytes;
use baton_core::Result;
use baton_proto::v1;
use futures::TryStreamExt;
use futures::future::try_join_all;
use serde_json::Value;

use super::columns::{self, COLUMNS};
use super::json::{Json, write_value};
use crate::api::{Api, Call, SpelledPrompt};
use crate::memory::Charge;

/// How many positions are written before other tasks get to run.
const POSITIONS_AT_ONCE: u32 = 32;

pub(super) struct Echo {
    /// A JSON string without its closing quote.
    text: Bytes,
    pub(super) tokens: usize,
    /// Only with `logprobs`.
    pub(super) scores: Option<Scores>,
    _charge: Charge,
}

/// The log-probs of a prompt.
pub(super) struct Scores {
    /// The items of each of the [`COLUMNS`], with commas between them.
    pub(super) columns: [Bytes; COLUMNS.len()],
    /// The characters in all its tokens.
    pub(super) characters: usize,
}

/// Only the first prompt can be refused by a quota; the others wait for it.
pub(super) async fn of_each(api: &Api, call: &Call, requests: &[v1::GenerateRequest]) -> Result<Vec<Echo>> {
    let mut echoes = vec![Echo::of(api, call, &requests[0]).await?];
    let admitted = Call { is_admitted: true, ..call.clone() };
    let later: Vec<_> = requests[1..].iter().map(|request| Echo::of(api, &admitted, request)).collect();
    echoes.extend(try_join_all(later).await?);
    Ok(echoes)
}

impl Echo {
    async fn of(api: &Api, call: &Call, request: &v1::GenerateRequest) -> Result<Self> {
        let SpelledPrompt { text, token_ids, first_token } = api.spell_prompt(call, request).await?;
        let mut text = Value::from(text).to_string();
        text.pop();
        let (charge, tokens) = (call.account.charge(text.len()), token_ids.len());
        let mut scores = None;
        if request.logprobs && tokens > 0 {
            let scoring = v1::ScoreRequest {
                model: request.model.clone(),
                prompt_token_ids: token_ids,
                top_logprobs: request.top_logprobs,
                priority: request.priority,
                cache_salt: request.cache_salt.clone(),
                request_id: request.request_id.clone(),
                ..Default::default()
            };
            scores = Some(Scores::of(api, call, scoring, first_token, &charge).await?);
        }
        Ok(Self { text: text.into(), tokens, scores, _charge: charge })
    }

    /// The prompt and then `more`, as one string.
    pub(super) fn text_with(&self, more: String) -> Json {
        let quoted = Bytes::from(Value::from(more).to_string());
        Json::concat([Json::Raw(self.text.clone()), Json::Raw(quoted.slice(1..))])
    }
}

impl Scores {
    async fn of(
        api: &Api,
        call: &Call,
        request: v1::ScoreRequest,
        first_token: String,
        charge: &Charge,
    ) -> Result<Self> {
        let mut characters = first_token.chars().count();
        let mut texts = columns::first_cells(first_token).map(|cell| cell.to_string().into_bytes());
        let mut responses = pin!(api.score(call, request).await?);
        while let Some(v1::ScoreResponse { position, token, top, .. }) = responses.try_next().await? {
            let Some(token) = token else { continue };
            let score = v1::TokenLogprob { top, ..token };
            for (column, text) in COLUMNS.iter().zip(&mut texts) {
                let before = text.len();
                text.push(b',');
                write_value(&(column.cell)(&score, characters), text);
                charge.add(text.len() - before);
            }
            characters += columns::characters(&score);
            if position % POSITIONS_AT_ONCE == 0 {
                tokio::task::yield_now().await;
            }
        }
        Ok(Self { columns: texts.map(Bytes::from), characters })
    }
}
