//! Why a worker has no link.

use std::io;

use baton_proto::link::LOADING_MODEL_KEY;
use tonic::{Code, Status};

use super::SILENCE;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum LinkError {
    #[error("{0}")]
    Unreachable(String),
    #[error("it was silent for {SILENCE:?}")]
    Silent,
    #[error("its link carried no round trip for {SILENCE:?}")]
    Stalled,
    #[error("it is still loading {0}")]
    Loading(String),
    #[error("{0}")]
    Unusable(String),
    #[error("it is linked under another address already")]
    Duplicate,
}

impl LinkError {
    pub(super) fn caused_by(mut error: &(dyn std::error::Error + 'static)) -> Self {
        while let Some(source) = error.source() {
            error = source;
        }
        match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            // This is how rustls reports a bad certificate or handshake.
            Some(io::ErrorKind::InvalidData) => Self::Unusable(format!("TLS failed: {error}")),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl From<Status> for LinkError {
    fn from(status: Status) -> Self {
        if let Some(name) = status.metadata().get_bin(LOADING_MODEL_KEY).and_then(|name| name.to_bytes().ok())
        {
            return Self::Loading(String::from_utf8_lossy(&name).into());
        }
        match (std::error::Error::source(&status), status.code()) {
            (Some(source), _) => Self::caused_by(source),
            (None, Code::Unimplemented) => Self::Unusable("what listens there is not a Baton worker".into()),
            (None, Code::Unauthenticated) => Self::Unusable(status.message().into()),
            (None, _) => Self::Unreachable(status.message().into()),
        }
    }
}

impl From<baton_core::Error> for LinkError {
    fn from(error: baton_core::Error) -> Self {
        Self::Unusable(error.message)
    }
}
