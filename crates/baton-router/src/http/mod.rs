//! The HTTP routes. Each translates another API's calls for [`Api`], as the gRPC services do.

mod anthropic;
mod blocks;
mod constraint;
mod content;
mod conversation;
mod cors;
mod exchange;
mod failure;
mod fields;
mod gbnf;
mod json;
mod names;
mod openai;
mod rerank;
mod responses;
mod settings;
mod sse;
mod tokenize;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{any, get};

use crate::api::Api;
pub(crate) use cors::Cors;
use exchange::post;
pub(crate) use exchange::with_request_ids;
use failure::Failure;
pub(crate) use failure::{last_event, refuse};
use openai::{chat, completions, embeddings, models};

/// The API that a route belongs to, which decides the shape of its errors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Front {
    OpenAi,
    Responses,
    Anthropic,
}

impl Front {
    pub(crate) fn of(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else if path.starts_with("/v1/responses") {
            Self::Responses
        } else {
            Self::OpenAi
        }
    }
}

/// Whether the route at this path takes a conversation, which may hold images.
pub(crate) fn takes_images(path: &str) -> bool {
    Front::of(path) != Front::OpenAi || ["/v1/chat/completions", "/tokenize"].contains(&path)
}

/// Each request must carry its [`Call`](crate::api::Call) as an extension.
pub(crate) fn routes(api: Api) -> Router {
    let routes = [
        ("/v1/chat/completions", post(chat::translate, chat::answer)),
        ("/v1/completions", post(completions::translate, completions::answer)),
        ("/v1/embeddings", post(embeddings::translate, embeddings::answer)),
        ("/v1/rerank", post(rerank::translate, rerank::answer)),
        ("/v2/rerank", post(rerank::translate, rerank::answer)),
        ("/rerank", post(rerank::translate, rerank::answer)),
        ("/v1/responses", post(responses::translate, responses::answer)),
        ("/v1/messages", post(anthropic::translate, anthropic::answer)),
        ("/v1/messages/count_tokens", post(anthropic::translate_count, anthropic::count)),
        ("/tokenize", post(tokenize::translate, tokenize::answer)),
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
    Failure::invalid(None, message).with_status(StatusCode::NOT_FOUND).response(Front::of(uri.path()))
}
