//! Downloads the model that a bucket's URL names.

use baton_hub::{BucketDownload, BucketUrl, Download, HubSettings};

use super::Location;
use super::adapter::refuse_adapter;
use super::fetch::{fetch_gguf, fetch_model};
use super::gguf::{FOLDER_DEPTH, parts_in};
use super::gguf_names::{GgufModels, GgufName};
use crate::{ModelError, ModelOptions, files};

/// `url` is a prefix, a GGUF object or, with random weights, a config.
pub(super) fn locate(
    url: &BucketUrl,
    options: &ModelOptions,
    settings: &HubSettings,
) -> Result<Location, ModelError> {
    let Some(parent) = url.parent() else { return locate_prefix(url, options, settings) };
    let name = url.last_segment();
    if let Some(model) = GgufName::of(name) {
        let download = BucketDownload::of_objects(settings, &parent, &model.files())?;
        finish_gguf(download, &model, options)
    } else if !options.random_weights || !name.ends_with(".json") {
        locate_prefix(url, options, settings)
    } else if name == files::CONFIG {
        locate_prefix(&parent, options, settings)
    } else {
        let download = BucketDownload::of_objects(settings, &parent, &[name.to_owned()])?;
        download.fetch(&[name])?;
        Ok(Location::Config(download.finish()?.join(name)))
    }
}

fn locate_prefix(
    prefix: &BucketUrl,
    options: &ModelOptions,
    settings: &HubSettings,
) -> Result<Location, ModelError> {
    let download = BucketDownload::of_prefix(settings, prefix)?;
    let has = |name: &str| download.has(name);
    let near_files = download.files().into_iter().filter(|name| name.matches('/').count() <= FOLDER_DEPTH);
    let gguf_models = GgufModels::among(near_files);
    if !gguf_models.is_empty() && !files::has_safetensors(has) {
        let model = gguf_models.only().ok_or_else(|| {
            ModelError::NotFound(format!(
                "{prefix} has several GGUF models; give the URL of one of {}",
                gguf_models.first_files().join(", ")
            ))
        })?;
        return finish_gguf(download, model, options);
    }
    refuse_adapter(&options.model, has)?;
    fetch_model(&download, options)?;
    Ok(Location::Config(download.finish()?.join(files::CONFIG)))
}

fn finish_gguf(
    download: BucketDownload,
    model: &GgufName,
    options: &ModelOptions,
) -> Result<Location, ModelError> {
    fetch_gguf(&download, model, options)?;
    Ok(Location::Gguf(parts_in(&download.finish()?, model)?))
}
