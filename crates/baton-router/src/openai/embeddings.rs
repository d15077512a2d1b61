//! `POST /v1/embeddings`.

use axum::Extension;
use axum::extract::{Request, State};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_proto::v1;
use serde_json::{Value, json};

use super::failure::Result;
use super::fields::{self, Fields};
use super::json::{Json, Object};
use super::{models, settings};
use crate::api::{Api, Call};

pub(super) async fn create(
    State(api): State<Api>,
    Extension(call): Extension<Call>,
    request: Request,
) -> Result<Json> {
    let (request, as_base64) = fields::read(&api, &call, request, translate).await?;
    let name = request.model.clone();
    let v1::EmbedResponse { embeddings, prompt_tokens } = api.embed(&call, request).await?;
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
        "model": models::find(&api, &name).map_or(name, |model| model.name),
        "usage": { "prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens },
    });
    Ok(Object::new(reply).with("data", Json::list(embeddings.into_iter().enumerate().map(entry))).into())
}

/// The request, and whether its reply is to be in base 64.
fn translate(fields: &mut Fields) -> Result<(v1::EmbedRequest, bool)> {
    fields.ignore(&["user"]);
    let as_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.fault("encoding_format", "must be float or base64")),
    };
    if matches!(fields.peek("input")[0], Value::Number(_) | Value::Array(_)) {
        return Err(fields.fault("input", "holds token ids; send text, or a list of texts"));
    }
    let request = v1::EmbedRequest {
        model: fields.take_or_default("model")?,
        inputs: settings::one_or_many(fields, "input")?,
        mean_pooling: fields.take_or_default("mean_pooling")?,
        request_id: fields.take_or_default("request_id")?,
        ..Default::default()
    };
    if request.inputs.is_empty() {
        return Err(fields.fault("input", "is missing; send text, or a list of texts"));
    }
    Ok((request, as_base64))
}
