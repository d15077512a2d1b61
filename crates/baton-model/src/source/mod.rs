//! From a model's name to a folder on this machine, and which files of a hub model are needed.

#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use baton_hub::{Download, HubSettings, Repository};

use crate::checkpoint::encodings::already_quantized;
use crate::checkpoint::table::{Header, TensorTable};
use crate::config::Config;
use crate::{ModelError, ModelOptions, files};

const OPTIONAL_FILES: [&str; 5] = [
    files::GENERATION_CONFIG,
    files::TOKENIZER_CONFIG,
    files::SPECIAL_TOKENS,
    files::CHAT_TEMPLATE,
    files::TOOL_TEMPLATE,
];
/// Several times the header of any dense model's file.
const HEADER_BYTES: u64 = 512 << 10;

/// Returns the path of the model's config.json; its other files lie beside it.
pub(crate) fn locate(options: &ModelOptions, settings: &HubSettings) -> Result<PathBuf, ModelError> {
    let name = &options.model;
    let path = Path::new(name);
    if !path.exists() {
        return Ok(hub_folder(options, settings)?.join(files::CONFIG));
    }
    if let Some(revision) = &options.revision {
        return Err(ModelError::NotFound(format!(
            "{name} is on this machine, so it has no revision {revision:?}; give a revision only with a hub id"
        )));
    }
    if path.is_dir() {
        Ok(path.join(files::CONFIG))
    } else if options.random_weights {
        Ok(path.to_owned())
    } else {
        Err(ModelError::NotFound(format!(
            "{name} is a file; give the folder that holds config.json and the safetensors weights"
        )))
    }
}

/// The cache folder that holds every needed file. The hub is asked only if there is none yet.
fn hub_folder(options: &ModelOptions, settings: &HubSettings) -> Result<PathBuf, ModelError> {
    let repository = Repository::new(settings, &options.model, options.revision.as_deref())?;
    let cached = || Some(repository.cached_folder()).filter(|folder| is_complete(folder, options));
    if let Some(folder) = cached() {
        // Another tool may have cached only some files, and a missing template or EOS token would go unnoticed.
        if let Err(error) = repository.top_up(&OPTIONAL_FILES) {
            tracing::warn!("serving the cached files, though some may be missing: {error}");
        }
        return Ok(folder);
    }
    let download = repository.begin_download()?;
    // Another worker may have finished while this one waited.
    if let Some(folder) = cached() {
        return Ok(folder);
    }
    fetch_model(&download, options)?;
    Ok(download.finish()?)
}

fn is_complete(folder: &Path, options: &ModelOptions) -> bool {
    let has = |name: &str| folder.join(name).exists();
    let has_weights = || files::weight_files(folder).is_ok_and(|names| names.iter().all(|name| has(name)));
    has(files::CONFIG)
        && OPTIONAL_FILES.iter().all(|name| has(name) || !files::is_listed(&folder.join(name)))
        && (options.random_weights || (has(files::TOKENIZER) && has_weights()))
}

fn fetch_model(download: &Download, options: &ModelOptions) -> Result<(), ModelError> {
    let folder = download.folder();
    let require = |names: &[&str]| match names.iter().find(|name| !download.has(name)) {
        None => Ok(()),
        Some(name) => Err(ModelError::NotFound(format!(
            "{} has no {name}; choose a model that is published for transformers, with a tokenizer.json and \
             safetensors weights",
            options.model
        ))),
    };
    let fetch = |name| require(&[name]).and_then(|()| Ok(download.fetch(&[name])?));
    // These come first, so that a folder with the files that every model has lacks none of them.
    download
        .fetch_optional(&[&OPTIONAL_FILES[..], &files::QUANTIZATION_CONFIGS, &[files::TOKENIZER]].concat())?;
    fetch(files::CONFIG)?;
    // A model that cannot be served is refused before its weights are fetched.
    let mut config = Config::read(&folder.join(files::CONFIG))?;
    config.read_quantization_beside(&folder)?;
    if let Some(scheme) = options.quantize.filter(|_| !config.formats.is_empty()) {
        return Err(already_quantized(scheme, &options.model));
    }
    if options.random_weights {
        return Ok(());
    }
    require(&[files::TOKENIZER])?;
    if !download.has(files::WEIGHTS) && download.has(files::WEIGHTS_INDEX) {
        fetch(files::WEIGHTS_INDEX)?;
    }
    let weights = files::weight_files(&folder)?;
    let weights: Vec<&str> = weights.iter().map(String::as_str).collect();
    require(&weights)?;
    check_headers(download, &weights, config)?;
    Ok(download.fetch(&weights)?)
}

/// Finds missing and misshapen tensors from the first bytes of each file.
fn check_headers(download: &Download, weights: &[&str], mut config: Config) -> Result<(), ModelError> {
    let mut table = TensorTable::new(&download.folder());
    for (name, start) in weights.iter().zip(download.peek(weights, HEADER_BYTES)?) {
        // A header that is longer, or damaged, is judged once its file is whole.
        let Some(header) = Header::parse(&start) else { return Ok(()) };
        table.add(name, &header, &config)?;
    }
    table.check(&mut config).map(drop)
}
