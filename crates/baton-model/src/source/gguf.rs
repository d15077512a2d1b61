//! Finds the files of a GGUF model, on this machine or on the hub.

use std::fs;
use std::path::{Path, PathBuf};

use baton_hub::{Download, Repository};

use super::gguf_names::{GgufModels, GgufName};
use crate::checkpoint::gguf::{self, Header};
use crate::{ModelError, ModelOptions, files};

/// How many levels of subfolders are searched in the hub's cache.
const CACHE_DEPTH: usize = 8;

/// All parts of the model that the file at `path` belongs to. `None` unless it is a GGUF file.
pub(super) fn parts_of_file(path: &Path) -> Result<Option<Vec<PathBuf>>, ModelError> {
    match path.file_name().and_then(|name| GgufName::of(name.to_str()?)) {
        Some(model) => parts_in(path.parent().unwrap_or(path), &model).map(Some),
        None => Ok(gguf::has_magic(path).then(|| vec![path.to_owned()])),
    }
}

/// The parts of the model with this tag, or of the only one. `None` if no tag is given and there is no model.
pub(super) fn parts_in_folder(folder: &Path, tag: Option<&str>) -> Result<Option<Vec<PathBuf>>, ModelError> {
    // Repositories keep each split set in a subfolder.
    let models = models_in(folder, 1);
    match tag.map_or_else(|| models.only(), |tag| models.choose(tag)) {
        Some(model) => parts_in(folder, model).map(Some),
        None if tag.is_none() && models.is_empty() => Ok(None),
        None => Err(models.not_chosen(&folder.to_string_lossy(), tag)),
    }
}

/// The cached parts of the repository's model with this tag. The hub is asked only if the cache lacks some.
pub(super) fn parts_on_hub(
    repository: &Repository,
    tag: &str,
    options: &ModelOptions,
) -> Result<Vec<PathBuf>, ModelError> {
    let cached = |pick: for<'a> fn(&'a GgufModels, &str) -> Option<&'a GgufName>| {
        let folder = repository.cached_folder();
        let parts = parts_in(&folder, pick(&models_in(&folder, CACHE_DEPTH), tag)?).ok()?;
        parts.iter().all(|part| part.exists()).then_some(parts)
    };
    if let Some(parts) = cached(GgufModels::called) {
        return Ok(parts);
    }
    let download = match repository.begin_download() {
        Ok(download) => download,
        // The hub might have had a better match than a name that only ends in the tag.
        Err(error) => return cached(GgufModels::choose).ok_or(error.into()),
    };
    let models = GgufModels::among(download.files());
    let model = models.choose(tag).ok_or_else(|| models.not_chosen(repository.id(), Some(tag)))?;
    fetch(&download, model, options)?;
    parts_in(&download.finish()?, model)
}

fn fetch(download: &Download, model: &GgufName, options: &ModelOptions) -> Result<(), ModelError> {
    let folder = download.folder();
    let names = model.files();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    // Another worker may have finished while this one waited.
    if names.iter().all(|name| folder.join(name).exists()) {
        return Ok(());
    }
    if let Some(name) = names.iter().find(|name| !download.has(name)) {
        return Err(ModelError::NotFound(format!(
            "{} is split, but its repository lacks {name}; choose another tag",
            options.model
        )));
    }
    // A model that cannot be served is refused before its weights are fetched.
    let header =
        |name: &&str| Header::read(&folder.join(name), |bytes| Ok(download.peek(&[name], bytes)?.concat()));
    gguf::check_headers(names.iter().map(header).collect::<Result<_, _>>()?, options)?;
    Ok(download.fetch(&names)?)
}

fn parts_in(folder: &Path, model: &GgufName) -> Result<Vec<PathBuf>, ModelError> {
    let parts: Vec<PathBuf> = model.files().iter().map(|name| folder.join(name)).collect();
    match parts.iter().find(|part| !files::is_listed(part)) {
        None => Ok(parts),
        Some(part) => {
            let problem =
                format!("is missing; this model is split into {} files, so download them all", parts.len());
            Err(ModelError::file(part, problem))
        }
    }
}

fn models_in(folder: &Path, depth: usize) -> GgufModels {
    GgufModels::among(files_under(folder, depth).iter().map(String::as_str))
}

/// The names of the files in `folder` and in `depth` levels of its subfolders, without hidden ones.
fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut found = Vec::new();
    for name in names.filter(|name| !name.starts_with('.')) {
        let path = folder.join(&name);
        if !path.is_dir() {
            found.push(name);
        } else if depth > 0 {
            found.extend(files_under(&path, depth - 1).into_iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    found
}
