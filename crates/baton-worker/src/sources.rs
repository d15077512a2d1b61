//! The places from which routers may have a worker read adapters and checkpoints.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_core::{Error, Reason};
use baton_hub::BucketUrl;
use baton_model::Source;

use crate::thread_pool::catch_panic;

/// A checkpoint's files lie at most this many folders below it.
const MAX_FILE_DEPTH: usize = 1;

pub(crate) struct AllowedSources {
    /// Absolute paths, with no link in them.
    folders: Vec<PathBuf>,
    hub_owners: Vec<String>,
    /// Buckets, and prefixes in them.
    prefixes: Vec<BucketUrl>,
    /// The sources of the worker's `adapter` setting, which are always allowed.
    own: Vec<Source>,
}

pub(crate) fn bad_source(cause: impl ToString) -> Error {
    Error::new(Reason::BadSource, cause.to_string())
}

/// Runs a read of a source, and turns a panic into a refusal of that source.
pub(crate) fn guard_read<T>(read: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_panic(Reason::BadSource, "reading the source", read)
}

impl AllowedSources {
    /// `allowed` has the values of `allow-source`. As in a source, a folder that exists wins over a name on the hub.
    pub(crate) fn new(allowed: &[String], own: Vec<Source>) -> Result<Self> {
        let mut folders = Vec::new();
        let mut hub_owners = Vec::new();
        let mut prefixes = Vec::new();
        for text in allowed {
            if let Some(prefix) = BucketUrl::parse(text).context("allow-source is not valid")? {
                prefixes.push(prefix);
                continue;
            }
            match Path::new(text).canonicalize() {
                Ok(folder) => {
                    ensure!(folder.is_dir(), "allow-source is {text:?}, which is a file; give its folder");
                    folders.push(folder);
                }
                Err(_) if is_hub_owner(text) => hub_owners.push(text.clone()),
                Err(error) => bail!(
                    "allow-source is {text:?}, which is neither a folder ({error}) nor an owner on the hub; make \
                     the folder first, give an owner without any /, or give a bucket's URL"
                ),
            }
        }
        Ok(Self { folders, hub_owners, prefixes, own })
    }

    /// Parses a source that a router has named. It does not use the network, and its refusal is the same whether or not
    /// a path exists.
    pub(crate) fn check(&self, text: &str) -> Result<Source, Error> {
        // A path that leaves a folder and comes back would show whether what it passes through exists.
        let goes_up = Path::new(text).components().any(|part| part == Component::ParentDir);
        match Source::parse(text).ok().filter(|_| !goes_up) {
            Some(source) if self.own.iter().any(|own| is_same_place(own, &source)) => Ok(source),
            Some(Source::Path { path, tag }) if self.covers(&path) => match self.link_that_leaves(&path) {
                None => Ok(Source::Path { path, tag }),
                Some(link) => Err(bad_source(format!(
                    "{} is a link to no file that the worker's --allow-source covers; copy the file, or allow its \
                     folder too",
                    link.display()
                ))),
            },
            Some(Source::Hub { id, tag, revision }) if self.allows_owner_of(&id) => {
                Ok(Source::Hub { id, tag, revision })
            }
            Some(Source::Bucket(url)) if self.prefixes.iter().any(|prefix| prefix.contains(&url)) => {
                Ok(Source::Bucket(url))
            }
            _ => Err(bad_source(format!(
                "the source {text:?} does not exist on the worker, or its --allow-source does not cover it; give a \
                 path without .. inside an allowed folder, a URL under an allowed prefix, or a hub id of an allowed owner"
            ))),
        }
    }

    fn allows_owner_of(&self, id: &str) -> bool {
        let Some((owner, _)) = id.split_once('/') else { return false };
        self.hub_owners.iter().any(|allowed| allowed.eq_ignore_ascii_case(owner))
    }

    fn covers(&self, canonical: &Path) -> bool {
        self.folders.iter().any(|folder| canonical.starts_with(folder))
    }

