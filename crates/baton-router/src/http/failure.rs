//! Errors as each API's clients read them.

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use baton_core::{Error, Reason};
use serde_json::{Value, json};

use super::Front;
use super::names::Names;

/// LiteLLM, LangChain and Anthropic's clients each know an overflow by some of these words.
const TOO_LONG: &str = "prompt is too long for this model's maximum context limit";

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

pub(super) struct Failure {
    status: StatusCode,
    error: Error,
    /// The field at fault, where it is known.
    param: Option<String>,
}

/// The answer to a request that does not get as far as its route.
pub(crate) fn refuse(front: Front, error: Error) -> Response {
    Failure::from(error).response(front)
}

/// The end of a stream that is cut off from outside its route.
pub(crate) fn last_event(front: Front, error: Error) -> String {
    Failure::from(error).last_event(front)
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
            // Clients would retry a 5xx or a 409, and only the operator can mend this.
            Reason::BadSource => StatusCode::FAILED_DEPENDENCY,
            Reason::Unauthenticated => StatusCode::UNAUTHORIZED,
            Reason::PermissionDenied => StatusCode::FORBIDDEN,
            Reason::Quota | Reason::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Reason::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Reason::Unavailable | Reason::SlowCaller => StatusCode::SERVICE_UNAVAILABLE,
            Reason::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error, param: None }
    }
}

impl Failure {
    pub(super) fn invalid(param: Option<&str>, message: impl Into<String>) -> Self {
        Self { param: param.map(str::to_owned), ..Error::invalid(message).into() }
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Says it in the names of the request's own fields.
    pub(super) fn named(mut self, names: &Names) -> Self {
        if self.param.is_none()
            && matches!(self.error.reason, Reason::InvalidRequest | Reason::ContextTooLong)
        {
            self.error.message = names.translate(&self.error.message);
            self.param = names.subject(&self.error.message);
        }
        self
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
            // Clients look for this one, to shorten their history.
            Reason::ContextTooLong => "context_length_exceeded".into(),
            reason => reason.name().to_lowercase(),
        };
        json!({ "message": self.message(), "type": kind, "param": self.param, "code": code })
    }

    /// The `error` of a Response that has failed, whose codes are few.
    pub(super) fn responses_error(&self) -> Value {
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

    fn body(&self, front: Front) -> Value {
        match front {
            Front::OpenAi | Front::Responses => json!({ "error": self.openai_error() }),
            Front::Anthropic => json!({ "type": "error", "error": self.anthropic_error() }),
        }
    }

    /// The end of a stream that has failed.
    pub(super) fn last_event(&self, front: Front) -> String {
        match front {
            Front::OpenAi => format!("data: {}\n\ndata: [DONE]\n\n", self.body(front)),
            Front::Anthropic => format!("event: error\ndata: {}\n\n", self.body(front)),
            Front::Responses => {
                let mut event = self.openai_error();
                (event["type"], event["sequence_number"]) = ("error".into(), 0.into());
                format!("event: error\ndata: {event}\n\n")
            }
        }
    }

    pub(super) fn response(self, front: Front) -> Response {
        let mut response = (self.status, Json(self.body(front))).into_response();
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
        self.response(Front::OpenAi)
    }
}
