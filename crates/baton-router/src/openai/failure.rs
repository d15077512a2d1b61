//! Errors as OpenAI's clients read them.

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use baton_core::{Error, Reason};
use serde_json::{Value, json};

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

pub(super) struct Failure {
    status: StatusCode,
    error: Error,
    /// The field at fault, where it is known.
    param: Option<String>,
}

/// The answer to a request that does not get as far as its route.
pub(crate) fn refuse(error: Error) -> Response {
    Failure::from(error).into_response()
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.reason {
            Reason::InvalidRequest | Reason::ContextTooLong | Reason::ResumeMismatch => {
                StatusCode::BAD_REQUEST
            }
            Reason::ModelNotFound | Reason::WorkerNotFound => StatusCode::NOT_FOUND,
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

    pub(super) fn body(&self) -> Value {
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
        json!({ "error": { "message": self.error.message, "type": kind, "param": self.param, "code": code } })
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if let Some(wait) = self.error.retry_advice() {
            let milliseconds = (wait.as_millis() as u64).max(1);
            response.headers_mut().insert(RETRY_AFTER, milliseconds.div_ceil(1000).into());
            response.headers_mut().insert("retry-after-ms", milliseconds.into());
        }
        // OpenAI's clients send a request again twice after a 500, and each try could break more workers.
        if self.error.reason == Reason::Internal {
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
