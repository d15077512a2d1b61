//! From a model's name to files on this machine, and which files of a hub model are needed.

mod adapter;
mod gguf;
mod gguf_names;
mod named;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use baton_hub::{Download, HubSettings, Repository};

pub(crate) use self::adapter::locate_adapter;
use self::adapter::refuse_adapter;
use self::gguf_names::{GgufModels, GgufName};
pub use self::named::Source;
use crate::checkpoint::encodings::already_quantized;
use crate::checkpoint::table::{Header, TensorTable};
use crate::checkpoint::text;
use crate::config::Config;
use crate::{ModelError, ModelOptions, files};

const OPTIONAL_FILES: [&str; 12] = [
    files::GENERATION_CONFIG,
    files::TOKENIZER_CONFIG,
    files::SPECIAL_TOKENS,
    files::CHAT_TEMPLATE,
    files::TOOL_TEMPLATE,
    files::PROCESSOR_TEMPLATE,
    files::PREPROCESSOR_CONFIG,
    files::PROCESSOR_CONFIG,
    files::MODULES,
    files::SENTENCE_INPUT,
    files::SENTENCE_MODEL,
    files::POOLING,
];
/// Several times the header of any dense model's file.
const HEADER_BYTES: u64 = 512 << 10;

/// Where a model's files are on this machine.
#[derive(Debug, PartialEq)]
pub(crate) enum Location {
    /// Its config.json. The other files lie beside it.
    Config(PathBuf),
    /// All its parts, in order.
    Gguf(Vec<PathBuf>),
}

pub(crate) fn locate(options: &ModelOptions, settings: &HubSettings) -> Result<Location, ModelError> {
    let (name, tag) = split_tag(&options.model);
    let path = Path::new(name);
    if !path.exists() {
        return locate_on_hub(name, tag, options, settings);
    }
    if let Some(revision) = &options.revision {
        return Err(ModelError::NotFound(format!(
            "{name} is on this machine, so it has no revision {revision:?}; give a revision only with a hub id"
        )));
    }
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

/// The hub id, or else the name of the folder or the file, without a GGUF file's part and extension.
pub(crate) fn short_name(model: &str) -> String {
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

fn locate_on_hub(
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
        Some(tag) => Location::Gguf(gguf::parts_on_hub(&repository?, tag, options)?),
        None => Location::Config(hub_folder(&repository?, options)?.join(files::CONFIG)),
    })
}

/// The cache folder that holds every needed file. The hub is asked only if there is none yet.
fn hub_folder(repository: &Repository, options: &ModelOptions) -> Result<PathBuf, ModelError> {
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
    let tokenizer = files::tokenizer(|name| download.has(name)).unwrap_or(files::TOKENIZER);
    // These come first, so that a folder with the files that every model has lacks none of them.
    download.fetch_optional(&[&OPTIONAL_FILES[..], &files::QUANTIZATION_CONFIGS, &[tokenizer]].concat())?;
    fetch(files::CONFIG)?;
    // A model that cannot be served is refused before its weights are fetched.
    let mut config = Config::read(&folder.join(files::CONFIG))?;
    config.read_quantization_beside(&folder)?;
    config.read_sentence_files(&folder)?;
    if let Some(scheme) = options.quantize.filter(|_| !config.formats.is_empty()) {
        return Err(already_quantized(scheme, &options.model));
    }
    if options.random_weights {
        return Ok(());
    }
    require(&[tokenizer])?;
    // Only one kind of tiktoken.model can be served.
    if tokenizer == files::TIKTOKEN {
        text::read(&folder, options, config.vocab)?;
    }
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
