//! Which files of a remote model are fetched, and in which order.
//!
//! Configs and headers come first, so that a model which cannot be served is refused before its weights are fetched.

use baton_hub::Download;

use super::gguf_names::GgufName;
use crate::checkpoint::encodings::already_quantized;
use crate::checkpoint::table::{Header, TensorTable};
use crate::checkpoint::{gguf, text};
use crate::config::Config;
use crate::{ModelError, ModelOptions, files};

/// The files that a model may lack, but that change how it is served if it has them.
pub(super) const OPTIONAL_FILES: [&str; 12] = [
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
/// How much of a safetensors file is read to check its header. It is several times the header of any dense model.
const HEADER_BYTES: u64 = 512 << 10;

/// Fetches a model in the layout of transformers. With random weights, it fetches only the small files.
pub(super) fn fetch_model(download: &dyn Download, options: &ModelOptions) -> Result<(), ModelError> {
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
    // The optional files come first, so that a cached folder with all the required files is known to be complete.
    download.fetch_optional(&[&OPTIONAL_FILES[..], &files::QUANTIZATION_CONFIGS, &[tokenizer]].concat())?;
    fetch(files::CONFIG)?;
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
    if !weights.iter().all(|name| folder.join(name).exists()) {
        check_headers(download, &weights, config)?;
    }
    Ok(download.fetch(&weights)?)
}

/// Finds missing and misshapen tensors from the first bytes of each file.
fn check_headers(download: &dyn Download, weights: &[&str], mut config: Config) -> Result<(), ModelError> {
    let mut table = TensorTable::new(&download.folder());
    for (name, start) in weights.iter().zip(download.peek(weights, HEADER_BYTES)?) {
        // A header that is longer, or damaged, is checked once its file has been fetched.
        let Some(header) = Header::parse(&start) else { return Ok(()) };
        table.add(name, &header, &config)?;
    }
    table.check(&mut config).map(drop)
}

/// Fetches every part of a GGUF model.
pub(super) fn fetch_gguf(
    download: &dyn Download,
    model: &GgufName,
    options: &ModelOptions,
) -> Result<(), ModelError> {
    let folder = download.folder();
    let names = model.files();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    // Another worker may have finished while this one waited.
    if names.iter().all(|name| folder.join(name).exists()) {
        return Ok(());
    }
    if let Some(name) = names.iter().find(|name| !download.has(name)) {
        return Err(ModelError::NotFound(format!(
            "{} is split, but lacks its part {name}; choose another GGUF model",
            options.model
        )));
    }
    let header = |name: &&str| {
        gguf::Header::read(&folder.join(name), |bytes| Ok(download.peek(&[name], bytes)?.concat()))
    };
    gguf::check_headers(names.iter().map(header).collect::<Result<_, _>>()?, options)?;
    Ok(download.fetch(&names)?)
}
