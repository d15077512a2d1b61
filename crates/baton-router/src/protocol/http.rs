//! The HTTP APIs, and errors in the shape that each one's clients expect.

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use baton_core::{Error, Reason};
use serde_json::{Value, json};

use crate::error_summary::{ErrorSummary, InvalidKind};

/// LiteLLM, LangChain and Anthropic's clients each recognize a context overflow by some of these words.
const TOO_LONG: &str = "prompt is too long for this model's maximum context limit";

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// The API that a route belongs to, which decides the shape of its errors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HttpApi {
    OpenAi,
    Responses,
    Anthropic,
}

impl HttpApi {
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
    HttpApi::of(path) != HttpApi::OpenAi || ["/v1/chat/completions", "/tokenize"].contains(&path)
}

pub(crate) struct Failure {
    status: StatusCode,
    pub(crate) error: Error,
    /// The field at fault, where it is known.
    pub(crate) param: Option<String>,
    /// How the log classifies an invalid request. Unset, it is a bad value.
    invalid_kind: Option<InvalidKind>,
}

/// The response to a request that does not get as far as its route.
pub(crate) fn refuse(http_api: HttpApi, error: Error) -> Response {
    Failure::from(error).response(http_api)
}

/// The last event of a stream that is cut off from outside its route.
pub(crate) fn last_event(http_api: HttpApi, error: Error) -> String {
    Failure::from(error).last_event(http_api)
}

/// The error of a [`Failure`]'s response, or of one with which axum has turned a request down.
pub(super) fn error_in(response: &Response) -> Option<ErrorSummary> {
    if let Some(summary) = response.extensions().get::<ErrorSummary>() {
        return Some(summary.clone());
    }
    match response.status() {
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => {
            Some(ErrorSummary::invalid(InvalidKind::UnknownRoute))
        }
        status => status.is_client_error().then(|| ErrorSummary::invalid(InvalidKind::BadValue)),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.reason {
            Reason::InvalidRequest | Reason::ContextTooLong | Reason::ResumeMismatch => {
                StatusCode::BAD_REQUEST
            }
            Reason::ModelNotFound | Reason::RevisionNotFound | Reason::WorkerNotFound => {
                StatusCode::NOT_FOUND
            }
            // Clients would retry a 5xx or a 409, but only the operator can fix a bad source.
            Reason::BadSource => StatusCode::FAILED_DEPENDENCY,
            Reason::Unauthenticated => StatusCode::UNAUTHORIZED,
            Reason::PermissionDenied => StatusCode::FORBIDDEN,
            Reason::Quota | Reason::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Reason::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Reason::Unavailable | Reason::SlowCaller => StatusCode::SERVICE_UNAVAILABLE,
            Reason::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error, param: None, invalid_kind: None }
    }
}

impl Failure {
    pub(crate) fn invalid(param: Option<&str>, message: impl Into<String>) -> Self {
        Self { param: param.map(str::to_owned), ..Error::invalid(message).into() }
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(crate) fn with_kind(self, kind: InvalidKind) -> Self {
        Self { invalid_kind: Some(kind), ..self }
    }

    fn summary(&self) -> ErrorSummary {
        let summary = self.invalid_kind.map_or_else(|| ErrorSummary::of(&self.error), ErrorSummary::invalid);
        summary.with_field(self.param.as_deref())
    }

    fn message(&self) -> String {
        match self.error.reason {
            Reason::ContextTooLong => format!("{TOO_LONG}: {}", self.error.message),
            _ => self.error.message.clone(),
        }
    }

    fn openai_error(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let code = match self.error.reason {
            // Clients look for this code, and then shorten their history.
            Reason::ContextTooLong => "context_length_exceeded".into(),
            reason => reason.name().to_lowercase(),
        };
        json!({ "message": self.message(), "type": kind, "param": self.param, "code": code })
    }

    /// The `error` of a failed Response. That API allows only a few codes.
    pub(crate) fn responses_error(&self) -> Value {
        let code = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        json!({ "code": code, "message": self.message() })
    }

    fn anthropic_error(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            StatusCode::GATEWAY_TIMEOUT => "timeout_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        };
        let mut error = json!({ "type": kind, "message": self.message() });
        // Anthropic's tool runner asks for a thread by default. With this code, it goes on without one.
        if self.param.as_deref() == Some("thread") {
            error["details"] =
                json!({ "error_code": "thread_unsupported_request", "unsupported": ["thread"] });
        }
        error
    }

    fn body(&self, http_api: HttpApi) -> Value {
        match http_api {
            HttpApi::OpenAi | HttpApi::Responses => json!({ "error": self.openai_error() }),
            HttpApi::Anthropic => json!({ "type": "error", "error": self.anthropic_error() }),
        }
    }

    /// The last event of a stream that has failed.
    pub(crate) fn last_event(&self, http_api: HttpApi) -> String {
        match http_api {
            HttpApi::OpenAi => format!("data: {}\n\ndata: [DONE]\n\n", self.body(http_api)),
            HttpApi::Anthropic => format!("event: error\ndata: {}\n\n", self.body(http_api)),
            HttpApi::Responses => {
                let mut event = self.openai_error();
                event["type"] = "error".into();
                event["sequence_number"] = 0.into();
                format!("event: error\ndata: {event}\n\n")
            }
        }
    }

    pub(crate) fn response(self, http_api: HttpApi) -> Response {
        let mut response = (self.status, Json(self.body(http_api))).into_response();
        response.extensions_mut().insert(self.summary());
        if let Some(wait) = self.error.retry_advice() {
            let milliseconds = (wait.as_millis() as u64).max(1);
            response.headers_mut().insert(RETRY_AFTER, milliseconds.div_ceil(1000).into());
            response.headers_mut().insert("retry-after-ms", milliseconds.into());
        }
        // OpenAI's and Anthropic's clients send a request again twice after a 500, and each try could break more workers.
        if self.error.reason == Reason::Internal {
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.response(HttpApi::OpenAi)
    }
}
