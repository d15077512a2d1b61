//! A model in llama.cpp's format: one file, or a split set, with its config, tokenizer and template in the header.
//!
//! The header is translated into what a checkpoint for transformers would have, so the rest of Baton sees no
//! difference.

mod architectures;
mod config;
mod header;
mod names;
mod order;
mod table;
mod tensors;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

use std::fs::File;
use std::io::Read;
use std::mem;
use std::path::{Path, PathBuf};

use baton_core::TextFiles;
use serde_json::Value;

use self::config::{Architecture, ROPE_FACTORS};
pub(crate) use self::header::Header;
use self::table::GgufTable;
use self::tensors::{Storage, Tensors};
use self::tokenizer::Vocabulary;
use self::weights::GgufWeights;
use super::encodings::{Encodings, already_quantized};
use super::weights::{WeightFile, Weights};
use super::{ModelFiles, text};
use crate::config::{Config, generation};
use crate::keys::ConfigKeys;
use crate::layers::ExpertLayout;
use crate::{ModelError, ModelOptions};

/// Whether the file starts as a GGUF file does. A cache may keep one under any name.
pub(crate) fn has_magic(path: &Path) -> bool {
    let mut first = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok() && first == *header::MAGIC
}

/// `paths` are all parts of the model, in order.
pub(super) fn read(paths: &[PathBuf], options: &ModelOptions) -> Result<ModelFiles, ModelError> {
    let files: Vec<WeightFile> = paths.iter().cloned().map(WeightFile::open).collect::<Result<_, _>>()?;
    let model_headers = ModelHeaders::new(files.iter().map(read_header).collect::<Result<_, _>>()?)?;
    for tensor in model_headers.tensors.values() {
        files[tensor.file].require_bytes(tensor.bytes.end)?;
    }
    let config = model_headers.config(read_rope_factors(&model_headers.tensors, &files)?)?;
    let weights = GgufWeights { table: model_headers.table(&config)?, files };

    let (generation_keys, text_files) = model_headers.generation_and_text(&config, options)?;
    // With random weights the files are not digested, so the tensors' types go into the revision instead. This uses the
    // `Debug` form of `Storage`, which therefore must not change.
    let types: String =
        model_headers.tensors.values().map(|tensor| format!("{:?} ", tensor.storage)).collect();
    Ok(ModelFiles {
        encodings: Encodings::new(&config, Some(&weights), options)?,
        weights: (!options.random_weights).then(|| Box::new(weights) as Box<dyn Weights>),
        config_text: Value::from(config.keys.clone()).to_string(),
        generation_text: Value::from(generation_keys.clone()).to_string(),
        quantization_text: Some(types),
        sentence_text: None,
        config_keys: config.keys.clone(),
        generation_keys,
        config,
        text_files,
    })
}

/// Makes every check that needs only the headers of a model's files, so that a bad model is refused before its
/// download.
pub(crate) fn check_headers(headers: Vec<Header>, options: &ModelOptions) -> Result<(), ModelError> {
    let model_headers = ModelHeaders::new(headers)?;
    let config = model_headers.config(None)?;
    let table = model_headers.table(&config)?;
    if let Some(scheme) = options.quantize.filter(|_| !table.encodings().is_empty()) {
        return Err(already_quantized(scheme, &options.model));
    }
    let (generation_keys, _) = model_headers.generation_and_text(&config, options)?;
    generation::defaults(&generation_keys).map(drop)
}

/// What the headers of all of a model's files say together.
struct ModelHeaders {
    /// The path of the first file, which alone has the model's metadata.
    path: PathBuf,
    metadata: ConfigKeys,
    architecture: &'static Architecture,
    tensors: Tensors,
}

impl ModelHeaders {
    fn new(mut headers: Vec<Header>) -> Result<Self, ModelError> {
        check_split(&headers)?;
        let path = headers[0].path.clone();
        let metadata = ConfigKeys::new(&path, mem::take(&mut headers[0].metadata));
        if metadata.get::<String>("general.type")?.is_some_and(|kind| kind != "model") {
            return Err(metadata.unsupported("general.type", "choose the file of the language model itself"));
        }
        let architecture = Architecture::of(&metadata)?;
        Ok(Self { path, metadata, architecture, tensors: tensors::list(&headers)? })
    }

