//! What can go wrong with a bucket, and the sentence that tells an operator what to do about it.

use std::io;

use super::url::{BucketUrl, Provider};
use crate::cache::CacheError;
use crate::error::root_cause;
use crate::{HubError, HubSettings};

#[derive(Debug)]
pub(super) enum Failure {
    /// The cloud's variables are incomplete or invalid.
    Settings(object_store::Error),
    NoCredentials(object_store::Error),
    Request(object_store::Error),
    /// No object has the URL as its prefix.
    Empty,
    /// More than this many objects have the URL as their prefix.
    TooManyObjects(usize),
    /// The object with this name does not exist.
    Missing(String),
    /// The object with this name was replaced or deleted after it had been listed.
    Changed(String),
    /// The store gives no ETag for the object with this name.
    NoEtag(String),
    Cache(CacheError),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.into())
    }
}

impl Failure {
    pub(super) fn explain(self, url: &BucketUrl, settings: &HubSettings) -> HubError {
        let Variables { credentials, endpoint, anonymous } = Variables::of(url.provider);
        match self {
            Self::Settings(error) => HubError::NotFound(format!(
                "the settings for {url} are not valid ({}); check {credentials}, and {endpoint}",
                cause(&error)
            )),
            Self::NoCredentials(error) => HubError::NotFound(format!(
                "there are no credentials for {url} ({}); give the pod or the machine an identity, set \
                 {credentials}, or set {anonymous}=true for a public bucket",
                cause(&error)
            )),
            Self::Request(error) => explain_request(&error, url),
            Self::Empty => HubError::NotFound(format!(
                "there are no objects under {url}/; give the prefix that holds the files, or a .gguf object"
            )),
            Self::TooManyObjects(limit) => HubError::NotFound(format!(
                "there are more than {limit} objects under {url}/; give the prefix of one model or adapter"
            )),
            Self::Missing(name) => HubError::NotFound(format!(
                "there is no object {url}/{name}; check the spelling of the bucket and the key"
            )),
            Self::Changed(name) => HubError::Download(format!(
                "{url}/{name} changed during the download; try again once the upload has finished"
            )),
            Self::NoEtag(name) => HubError::NotFound(format!(
                "the store gives no ETag for {url}/{name}, so a change to it would go unseen; copy the files to a folder"
            )),
            Self::Cache(error) => error.explain(settings, &url.to_string()),
        }
    }
}

/// The environment variables that an operator of one cloud sets.
struct Variables {
    credentials: &'static str,
    endpoint: &'static str,
    anonymous: &'static str,
}

impl Variables {
    fn of(provider: Provider) -> Self {
        match provider {
            Provider::S3 => Self {
                credentials: "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                endpoint: "AWS_REGION or AWS_ENDPOINT_URL",
                anonymous: "AWS_SKIP_SIGNATURE",
            },
            Provider::Google => Self {
                credentials: "GOOGLE_APPLICATION_CREDENTIALS",
                endpoint: "GOOGLE_BASE_URL",
                anonymous: "GOOGLE_SKIP_SIGNATURE",
            },
            Provider::Azure => Self {
                credentials: "AZURE_STORAGE_ACCOUNT_KEY",
                endpoint: "AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_ENDPOINT",
                anonymous: "AZURE_SKIP_SIGNATURE",
            },
        }
    }
}

fn explain_request(error: &object_store::Error, url: &BucketUrl) -> HubError {
    let endpoint = Variables::of(url.provider).endpoint;
    let cause = cause(error);
    match Answer::of(error).map(|answer| answer.status) {
        Some(404) => HubError::NotFound(format!(
            "the bucket of {url} does not exist ({cause}); check the spelling, and {endpoint}"
        )),
        Some(401 | 403) => HubError::NotFound(format!(
            "access to {url} is denied ({cause}); check the credentials, and that they may list and read its objects"
        )),
        Some(_) => HubError::Download(format!("the store fails to serve {url} ({cause}); check {endpoint}")),
        None => HubError::Download(format!(
            "{url} cannot be reached ({cause}); check the network, and {endpoint}"
        )),
    }
}

/// The cause of an error, on one line.
fn cause(error: &object_store::Error) -> String {
    let text = Answer::of(error).map_or_else(|| root_cause(error), |answer| answer.summary);
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// An error response of a store.
struct Answer {
    status: u16,
    /// Such as `404 Not Found: NoSuchBucket`.
    summary: String,
}

impl Answer {
    /// `object_store` gives the status of a failed listing only in its message, so this parses the message.
    fn of(error: &object_store::Error) -> Option<Self> {
        let message = root_cause(error);
        let (_, response) = message.split_once("status code: ")?;
        let (status_line, body) = response.split_once(':').unwrap_or((response, ""));
        // All three clouds put the kind of error in this element.
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
        let summary = match code {
            Some((code, _)) => format!("{status_line}: {code}"),
            None => status_line.to_owned(),
        };
        Some(Self { status: status_line.get(..3)?.parse().ok()?, summary })
    }
}
