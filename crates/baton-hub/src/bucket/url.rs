//! The URL of an object, or of a prefix, in a bucket.

use std::fmt;

use object_store::path::Path as Key;

use crate::HubError;

/// The kind of object store that a URL's scheme stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Provider {
    S3,
    Google,
    Azure,
}

impl Provider {
    const ALL: [Self; 3] = [Self::S3, Self::Google, Self::Azure];

    pub(super) fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }
}

/// `s3://BUCKET/KEY`, `gs://BUCKET/KEY` or `az://CONTAINER/KEY`. The key may be empty. As in the clouds' own command
/// lines, it is taken literally, with no percent-encoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketUrl {
    pub(super) provider: Provider,
    pub(super) bucket: String,
    pub(super) key: Key,
}

impl BucketUrl {
    /// `None` for a text that does not start with a scheme, such as a path or a hub id.
    pub fn parse(text: &str) -> Result<Option<Self>, HubError> {
        let Some((scheme, rest)) = text.split_once("://") else { return Ok(None) };
        if !scheme.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Ok(None);
        }
        let invalid = |problem: &str| HubError::NotFound(format!("the URL {text:?} {problem}"));
        let provider = Provider::ALL
            .into_iter()
            .find(|provider| provider.scheme().eq_ignore_ascii_case(scheme))
            .ok_or_else(|| {
                invalid("cannot be read; give an s3://, gs:// or az:// URL, a folder or a hub id")
            })?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        if !is_bucket_name(bucket) {
            return Err(invalid(&format!("names no valid bucket; write it as {scheme}://BUCKET/PREFIX")));
        }
        let key = Key::parse(key).ok().filter(|_| !key.starts_with('/'));
        let key =
            key.ok_or_else(|| invalid("has an empty segment, a . or .. segment, or a control character"))?;
        Ok(Some(Self { provider, bucket: bucket.to_owned(), key }))
    }

    /// The last segment of the key, or the bucket's name if the key is empty.
    pub fn last_segment(&self) -> &str {
        self.key.filename().unwrap_or(&self.bucket)
    }

    /// The URL without the last segment of its key. `None` if the key is empty.
    pub fn parent(&self) -> Option<Self> {
        Some(Self { key: self.key.parent()?, ..self.clone() })
    }

    /// Whether `other` is this URL or lies below it. Only whole segments match, so `runs` does not contain `runs-2`.
    pub fn contains(&self, other: &Self) -> bool {
        self.provider == other.provider && self.bucket == other.bucket && other.key.prefix_matches(&self.key)
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.provider.scheme(), self.bucket)?;
        if self.key.as_ref().is_empty() { Ok(()) } else { write!(f, "/{}", self.key) }
    }
}

/// The name becomes part of a host name or a path, so it may hold nothing that could change their meaning.
fn is_bucket_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
