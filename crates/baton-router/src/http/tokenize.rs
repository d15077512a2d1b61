//! `POST /tokenize` and `/detokenize`, shaped as vLLM's.

use axum::response::{IntoResponse, Response};
use baton_core::{ModelKind, TokenId};
use baton_proto::v1;
use serde_json::{Value, json};

use super::exchange::Exchange;
use super::failure::Result;
use super::fields::Fields;
use super::json::{Json, Object};
use super::openai::chat;

pub(super) struct Asked {
    request: v1::TokenizeRequest,
    with_spellings: bool,
}

pub(super) fn translate(fields: &mut Fields) -> Result<Asked> {
    let (model, revision) = (fields.take_or_default("model")?, fields.revision.clone());
    let mut request = v1::TokenizeRequest { model, revision, ..Default::default() };
    if fields.peek("messages").is_null() {
        request.prompt = Some(fields.require("prompt")?);
        request.omit_bos = fields.take("add_special_tokens")? == Some(false);
    } else {
        (request.messages, request.chat) = (chat::messages(fields)?, Some(chat::options(fields)?));
    }
    Ok(Asked { request, with_spellings: fields.take_or_default("return_token_strs")? })
}

pub(super) async fn answer(Exchange { api, call, .. }: Exchange, asked: Asked) -> Result<Response> {
    let model = api.settle(&call, &asked.request.model, &asked.request.revision)?;
    let v1::TokenizeResponse { token_ids: tokens, revision, .. } = api.tokenize(&call, asked.request).await?;
    let limit =
        if model.card.kind == ModelKind::Generator { model.context_limit } else { model.input_limit() };
    let reply = json!({ "count": tokens.len(), "max_model_len": limit, "revision": revision });
    let charge = call.account.charge(2 * size_of_val(tokens.as_slice()));
    let spelling = move |token| Json::Value(model.text.tokenizer().spelling(TokenId(token)).into());
    let spellings = match asked.with_spellings {
        true => Json::list(tokens.clone().into_iter().map(spelling)),
        false => Json::Value(Value::Null),
    };
    let tokens = tokens.into_iter().map(move |token| {
        let _kept = &charge;
        Json::Value(token.into())
    });
    Ok(Json::from(Object::new(reply).with("token_strs", spellings).with("tokens", Json::list(tokens)))
        .into_response())
}

pub(super) fn translate_tokens(fields: &mut Fields) -> Result<v1::DetokenizeRequest> {
    let (model, revision) = (fields.take_or_default("model")?, fields.revision.clone());
    Ok(v1::DetokenizeRequest {
        model,
        revision,
        token_ids: fields.require("tokens")?,
        keep_special_tokens: true,
    })
}

pub(super) async fn detokenize(
    Exchange { api, call, .. }: Exchange,
    request: v1::DetokenizeRequest,
) -> Result<Response> {
    let v1::DetokenizeResponse { text, revision } = api.detokenize(&call, request).await?;
    Ok(Json::Value(json!({ "prompt": text, "revision": revision })).into_response())
}
