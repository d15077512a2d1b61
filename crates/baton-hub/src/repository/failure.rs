//! What can go wrong with the hub, and the sentence that tells an operator what to do about it.

use std::io;
use std::time::Duration;

use reqwest::StatusCode;

use super::Repository;
use crate::HubError;
use crate::cache::CacheError;

/// The failure of one attempt.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The hub refused the request, and would refuse it again.
    Refused(Refusal),
    /// The hub asked for this long a pause.
    RateLimited(Duration),
    /// The network or the server failed, so another attempt may work.
    Network(String),
    /// The file's size or SHA-256 is not the hub's.
    Corrupt,
    Cache(CacheError),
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
        Self::Cache(error.into())
    }
}

impl Failure {
    /// `file` names the file that was being fetched, and is `None` for the repository as a whole.
    pub(crate) fn explain(self, repository: &Repository, file: Option<&str>) -> HubError {
        let Repository { settings, id, .. } = *repository;
        let endpoint = &settings.endpoint;
        let subject = file.map_or_else(|| id.to_owned(), |name| format!("{name} of {id}"));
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
            Self::Cache(error) => return error.explain(settings, id),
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
