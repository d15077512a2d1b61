//! A model whose files have been found and checked.

mod digest;
mod digest_cache;
mod finite;
#[cfg(test)]
mod mutations;
mod random;
mod stored;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod text;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use baton_core::{BlockDiffusion, ModelDefaults, TextFiles, TokenId};
use baton_engine::{CacheGroup, ModelSize};
use baton_hub::HubSettings;
use half::bf16;

use self::digest_cache::DigestCache;
use self::stored::StoredWeights;
use crate::config::{Config, Keys, generation};
use crate::layout::{self, Layout, Part};
use crate::{ModelError, PAGE_TOKENS, Shape, Window, files, source};

/// Which model to open, and the operator's changes to it.
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// A folder, or else a hub id.
    pub model: String,
    /// A branch, tag or commit of a hub model; `main` by default.
    pub revision: Option<String>,
    /// Makes the weights up, so that only a config.json is needed. `model` may then name that file.
    pub random_weights: bool,
    /// Replaces every layer's window.
    pub window: Option<Window>,
    /// A Jinja file that replaces the model's chat template.
    pub chat_template: Option<PathBuf>,
}

impl ModelOptions {
    /// The model as it is published.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }
}

/// A model that Baton can serve. It holds its weight files open, but none of their contents.
/// Clones share one value.
#[derive(Clone)]
pub struct Checkpoint(Arc<Contents>);

struct Contents {
    config: Config,
    /// `None` for random weights.
    weights: Option<StoredWeights>,
    eos: Vec<TokenId>,
    defaults: ModelDefaults,
    text_files: TextFiles,
    /// Of all but the weights.
    partial_digest: blake3::Hasher,
    revision: OnceLock<String>,
}

impl Checkpoint {
    /// Finds the model, downloads what the cache lacks, and checks its config against its tensors.
    /// It blocks, and may be called inside or outside an async runtime.
    pub fn open(options: &ModelOptions) -> Result<Self, ModelError> {
        Self::read(&source::locate(options, &HubSettings::from_env())?, options)
    }

    fn read(config_path: &Path, options: &ModelOptions) -> Result<Self, ModelError> {
        let folder = config_path.parent().unwrap_or(config_path);
        let config_text = files::read_text(config_path)?;
        let config_keys = Keys::parse(config_path, &config_text)?;
        let mut config = Config::new(&config_keys)?;
        if let Some(window) = options.window {
            config.set_window(window)?;
        }
        let generation_path = folder.join(files::GENERATION_CONFIG);
        let generation_text = files::read_optional_text(&generation_path)?.unwrap_or_else(|| "{}".to_owned());
        let generation_keys = Keys::parse(&generation_path, &generation_text)?;
        let weights =
            (!options.random_weights).then(|| StoredWeights::open(folder, &mut config)).transpose()?;
        let text_files = text::read(folder, options, config.shape.vocab)?;

        let flags =
            options.window.map(|window| format!("{} {}", window.span, window.sinks)).unwrap_or_default();
        let settings = [&config_text, &generation_text, &flags].map(|text| text.as_bytes());
        let mut partial_digest = blake3::Hasher::new();
        for bytes in
            settings.into_iter().chain(text_files.iter().flat_map(|(name, bytes)| [name.as_bytes(), bytes]))
        {
            partial_digest.update(blake3::hash(bytes).as_bytes());
        }
        Ok(Self(Arc::new(Contents {
            eos: generation::eos([&config_keys, &generation_keys], config.shape.vocab)?,
            defaults: generation::defaults(&generation_keys)?,
            config,
            weights,
            text_files,
            partial_digest,
            revision: OnceLock::new(),
        })))
    }

