//! The OpenAI-compatible HTTP routes, which translate calls for [`Api`] as the gRPC services do.

mod chat;
mod columns;
mod completions;
mod echo;
mod embeddings;
mod failure;
mod fields;
mod json;
mod models;
mod reply;
mod settings;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{any, get, post};

use crate::api::Api;
use failure::Failure;
pub(crate) use failure::refuse;
pub(crate) use reply::last_event;

/// Every route under `/v1`. Each request must carry its [`Call`](crate::api::Call) as an extension.
pub(crate) fn routes(api: Api) -> Router {
    let unknown = async |method: Method, uri: Uri| {
        let message = format!(
            "{method} {} is not served; the routes are POST /v1/chat/completions, /v1/completions and \
             /v1/embeddings, and GET /v1/models",
            uri.path()
        );
        Failure::invalid(None, message).with_status(StatusCode::NOT_FOUND)
    };
    Router::new()
        .route("/v1/chat/completions", post(chat::create).fallback(unknown))
        .route("/v1/completions", post(completions::create).fallback(unknown))
        .route("/v1/embeddings", post(embeddings::create).fallback(unknown))
        .route("/v1/models", get(models::list).fallback(unknown))
        .route("/v1/models/{*name}", get(models::retrieve).fallback(unknown))
        .route("/v1/{*rest}", any(unknown))
        .with_state(api)
}