    fn config(&self, rope_factors: Option<Vec<f32>>) -> Result<Config, ModelError> {
        let keys = config::model_keys(&self.metadata, self.architecture, &self.tensors, rope_factors)?;
        Ok(Config {
            // GGUF stacks a layer's experts in one tensor, but the table presents each as a module of its own.
            expert_layout: ExpertLayout::Separate,
            splits_projections: names::splits_projections(&self.tensors),
            ..Config::new(&ConfigKeys::new(&self.path, keys))?
        })
    }

    fn table(&self, config: &Config) -> Result<GgufTable, ModelError> {
        GgufTable::new(&self.path, self.architecture, config, &self.tensors)
    }

    /// The keys of a generation_config.json, and the tokenizer and templates.
    fn generation_and_text(
        &self,
        config: &Config,
        options: &ModelOptions,
    ) -> Result<(ConfigKeys, TextFiles), ModelError> {
        let keys = ConfigKeys::new(&self.path, config::sampling_keys(&self.metadata)?);
        match Vocabulary::read(&self.metadata) {
            Ok(vocabulary) => {
                Ok((keys.with("eos_token_id", vocabulary.end_tokens()?), vocabulary.text_files()?))
            }
            Err(_) if options.random_weights => Ok((keys, text::placeholder(config.vocab)?)),
            Err(error) => Err(error),
        }
    }
}

/// Checks that each file is the part that its name says, and that together they have all tensors.
fn check_split(headers: &[Header]) -> Result<(), ModelError> {
    let tensors: usize = headers.iter().map(|header| header.tensors.len()).sum();
    for (index, header) in headers.iter().enumerate() {
        let number = |key: &str| header.metadata.get(key).and_then(Value::as_u64);
        let own_index = number("split.no").unwrap_or(0);
        // A set that has been merged into one file has a count of 0.
        let parts = number("split.count").unwrap_or(1).max(1);
        if (own_index, parts) != (index as u64, headers.len() as u64) {
            let own = own_index.saturating_add(1);
            let problem = format!(
                "is part {own} of {parts} by its header, but not by its name; keep a model's parts in one folder, \
                 with the names that they were published under, such as model-{own:05}-of-{parts:05}.gguf"
            );
            return Err(ModelError::file(&header.path, problem));
        }
        if let Some(wanted) = number("split.tensors.count").filter(|&wanted| wanted != tensors as u64) {
            let cause = format!("it is from a set of {wanted} tensors, but the parts have {tensors}");
            return Err(ModelError::corrupt(&header.path, cause));
        }
    }
    Ok(())
}

fn read_header(file: &WeightFile) -> Result<Header, ModelError> {
    Header::read(&file.path, |wanted| {
        let mut start = vec![0; wanted.min(file.bytes) as usize];
        file.read(0, &mut start)?;
        Ok(start)
    })
}

fn read_rope_factors(tensors: &Tensors, files: &[WeightFile]) -> Result<Option<Vec<f32>>, ModelError> {
    /// More than any head has.
    const MAX_PAIRS: u64 = 1024;
    let Some(tensor) = tensors.get(ROPE_FACTORS) else { return Ok(None) };
    let file = &files[tensor.file];
    let corrupt =
        || ModelError::corrupt(&file.path, format!("{ROPE_FACTORS} is no list of positive numbers"));
    let (Storage::Floats(floats), &[pairs @ ..=MAX_PAIRS]) = (tensor.storage, &tensor.dimensions[..]) else {
        return Err(corrupt());
    };
    let mut stored = vec![0; pairs as usize * floats.bytes()];
    file.read(tensor.bytes.start, &mut stored)?;
    let mut factors = vec![0.0; pairs as usize];
    floats.to_f32(&stored, &mut factors);
    let are_valid = factors.iter().all(|&factor| factor.is_normal() && factor > 0.0);
    if are_valid { Ok(Some(factors)) } else { Err(corrupt()) }
}
