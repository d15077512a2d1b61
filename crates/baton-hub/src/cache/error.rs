use std::io;

use indicatif::HumanBytes;

use crate::{HubError, HubSettings};

/// Why the cache cannot take a download.
#[derive(Debug)]
pub(crate) enum CacheError {
    Io(io::Error),
    /// Found before the download began.
    NoSpace {
        needed: u64,
        free: u64,
    },
}

impl From<io::Error> for CacheError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl CacheError {
    /// `source` is the hub id or the URL that was being downloaded.
    pub(crate) fn explain(self, settings: &HubSettings, source: &str) -> HubError {
        let cache = settings.cache.display();
        let too_full = format!("the disk that holds {cache} is too full for {source}");
        let make_room = "free some space, or set HF_HUB_CACHE to a folder on another disk";
        HubError::Download(match self {
            Self::NoSpace { needed, free } => {
                format!(
                    "{too_full}, which needs {} with {} free; {make_room}",
                    HumanBytes(needed),
                    HumanBytes(free)
                )
            }
            Self::Io(error) => match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    format!("{too_full}; {make_room}")
                }
                _ => format!(
                    "cannot save {source} in {cache} ({error}); set HF_HUB_CACHE to a folder that can be written"
                ),
            },
        })
    }
}
