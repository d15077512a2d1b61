//! `POST /v1/rerank`, shaped as Cohere's and vLLM's.

use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use serde_json::{Value, json};

use super::fields::Fields;
use super::json::{Json, Object};
use super::route::RouteContext;
use super::settings;
use crate::protocol::http::Result;

pub(super) fn translate(fields: &mut Fields) -> Result<v1::RerankRequest> {
    fields.ignore(&["user"]);
    Ok(v1::RerankRequest {
        model: fields.take_or_default("model")?,
        revision: fields.revision.clone(),
        query: fields.require("query")?,
        documents: documents(fields)?,
        top_n: fields.take_or_default("top_n")?,
        // The default is true: vLLM's clients expect the documents, and Cohere's ignore them.
        return_documents: fields.take("return_documents")?.unwrap_or(true),
        truncate_tokens: settings::truncation(fields)?,
        max_tokens_per_document: fields.take("max_tokens_per_doc")?,
        priority: settings::priority(fields)?.into(),
        request_id: fields.request_id.clone(),
        tenant: String::new(),
    })
}

/// Reads the documents. Each is a string or an object with `text`, and a single one need not be in a list.
fn documents(fields: &mut Fields) -> Result<Vec<String>> {
    let documents = match fields.take_value("documents") {
        None => return Err(fields.error_at("documents", "is missing")),
        Some(Value::Array(list)) => list,
        Some(one) => vec![one],
    };
    let text = |(index, mut document): (usize, Value)| match document
        .get_mut("text")
        .map(Value::take)
        .unwrap_or(document)
    {
        Value::String(text) => Ok(text),
        _ => Err(fields.error_at(&format!("documents[{index}]"), "must be a string, or an object with text")),
    };
    documents.into_iter().enumerate().map(text).collect()
}

pub(super) async fn respond(
    RouteContext { api, call, .. }: RouteContext,
    request: v1::RerankRequest,
) -> Result<Response> {
    let id = format!("rerank-{}", request.request_id);
    let name = request.model.clone();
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
        "model": api.choose_model(&call, &name, &revision)?.name(),
        "revision": revision,
        "usage": { "prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens },
        "timings": call.log.timings().json(),
    });
    let reply = Object::new(reply).with("results", Json::list(results.into_iter().map(entry)));
    Ok(Json::from(reply).into_response())
}
