//! Finds a model in the hub's cache, and asks the hub only for what the cache lacks.

use std::path::{Path, PathBuf};

use baton_hub::{Download, HubSettings, Repository};

use super::Location;
use super::adapter::refuse_adapter;
use super::fetch::{OPTIONAL_FILES, fetch_gguf, fetch_model};
use super::gguf::{models_in, parts_in};
use super::gguf_names::{GgufModels, GgufName};
use crate::{ModelError, ModelOptions, files};

/// How many levels of subfolders of the cache are searched for GGUF files.
const CACHE_DEPTH: usize = 8;

pub(super) fn locate(
    id: &str,
    tag: Option<&str>,
    options: &ModelOptions,
    settings: &HubSettings,
) -> Result<Location, ModelError> {
    let repository = Repository::new(settings, id, options.revision.as_deref());
    // A repository's own name may end in `.gguf`, but a path that does was meant as a file.
    if repository.is_err() && GgufName::of(id).is_some() {
        return Err(ModelError::NotFound(format!(
            "there is no file {id:?}; give a file that exists, or OWNER/REPO:TAG for a GGUF model on the hub"
        )));
    }
    Ok(match tag {
        Some(tag) => Location::Gguf(gguf_parts(&repository?, tag, options)?),
        None => Location::Config(model_folder(&repository?, options)?.join(files::CONFIG)),
    })
}

/// The cache folder that holds every needed file. The hub is asked only if there is none yet.
fn model_folder(repository: &Repository, options: &ModelOptions) -> Result<PathBuf, ModelError> {
    let cached = || Some(repository.cached_folder()).filter(|folder| is_complete(folder, options));
    if let Some(folder) = cached() {
        // Another tool may have cached only some files, and a missing template or EOS token would go unnoticed.
        if let Err(error) = repository.fetch_missing_optional(&OPTIONAL_FILES) {
            tracing::warn!("serving the cached files, though some may be missing: {error}");
        }
        return Ok(folder);
    }
    let download = repository.begin_download()?;
    // Another worker may have finished while this one waited.
    if let Some(folder) = cached() {
        return Ok(folder);
    }
    let gguf_models = GgufModels::among(download.files());
    if !gguf_models.is_empty() && !files::has_safetensors(|name| download.has(name)) {
        return Err(gguf_models.not_chosen(&options.model, None));
    }
    refuse_adapter(&options.model, |name| download.has(name))?;
    fetch_model(&download, options)?;
    Ok(download.finish()?)
}

fn is_complete(folder: &Path, options: &ModelOptions) -> bool {
    let has = |name: &str| folder.join(name).exists();
    let has_weights = || files::weight_files(folder).is_ok_and(|names| names.iter().all(|name| has(name)));
    has(files::CONFIG)
        && OPTIONAL_FILES.iter().all(|name| has(name) || !files::is_listed(&folder.join(name)))
        && (options.random_weights || (files::tokenizer(has).is_some() && has_weights()))
}

/// The cached parts of the repository's model with this tag. The hub is asked only if the cache lacks some.
fn gguf_parts(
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
        // A name that only ends in the tag is the last resort, because the hub may have an exact match.
        Err(error) => return cached(GgufModels::choose).ok_or(error.into()),
    };
    let models = GgufModels::among(download.files());
    let model = models.choose(tag).ok_or_else(|| models.not_chosen(repository.id(), Some(tag)))?;
    fetch_gguf(&download, model, options)?;
    parts_in(&download.finish()?, model)
}
