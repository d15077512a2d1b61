//! The two protocols that callers speak.

use axum::response::Response;
use baton_core::Error;

#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Grpc,
    Http,
}

impl Protocol {
    /// The answer to a request that fails outside its route.
    pub(crate) fn refuse(self, error: Error) -> Response {
        match self {
            Self::Grpc => crate::grpc::refuse(error),
            Self::Http => crate::openai::refuse(error),
        }
    }
}
