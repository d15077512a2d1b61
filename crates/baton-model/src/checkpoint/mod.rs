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
mod weights;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use baton_core::{BlockDiffusion, ModelDefaults, TextFiles, TokenId};
use baton_quant::{Encoding, KvEncoding, Scheme};

use self::digest_cache::DigestCache;
pub(crate) use self::encoders::PositionFeatures;
use self::encodings::Encodings;
pub use self::image_encoder::{ImageEncoder, TileEncoding};
use self::weights::Weights;
use crate::config::{Config, generation};
use crate::keys::ConfigKeys;
use crate::program::AdapterSlots;
use crate::{AttentionShape, ModelError, Program, Window, files, models};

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
    fn new(published: ModelFiles, options: &ModelOptions) -> Result<Self, ModelError> {
        let ModelFiles {
            mut config,
            config_keys,
            generation_keys,
            weights,
            encodings,
            mut text_files,
            config_text,
            generation_text,
            quantization_text,
            sentence_text,
        } = published;
        if let Some(window) = options.window {
            config.set_window(window)?;
        }
        if config.is_encoder() && options.kv_encoding != KvEncoding::Bf16 {
            let refusal = "--kv-bits 8 does not apply to an encoder, which caches nothing; leave it out";
            return Err(ModelError::Unsupported(refusal.to_owned()));
        }
        if let Some(path) = &options.chat_template {
            text::replace_template(&mut text_files, path)?;
        }

        let flags =
            options.window.map(|window| format!("{} {}", window.span, window.sinks)).unwrap_or_default();
        let settings = [&config_text, &generation_text, &flags].map(|text| text.as_bytes());
        let mut partial_digest = blake3::Hasher::new();
        for bytes in
            settings.into_iter().chain(text_files.iter().flat_map(|(name, bytes)| [name.as_bytes(), bytes]))
        {
            partial_digest.update(blake3::hash(bytes).as_bytes());
        }
        // A text that is absent adds nothing to the digest. Revisions must stay the same across releases, so a new
        // input to the digest must be optional in this way.
        let tile_text = config.tower.as_ref().map(|tower| format!("tiles of {}", tower.card.tile_tokens));
        let scheme_name = options.quantize.map(Scheme::name);
        let later =
            [quantization_text.as_deref(), scheme_name, sentence_text.as_deref(), tile_text.as_deref()];
        for text in later.into_iter().flatten() {
            partial_digest.update(blake3::hash(text.as_bytes()).as_bytes());
        }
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

    /// A tiny model with random weights that needs no file. It is the same in every release, so a device can
    /// compare its results with known ones.
    pub fn self_test() -> Self {
        let keys = ConfigKeys::parse(Path::new(files::CONFIG), models::SELF_TEST_CONFIG);
        let config = keys.and_then(|keys| Config::new(&keys)).expect("the built-in config is valid");
        Self(Arc::new(Contents {
            program: config.program().expect("the built-in config is valid"),
            config,
            weights: None,
            encodings: Encodings::default(),
            eos: Vec::new(),
            defaults: ModelDefaults::default(),
            text_files: TextFiles::default(),
            partial_digest: blake3::Hasher::new(),
            revision: OnceLock::new(),
        }))
    }

    /// The same model with at most `count` layers, and with random weights. A recurrent hybrid instead keeps one layer
    /// of each type, since its first layers may all be alike.
    pub fn first_layers(&self, count: usize) -> Self {
        let mut config = self.0.config.clone();
        config.keep_layers(count);
        self.with_random_weights(config, self.0.encodings.clone())
    }

    /// The shape of each layer's attention.
    pub fn attention_shapes(&self) -> Vec<AttentionShape> {
        self.0.config.attention_layers.iter().map(|layer| layer.shape).collect()
    }

    /// The same model with random weights, and with one layer for each of `shapes`.
    pub fn with_layers(&self, shapes: &[AttentionShape]) -> Self {
        let mut config = self.0.config.clone();
        config.set_layers(shapes);
        self.with_random_weights(config, self.0.encodings.clone())
    }

    /// The same model with random weights. Every matrix but those of routers and gates has the encoding `weights`, or
    /// is bf16 if that is `None`.
    pub fn with_encodings(&self, weights: Option<Encoding>, kv: KvEncoding) -> Self {
        self.with_random_weights(self.0.config.clone(), Encodings::uniform(weights, kv))
    }

    /// The same model with random weights, in the same encodings.
    pub fn with_other_weights(&self) -> Self {
        self.with_random_weights(self.0.config.clone(), self.0.encodings.clone())
    }

    fn with_random_weights(&self, config: Config, encodings: Encodings) -> Self {
        // No worker serves such a variant, so its revision need only differ from that of the original.
        let mut partial_digest = self.0.partial_digest.clone();
        partial_digest.update(&config.attention_layers.len().to_le_bytes());
        Self(Arc::new(Contents {
            program: encodings
                .program(&config)
                .expect("the keys that built the whole model build any layers of it"),
            config,
            weights: None,
            encodings,
            eos: self.0.eos.clone(),
            defaults: self.0.defaults,
            text_files: self.0.text_files.clone(),
            partial_digest,
            revision: OnceLock::new(),
        }))
    }

    /// The same model, with these adapter slots on its devices. The revision does not change.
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
