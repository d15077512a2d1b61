//! From a model's name to files on this machine. A name is a path, a bucket's URL or a hub id.

mod adapter;
mod bucket;
mod fetch;
mod gguf;
mod gguf_names;
mod hub;
mod named;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use baton_hub::{BucketUrl, HubSettings};

pub(crate) use self::adapter::locate_adapter;
use self::adapter::refuse_adapter;
use self::gguf_names::GgufName;
pub use self::named::Source;
use crate::{ModelError, ModelOptions, files};

/// Where a model's files are on this machine.
#[derive(Debug, PartialEq)]
pub(crate) enum Location {
    /// The path of config.json. The other files lie beside it.
    Config(PathBuf),
    /// The paths of all parts of a GGUF model, in order.
    Gguf(Vec<PathBuf>),
}

/// Finds the model that `options` name, and downloads what the cache lacks.
pub(crate) fn locate(options: &ModelOptions, settings: &HubSettings) -> Result<Location, ModelError> {
    if let Some(url) = BucketUrl::parse(&options.model)? {
        refuse_revision(options, &format!("{url} is in a bucket"))?;
        return bucket::locate(&url, options, settings);
    }
    let (name, tag) = split_tag(&options.model);
    if !Path::new(name).exists() {
        return hub::locate(name, tag, options, settings);
    }
    refuse_revision(options, &format!("{name} is on this machine"))?;
    locate_on_disk(name, tag, options)
}

/// `place` starts the message, by saying where the model is.
fn refuse_revision(options: &ModelOptions, place: &str) -> Result<(), ModelError> {
    let Some(revision) = &options.revision else { return Ok(()) };
    Err(ModelError::NotFound(format!(
        "{place}, so it has no revision {revision:?}; give a revision only with a hub id"
    )))
}

fn locate_on_disk(name: &str, tag: Option<&str>, options: &ModelOptions) -> Result<Location, ModelError> {
    let path = Path::new(name);
    if path.is_dir() {
        let has = |name: &str| files::is_listed(&path.join(name));
        let is_for_transformers = tag.is_none() && files::has_safetensors(has);
        let parts = if is_for_transformers { None } else { gguf::parts_in_folder(path, tag)? };
        if parts.is_none() {
            refuse_adapter(name, has)?;
        }
        Ok(parts.map_or_else(|| Location::Config(path.join(files::CONFIG)), Location::Gguf))
    } else if tag.is_some() {
        Err(ModelError::NotFound(format!("{name} is a file; give a tag only with a folder or a hub id")))
    } else if let Some(parts) = gguf::parts_of_file(path)? {
        Ok(Location::Gguf(parts))
    } else if options.random_weights {
        Ok(Location::Config(path.to_owned()))
    } else {
        Err(ModelError::NotFound(format!(
            "{name} is a file; give the folder that holds config.json and the safetensors weights, or a GGUF file"
        )))
    }
}

/// The hub id, or else the last segment of the path or the URL, without a GGUF file's part number and extension.
pub(crate) fn short_name(model: &str) -> String {
    if let Ok(Some(url)) = BucketUrl::parse(model) {
        let stem = GgufName::of(url.last_segment()).map(|file| file.stem).filter(|stem| !stem.is_empty());
        return stem.unwrap_or_else(|| url.last_segment().to_owned());
    }
    let (name, tag) = split_tag(model);
    let path = std::path::absolute(name).ok().filter(|path| path.exists());
    let Some(own) = path.as_deref().and_then(Path::file_name).and_then(|own| own.to_str()) else {
        return model.to_owned();
    };
    match (tag, GgufName::of(own)) {
        (Some(tag), _) => format!("{own}:{tag}"),
        (None, Some(file)) if Path::new(name).is_file() && !file.stem.is_empty() => file.stem,
        (None, _) => own.to_owned(),
    }
}

/// Cuts `OWNER/REPO:Q4_K_M` at its colon. A path that exists is left whole.
fn split_tag(model: &str) -> (&str, Option<&str>) {
    match model.rsplit_once(':') {
        Some((name, tag)) if !Path::new(model).exists() => (name, Some(tag)),
        _ => (model, None),
    }
}
