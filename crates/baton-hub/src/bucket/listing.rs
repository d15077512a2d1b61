//! The objects of a download, each in the version that it had when it was listed.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use ring::digest::{SHA256, digest};

use super::failure::Failure;
use crate::cache::stays_inside;

/// Stops a URL that was cut short from listing a whole bucket of data.
const MAX_OBJECTS: usize = 100_000;

/// One version of one object.
#[derive(Clone, PartialEq)]
pub(super) struct Object {
    /// The key without the download's prefix.
    pub(super) name: String,
    key: Key,
    etag: String,
    pub(super) size: u64,
}

impl Object {
    fn new(name: &str, meta: &ObjectMeta) -> Result<Self, Failure> {
        let etag = meta.e_tag.clone().ok_or_else(|| Failure::NoEtag(name.to_owned()))?;
        Ok(Self { name: name.to_owned(), key: meta.location.clone(), etag, size: meta.size })
    }

    /// The file name of this version's contents in the cache.
    pub(super) fn blob_name(&self) -> String {
        short_digest(&format!("{}\n{}\n{}", self.name, self.etag, self.size))
    }

    /// Reads a range of this version, and fails if the store now has another version.
    pub(super) async fn read(&self, store: &dyn ObjectStore, range: Range<u64>) -> Result<Vec<u8>, Failure> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let changed = || Failure::Changed(self.name.clone());
        let failure = |error| match error {
            object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. } => changed(),
            other => Failure::Request(other),
        };
        let options = GetOptions {
            if_match: Some(self.etag.clone()),
            range: Some(range.clone().into()),
            ..GetOptions::default()
        };
        let response = store.get_opts(&self.key, options).await.map_err(failure)?;
        // A store may ignore `If-Match`. Azure quotes an ETag in a response, but not in a listing.
        let etag = response.meta.e_tag.as_deref().unwrap_or_default();
        if etag.trim_matches('"') != self.etag.trim_matches('"') {
            return Err(changed());
        }
        let bytes = response.bytes().await.map_err(failure)?;
        if bytes.len() as u64 != range.end - range.start {
            return Err(changed());
        }
        Ok(bytes.into())
    }
}

/// Which of the objects under a prefix a download is about.
pub(super) enum Selection {
    All,
    /// Finding these takes no permission to list the bucket.
    Named(Vec<String>),
}

/// Objects by their names.
pub(super) struct Listing(BTreeMap<String, Object>);

impl Listing {
    pub(super) async fn read(
        store: &dyn ObjectStore,
        prefix: &Key,
        selection: &Selection,
    ) -> Result<Self, Failure> {
        let objects = match selection {
            Selection::All => list(store, prefix).await?,
            Selection::Named(names) => look_up(store, prefix, names).await?,
        };
        Ok(Self(objects.into_iter().map(|object| (object.name.clone(), object)).collect()))
    }

    pub(super) fn get(&self, name: &str) -> Option<&Object> {
        self.0.get(name)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.0.values()
    }

    /// The name of this listing's folder in the cache. It changes when any object is added, replaced or deleted.
    pub(super) fn snapshot_name(&self) -> String {
        short_digest(&self.objects().map(Object::blob_name).collect::<String>())
    }
}

async fn list(store: &dyn ObjectStore, prefix: &Key) -> Result<Vec<Object>, Failure> {
    let listed = store.list(Some(prefix)).take(MAX_OBJECTS + 1);
    let listed: Vec<ObjectMeta> = listed.try_collect().await.map_err(Failure::Request)?;
    if listed.len() > MAX_OBJECTS {
        return Err(Failure::TooManyObjects(MAX_OBJECTS));
    }
    let mut objects = Vec::new();
    for meta in &listed {
        let name = meta.location.as_ref().strip_prefix(prefix.as_ref()).unwrap_or_default();
        let name = name.trim_start_matches('/');
        // Consoles mark a folder with an empty object, whose name is empty here.
        if stays_inside(name) {
            objects.push(Object::new(name, meta)?);
        }
    }
    if objects.is_empty() { Err(Failure::Empty) } else { Ok(objects) }
}

async fn look_up(store: &dyn ObjectStore, prefix: &Key, names: &[String]) -> Result<Vec<Object>, Failure> {
    let mut objects = Vec::new();
    for name in names {
        let missing = || Failure::Missing(name.clone());
        let key = Key::parse(format!("{prefix}/{name}")).map_err(|_| missing())?;
        let meta = store.head(&key).await.map_err(|error| match error {
            object_store::Error::NotFound { .. } => missing(),
            other => Failure::Request(other),
        })?;
        objects.push(Object::new(name, &meta)?);
    }
    Ok(objects)
}

/// The first 128 bits of the text's SHA-256, in hexadecimal.
pub(super) fn short_digest(text: &str) -> String {
    digest(&SHA256, text.as_bytes()).as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}
