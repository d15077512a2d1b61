//! Finds the files of an adapter, and tells an adapter from a model.

use std::path::PathBuf;

use baton_hub::{BucketDownload, Download, HubSettings, Repository};

use super::Source;
use crate::{ModelError, files};

/// What PEFT wrote before it had safetensors.
const PICKLED_WEIGHTS: &str = "adapter_model.bin";
const FILES: [&str; 2] = [files::ADAPTER_CONFIG, files::ADAPTER_WEIGHTS];

/// Returns the folder that holds the adapter, and the source. A hub source comes back with the commit that was read.
pub(crate) fn locate_adapter(
    source: &Source,
    settings: &HubSettings,
) -> Result<(PathBuf, Source), ModelError> {
    let folder = match source {
        Source::Path { path, tag: None } if path.is_dir() => {
            require_files(source, |name| files::is_listed(&path.join(name)))?;
            path.clone()
        }
        Source::Hub { id, tag: None, revision } => {
            hub_folder(source, &Repository::new(settings, id, revision.as_deref())?)?
        }
        Source::Bucket(prefix) => {
            let download = BucketDownload::of_prefix(settings, prefix)?;
            fetch(source, &download)?;
            download.finish()?
        }
        _ => {
            return Err(ModelError::NotFound(format!(
                "{source} is neither a folder nor a hub id; give the one that holds {}, as PEFT saved it",
                files::ADAPTER_CONFIG
            )));
        }
    };
    let pinned = source.clone().at_commit_of(&folder);
    Ok((folder, pinned))
}

/// The hub is asked only if the cache lacks a file.
fn hub_folder(source: &Source, repository: &Repository) -> Result<PathBuf, ModelError> {
    let cached = repository.cached_folder();
    if FILES.iter().all(|name| cached.join(name).exists()) {
        return Ok(cached);
    }
    let download = repository.begin_download()?;
    fetch(source, &download)?;
    Ok(download.finish()?)
}

fn fetch(source: &Source, download: &dyn Download) -> Result<(), ModelError> {
    require_files(source, |name| download.has(name))?;
    Ok(download.fetch(&FILES)?)
}

/// `has` says whether the source has a file with a given name.
fn require_files(source: &Source, has: impl Fn(&str) -> bool) -> Result<(), ModelError> {
    let Some(missing) = FILES.into_iter().find(|name| !has(name)) else { return Ok(()) };
    let advice = if has(files::ADAPTER_CONFIG) && has(PICKLED_WEIGHTS) {
        "Baton does not read adapter_model.bin, so load it with PEFT and save it again"
    } else if has(files::CONFIG) && !has(files::ADAPTER_CONFIG) {
        "it is a whole model, so serve it with --model, or move to it with `baton update`"
    } else {
        "give the folder that PEFT's save_pretrained wrote, once it has finished"
    };
    Err(ModelError::NotFound(format!("{source} has no {missing}; {advice}")))
}

/// Refuses an adapter that was given as a model. `has` says whether the model has a file with a given name.
pub(super) fn refuse_adapter(model: &str, has: impl Fn(&str) -> bool) -> Result<(), ModelError> {
    // Some trainers save the base model's config.json beside the adapter.
    if has(files::ADAPTER_CONFIG) && !files::has_safetensors(has) {
        return Err(ModelError::Unsupported(format!(
            "{model} is a LoRA adapter, not a whole model; give its base model, which {} names, as --model, and add \
             --adapter NAME={model}",
            files::ADAPTER_CONFIG
        )));
    }
    Ok(())
}