    /// The same shape with at most `count` layers, and with random weights.
    pub fn first_layers(&self, count: usize) -> Self {
        let mut config = self.0.config.clone();
        config.shape.windows.truncate(count);
        let mut partial_digest = self.0.partial_digest.clone();
        partial_digest.update(&count.to_le_bytes());
        Self(Arc::new(Contents {
            config,
            weights: None,
            eos: self.0.eos.clone(),
            defaults: self.0.defaults,
            text_files: self.0.text_files.clone(),
            partial_digest,
            revision: OnceLock::new(),
        }))
    }

    /// The config's `model_type`.
    pub fn architecture(&self) -> &'static str {
        self.0.config.architecture.model_type
    }

    /// The sizes of the whole model, with its context length and number of logits.
    pub fn shape(&self) -> &Shape {
        &self.0.config.shape
    }

    /// What each of `ranks` ranks computes. The error lists the counts that the model can take.
    pub fn shards(&self, ranks: usize) -> Result<Vec<Shape>, ModelError> {
        layout::shards(self.shape(), ranks)
    }

    /// The bytes of bf16 weights that the rank of `shard` loads.
    pub fn shard_bytes(&self, shard: &Shape) -> usize {
        2 * self.layout(shard).parts().map(Part::len).sum::<usize>()
    }

    /// The window that all layers share, if they do. No layer reads the pages outside it.
    pub fn window(&self) -> Option<Window> {
        let windows = &self.shape().windows;
        windows[0].filter(|_| windows.iter().all(|window| *window == windows[0]))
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

    /// A digest of the weights, tokenizer, template, configs and window flags. The first call reads
    /// the weights, unless an earlier start remembered their hashes.
    /// [`ModelExecutor::start`](crate::ModelExecutor::start) makes it while the ranks load.
    pub fn revision(&self) -> Result<&str, ModelError> {
        if let Some(revision) = self.0.revision.get() {
            return Ok(revision);
        }
        let mut digest = self.0.partial_digest.clone();
        if let Some(weights) = &self.0.weights {
            digest::add_files(&mut digest, &weights.files, DigestCache::of_user().as_ref())?;
        }
        Ok(self.0.revision.get_or_init(|| digest.finalize().to_hex()[..32].to_owned()))
    }

    pub(crate) fn layout(&self, shard: &Shape) -> Layout {
        Layout::new(&self.0.config, shard)
    }

    pub(crate) fn model_size(&self, shards: &[Shape]) -> ModelSize {
        let whole = self.shape();
        let in_layers =
            |shard| self.layout(shard).layers.iter().flat_map(|l| l.matrices()).map(Part::len).sum();
        let layer_weights = shards.iter().map::<usize, _>(in_layers).sum::<usize>() as f64;
        let head_weights = (whole.vocab * whole.hidden) as f64;
        ModelSize {
            weight_bytes: 2.0 * (layer_weights + head_weights),
            flops_per_token: 2.0 * layer_weights,
            flops_per_output: 2.0 * head_weights,
        }
    }

    pub(crate) fn cache_groups(&self, shards: &[Shape]) -> Vec<CacheGroup> {
        let whole = self.shape();
        vec![CacheGroup {
            kind: self.window().into(),
            kv_bytes_per_token: (shards.iter().map(Shape::page_bytes).sum::<usize>() / PAGE_TOKENS) as f64,
            flops_per_pair: (4 * whole.layers() * whole.heads * whole.head_size) as f64,
        }]
    }

    /// Fills `into` with the bits of the part's values as bf16.
    pub(crate) fn read_bf16(&self, part: &Part, into: &mut [u16]) -> Result<(), ModelError> {
        match &self.0.weights {
            Some(weights) => weights.read_bf16(part, into)?,
            None => random::fill(part, into),
        }
        Ok(())
    }

    pub(crate) fn read_f32(&self, part: &Part) -> Result<Vec<f32>, ModelError> {
        let Some(weights) = &self.0.weights else {
            let mut bits = vec![0; part.len()];
            random::fill(part, &mut bits);
            return Ok(bits.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect());
        };
        weights.read_f32(part)
    }
}
