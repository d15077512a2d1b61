//! The protocols that callers speak.

use axum::response::Response;
use baton_core::Error;

use crate::http::Front;

#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Grpc,
    Http(Front),
}

impl Protocol {
    /// Whether a request to this path may be as large as images need. gRPC has one limit for all its calls.
    pub(crate) fn may_hold_images(self, path: &str) -> bool {
        matches!(self, Self::Grpc) || crate::http::takes_images(path)
    }

    /// The answer to a request that fails outside its route.
    pub(crate) fn refuse(self, error: Error) -> Response {
        match self {
            Self::Grpc => crate::grpc::refuse(error),
            Self::Http(front) => crate::http::refuse(front, error),
        }
    }
}
