//! A model as transformers publishes it: a folder with its configs, its tokenizer and safetensors files.

use std::path::Path;

use super::encodings::Encodings;
use super::stored::StoredWeights;
use super::weights::Weights;
use super::{Published, text};
use crate::config::{Config, Keys};
use crate::{ModelError, ModelOptions, files};

pub(super) fn read(config_path: &Path, options: &ModelOptions) -> Result<Published, ModelError> {
    let folder = config_path.parent().unwrap_or(config_path);
    let config_text = files::read_text(config_path)?;
    let config_keys = Keys::parse(config_path, &config_text)?;
    let mut config = Config::new(&config_keys)?;
    let generation_path = folder.join(files::GENERATION_CONFIG);
    let generation_text = files::read_optional_text(&generation_path)?.unwrap_or_else(|| "{}".to_owned());
    let generation_keys = Keys::parse(&generation_path, &generation_text)?;
    let mut quantization_text = config.read_quantization_beside(folder)?;
    let sentence_text = config.read_sentence_files(folder)?;
    let image_files = config.read_tower(&config_keys, folder, options.max_image_tokens)?;
    let mut weights: Option<Box<dyn Weights>> = None;
    if !options.random_weights {
        let stored = StoredWeights::open(folder, &mut config)?;
        // A leftover quantization file beside bf16 weights has no effect, so it must not change their revision.
        quantization_text.take_if(|_| stored.encodings().is_empty());
        weights = Some(Box::new(stored));
    }
    let mut text_files = text::read(folder, options, config.vocab)?;
    if config.tower.is_some() {
        text_files.extend(image_files);
        text::add_processor_template(&mut text_files, folder)?;
    }
    Ok(Published {
        encodings: Encodings::new(&config, weights.as_deref(), options)?,
        text_files,
        config,
        config_keys,
        generation_keys,
        weights,
        config_text,
        generation_text,
        quantization_text,
        sentence_text,
    })
}
