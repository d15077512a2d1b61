//! Why a request fails, in words that go back to its caller.

use std::time::Duration;

/// A result whose error goes back to a caller.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of one request.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The kind of failure, which decides the gRPC status.
    pub reason: Reason,
    /// What was wrong, with its value, and what to do.
    pub message: String,
    /// How long the caller should wait before a retry.
    pub retry_after: Option<Duration>,
}

impl Error {
    /// An error with no advice on when to retry.
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), retry_after: None }
    }

    /// A request that can never succeed.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidRequest, message)
    }

    /// Adds advice on when to retry.
    #[must_use]
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// How long the caller should wait before a retry. Errors for a quota or a full queue always give a time.
    pub fn retry_advice(&self) -> Option<Duration> {
        let is_temporary = matches!(self.reason, Reason::Quota | Reason::Overloaded);
        self.retry_after.or(is_temporary.then_some(Duration::from_secs(1)))
    }
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The kinds of failure.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name that callers see in `ErrorInfo.reason`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The inverse of [`Self::name`].
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

reasons! {
    /// A field is wrong.
    InvalidRequest = "INVALID_REQUEST",
    /// The prompt does not fit the model's context or any KV pool.
    ContextTooLong = "CONTEXT_TOO_LONG",
    /// The fleet serves other models.
    ModelNotFound = "MODEL_NOT_FOUND",
    /// The fleet does not serve the revision that the request pins.
    RevisionNotFound = "REVISION_NOT_FOUND",
    /// A worker may not or cannot read an adapter or a checkpoint from its source. Another worker perhaps can.
    BadSource = "BAD_SOURCE",
    /// No worker has that address.
    WorkerNotFound = "WORKER_NOT_FOUND",
    /// `resume` does not match this request or this model.
    ResumeMismatch = "RESUME_MISMATCH",
    /// The tenant is over its quota.
    Quota = "QUOTA",
    /// The queue is full, or the first token could not come before the deadline.
    Overloaded = "OVERLOADED",
    /// The deadline passed.
    DeadlineExceeded = "DEADLINE_EXCEEDED",
    /// No worker can serve the request now, or the router is stopping.
    Unavailable = "UNAVAILABLE",
    /// The caller fell too far behind its stream.
    SlowCaller = "SLOW_CALLER",
    /// The API key is missing or unknown.
    Unauthenticated = "UNAUTHENTICATED",
    /// The API key may not do this.
    PermissionDenied = "PERMISSION_DENIED",
    /// The request broke its workers, or the model gave NaN for it.
    Internal = "INTERNAL",
}

/// Returns an [`Error::invalid`] with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format!($($message)*)));
        }
    };
}
pub(crate) use require;
