//! A model on the hub, and what the cache has of it.

mod client;
mod download;
mod failure;
#[cfg(test)]
mod tests;
mod transfer;

use std::path::PathBuf;
use std::time::Duration;

pub use self::download::HubDownload;
#[cfg(any(test, feature = "testing"))]
pub(crate) use self::transfer::sha256;
use crate::cache::{Cache, stays_inside};
use crate::{Download, HubError, HubSettings};

/// The longest that one call waits for rate limits in all. The hub counts requests in windows of five minutes.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(660);

/// One revision of a model's repository.
#[derive(Clone, Copy)]
pub struct Repository<'a> {
    settings: &'a HubSettings,
    id: &'a str,
    revision: &'a str,
}

impl<'a> Repository<'a> {
    /// `revision` is a branch, tag or commit, and `main` by default.
    pub fn new(settings: &'a HubSettings, id: &'a str, revision: Option<&'a str>) -> Result<Self, HubError> {
        if !is_hub_id(id) {
            return Err(HubError::NotFound(format!(
                "there is no folder {id:?}; give a folder that exists, or a hub id such as \
                 HuggingFaceTB/SmolLM2-360M-Instruct"
            )));
        }
        let revision = revision.unwrap_or("main");
        if !stays_inside(revision) {
            return Err(HubError::NotFound(format!(
                "the revision {revision:?} is not the name of a branch, tag or commit"
            )));
        }
        Ok(Self { settings, id, revision })
    }

    /// Such as `OWNER/NAME`.
    pub fn id(&self) -> &'a str {
        self.id
    }

    fn cache(&self) -> Cache<'a> {
        Cache::new(self.settings, &format!("models--{}", self.id.replace('/', "--")))
    }

    /// The folder with the cached files of this revision. It may lack some, or not exist.
    pub fn cached_folder(&self) -> PathBuf {
        let cache = self.cache();
        cache.snapshot(&cache.commit_of(self.revision))
    }

    /// The cache folder of the commit that the revision names on the hub now. Offline, it is [`Self::cached_folder`].
    pub fn newest_folder(&self) -> Result<PathBuf, HubError> {
        if self.settings.offline { Ok(self.cached_folder()) } else { Ok(self.begin_download()?.folder()) }
    }

    /// Asks the hub for the revision's commit and files, and waits for any other download of the model.
    pub fn begin_download(&self) -> Result<HubDownload<'a>, HubError> {
        if self.settings.offline {
            let Self { settings, id, revision } = self;
            return Err(HubError::NotFound(format!(
                "{id} at revision {revision} is not in {} in full, and HF_HUB_OFFLINE is set; unset it to \
                 download the model",
                settings.cache.display()
            )));
        }
        HubDownload::begin(*self, self.revision, MAX_RATE_LIMIT_WAIT)
    }

    /// Adds optional files of the cached commit to [`Self::cached_folder`]. The hub is asked only if one of `names`
    /// is neither cached nor known to be absent, and no rate limit is waited for.
    pub fn fetch_missing_optional(&self, names: &[&str]) -> Result<(), HubError> {
        let cache = self.cache();
        let commit = cache.commit_of(self.revision);
        if self.settings.offline || names.iter().all(|name| cache.knows(&commit, name)) {
            return Ok(());
        }
        HubDownload::begin(*self, &commit, Duration::ZERO)?.fetch_optional(names)
    }
}

fn is_hub_id(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}
