//! `GET /v1/models`.

use std::collections::HashSet;

use axum::Json;
use axum::extract::{Path, State};
use baton_core::{Error, Reason};
use baton_proto::v1;
use serde_json::{Value, json};

use crate::api::Api;
use crate::protocol::http::Result;
use crate::time::unix_now;

pub(in crate::http) async fn list(State(api): State<Api>) -> Json<Value> {
    let mut models = api.list_models().models;
    // During an update a name has two revisions, of which the preferred one comes first.
    let mut names = HashSet::new();
    models.retain(|model| names.insert(model.name.clone()));
    Json(json!({ "object": "list", "data": models.iter().map(described).collect::<Value>() }))
}

pub(in crate::http) async fn retrieve(
    State(api): State<Api>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let found = api.list_models().models.into_iter().find(|model| model.name == name);
    let missing =
        || Error::new(Reason::ModelNotFound, format!("{name:?} is not among the models of /v1/models"));
    Ok(Json(described(&found.ok_or_else(missing)?)))
}

fn described(model: &v1::Model) -> Value {
    let parent = Some(&model.base_model).filter(|name| !name.is_empty());
    let (kind, max_model_len) = match model.kind() {
        v1::ModelKind::Unspecified | v1::ModelKind::Generator => ("generator", model.context_length),
        v1::ModelKind::Embedder => ("embedder", model.max_input_tokens),
        v1::ModelKind::Reranker => ("reranker", model.max_input_tokens),
    };
    json!({
        "id": model.name,
        "object": "model",
        "created": unix_now(),
        "owned_by": "baton",
        "parent": parent,
        // vLLM gives the path of the weights here. Baton does not show paths to callers.
        "root": parent.unwrap_or(&model.name),
        "revision": model.revision,
        "max_model_len": max_model_len,
        "kind": kind,
        "takes_images": model.takes_images,
    })
}
