//! A model whose files have been found and checked.

mod digest;
mod digest_cache;
#[cfg(test)]
mod encoder_tests;
mod encoders;
pub(crate) mod encodings;
mod entry;
mod finite;
mod folder;
pub(crate) mod gguf;
#[cfg(test)]
mod hybrid_tests;
mod image_encoder;
#[cfg(test)]
mod mutations;
mod quantized;
mod random;
mod read;
mod replace;
mod safetensors_weights;
pub(crate) mod table;
#[cfg(test)]
mod tests;
pub(crate) mod text;
mod variants;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use baton_core::{BlockDiffusion, ModelDefaults, TextFiles, TokenId};
use baton_quant::{KvEncoding, Scheme};

use self::digest_cache::DigestCache;
pub(crate) use self::encoders::PositionFeatures;
use self::encodings::Encodings;
pub use self::image_encoder::{ImageEncoder, TileEncoding};
use self::weights::Weights;
use crate::config::{Config, generation};
use crate::keys::ConfigKeys;
use crate::program::AdapterSlots;
use crate::{AttentionShape, ModelError, Program, Window};

/// Which model to open, and the operator's changes to it.
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// A folder or a GGUF file, or else a hub id. `NAME:TAG` picks one of the GGUF models in a folder or on the hub.
    pub model: String,
    /// A branch, tag or commit of a hub model; `main` by default.
    pub revision: Option<String>,
    /// Uses random weights, so that only a config.json is needed. `model` may then name that file.
    pub random_weights: bool,
    /// Replaces every layer's window.
    pub window: Option<Window>,
    /// A Jinja file that replaces the model's chat template.
    pub chat_template: Option<PathBuf>,
    /// Quantizes the weights of a checkpoint that is not quantized, as they load.
    pub quantize: Option<Scheme>,
    /// How keys and values are cached. It is no part of the revision.
    pub kv_encoding: KvEncoding,
    /// Scales images down to this many tokens, in a model whose tiles have no fixed size. With 0, it serves only text.
    pub max_image_tokens: Option<usize>,
}

impl ModelOptions {
    /// The options for the model as it is published.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }
}

/// A model that Baton can serve. It keeps its weight files open, but holds no weights in memory. Clones are cheap.
#[derive(Clone)]
pub struct Checkpoint(Arc<Contents>);

#[derive(Clone)]
struct Contents {
    config: Config,
    program: Program,
    /// `None` for random weights.
    weights: Option<Arc<dyn Weights>>,
    encodings: Encodings,
    eos: Vec<TokenId>,
    defaults: ModelDefaults,
    text_files: TextFiles,
    /// The revision's digest so far. It covers everything but the weight files.
    partial_digest: blake3::Hasher,
    revision: OnceLock<String>,
}

/// What a model's files hold, in whichever format they are.
struct ModelFiles {
    config: Config,
    /// All of config.json, of which `config` may have only the text model's part.
    config_keys: ConfigKeys,
    generation_keys: ConfigKeys,
    /// `None` for random weights.
    weights: Option<Box<dyn Weights>>,
    encodings: Encodings,
    text_files: TextFiles,
    /// The text of config.json. The revision digests it, and each of the texts below.
    config_text: String,
    generation_text: String,
    /// The text that says how the weights are quantized, if config.json does not.
    quantization_text: Option<String>,
    /// The files of sentence-transformers, if the model has them.
    sentence_text: Option<String>,
}

impl ModelFiles {
    /// The start of the revision's digest. A revision must stay the same across releases, so neither the inputs nor
    /// their order may change, and a new input must be one of the optional texts.
    fn digest_without_weights(&self, options: &ModelOptions) -> blake3::Hasher {
        let mut digest = blake3::Hasher::new();
        let mut add = |bytes: &[u8]| {
            digest.update(blake3::hash(bytes).as_bytes());
        };
        let window = options.window.map(|window| format!("{} {}", window.size, window.sinks));
        add(self.config_text.as_bytes());
        add(self.generation_text.as_bytes());
        add(window.unwrap_or_default().as_bytes());
        for (name, bytes) in &self.text_files {
            add(name.as_bytes());
            add(bytes);
        }

        let tiles = self.config.tower.as_ref().map(|tower| format!("tiles of {}", tower.card.tile_tokens));
        let optional_texts = [
            self.quantization_text.as_deref(),
            options.quantize.map(Scheme::name),
            self.sentence_text.as_deref(),
            tiles.as_deref(),
        ];
        for text in optional_texts.into_iter().flatten() {
            add(text.as_bytes());
        }
        digest
    }
}

