//! Fetches files of one commit, several at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::{Method, Url};
use serde::Deserialize;

use super::Repository;
use super::client::{Client, Request};
use super::failure::Failure;
use super::transfer::{Blob, Transfer};
use crate::cache::stays_inside;
use crate::progress::Progress;
use crate::{Download, HubError, parallel};

/// The hub's answer about a revision.
#[derive(Deserialize)]
struct Listing {
    #[serde(rename = "sha")]
    commit: String,
    #[serde(rename = "siblings")]
    files: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    #[serde(rename = "rfilename")]
    name: String,
}

/// A blob to fetch, and the files that have it as their contents.
struct WantedBlob<'a> {
    transfer: Transfer<'a>,
    names: Vec<&'a str>,
}

/// A download from the hub. All its files come from one commit, so that a push to the branch cannot mix
/// two versions of the model. Other downloads of the model wait until it is dropped.
pub struct HubDownload<'a> {
    repository: Repository<'a>,
    client: Client<'a>,
    listing: Listing,
    _lock: File,
}

impl<'a> HubDownload<'a> {
    pub(crate) fn begin(
        repository: Repository<'a>,
        revision: &str,
        max_rate_limit_wait: Duration,
    ) -> Result<Self, HubError> {
        let begun = parallel::on_own_thread(|| -> Result<_, Failure> {
            let client = Client::new(repository.settings, max_rate_limit_wait)?;
            let listing = client.retry(|_| list(&client, repository.id, revision))?;
            Ok(Self { repository, client, listing, _lock: repository.cache().lock()? })
        });
        begun.map_err(|failure| failure.explain(&repository, None))
    }

    /// Makes the revision name this commit in the cache, and gives the folder.
    pub fn finish(self) -> Result<PathBuf, HubError> {
        let revision = self.repository.revision;
        let commit = &self.listing.commit;
        if revision != commit {
            let named = self.repository.cache().set_commit_of(revision, commit);
            named.map_err(|error| Failure::from(error).explain(&self.repository, None))?;
        }
        Ok(self.folder())
    }

    fn url(&self, name: &str) -> Result<Url, Failure> {
        let commit = self.repository.id.split('/').chain(["resolve", &self.listing.commit]);
        self.client.url(commit.chain(name.split('/')))
    }

    fn describe<'n>(&'n self, names: &[&'n str]) -> Result<Vec<WantedBlob<'n>>, HubError> {
        let Self { repository, client, .. } = self;
        let blobs = parallel::map(names, |name, _| {
            let described = self.url(name).and_then(|url| client.retry(|_| Blob::describe(client, &url)));
            described.map_err(|failure| self.explain(failure, name))
        })?;
        let mut by_etag = BTreeMap::new();
        for (blob, name) in blobs.into_iter().zip(names) {
            let etag = blob.etag.clone();
            let transfer =
                Transfer { blob, blobs: repository.cache().blobs(), settings: repository.settings };
            by_etag.entry(etag).or_insert(WantedBlob { transfer, names: Vec::new() }).names.push(*name);
        }
        Ok(by_etag.into_values().collect())
    }

    fn save(
        &self,
        wanted: &WantedBlob,
        progress: &Progress,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<(), Failure> {
        let WantedBlob { transfer, names } = wanted;
        let bar = progress.begin_file(names[0], transfer.blob.size);
        transfer.run(&self.client, &bar, is_cancelled)?;
        bar.finish();
        for name in names {
            self.repository.cache().link(&self.listing.commit, name, &transfer.blob.etag)?;
        }
        Ok(())
    }

    fn explain(&self, failure: Failure, name: &str) -> HubError {
        failure.explain(&self.repository, Some(name))
    }
}

impl Download for HubDownload<'_> {
    fn folder(&self) -> PathBuf {
        self.repository.cache().snapshot(&self.listing.commit)
    }

    fn files(&self) -> Vec<&str> {
        self.listing.files.iter().map(|file| file.name.as_str()).filter(|name| stays_inside(name)).collect()
    }

    /// Also notes in the cache which files the commit lacks, so that a later start need not ask.
    fn fetch_optional(&self, names: &[&str]) -> Result<(), HubError> {
        let (listed, absent): (Vec<&str>, Vec<&str>) = names.iter().partition(|name| self.has(name));
        for name in absent {
            let noted = self.repository.cache().note_absent(&self.listing.commit, name);
            noted.map_err(|error| self.explain(error.into(), name))?;
        }
        self.fetch(&listed)
    }

    fn fetch(&self, names: &[&str]) -> Result<(), HubError> {
        let folder = self.folder();
        let missing: Vec<&str> = names.iter().copied().filter(|name| !folder.join(name).exists()).collect();
        if let Some(name) = missing.iter().find(|name| !self.has(name)) {
            return Err(HubError::NotFound(format!("{} has no {name}", self.repository.id)));
        }
        let wanted = self.describe(&missing)?;
        let sizes = wanted.iter().map(|wanted| wanted.transfer.missing_bytes());
        let room = self.repository.cache().prepare_for(sizes.fold(0, u64::saturating_add));
        room.map_err(|error| error.explain(self.repository.settings, self.repository.id))?;

        let progress = Progress::new(self.repository.settings);
        parallel::map(&wanted, |wanted, is_cancelled| {
            self.save(wanted, &progress, is_cancelled)
                .map_err(|failure| self.explain(failure, wanted.names[0]))
        })?;
        Ok(())
    }

    fn peek(&self, names: &[&str], bytes: u64) -> Result<Vec<Vec<u8>>, HubError> {
        let attempt = |name: &str| {
            let range = Some(format!("bytes=0-{}", bytes.saturating_sub(1)));
            let request = Request { method: Method::GET, url: &self.url(name)?, range };
            let mut start = Vec::new();
            let read = self.client.send(&request, |_| false)?.take(bytes).read_to_end(&mut start);
            read.map_err(|error| self.client.read_failure(error))?;
            Ok(start)
        };
        parallel::map(names, |name, _| {
            self.client.retry(|_| attempt(name)).map_err(|failure| self.explain(failure, name))
        })
    }
}

fn list(client: &Client, id: &str, revision: &str) -> Result<Listing, Failure> {
    let url = client.url(["api", "models"].into_iter().chain(id.split('/')).chain(["revision", revision]))?;
    let response = client.send(&Request { method: Method::GET, url: &url, range: None }, |_| false)?;
    let body = response.bytes().map_err(|error| client.network_failure(error))?;
    let listing =
        serde_json::from_slice::<Listing>(&body).ok().filter(|listing| stays_inside(&listing.commit));
    listing.ok_or_else(|| Failure::Network("its answer is not a commit and a list of files".into()))
}
