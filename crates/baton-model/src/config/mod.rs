//! config.json, checked and reduced to what a family builds its program from.

mod embedding;
mod family;
pub(crate) mod generation;
mod images;
mod layer_type;
mod layers;
mod multimodal;
mod quantization;
mod recurrent;
mod rope;
mod unsupported;

use std::collections::HashSet;
use std::path::Path;

use baton_core::{BlockDiffusion, EmbeddingCard, ModelKind, TokenId};

pub(crate) use self::family::{ClassifierTensors, Family, HostTensors};
pub(crate) use self::layer_type::LayerType;
pub(crate) use self::quantization::{Format, Packing};
pub(crate) use self::recurrent::RecurrentKeys;
pub(crate) use self::rope::yarn_score_factor;
use crate::keys::ConfigKeys;
use crate::layers::{Attention, AttentionShape, ExpertLayout, Mlp, MlpGate, Routing};
use crate::program::{Activation, RmsNorm, Rotation, TensorPart};
use crate::vision::Tower;
use crate::{ModelError, PAGE_TOKENS, Program, Window};

/// The context of a model under `--sliding-window`. It has a limit because a hand-off to another worker recomputes the
/// whole sequence.
const WINDOWED_CONTEXT: usize = 131_072;
const MAX_EXPERTS_PER_TOKEN: usize = 32;

/// The settings that all families share. Every width is a multiple of 16.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) family: &'static Family,
    /// The text model's part of config.json, with the family's defaults filled in. A family reads its own settings from
    /// here.
    pub(crate) keys: ConfigKeys,
    /// Whether the text model is only a part of the checkpoint.
    pub(crate) is_multimodal: bool,
    /// One for each layer.
    pub(crate) layer_types: Vec<LayerType>,
    /// One for each layer. The entry of a layer without attention is not used.
    pub(crate) attention_layers: Vec<Attention>,
    pub(crate) mlp: Mlp,
    pub(crate) norm: RmsNorm,
    pub(crate) hidden: usize,
    pub(crate) vocab: usize,
    /// The most tokens that a sequence may have.
    pub(crate) context: usize,
    /// Whether the output head is the embedding.
    pub(crate) tied: bool,
    /// The family's usual layout, unless the checkpoint's tensors show another.
    pub(crate) expert_layout: ExpertLayout,
    /// Whether some projections that transformers fuses into one tensor are stored as separate tensors. GGUF files do
    /// that, and may quantize each differently.
    pub(crate) splits_projections: bool,
    pub(crate) diffusion: Option<BlockDiffusion>,
    /// The quantization formats that the config names for the safetensors files.
    pub(crate) formats: Vec<Format>,
    pub(crate) kind: ModelKind,
    /// Set for a model that was trained to embed text.
    pub(crate) embedding: Option<EmbeddingCard>,
    /// The image encoder, if the model's images are served.
    pub(crate) tower: Option<Tower>,
}

