//! `POST /tokenize` and `/detokenize`, shaped as vLLM's.

use axum::response::{IntoResponse, Response};
use baton_core::{ModelKind, TokenId};
use baton_proto::v1;
use serde_json::{Value, json};

use super::fields::Fields;
use super::json::{Json, Object};
use super::openai::chat;
use super::route::RouteContext;
use crate::protocol::http::Result;

pub(super) struct ParsedRequest {
    request: v1::TokenizeRequest,
    with_spellings: bool,
}

pub(super) fn translate(fields: &mut Fields) -> Result<ParsedRequest> {
    let model = fields.take_or_default("model")?;
    let revision = fields.revision.clone();
    let mut request = v1::TokenizeRequest { model, revision, ..Default::default() };
    if fields.peek("messages").is_null() {
        request.prompt = Some(fields.require("prompt")?);
        request.omit_bos = fields.take("add_special_tokens")? == Some(false);
    } else {
        request.messages = chat::messages(fields)?;
        request.chat = Some(chat::options(fields)?);
    }
    Ok(ParsedRequest { request, with_spellings: fields.take_or_default("return_token_strs")? })
}

pub(super) async fn respond(
    RouteContext { api, call, .. }: RouteContext,
    parsed: ParsedRequest,
) -> Result<Response> {
    let model = api.choose_model(&call, &parsed.request.model, &parsed.request.revision)?;
    let v1::TokenizeResponse { token_ids: tokens, revision, .. } =
        api.tokenize(&call, parsed.request).await?;
    let limit =
        if model.card.kind == ModelKind::Generator { model.context_limit } else { model.input_limit() };
    let reply = json!({ "count": tokens.len(), "max_model_len": limit, "revision": revision });
    let charge = call.account.charge(2 * size_of_val(tokens.as_slice()));
    let spelling = move |token| Json::Value(model.text.tokenizer().spelling(TokenId(token)).into());
    let spellings = match parsed.with_spellings {
        true => Json::list(tokens.clone().into_iter().map(spelling)),
        false => Json::Value(Value::Null),
    };
    let tokens = tokens.into_iter().map(move |token| {
        // The closure owns the charge, so the memory stays counted while the reply is written.
        let _kept = &charge;
        Json::Value(token.into())
    });
    Ok(Json::from(Object::new(reply).with("token_strs", spellings).with("tokens", Json::list(tokens)))
        .into_response())
}

pub(super) fn translate_tokens(fields: &mut Fields) -> Result<v1::DetokenizeRequest> {
    let model = fields.take_or_default("model")?;
    let revision = fields.revision.clone();
    Ok(v1::DetokenizeRequest {
        model,
        revision,
        token_ids: fields.require("tokens")?,
        keep_special_tokens: true,
    })
}

pub(super) async fn detokenize(
    RouteContext { api, call, .. }: RouteContext,
    request: v1::DetokenizeRequest,
) -> Result<Response> {
    let v1::DetokenizeResponse { text, revision } = api.detokenize(&call, request).await?;
    Ok(Json::Value(json!({ "prompt": text, "revision": revision })).into_response())
}
