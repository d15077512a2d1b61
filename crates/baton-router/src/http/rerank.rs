//! `POST /v1/rerank`, shaped as Cohere's and vLLM's.

use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use serde_json::{Value, json};

use super::exchange::Exchange;
use super::failure::Result;
use super::fields::Fields;
use super::json::{Json, Object};
use super::settings;

pub(super) fn translate(fields: &mut Fields) -> Result<v1::RerankRequest> {
    fields.ignore(&["user"]);
    Ok(v1::RerankRequest {
        model: fields.take_or_default("model")?,
        revision: fields.revision.clone(),
        query: fields.require("query")?,
        documents: documents(fields)?,
        top_n: fields.take_or_default("top_n")?,
        // vLLM's clients count on them, and Cohere's pass over them.
        return_documents: fields.take("return_documents")?.unwrap_or(true),
        truncate_tokens: settings::truncation(fields)?,
        max_tokens_per_document: fields.take("max_tokens_per_doc")?,
        priority: settings::priority(fields)?.into(),
        request_id: fields.request_id.clone(),
        tenant: String::new(),
    })
}

/// Each is a string, or an object with `text`. One alone needs no list.
fn documents(fields: &mut Fields) -> Result<Vec<String>> {
    let documents = match fields.take_value("documents") {
        None => return Err(fields.fault("documents", "is missing")),
        Some(Value::Array(list)) => list,
        Some(one) => vec![one],
    };
    let text = |(index, mut document): (usize, Value)| match document
        .get_mut("text")
        .map(Value::take)
        .unwrap_or(document)
    {
        Value::String(text) => Ok(text),
        _ => Err(fields.fault(&format!("documents[{index}]"), "must be a string, or an object with text")),
    };
    documents.into_iter().enumerate().map(text).collect()
}

pub(super) async fn answer(
    Exchange { api, call, .. }: Exchange,
    request: v1::RerankRequest,
) -> Result<Response> {
    let (id, name) = (format!("rerank-{}", request.request_id), request.model.clone());
    let with_documents = request.return_documents;
    let v1::RerankResponse { results, prompt_tokens, revision } = api.rerank(&call, request).await?;
    let charge = call.account.charge(results.iter().map(|result| result.document.len()).sum());
    let entry = move |v1::RerankResult { index, relevance_score, document }| {
        charge.subtract(document.len());
        let mut entry = json!({ "index": index, "relevance_score": relevance_score });
        if with_documents {
            entry["document"] = json!({ "text": document });
        }
        Json::Value(entry)
    };
    let reply = json!({
        "id": id,
        "model": api.settle(&call, &name, &revision)?.name(),
        "revision": revision,
        "usage": { "prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens },
    });
    let reply = Object::new(reply).with("results", Json::list(results.into_iter().map(entry)));
    Ok(Json::from(reply).into_response())
}
