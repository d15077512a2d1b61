//! A model as transformers publishes it: a folder with its configs, its tokenizer and safetensors files.

use std::path::Path;

use super::encodings::Encodings;
use super::safetensors_weights::SafetensorsWeights;
use super::weights::Weights;
use super::{ModelFiles, text};
use crate::config::Config;
use crate::keys::ConfigKeys;
use crate::{ModelError, ModelOptions, files};

pub(super) fn read(config_path: &Path, options: &ModelOptions) -> Result<ModelFiles, ModelError> {
    let folder = config_path.parent().unwrap_or(config_path);
    let config_text = files::read_text(config_path)?;
    let config_keys = ConfigKeys::parse(config_path, &config_text)?;
    let mut config = Config::new(&config_keys)?;
    let generation_path = folder.join(files::GENERATION_CONFIG);
    let generation_text = files::read_optional_text(&generation_path)?.unwrap_or_else(|| "{}".to_owned());
    let generation_keys = ConfigKeys::parse(&generation_path, &generation_text)?;
    let mut quantization_text = config.read_quantization_beside(folder)?;
    let sentence_text = config.read_sentence_files(folder)?;
    let image_files = config.read_tower(&config_keys, folder, options.max_image_tokens)?;
    let mut weights: Option<Box<dyn Weights>> = None;
    if !options.random_weights {
        let stored = SafetensorsWeights::open(folder, &mut config)?;
        // A leftover quantization file beside bf16 weights has no effect, so it must not change their revision.
        if stored.encodings().is_empty() {
            quantization_text = None;
        }
        weights = Some(Box::new(stored));
    }
    let mut text_files = text::read(folder, options, config.vocab)?;
    if config.tower.is_some() {
        text_files.extend(image_files);
        text::add_processor_template(&mut text_files, folder)?;
    }
    Ok(ModelFiles {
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
