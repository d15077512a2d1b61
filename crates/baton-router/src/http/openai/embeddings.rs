//! `POST /v1/embeddings`.

use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_core::Error;
use baton_proto::v1;
use serde_json::{Value, json};

use crate::http::fields::Fields;
use crate::http::json::{Json, Object};
use crate::http::route::RouteContext;
use crate::http::settings;
use crate::protocol::http::Result;

pub(in crate::http) struct ParsedRequest {
    request: v1::EmbedRequest,
    as_base64: bool,
}

pub(in crate::http) async fn respond(
    RouteContext { api, call, .. }: RouteContext,
    parsed: ParsedRequest,
) -> Result<Response> {
    let ParsedRequest { request, as_base64 } = parsed;
    let name = request.model.clone();
    let v1::EmbedResponse { embeddings, prompt_tokens, revision } =
        api.embed(&call, request).await.map_err(with_advice)?;
    let charge = call.account.charge(embeddings.iter().map(|one| size_of_val(one.values.as_slice())).sum());
    let entry = move |(index, v1::Embedding { values }): (usize, v1::Embedding)| {
        charge.subtract(size_of_val(values.as_slice()));
        let embedding: Value = if as_base64 {
            BASE64_STANDARD.encode(values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>()).into()
        } else {
            values.into()
        };
        Json::Value(json!({ "object": "embedding", "index": index, "embedding": embedding }))
    };
    let reply = json!({
        "object": "list",
        "model": api.choose_model(&call, &name, &revision)?.name(),
        "revision": revision,
        "usage": { "prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens },
        "timings": call.log.timings().json(),
    });
    let reply = Object::new(reply).with("data", Json::list(embeddings.into_iter().enumerate().map(entry)));
    Ok(Json::from(reply).into_response())
}

/// Adds advice to an error about unknown token ids. Those nearly always come from LangChain, which by default
/// sends the ids of OpenAI's tokenizer.
fn with_advice(mut error: Error) -> Error {
    if error.message.starts_with("token_inputs[") && error.message.contains("this model's ids") {
        error.message += "; send text, as LangChain does with check_embedding_ctx_length=False";
    }
    error
}

pub(in crate::http) fn translate(fields: &mut Fields) -> Result<ParsedRequest> {
    fields.ignore(&["user"]);
    let as_base64 = fields.one_of("encoding_format", &["float", "base64"])? == Some("base64");
    let mut inputs = Vec::new();
    let mut ids = Vec::<Vec<u32>>::new();
    match fields.peek("input")[0] {
        Value::Number(_) => ids.push(fields.require("input")?),
        Value::Array(_) => ids = fields.require("input")?,
        _ => inputs = fields.one_or_many("input")?,
    }
    if inputs.is_empty() && ids.is_empty() {
        return Err(fields.error_at("input", "is missing; send text, token ids, or a list of either"));
    }
    let request = v1::EmbedRequest {
        model: fields.take_or_default("model")?,
        revision: fields.revision.clone(),
        inputs,
        token_inputs: ids.into_iter().map(|token_ids| v1::TokenIds { token_ids }).collect(),
        dimensions: fields.take("dimensions")?,
        truncate_tokens: settings::truncation(fields)?,
        mean_pooling: fields.take_or_default("mean_pooling")?,
        priority: settings::priority(fields)?.into(),
        request_id: fields.request_id.clone(),
        tenant: String::new(),
    };
    Ok(ParsedRequest { request, as_base64 })
}