impl Config {
    /// Checks `top`, which is all of config.json, as a model of one of `families`.
    pub(crate) fn read_as_one_of(families: &[&'static Family], top: &ConfigKeys) -> Result<Self, ModelError> {
        let mut formats = quantization::read(top)?;
        let text_keys = multimodal::text_config(top)?;
        let is_multimodal = text_keys.is_some();
        let keys = text_keys.unwrap_or_else(|| top.clone());
        if formats.is_empty() {
            formats = quantization::read(&keys)?;
        }
        let family = Family::of(&keys, families)?;
        let keys = (family.common_keys)(keys.with_defaults(family.defaults))?;
        unsupported::refuse_unsupported_keys(&keys, family)?;

        let hidden = keys.require_width("hidden_size")?;
        let layer_types = (family.layer_types)(&keys, keys.require_count("num_hidden_layers")?)?;
        let (attention_layers, context) = layers::read(&keys, family, &layer_types, hidden)?;
        // If the files hold an output head, it is used even when the config says that it is tied. So tying is the safe
        // default.
        let tied = if is_multimodal {
            top.get("tie_word_embeddings")?.unwrap_or(true)
        } else {
            keys.flag("tie_word_embeddings")?
        };
        let mut config = Self {
            family,
            is_multimodal,
            layer_types,
            attention_layers,
            mlp: read_mlp(&keys, family)?,
            norm: RmsNorm::new(keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32),
            hidden,
            vocab: keys.require_size("vocab_size")?,
            context,
            tied,
            expert_layout: family.expert_layout,
            splits_projections: false,
            diffusion: None,
            formats,
            kind: ModelKind::Generator,
            embedding: None,
            tower: None,
            keys,
        };
        if family.host_tensors.is_some() {
            config.set_up_encoder()?;
        }
        if family.diffusion {
            config.diffusion = Some(config.read_diffusion()?);
            // A sequence's last block is always computed whole, so the context must be a whole number of blocks.
            config.context = (config.context / PAGE_TOKENS).max(1) * PAGE_TOKENS;
        }
        // A family reads its own keys only as it builds its program. Building it now reports a bad key before any
        // download.
        config.program()?;
        Ok(config)
    }

    /// If config.json names no quantization, reads it from a separate file in `folder`, and returns that file's text.
    pub(crate) fn read_quantization_beside(&mut self, folder: &Path) -> Result<Option<String>, ModelError> {
        if !self.formats.is_empty() {
            return Ok(None);
        }
        let Some((formats, text)) = quantization::read_side_file(folder)? else { return Ok(None) };
        self.formats = formats;
        Ok(Some(text))
    }

    /// The program of the whole model, in bf16.
    pub(crate) fn program(&self) -> Result<Program, ModelError> {
        (self.family.program)(self)
    }

    /// The tensors that the model needs beyond those of [`Self::program`]: an image encoder's, and those that the host
    /// applies.
    pub(crate) fn other_parts(&self) -> Result<Vec<TensorPart>, ModelError> {
        let mut parts = Vec::new();
        if let Some(tower) = &self.tower {
            parts.extend(tower.program().parts().cloned().chain([tower.positions()]));
        }
        if let Some(host_tensors) = self.family.host_tensors {
            let tensors = host_tensors(self)?;
            parts.extend([tensors.positions, tensors.token_types]);
            if self.kind == ModelKind::Reranker {
                let ClassifierTensors { dense, dense_bias, output, output_bias } = tensors.classifier;
                parts.extend([dense, dense_bias, output, output_bias]);
            }
        }
        Ok(parts)
    }

    /// Whether this is a text encoder, in which every token sees the whole input.
    pub(crate) fn is_encoder(&self) -> bool {
        self.family.host_tensors.is_some()
    }

    /// [Softmax routing](Routing::softmax), with the sizes that these keys give.
    pub(crate) fn routing(&self, experts_key: &str, per_token_key: &str) -> Result<Routing, ModelError> {
        let experts = self.keys.require_count(experts_key)?;
        let per_token = self.keys.require_size(per_token_key)?;
        let most = experts.min(MAX_EXPERTS_PER_TOKEN);
        if per_token > most {
            return Err(self.keys.unsupported(per_token_key, &format!("it must be at most {most}")));
        }
        Ok(Routing::softmax(experts, per_token))
    }

    /// Puts every layer under `window`, which lets sequences outgrow the model's own context.
    pub(crate) fn set_window(&mut self, window: Window) -> Result<(), ModelError> {
        let Window { size, sinks } = window;
        let cache = self.program()?.cache;
        let unfit = [
            (self.diffusion.is_some(), "a block-diffusion model"),
            (cache.state.pages() > 0, "a model with recurrent layers"),
            (cache.has_latents(), "a model with latent attention"),
            (self.is_encoder(), "an encoder"),
            (self.tower.is_some(), "a model that takes images, unless --max-image-tokens is 0"),
        ];
        if let Some((_, model)) = unfit.iter().find(|(is_unfit, _)| *is_unfit) {
            return Err(ModelError::Unsupported(format!(
                "--sliding-window does not apply to {model}; leave it out"
            )));
        }
        let own_size = self.windows().map(|own| own.size).min();
        let reach = own_size.unwrap_or(self.context);
        if size == 0 || size.saturating_add(sinks) > reach {
            return Err(ModelError::Unsupported(format!(
                "--sliding-window is {size} with {sinks} attention sinks; the window must be at least 1, and \
                 both together at most the {reach} tokens that this model attends to"
            )));
        }
        for layer in &mut self.attention_layers {
            layer.shape.window = Some(window);
        }
        self.context = self.context.max(WINDOWED_CONTEXT);
        Ok(())
    }

    /// Replaces the layers with attention layers of these shapes, for a model whose weights are random.
    pub(crate) fn set_layers(&mut self, shapes: &[AttentionShape]) {
        let layer = |&shape: &AttentionShape| {
            Attention::new(shape, Rotation::plain(Rotation::DEFAULT_THETA, shape.head_size))
        };
        self.attention_layers = shapes.iter().map(layer).collect();
        self.layer_types = shapes.iter().map(|shape| LayerType::sliding_if(shape.window.is_some())).collect();
    }

    /// See [`Checkpoint::first_layers`](crate::Checkpoint::first_layers).
    pub(crate) fn keep_layers(&mut self, count: usize) {
        if self.layer_types.contains(&LayerType::Recurrent) {
            let mut seen = HashSet::new();
            self.layer_types.retain(|&kind| seen.insert(kind));
        } else {
            self.layer_types.truncate(count);
        }
        self.attention_layers.truncate(self.layer_types.len());
        if let Some(tower) = &mut self.tower {
            tower.keep_layers(count);
        }
    }

    fn windows(&self) -> impl Iterator<Item = Window> {
        self.attention_layers.iter().filter_map(|layer| layer.shape.window)
    }

    fn read_diffusion(&self) -> Result<BlockDiffusion, ModelError> {
        let keys = &self.keys;
        let block_size: u32 = keys.require("block_size")?;
        if !PAGE_TOKENS.is_multiple_of(block_size as usize) {
            return Err(
                keys.unsupported("block_size", &format!("it must divide the page size, {PAGE_TOKENS}"))
            );
        }
        let mask_token: TokenId = keys.require("mask_token_id")?;
        if mask_token.index() >= self.vocab {
            return Err(
                keys.invalid("mask_token_id", &format!("it must be below vocab_size, {}", self.vocab))
            );
        }
        if self.windows().next().is_some() {
            return Err(keys.unsupported("use_sliding_window", "blocks attend to all that comes before them"));
        }
        Ok(BlockDiffusion { block_size, mask_token })
    }
}

fn read_mlp(keys: &ConfigKeys, family: &Family) -> Result<Mlp, ModelError> {
    let key = if family.reads("hidden_activation") { "hidden_activation" } else { "hidden_act" };
    let activation = match keys.get::<String>(key)?.as_deref() {
        // An encoder's MLP has no gate, and reads its own activation.
        _ if family.host_tensors.is_some() => Activation::Gelu,
        None | Some("silu" | "swish") => Activation::Silu,
        Some("gelu_pytorch_tanh") => Activation::Gelu,
        Some(_) => return Err(keys.unsupported(key, "the activation must be silu or gelu_pytorch_tanh")),
    };
    let width = keys.require_width("intermediate_size")?;
    Ok(Mlp { width, activation, bias: keys.flag("mlp_bias")?, gate: MlpGate::Separate })
}
