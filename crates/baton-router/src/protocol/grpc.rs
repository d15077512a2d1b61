//! Errors as gRPC callers see them.

use std::collections::HashMap;

use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use baton_core::{Error, Reason};
use baton_proto::v1;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::error_summary::{ErrorSummary, InvalidKind};
use crate::time::wire_duration;

const DOMAIN: &str = "baton";
/// The longest error message. It travels twice in the trailers, escaped, and many clients drop trailers over
/// 8 KiB.
const MESSAGE_BYTES: usize = 1500;

fn code(reason: Reason) -> Code {
    match reason {
        Reason::InvalidRequest | Reason::ContextTooLong => Code::InvalidArgument,
        Reason::ModelNotFound | Reason::WorkerNotFound => Code::NotFound,
        Reason::ResumeMismatch | Reason::RevisionNotFound | Reason::BadSource => Code::FailedPrecondition,
        Reason::Quota | Reason::Overloaded => Code::ResourceExhausted,
        Reason::DeadlineExceeded => Code::DeadlineExceeded,
        Reason::Unavailable | Reason::SlowCaller => Code::Unavailable,
        Reason::Unauthenticated => Code::Unauthenticated,
        Reason::PermissionDenied => Code::PermissionDenied,
        Reason::Internal => Code::Internal,
    }
}

/// Cuts out the middle of a long message. The end is kept, since it says what to do.
fn shortened(message: String) -> String {
    if message.len() <= MESSAGE_BYTES {
        return message;
    }
    let head = message.floor_char_boundary(MESSAGE_BYTES / 2);
    let tail = message.ceil_char_boundary(message.len() - MESSAGE_BYTES / 2);
    format!("{} ... {}", &message[..head], &message[tail..])
}

pub(crate) fn status(error: Error) -> Status {
    let mut details = ErrorDetails::with_error_info(error.reason.name(), DOMAIN, HashMap::new());
    let mut trailers = MetadataMap::new();
    if let Some(wait) = error.retry_advice() {
        details.set_retry_info(Some(wait));
        // gRPC's built-in retries wait as long as this trailer says.
        trailers.insert("grpc-retry-pushback-ms", (wait.as_millis().min(i32::MAX as u128) as u32).into());
    }
    Status::with_error_details_and_metadata(code(error.reason), shortened(error.message), details, trailers)
}

/// The response to a call that fails outside its service.
pub(crate) fn refuse(error: Error) -> Response {
    status(error).into_http()
}

/// The trailers of a call that fails outside its service after its reply has begun.
pub(crate) fn trailers(error: Error) -> HeaderMap {
    let mut trailers = refuse(error).into_parts().0.headers;
    trailers.remove(CONTENT_TYPE);
    trailers
}

/// The error in the headers of a response, which is where a call that fails before its first message has it.
pub(super) fn error_in(response: &Response) -> Option<ErrorSummary> {
    summary(&Status::from_header_map(response.headers())?)
}

/// Summarizes a status of the router's own, or one with which tonic has turned a request down.
/// Returns `None` for success, and for a call that its caller has given up.
pub(crate) fn summary(status: &Status) -> Option<ErrorSummary> {
    if let Some(reason) = status.get_details_error_info().and_then(|info| Reason::from_name(&info.reason)) {
        return Some(ErrorSummary::of(&Error::new(reason, status.message())));
    }
    let kind = match status.code() {
        Code::OutOfRange => InvalidKind::TooLarge,
        // tonic uses this code for an unknown method, with no message, and for an unknown compression, with one.
        Code::Unimplemented if status.message().is_empty() => InvalidKind::UnknownRoute,
        Code::Unimplemented | Code::Internal => InvalidKind::Undecodable,
        _ => return None,
    };
    Some(ErrorSummary::invalid(kind))
}

/// The error that ends one generation of a Session.
pub(crate) fn session_error(error: Error) -> v1::Error {
    v1::Error {
        code: code(error.reason).into(),
        reason: error.reason.name().into(),
        retry_after: error.retry_advice().and_then(wire_duration),
        message: shortened(error.message),
    }
}

/// Whether the call at this path takes a stream of requests.
pub(crate) fn takes_a_stream(path: &str) -> bool {
    path == "/baton.v1.Inference/Session" || path.starts_with("/grpc.reflection.")
}
