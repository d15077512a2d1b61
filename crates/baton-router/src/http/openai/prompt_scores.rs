//! vLLM's `prompt_logprobs`: for each token of a prompt, a map from token ids to their scores.

use std::pin::pin;

use axum::body::Bytes;
use baton_core::{Media, Result};
use baton_proto::v1;
use futures::TryStreamExt;
use serde_json::{Map, Value, json};

use super::echo::POSITIONS_AT_ONCE;
use crate::api::{Api, Call};
use crate::http::json::{finite, write_value};
use crate::memory::Charge;

/// Scores a prompt, and returns the list as JSON. The first token has a null, since the model predicts
/// nothing for it.
pub(super) async fn list(
    api: &Api,
    call: &Call,
    request: v1::ScoreRequest,
    media: Vec<Media>,
    charge: &Charge,
) -> Result<Bytes> {
    let mut text = b"[null".to_vec();
    let mut responses = pin!(api.score_with_media(call, request, media).await?);
    while let Some(v1::ScoreResponse { position, token, top, .. }) = responses.try_next().await? {
        let Some(token) = token else { continue };
        let before = text.len();
        text.push(b',');
        write_value(&scores(&token, &top), &mut text);
        charge.add(text.len() - before);
        if position % POSITIONS_AT_ONCE == 0 {
            tokio::task::yield_now().await;
        }
    }
    text.push(b']');
    Ok(text.into())
}

/// The map for one position. The prompt's `own` token comes first; its rank is known only if it is in `top`.
fn scores(own: &v1::TokenLogprob, top: &[v1::TokenLogprob]) -> Value {
    let entry = |score: &v1::TokenLogprob| {
        let rank = top.iter().position(|other| other.token_id == score.token_id).map(|place| place + 1);
        let fields = json!({ "logprob": finite(score.logprob), "rank": rank, "decoded_token": score.token });
        (score.token_id.to_string(), fields)
    };
    let others = top.iter().filter(|other| other.token_id != own.token_id);
    [own].into_iter().chain(others).map(entry).collect::<Map<_, _>>().into()
}
