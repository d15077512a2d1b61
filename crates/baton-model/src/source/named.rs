//! Where an adapter or a checkpoint comes from, as an operator writes it in one word.

use std::fmt;
use std::path::{Path, PathBuf};

use baton_hub::{BucketUrl, HubSettings, Repository};

use super::split_tag;
use crate::{ModelError, ModelOptions};

/// A place that weights are read from. It prints as it is parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A folder or a file on this machine.
    Path {
        /// Absolute, and with no link or `..` in it.
        path: PathBuf,
        /// Picks one of the GGUF models in a folder.
        tag: Option<String>,
    },
    /// A repository on the hub.
    Hub {
        /// Such as `OWNER/NAME`.
        id: String,
        /// Picks one of its GGUF models.
        tag: Option<String>,
        /// A branch, tag or commit; `main` by default.
        revision: Option<String>,
    },
    /// A prefix or a GGUF object in a bucket.
    Bucket(BucketUrl),
}

impl Source {
    /// Reads a bucket's URL, `PATH`, `OWNER/NAME` or `OWNER/NAME@REVISION`. A path or a name may be followed by
    /// `:TAG`. A path that exists wins over a hub id. It does not use the network.
    pub fn parse(text: &str) -> Result<Self, ModelError> {
        if let Some(url) = BucketUrl::parse(text)? {
            return Ok(Self::Bucket(url));
        }
        let (name, tag) = split_tag(text);
        if let Ok(path) = Path::new(name).canonicalize() {
            return Ok(Self::Path { path, tag: tag.map(str::to_owned) });
        }
        let (model, revision) =
            text.split_once('@').map_or((text, None), |(model, revision)| (model, Some(revision)));
        let (id, tag) = split_tag(model);
        Repository::new(&HubSettings::from_env(), id, revision)?;
        Ok(Self::Hub {
            id: id.to_owned(),
            tag: tag.map(str::to_owned),
            revision: revision.map(str::to_owned),
        })
    }

    /// Asks the hub which commit the revision names now, so that every worker reads the same files. Offline, it
    /// takes the commit in the cache. Other kinds of source have no commits, and stay as they are.
    pub fn at_newest_commit(self) -> Result<Self, ModelError> {
        self.at_newest_commit_on(&HubSettings::from_env())
    }

    pub(super) fn at_newest_commit_on(self, settings: &HubSettings) -> Result<Self, ModelError> {
        let Self::Hub { id, revision, .. } = &self else { return Ok(self) };
        let snapshot = Repository::new(settings, id, revision.as_deref())?.newest_folder()?;
        Ok(self.at_commit_of(&snapshot))
    }

    /// Pins a hub source to the commit after which `snapshot`, a folder in the hub's cache, is named.
    pub(super) fn at_commit_of(self, snapshot: &Path) -> Self {
        let Self::Hub { id, tag, .. } = self else { return self };
        Self::Hub {
            id,
            tag,
            revision: snapshot.file_name().map(|commit| commit.to_string_lossy().into_owned()),
        }
    }

    /// `options` with this source as their model and revision.
    pub fn in_options(&self, options: ModelOptions) -> ModelOptions {
        let revision = match self {
            Self::Hub { revision, .. } => revision.clone(),
            Self::Path { .. } | Self::Bucket(_) => None,
        };
        ModelOptions { model: self.model(), revision, ..options }
    }

    /// The source as text, without its revision.
    fn model(&self) -> String {
        let (name, tag) = match self {
            Self::Path { path, tag } => (path.display().to_string(), tag),
            Self::Hub { id, tag, .. } => (id.clone(), tag),
            Self::Bucket(url) => return url.to_string(),
        };
        match tag {
            Some(tag) => format!("{name}:{tag}"),
            None => name,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { revision: Some(revision), .. } => write!(f, "{}@{revision}", self.model()),
            _ => f.write_str(&self.model()),
        }
    }
}