    /// A link among the files of a source that does not lead into an allowed folder.
    fn link_that_leaves(&self, source: &Path) -> Option<PathBuf> {
        let paths = match source.parent().filter(|_| source.is_file()) {
            // The other parts of a GGUF model lie beside it.
            Some(folder) => entries(folder, 0).into_iter().filter(|path| is_gguf(path)).collect(),
            None => entries(source, MAX_FILE_DEPTH),
        };
        let stays = |link: &PathBuf| link.canonicalize().is_ok_and(|target| self.covers(&target));
        paths.into_iter().filter(|path| path.is_symlink()).find(|link| !stays(link))
    }
}

fn is_hub_owner(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Workers may have got different commits for one hub id, so the commit is ignored.
fn is_same_place(one: &Source, other: &Source) -> bool {
    match (one, other) {
        (Source::Hub { id, .. }, Source::Hub { id: other_id, .. }) => id == other_id,
        _ => one == other,
    }
}

/// What a folder holds, and what its folders hold down to `depth` further levels. Each folder comes before its
/// contents.
fn entries(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        paths.push(entry.path());
        if depth > 0 {
            paths.extend(entries(&entry.path(), depth - 1));
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_what_lies_in_an_allowed_folder_or_has_an_allowed_owner_passes() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", root.path().display());
        for folder in ["runs/plain", "runs/linked", "runs/leaky/templates", "runs-2/x", "secret", "own"] {
            fs::create_dir_all(path(folder)).unwrap();
        }
        for (link, target) in [
            ("runs/latest", "runs/plain"),
            ("runs/linked/weights", "runs/plain"),
            ("runs/out", "secret"),
            ("runs/dangling", "nothing"),
            ("runs/leaky/templates/file", "secret"),
        ] {
            symlink(path(target), path(link)).unwrap();
        }
        let own = [path("own"), "friend/lora".into()].map(|text| Source::parse(&text).unwrap());
        let allowed = AllowedSources::new(&[path("runs"), "acme".into()], own.into()).unwrap();

        let paths = ["runs/plain", "runs/latest", "runs/linked", "own"].map(path);
        for text in paths.iter().map(String::as_str).chain(["acme/a", "Acme/a@v1", "friend/lora@0123"]) {
            assert!(allowed.check(text).is_ok(), "{text}");
        }
        let paths = ["secret", "nothing", "runs/nothing", "runs/out", "runs/dangling", "runs-2/x"];
        let going_up = ["runs/../secret", "secret/../runs/plain", "nothing/../runs/plain"];
        let hub = ["acme", "acme-2/a", "other/acme", "friend/other", "acme/../other/a", ""].map(String::from);
        let refusal = |text: &str| allowed.check(text).unwrap_err().message.replace(&format!("{text:?}"), "");
        for text in paths.into_iter().chain(going_up).map(path).chain(hub) {
            assert_eq!(refusal(&text), refusal("other/a"), "{text}");
        }
        assert!(refusal(&path("runs/leaky")).contains("templates/file is a link"));
    }

    #[test]
    fn only_a_url_under_an_allowed_prefix_passes() {
        let own = vec![Source::parse("az://own/lora").unwrap()];
        let allowed = AllowedSources::new(&["s3://models/runs/".into(), "gs://all".into()], own).unwrap();
        for (url, passes) in [
            ("s3://models/runs", true),
            ("s3://models/runs/7/model.gguf", true),
            ("gs://all/any", true),
            ("az://own/lora/", true),
            ("s3://models", false),
            ("s3://models/runs-2", false),
            ("s3://models/runs/../secret", false),
            ("gs://models/runs", false),
            ("gs://all-2/any", false),
            ("az://own/lora/other", false),
        ] {
            assert_eq!(allowed.check(url).is_ok(), passes, "{url}");
        }
    }

    #[test]
    fn a_setting_that_is_no_folder_and_no_owner_is_refused() {
        for text in ["", "acme/model", "./not-made-yet", "Cargo.toml", "s3://", "https://host"] {
            let error = AllowedSources::new(&[text.into()], Vec::new()).err().unwrap();
            assert!(error.to_string().starts_with("allow-source is"), "{error}");
        }
    }
}
