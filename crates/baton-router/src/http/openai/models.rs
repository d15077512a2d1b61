//! `GET /v1/models`.

use axum::Json;
use axum::extract::{Path, State};
use baton_core::{Error, Reason};
use baton_proto::v1;
use serde_json::{Value, json};

use crate::api::Api;
use crate::http::failure::Result;
use crate::time::unix_now;

pub(in crate::http) async fn list(State(api): State<Api>) -> Json<Value> {
    let mut models = api.list_models().models;
    // During an upgrade, a model has two revisions.
    models.sort_by(|one, other| one.name.cmp(&other.name));
    models.dedup_by(|one, other| one.name == other.name);
    Json(json!({ "object": "list", "data": models.iter().map(described).collect::<Value>() }))
}

pub(in crate::http) async fn retrieve(
    State(api): State<Api>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(described(&find(&api, &name)?)))
}

/// An empty name finds the first model.
pub(in crate::http) fn find(api: &Api, name: &str) -> Result<v1::Model> {
    let found = api.list_models().models.into_iter().find(|model| name.is_empty() || model.name == name);
    let missing =
        || Error::new(Reason::ModelNotFound, format!("{name:?} is not among the models of /v1/models"));
    Ok(found.ok_or_else(missing)?)
}

fn described(model: &v1::Model) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": unix_now(),
        "owned_by": "baton",
        "max_model_len": model.context_length,
    })
}
