//! Why a call fails.

use std::time::Duration;

use tonic::{Code, Status};
use tonic_types::StatusExt;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of a call, after any retries.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// What kind of failure it is.
    pub kind: ErrorKind,
    /// What was wrong, and what to do.
    pub message: String,
    /// How long the router asked the caller to wait before it calls again.
    pub retry_after: Option<Duration>,
}

/// The kinds of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A field of the request, or a setting of the client, is wrong.
    InvalidRequest,
    /// The prompt does not fit the context.
    ContextTooLong,
    /// The fleet has no such model, adapter or worker.
    NotFound,
    /// The stream cannot go on, as the fleet no longer serves the revision that it began on.
    ResumeMismatch,
    /// The tenant is over its quota.
    Quota,
    /// The router's queue or memory is full.
    Overloaded,
    /// The deadline passed.
    DeadlineExceeded,
    /// The router has no ready worker, is stopping, or has given up on a caller that fell behind.
    Unavailable,
    /// No connection could be made, or it broke.
    Unreachable,
    /// The API key is missing or unknown.
    Unauthenticated,
    /// The API key may not do this.
    PermissionDenied,
    /// The request broke its workers, or the server is not a router that knows the call.
    Internal,
    /// The fleet does not serve the revision that the request pins.
    RevisionNotFound,
    /// The workers may not or cannot read an adapter or a checkpoint from its source.
    BadSource,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // A router gives each of its errors a reason. An error without a reason comes from the connection or a proxy.
        let reason = status.get_details_error_info().map(|info| info.reason);
        let kind = match (status.code(), reason.as_deref()) {
            (_, Some("CONTEXT_TOO_LONG")) => ErrorKind::ContextTooLong,
            (_, Some("QUOTA")) => ErrorKind::Quota,
            (_, Some("REVISION_NOT_FOUND")) => ErrorKind::RevisionNotFound,
            (_, Some("BAD_SOURCE")) => ErrorKind::BadSource,
            (Code::InvalidArgument | Code::OutOfRange, _) => ErrorKind::InvalidRequest,
            (Code::NotFound, _) => ErrorKind::NotFound,
            (Code::FailedPrecondition, _) => ErrorKind::ResumeMismatch,
            (Code::ResourceExhausted, _) => ErrorKind::Overloaded,
            (Code::DeadlineExceeded, _) => ErrorKind::DeadlineExceeded,
            (Code::Unauthenticated, _) => ErrorKind::Unauthenticated,
            (Code::PermissionDenied, _) => ErrorKind::PermissionDenied,
            (Code::Unavailable, Some(_)) => ErrorKind::Unavailable,
            (Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled, None) => {
                ErrorKind::Unreachable
            }
            _ => ErrorKind::Internal,
        };
        let causes = std::iter::successors(std::error::Error::source(&status), |cause| cause.source());
        let message = causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string);
        Self { kind, message, retry_after: status.get_details_retry_info().and_then(|info| info.retry_delay) }
    }
}

#[cfg(test)]
mod tests {
    use tonic_types::ErrorDetails;

    use super::*;

    #[test]
    fn reasons_that_share_a_code_are_told_apart() {
        for (reason, kind) in [
            ("RESUME_MISMATCH", ErrorKind::ResumeMismatch),
            ("REVISION_NOT_FOUND", ErrorKind::RevisionNotFound),
            ("BAD_SOURCE", ErrorKind::BadSource),
        ] {
            let details = ErrorDetails::with_error_info(reason, "baton", []);
            let status = Status::with_error_details(Code::FailedPrecondition, "no", details);
            assert_eq!(Error::from(status).kind, kind);
        }
    }
}
