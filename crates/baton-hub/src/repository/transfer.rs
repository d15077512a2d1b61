//! Moves one file from the hub into the cache.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use reqwest::blocking::Response;
use reqwest::{Method, StatusCode, Url};
use ring::digest::{Context, SHA256};

use super::client::{Client, Request, header};
use super::failure::Failure;
use crate::HubSettings;
use crate::cache::partial;

const BUFFER_BYTES: usize = 1 << 20;

/// A file's contents, as the hub describes them.
pub(crate) struct Blob {
    url: Url,
    /// The blob's name in the cache. For a large file, the hub uses the SHA-256.
    pub(crate) etag: String,
    pub(crate) size: u64,
}

impl Blob {
    /// Asks with HEAD, as `huggingface_hub` does, since mirrors give no ETag for a GET.
    pub(crate) fn describe(client: &Client, url: &Url) -> Result<Self, Failure> {
        let mut etag = None;
        let mut size = None;
        // A redirect describes the file only in the X-Linked headers. Its own length is that of its body.
        let mut note = |response: &Response, etag_header: &str, size_header: &str| {
            let headers = response.headers();
            etag = etag.take().or_else(|| header(headers, etag_header).map(str::to_owned));
            size = size.or_else(|| header(headers, size_header)?.parse::<u64>().ok());
            etag.is_some() && size.is_some()
        };
        let request = Request { method: Method::HEAD, url, range: None };
        let last = client.send(&request, |redirect| note(redirect, "x-linked-etag", "x-linked-size"))?;
        if !note(&last, "x-linked-etag", "x-linked-size") {
            note(&last, "etag", "content-length");
        }
        let etag = etag.as_deref().unwrap_or_default().trim_start_matches("W/").trim_matches('"');
        let is_file_name = !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        match size {
            Some(size) if is_file_name => Ok(Self { url: url.clone(), etag: etag.to_owned(), size }),
            _ => Err(Failure::Network("the server gave no ETag and size for it".into())),
        }
    }

    fn checksum(&self) -> Option<&str> {
        (self.etag.len() == 64).then_some(&self.etag)
    }

    /// Whether the file at `path` has this size and, if that is known, this checksum.
    fn matches(&self, path: &Path) -> io::Result<bool> {
        let file = File::open(path)?;
        if file.metadata()?.len() != self.size {
            return Ok(false);
        }
        self.checksum().map_or(Ok(true), |checksum| Ok(sha256(file)? == checksum))
    }
}

/// A blob on its way into the folder `blobs`.
pub(crate) struct Transfer<'a> {
    pub(crate) blob: Blob,
    pub(crate) blobs: PathBuf,
    pub(crate) settings: &'a HubSettings,
}

impl Transfer<'_> {
    fn path(&self) -> PathBuf {
        self.blobs.join(&self.blob.etag)
    }

    fn claim_partial(&self) -> PathBuf {
        partial::claim(self.settings, &self.blobs, &self.blob.etag)
    }

    /// Without a checksum, a damaged blob could pass for a whole one, so it is fetched again.
    fn is_cached(&self) -> bool {
        self.blob.checksum().is_some() && self.blob.matches(&self.path()).unwrap_or(false)
    }

    /// How many bytes of the blob are not on the disk yet.
    pub(crate) fn missing_bytes(&self) -> u64 {
        let present = partial::length(&self.path()).max(partial::length(&self.claim_partial()));
        self.blob.size.saturating_sub(present)
    }

    /// Downloads the rest of the blob, from where an earlier attempt stopped. It stops once `is_cancelled` returns
    /// true.
    pub(crate) fn run(
        &self,
        client: &Client,
        bar: &ProgressBar,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<(), Failure> {
        // Another revision or another node may have downloaded the blob.
        if self.is_cached() {
            fs::remove_file(self.claim_partial()).ok();
            return Ok(());
        }
        let partial = client.retry(|advanced| {
            let path = self.claim_partial();
            let mut file = File::options().create(true).append(true).open(&path)?;
            let kept = file.metadata()?.len();
            let appended = self.append_rest(client, &mut file, bar, is_cancelled);
            *advanced = file.metadata()?.len() > kept;
            appended?;
            file.sync_all()?;
            Ok(path)
        })?;
        if !self.blob.matches(&partial)? {
            fs::remove_file(&partial)?;
            return Err(Failure::Corrupt);
        }
        Ok(self.publish(&partial)?)
    }

    /// Turns the partial file into the blob. If another node has finished the blob meanwhile, that copy stays,
    /// because replacing a file fails its readers on NFS.
    fn publish(&self, partial: &Path) -> io::Result<()> {
        if self.is_cached() {
            return fs::remove_file(partial);
        }
        fs::rename(partial, self.path())
    }

    fn append_rest(
        &self,
        client: &Client,
        file: &mut File,
        bar: &ProgressBar,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<(), Failure> {
        let mut length = file.metadata()?.len();
        let size = self.blob.size;
        if length >= size {
            return Ok(());
        }
        let range = (length > 0).then(|| format!("bytes={length}-"));
        let request = Request { method: Method::GET, url: &self.blob.url, range };
        let mut response = client.send(&request, |_| false)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            // A mirror that ignores ranges sends the whole file.
            let mut known = response.by_ref().take(length);
            io::copy(&mut known, &mut io::sink()).map_err(|error| client.read_failure(error))?;
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        while length <= size {
            if is_cancelled() {
                return Err(Failure::Cancelled);
            }
            let count = response.read(&mut buffer).map_err(|error| client.read_failure(error))?;
            if count == 0 {
                break;
            }
            file.write_all(&buffer[..count])?;
            length += count as u64;
            bar.set_position(length);
        }
        if length < size {
            return Err(Failure::Network(format!("it ended after {length} of {size} bytes")));
        }
        Ok(())
    }
}

pub(crate) fn sha256(mut source: impl Read) -> io::Result<String> {
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => context.update(&buffer[..count]),
        }
    }
}
