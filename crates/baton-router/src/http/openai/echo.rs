//! The prompt that `echo` puts before each choice. It is serialized once, and all its choices share the
//! bytes.

use std::pin::pin;

use axum::body::Bytes;
use baton_core::Result;
use baton_proto::v1;
use futures::TryStreamExt;
use futures::future::try_join_all;
use serde_json::Value;

use super::columns::{self, COLUMNS};
use crate::api::{Api, Call, TokenizedPrompt};
use crate::http::json::{Json, write_value};
use crate::memory::Charge;

/// How many positions are written before other tasks get to run.
pub(super) const POSITIONS_AT_ONCE: u32 = 32;

pub(super) struct Echo {
    /// The prompt as a JSON string without its closing quote, so that a choice's text can be appended.
    text: Bytes,
    pub(super) token_ids: Vec<u32>,
    /// The revision whose tokenizer made `token_ids`.
    revision: String,
    /// Set if the request has `logprobs`.
    pub(super) scores: Option<Scores>,
    _charge: Charge,
}

/// The log-probs of a prompt.
pub(super) struct Scores {
    /// The items of each of the [`COLUMNS`], with commas between them.
    pub(super) columns: [Bytes; COLUMNS.len()],
    /// The number of characters in the prompt's text.
    pub(super) characters: usize,
}

/// The echo of each request's prompt. Only the first prompt can be refused by a quota; the others wait for
/// their turn.
pub(super) async fn of_each(api: &Api, call: &Call, requests: &[v1::GenerateRequest]) -> Result<Vec<Echo>> {
    let admitted = Call { is_admitted: true, ..call.clone() };
    let mut first = Echo::of(api, call, &requests[0]).await?;
    // The Score may have begun on a newer revision, whose tokenizer could give other tokens.
    if call.model().is_some_and(|model| model.revision() != first.revision) {
        first = Echo::of(api, &admitted, &requests[0]).await?;
    }
    let mut echoes = vec![first];
    let later: Vec<_> = requests[1..].iter().map(|request| Echo::of(api, &admitted, request)).collect();
    echoes.extend(try_join_all(later).await?);
    Ok(echoes)
}

/// A Score with the same model and settings as this generation, and no prompt yet.
pub(super) fn scoring(request: &v1::GenerateRequest) -> v1::ScoreRequest {
    v1::ScoreRequest {
        model: request.model.clone(),
        revision: request.revision.clone(),
        top_logprobs: request.top_logprobs,
        processed_logprobs: request.processed_logprobs,
        sampling: request.sampling.clone().filter(|_| request.processed_logprobs),
        priority: request.priority,
        cache_salt: request.cache_salt.clone(),
        request_id: request.request_id.clone(),
        ..Default::default()
    }
}

impl Echo {
    async fn of(api: &Api, call: &Call, request: &v1::GenerateRequest) -> Result<Self> {
        let prompt = api.tokenize_prompt(call, request).await?;
        let mut text = Value::from(prompt.text.as_str()).to_string();
        text.pop();
        let charge = call.account.charge(text.len() + size_of_val(prompt.token_ids.as_slice()));
        let mut scores = None;
        if request.logprobs && !prompt.token_ids.is_empty() {
            let _prompt = call.account.charge(prompt.text.len() + prompt.token_bytes.len());
            scores = Some(Scores::of(api, call, scoring(request), &prompt, &charge).await?);
        }
        Ok(Self {
            text: text.into(),
            token_ids: prompt.token_ids,
            revision: prompt.revision,
            scores,
            _charge: charge,
        })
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
        prompt: &TokenizedPrompt,
        charge: &Charge,
    ) -> Result<Self> {
        let first = prompt.first_token.clone().unwrap_or_default();
        let characters = prompt.text.chars().count();
        // A BOS, or the space that SentencePiece puts first, is among the tokens but not in the text.
        let unseen = columns::characters(&prompt.token_bytes).saturating_sub(characters);
        let mut begun = columns::characters(&first.bytes);
        let mut texts = columns::first_cells(first.token).map(|cell| cell.to_string().into_bytes());
        let request = v1::ScoreRequest { prompt_token_ids: prompt.token_ids.clone(), ..request };
        let mut responses = pin!(api.score(call, request).await?);
        while let Some(v1::ScoreResponse { position, token, top, .. }) = responses.try_next().await? {
            let Some(token) = token else { continue };
            let score = v1::TokenLogprob { top, ..token };
            for (column, text) in COLUMNS.iter().zip(&mut texts) {
                let before = text.len();
                text.push(b',');
                write_value(&(column.cell)(&score, begun.saturating_sub(unseen)), text);
                charge.add(text.len() - before);
            }
            begun += columns::characters(&score.bytes);
            if position % POSITIONS_AT_ONCE == 0 {
                tokio::task::yield_now().await;
            }
        }
        Ok(Self { columns: texts.map(Bytes::from), characters })
    }
}
