//! What can go wrong, and the sentence that tells an operator what to do about it.

use std::io;
use std::time::Duration;

use indicatif::HumanBytes;
use reqwest::StatusCode;

use crate::Repository;

/// Why a file cannot be had. Each message is one sentence for the operator.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// It does not exist, or may not be read.
    #[error("{0}")]
    NotFound(String),
    /// The hub could not be reached, or a download failed. Starting again may work.
    #[error("{0}")]
    Download(String),
}

/// The failure of one attempt.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The hub said no, and would again.
    Refused(Refusal),
    /// The hub asked for this long a pause.
    RateLimited(Duration),
    /// Worth another attempt.
    Network(String),
    /// The file's size or SHA-256 is not the hub's.
    Corrupt,
    Cache(io::Error),
    NoSpace {
        needed: u64,
        free: u64,
    },
    /// The download of another file has failed.
    Cancelled,
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    /// The hub's `X-Error-Code`. Mirrors give none.
    pub(crate) code: Option<String>,
    /// The hub's `X-Error-Message`.
    pub(crate) message: Option<String>,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Cache(error)
    }
}

impl Failure {
    /// `file` is the one that was being fetched, or `None` for the repository as a whole.
    pub(crate) fn explain(self, repository: &Repository, file: Option<&str>) -> HubError {
        let Repository { settings, id, .. } = *repository;
        let (endpoint, cache) = (&settings.endpoint, settings.cache.display());
        let subject = file.map_or_else(|| id.to_owned(), |name| format!("{name} of {id}"));
        let too_full = format!("the disk that holds {cache} is too full for {id}");
        let make_room = "free some space, or set HF_HUB_CACHE to a folder on another disk";
        HubError::Download(match self {
            Self::Refused(refusal) => return HubError::NotFound(refusal.explain(repository, file)),
            Self::RateLimited(wait) => {
                let or_token =
                    if settings.token.is_some() { "" } else { ", or set HF_TOKEN for a higher limit" };
                format!("{endpoint} limits the rate of requests for {id}; start again in {wait:?}{or_token}")
            }
            Self::Network(cause) if file.is_none() => format!(
                "{id} is not in the cache and {endpoint} cannot be reached ({cause}); check the network and \
                 HF_ENDPOINT, or give a folder"
            ),
            Self::Network(cause) => {
                format!("the download of {subject} was cut off ({cause}); start again to resume it")
            }
            Self::Corrupt => format!(
                "{subject} arrived corrupt (its size or SHA-256 is not the hub's); start again to download it anew"
            ),
            Self::Cancelled => format!("the download of {subject} was stopped; start again to resume it"),
            Self::NoSpace { needed, free } => {
                format!(
                    "{too_full}, which needs {} with {} free; {make_room}",
                    HumanBytes(needed),
                    HumanBytes(free)
                )
            }
            Self::Cache(error) => match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    format!("{too_full}; {make_room}")
                }
                _ => format!(
                    "cannot save {id} in {cache} ({error}); set HF_HUB_CACHE to a folder that can be written"
                ),
            },
        })
    }
}

impl Refusal {
    fn explain(&self, repository: &Repository, file: Option<&str>) -> String {
        let Repository { settings, id, revision } = *repository;
        let endpoint = &settings.endpoint;
        let answer = match &self.message {
            Some(message) => format!("{}: {message}", self.status),
            None => self.status.to_string(),
        };
        let gated = format!(
            "{id} is gated; accept its terms at {endpoint}/{id} and set HF_TOKEN to a token of that account"
        );
        let is_denied = matches!(self.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        match (self.code.as_deref(), file) {
            (Some("GatedRepo"), _) => gated,
            (Some("RevisionNotFound"), None) => {
                format!(
                    "{id} has no revision {revision} at {endpoint}; give one of its branches, tags or commits"
                )
            }
            (None, _) if self.status == StatusCode::UNAUTHORIZED && settings.token.is_some() => format!(
                "{endpoint} does not take the token for {id} ({answer}); set HF_TOKEN to a valid one, and check \
                 the model's spelling"
            ),
            (None, Some(_)) if is_denied && self.message.is_none() => gated,
            (_, Some(name)) => format!("{endpoint} lists {name} of {id} but refuses it ({answer})"),
            // The hub answers alike for a model that does not exist and for a private one.
            (_, None) => {
                let what =
                    if revision == "main" { id.to_owned() } else { format!("{id} at revision {revision}") };
                format!(
                    "{what} is neither a folder nor a model at {endpoint} ({answer}); check the spelling, or set \
                     HF_TOKEN if it is private"
                )
            }
        }
    }
}
