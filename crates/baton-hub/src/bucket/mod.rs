//! Downloads from S3, Google Cloud Storage and Azure Blob Storage.
//!
//! A bucket has no commits, so each download lists the objects with their ETags, and that listing stands in for one:
//! it names the snapshot in the cache, and every read demands the listed ETag.

mod client;
mod connect;
mod failure;
mod listing;
mod prune;
#[cfg(test)]
mod tests;
mod transfer;
mod url;

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};

use self::client::Client;
use self::failure::Failure;
use self::listing::{Listing, Object, Selection, short_digest};
use self::transfer::Transfer;
pub use self::url::BucketUrl;
use crate::cache::Cache;
use crate::parallel::CONNECTIONS;
use crate::progress::Progress;
use crate::{Download, HubError, HubSettings};

/// The reference in the cache that names the snapshot which was finished last.
const LATEST: &str = "latest";

/// A download from a bucket. Other downloads of the same URL into the same cache wait until it is dropped.
pub struct BucketDownload<'a> {
    settings: &'a HubSettings,
    prefix: BucketUrl,
    selection: Selection,
    client: Client,
    listing: Listing,
    cache: Cache<'a>,
    /// The name of the listing's folder in the cache.
    snapshot: String,
    _lock: File,
}

impl<'a> BucketDownload<'a> {
    /// Begins a download that may fetch any object under `prefix`.
    pub fn of_prefix(settings: &'a HubSettings, prefix: &BucketUrl) -> Result<Self, HubError> {
        Self::begin(settings, prefix, Selection::All).map_err(|failure| failure.explain(prefix, settings))
    }

    /// Begins a download of the objects with these names under `prefix`. Each of them must exist.
    pub fn of_objects(
        settings: &'a HubSettings,
        prefix: &BucketUrl,
        names: &[String],
    ) -> Result<Self, HubError> {
        let selection = Selection::Named(names.to_vec());
        Self::begin(settings, prefix, selection).map_err(|failure| failure.explain(prefix, settings))
    }

    fn begin(settings: &'a HubSettings, prefix: &BucketUrl, selection: Selection) -> Result<Self, Failure> {
        let client = Client::new(prefix, settings)?;
        let listing = client.block_on(|| Listing::read(client.store.as_ref(), &prefix.key, &selection))?;
        let cache = Cache::new(settings, &cache_name(prefix, &selection));
        let lock = cache.lock()?;
        let snapshot = listing.snapshot_name();
        let previous = cache.commit_of(LATEST);
        if previous != snapshot {
            prune::prune(&cache, &listing, &previous, settings);
        }
        Ok(Self {
            settings,
            prefix: prefix.clone(),
            selection,
            client,
            listing,
            cache,
            snapshot,
            _lock: lock,
        })
    }

    /// Checks that the bucket still has the versions that were fetched, and gives the folder.
    pub fn finish(self) -> Result<PathBuf, HubError> {
        self.check_unchanged()
            .and_then(|()| self.mark_finished())
            .map_err(|failure| self.explain(failure))?;
        Ok(self.folder())
    }

    /// An upload may have replaced one file after it was fetched, and another before the listing.
    fn check_unchanged(&self) -> Result<(), Failure> {
        let store = self.client.store.as_ref();
        let now = self.client.block_on(|| Listing::read(store, &self.prefix.key, &self.selection))?;
        let folder = self.folder();
        for object in self.listing.objects() {
            if now.get(&object.name) != Some(object) && folder.join(&object.name).exists() {
                return Err(Failure::Changed(object.name.clone()));
            }
        }
        Ok(())
    }

    fn mark_finished(&self) -> Result<(), Failure> {
        fs::create_dir_all(self.folder())?;
        // A recent time keeps the snapshot from being pruned. Only the folder's owner can set it.
        File::open(self.folder()).and_then(|folder| folder.set_modified(SystemTime::now())).ok();
        Ok(self.cache.set_commit_of(LATEST, &self.snapshot)?)
    }

    fn objects(&self, names: &[&str]) -> Result<Vec<&Object>, Failure> {
        names
            .iter()
            .map(|&name| self.listing.get(name).ok_or_else(|| Failure::Missing(name.to_owned())))
            .collect()
    }

    fn try_fetch(&self, names: &[&str]) -> Result<(), Failure> {
        let mut objects = self.objects(names)?;
        objects.sort_by_key(|object| &object.name);
        objects.dedup();
        let blobs = self.cache.blobs();
        let transfers: Vec<Transfer> =
            objects.iter().filter_map(|object| Transfer::new(object, &blobs, self.settings)).collect();
        let missing_bytes = transfers.iter().map(Transfer::missing_bytes).fold(0, u64::saturating_add);
        self.cache.prepare_for(missing_bytes).map_err(Failure::Cache)?;
        let progress = Progress::new(self.settings);
        self.client.block_on(|| transfer::run_all(&self.client.store, &transfers, &progress))?;
        let folder = self.folder();
        for object in objects.iter().filter(|object| !folder.join(&object.name).exists()) {
            self.cache.link(&self.snapshot, &object.name, &object.blob_name())?;
        }
        Ok(())
    }

    fn try_peek(&self, names: &[&str], bytes: u64) -> Result<Vec<Vec<u8>>, Failure> {
        let objects = self.objects(names)?;
        let store = self.client.store.as_ref();
        self.client.block_on(|| {
            let reads = objects.iter().map(|object| object.read(store, 0..bytes.min(object.size)));
            stream::iter(reads).buffered(CONNECTIONS).try_collect()
        })
    }

    fn explain(&self, failure: Failure) -> HubError {
        failure.explain(&self.prefix, self.settings)
    }
}

impl Download for BucketDownload<'_> {
    fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.snapshot)
    }

    fn files(&self) -> Vec<&str> {
        self.listing.objects().map(|object| object.name.as_str()).collect()
    }

    fn fetch(&self, names: &[&str]) -> Result<(), HubError> {
        self.try_fetch(names).map_err(|failure| self.explain(failure))
    }

    fn fetch_optional(&self, names: &[&str]) -> Result<(), HubError> {
        let listed: Vec<&str> = names.iter().copied().filter(|name| self.has(name)).collect();
        self.fetch(&listed)
    }

    fn peek(&self, names: &[&str], bytes: u64) -> Result<Vec<Vec<u8>>, HubError> {
        self.try_peek(names, bytes).map_err(|failure| self.explain(failure))
    }
}

/// The download's folder in the cache, such as `s3--BUCKET--PREFIX--DIGEST`. The digest keeps apart the URLs that the
/// readable part does not.
fn cache_name(prefix: &BucketUrl, selection: &Selection) -> String {
    const MAX_READABLE_CHARS: usize = 160;
    let url = match selection {
        Selection::All => prefix.to_string(),
        Selection::Named(names) => format!("{prefix}/{}", names.join("/")),
    };
    let readable = url.replace("://", "/").replace('/', "--");
    let readable = readable.chars().filter(|&c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    format!("{}--{}", readable.take(MAX_READABLE_CHARS).collect::<String>(), short_digest(&url))
}