impl Checkpoint {
    /// Reads a model as transformers publishes it, from the path of its config.json.
    pub(crate) fn read_folder(config_path: &Path, options: &ModelOptions) -> Result<Self, ModelError> {
        Self::new(folder::read(config_path, options)?, options)
    }

    /// Reads a GGUF model from all its files, in order.
    pub(crate) fn read_gguf(paths: &[PathBuf], options: &ModelOptions) -> Result<Self, ModelError> {
        Self::new(gguf::read(paths, options)?, options)
    }

    /// Applies the operator's `options` to what the files hold, and starts the revision's digest.
    fn new(mut files: ModelFiles, options: &ModelOptions) -> Result<Self, ModelError> {
        if let Some(window) = options.window {
            files.config.set_window(window)?;
        }
        if files.config.is_encoder() && options.kv_encoding != KvEncoding::Bf16 {
            let refusal = "--kv-bits 8 does not apply to an encoder, which caches nothing; leave it out";
            return Err(ModelError::Unsupported(refusal.to_owned()));
        }
        if let Some(path) = &options.chat_template {
            text::replace_template(&mut files.text_files, path)?;
        }

        let partial_digest = files.digest_without_weights(options);
        let ModelFiles { config, config_keys, generation_keys, weights, encodings, text_files, .. } = files;
        Ok(Self(Arc::new(Contents {
            eos: generation::eos(&[&config_keys, &config.keys, &generation_keys], config.vocab)?,
            defaults: generation::defaults(&generation_keys)?,
            program: encodings.program(&config)?,
            config,
            weights: weights.map(Arc::from),
            encodings,
            text_files,
            partial_digest,
            revision: OnceLock::new(),
        })))
    }

    /// The shape of each layer's attention.
    pub fn attention_shapes(&self) -> Vec<AttentionShape> {
        self.0.config.attention_layers.iter().map(|layer| layer.shape).collect()
    }

    /// This model, with these adapter slots on its devices. The revision does not change.
    pub fn with_adapter_slots(&self, slots: AdapterSlots) -> Self {
        let mut contents = Contents::clone(&self.0);
        contents.program.adapter_slots = slots;
        Self(Arc::new(contents))
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// The config's `model_type`.
    pub fn architecture(&self) -> &'static str {
        self.0.config.family.model_type
    }

    /// The whole model, as a single rank would compute it.
    pub fn program(&self) -> &Program {
        &self.0.program
    }

    /// Set for a block-diffusion model.
    pub fn diffusion(&self) -> Option<BlockDiffusion> {
        self.0.config.diffusion
    }

    /// The EOS tokens of config.json and generation_config.json, in rising order.
    pub fn eos(&self) -> &[TokenId] {
        &self.0.eos
    }

    /// The settings of generation_config.json.
    pub fn defaults(&self) -> ModelDefaults {
        // Block diffusion refuses penalties, and a default must not make it refuse every request.
        let repetition_penalty = self.0.defaults.repetition_penalty.filter(|_| self.diffusion().is_none());
        ModelDefaults { repetition_penalty, ..self.0.defaults }
    }

    /// The tokenizer and template. [`ModelOptions::chat_template`] is here as `chat_template.jinja`.
    pub fn text_files(&self) -> &TextFiles {
        &self.0.text_files
    }

    /// A digest of the weights, tokenizer, template, configs, window flags and `--quantize`. The first call reads all
    /// weights, unless an earlier process cached their hashes. [`ModelExecutor::start`](crate::ModelExecutor::start)
    /// makes that call while the ranks load.
    pub fn revision(&self) -> Result<&str, ModelError> {
        if let Some(revision) = self.0.revision.get() {
            return Ok(revision);
        }
        let digest = self.digest()?;
        Ok(self.0.revision.get_or_init(|| digest))
    }

    /// Digests the open files again, and returns whether they still have the model's [revision](Self::revision).
    pub fn is_unchanged(&self) -> Result<bool, ModelError> {
        Ok(self.revision()? == self.digest()?)
    }

    fn digest(&self) -> Result<String, ModelError> {
        let mut digest = self.0.partial_digest.clone();
        if let Some(weights) = &self.0.weights {
            digest::add_files(&mut digest, weights.files(), DigestCache::of_user().as_ref())?;
        }
        Ok(digest.finalize().to_hex()[..32].to_owned())
    }
}
