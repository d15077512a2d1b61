/// Why a file cannot be downloaded. Each message is one sentence for the operator.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// The file does not exist, or may not be read.
    #[error("{0}")]
    NotFound(String),
    /// The server could not be reached, or the download failed. Starting again may work.
    #[error("{0}")]
    Download(String),
}

/// The message of the innermost error. The outer ones add little but URLs, which may be signed.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
