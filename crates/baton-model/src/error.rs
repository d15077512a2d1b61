use std::io;
use std::path::{Path, PathBuf};

use baton_engine::DeviceError;
use baton_hub::HubError;

/// Why a model cannot be served. Each message is one sentence for the operator.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// The name is neither a folder nor a model that can be fetched.
    #[error("{0}")]
    NotFound(String),
    /// The hub or the bucket could not be reached, or a download failed. Starting again may work.
    #[error("{0}")]
    Download(String),
    /// A file is missing, cut off or corrupt.
    #[error("{} {problem}", path.display())]
    File {
        /// The file at fault.
        path: PathBuf,
        /// The rest of the sentence.
        problem: String,
    },
    /// The model, or a setting, asks for something that Baton does not compute.
    #[error("{0}")]
    Unsupported(String),
}

impl ModelError {
    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }

    pub(crate) fn corrupt(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::file(path, format!("is corrupt ({cause}); delete it and download it again"))
    }

    pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::file(path, "is missing; download the whole model again"),
            _ => Self::file(path, format!("cannot be read: {error}")),
        }
    }
}

impl From<HubError> for ModelError {
    fn from(error: HubError) -> Self {
        match error {
            HubError::NotFound(message) => Self::NotFound(message),
            HubError::Download(message) => Self::Download(message),
        }
    }
}

impl From<ModelError> for DeviceError {
    fn from(error: ModelError) -> Self {
        Self(error.to_string())
    }
}
