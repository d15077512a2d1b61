//! The HTTP routes. Each translates another API's calls for [`Api`], as the gRPC services do.

mod anthropic;
mod blocks;
mod constraint;
mod content;
mod conversation;
mod cors;
mod fields;
mod gbnf;
mod json;
mod names;
mod openai;
mod rerank;
mod responses;
mod route;
mod settings;
mod sse;
mod tokenize;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{any, get};

use crate::api::Api;
use crate::error_summary::InvalidKind;
use crate::protocol::http::{Failure, HttpApi};
pub(crate) use cors::Cors;
use openai::{chat, completions, embeddings, models};
use route::post;

/// Each request must carry its [`Call`](crate::api::Call) as an extension.
pub(crate) fn routes(api: Api) -> Router {
    let routes = [
        ("/v1/chat/completions", post(chat::translate, chat::respond)),
        ("/v1/completions", post(completions::translate, completions::respond)),
        ("/v1/embeddings", post(embeddings::translate, embeddings::respond)),
        ("/v1/rerank", post(rerank::translate, rerank::respond)),
        ("/v2/rerank", post(rerank::translate, rerank::respond)),
        ("/rerank", post(rerank::translate, rerank::respond)),
        ("/v1/responses", post(responses::translate, responses::respond)),
        ("/v1/messages", post(anthropic::translate, anthropic::respond)),
        ("/v1/messages/count_tokens", post(anthropic::translate_count, anthropic::count)),
        ("/tokenize", post(tokenize::translate, tokenize::respond)),
        ("/detokenize", post(tokenize::translate_tokens, tokenize::detokenize)),
        ("/v1/models", get(models::list)),
        ("/v1/models/{*name}", get(models::retrieve)),
    ];
    let router = routes
        .into_iter()
        .fold(Router::new(), |router, (path, route)| router.route(path, route.fallback(unknown)));
    router.route("/v1/{*rest}", any(unknown)).with_state(api)
}

async fn unknown(method: Method, uri: Uri) -> Response {
    let message = format!(
        "{method} {} is not served; the routes are POST /v1/chat/completions, /v1/completions, /v1/embeddings, \
         /v1/rerank, /v1/responses, /v1/messages, /v1/messages/count_tokens, /tokenize and /detokenize, and GET \
         /v1/models",
        uri.path()
    );
    let failure = Failure::invalid(None, message).with_kind(InvalidKind::UnknownRoute);
    failure.with_status(StatusCode::NOT_FOUND).response(HttpApi::of(uri.path()))
}
