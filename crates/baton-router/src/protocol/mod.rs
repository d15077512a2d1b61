//! The protocols that callers speak.

pub(crate) mod grpc;
pub(crate) mod http;

use axum::response::Response;
use baton_core::Error;

use crate::error_summary::ErrorSummary;
use http::HttpApi;

#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Grpc,
    Http(HttpApi),
}

impl Protocol {
    /// Whether a request to this path gets the larger size limit that images need. gRPC has one limit for all
    /// its calls.
    pub(crate) fn may_hold_images(self, path: &str) -> bool {
        matches!(self, Self::Grpc) || http::takes_images(path)
    }

    /// The error that a response starts with, if it does. An error in the middle of a stream is not seen.
    pub(crate) fn error_in(self, response: &Response) -> Option<ErrorSummary> {
        match self {
            Self::Grpc => grpc::error_in(response),
            Self::Http(_) => http::error_in(response),
        }
    }

    /// The response to a request that fails outside its route.
    pub(crate) fn refuse(self, error: Error) -> Response {
        match self {
            Self::Grpc => grpc::refuse(error),
            Self::Http(http_api) => http::refuse(http_api, error),
        }
    }
}
