//! A model on the hub, and what the cache has of it.

use std::path::PathBuf;
use std::time::Duration;

use crate::cache::{Cache, stays_inside};
use crate::client::RATE_LIMIT_PATIENCE;
use crate::{Download, HubError, HubSettings};

/// One revision of a model's repository.
#[derive(Clone, Copy)]
pub struct Repository<'a> {
    pub(crate) settings: &'a HubSettings,
    pub(crate) id: &'a str,
    pub(crate) revision: &'a str,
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

    pub(crate) fn cache(&self) -> Cache<'a> {
        Cache::new(self.settings, self.id)
    }

    /// The folder with the cached files of this revision. It may lack some, or not exist.
    pub fn cached_folder(&self) -> PathBuf {
        let cache = self.cache();
        cache.snapshot(&cache.commit_of(self.revision))
    }

    /// [`Self::cached_folder`], for the commit that the revision names on the hub now. Offline, the cache decides.
    pub fn newest_folder(&self) -> Result<PathBuf, HubError> {
        if self.settings.offline { Ok(self.cached_folder()) } else { Ok(self.begin_download()?.folder()) }
    }

    /// Asks the hub for the revision's commit and files, and waits for any other download of the model.
    pub fn begin_download(&self) -> Result<Download<'a>, HubError> {
        if self.settings.offline {
            let Self { settings, id, revision } = self;
            return Err(HubError::NotFound(format!(
                "{id} at revision {revision} is not in {} in full, and HF_HUB_OFFLINE is set; unset it to \
                 download the model",
                settings.cache.display()
            )));
        }
        Download::begin(*self, self.revision, RATE_LIMIT_PATIENCE)
    }

    /// Adds those of `names` that the cached commit has to [`Self::cached_folder`]. The hub is asked only
    /// about files that the cache knows nothing of, and no rate limit is waited for.
    pub fn top_up(&self, names: &[&str]) -> Result<(), HubError> {
        let cache = self.cache();
        let commit = cache.commit_of(self.revision);
        if self.settings.offline || names.iter().all(|name| cache.knows(&commit, name)) {
            return Ok(());
        }
        Download::begin(*self, &commit, Duration::ZERO)?.fetch_optional(names)
    }
}

fn is_hub_id(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}
