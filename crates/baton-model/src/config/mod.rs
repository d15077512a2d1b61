//! config.json, checked and reduced to what a family builds its program from.

pub(crate) mod generation;
mod keys;
mod rope;

use std::path::Path;

use baton_core::{BlockDiffusion, TokenId};

pub(crate) use self::keys::Keys;
use crate::layers::{Attention, AttentionShape, Layer, decoder};
use crate::models::Family;
use crate::{ModelError, PAGE_TOKENS, Program, Window, files};

/// The longest sequence under a window that the operator set. A hand-off replays all of it.
const WINDOWED_CONTEXT: usize = 131_072;
/// The most layers, heads, or values in a head. It keeps the model's size in bytes from overflowing.
const MAX_COUNT: usize = 1024;

/// Keys that change the arithmetic when they are set, in ways that no family supports.
const FOREIGN_KEYS: [&str; 20] = [
    "attention_bias",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "llama_4_scaling",
    "logit_scale",
    "logits_scaling",
    "mlp_bias",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "residual_multiplier",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
];

/// The settings that all families share. Every width is a multiple of 16.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) family: &'static Family,
    /// One for each layer.
    pub(crate) attention_layers: Vec<Attention>,
    pub(crate) hidden: usize,
    /// The width of the MLP.
    pub(crate) intermediate: usize,
    pub(crate) vocab: usize,
    /// The longest sequence.
    pub(crate) context: usize,
    pub(crate) norm_epsilon: f32,
    /// Whether the output head is the embedding.
    pub(crate) tied: bool,
    pub(crate) diffusion: Option<BlockDiffusion>,
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self, ModelError> {
        Self::new(&Keys::parse(path, &files::read_text(path)?)?)
    }

    pub(crate) fn new(keys: &Keys) -> Result<Self, ModelError> {
        let family = Family::of(keys)?;
        refuse_foreign_arithmetic(keys, family)?;
        let mut config = read_common_keys(keys, family)?;
        if family.diffusion {
            config.diffusion = Some(read_diffusion(keys, &config)?);
            // A sequence's last block is computed whole, whatever its length.
            config.context = (config.context / PAGE_TOKENS).max(1) * PAGE_TOKENS;
        }
        Ok(config)
    }

    /// Puts every layer under `window`, which lets sequences outgrow the model's own context.
    pub(crate) fn set_window(&mut self, window: Window) -> Result<(), ModelError> {
        let Window { span, sinks } = window;
        if self.diffusion.is_some() {
            let refusal = "--sliding-window does not apply to a block-diffusion model; leave it out";
            return Err(ModelError::Unsupported(refusal.to_owned()));
        }
        let own_span = self.windows().map(|own| own.span).min();
        let reach = own_span.unwrap_or(self.context);
        if span == 0 || span.saturating_add(sinks) > reach {
            return Err(ModelError::Unsupported(format!(
                "--sliding-window is {span} with {sinks} attention sinks; the window must be at least 1, and \
                 both together at most the {reach} tokens that this model attends to"
            )));
        }
        for layer in &mut self.attention_layers {
            layer.shape.window = Some(window);
        }
        self.context = self.context.max(WINDOWED_CONTEXT);
        Ok(())
    }

    /// Replaces the layers with ones of these shapes, for a model whose weights are random.
    pub(crate) fn set_layers(&mut self, shapes: &[AttentionShape]) {
        let layer = |&shape: &AttentionShape| {
            Attention::new(shape, rope::plain(rope::DEFAULT_THETA, shape.head_size))
        };
        self.attention_layers = shapes.iter().map(layer).collect();
    }

    /// The attention of `layer`, with none of the options that a family may add.
    pub(crate) fn attention(&self, layer: &Layer) -> Attention {
        self.attention_layers[layer.index].clone()
    }

    fn windows(&self) -> impl Iterator<Item = Window> {
        self.attention_layers.iter().filter_map(|layer| layer.shape.window)
    }

    /// The program of the whole model.
    pub(crate) fn program(&self) -> Program {
        decoder(self, self.family.block)
    }
}

fn refuse_foreign_arithmetic(keys: &Keys, family: &Family) -> Result<(), ModelError> {
    for key in ["quantization_config", "quantization"] {
        if keys.is_set(key) {
            return Err(keys.unsupported(key, "choose the model's bf16, f16 or f32 release"));
        }
    }
    if let Some(key) = FOREIGN_KEYS.into_iter().find(|key| keys.is_set(key)) {
        return Err(keys.unsupported(key, "choose a model without it"));
    }
    if keys.get::<String>("hidden_act")?.is_some_and(|name| name != "silu" && name != "swish") {
        return Err(keys.unsupported("hidden_act", "the activation must be silu"));
    }
    // transformers has no block diffusion, so those models always bring their own code and mask.
    if family.diffusion {
        return Ok(());
    }
    if keys.get("is_causal")? == Some(false) {
        return Err(keys.unsupported("is_causal", "attention must be causal"));
    }
    let own_code = keys.nested("auto_map")?;
    if own_code.is_set("AutoModelForCausalLM") {
        let advice = "if the model computes the same without its own code, remove that key from a copy";
        return Err(own_code.unsupported("AutoModelForCausalLM", advice));
    }
    Ok(())
}

fn read_common_keys(keys: &Keys, family: &'static Family) -> Result<Config, ModelError> {
    let hidden = read_width(keys, "hidden_size")?;
    let heads = keys.require_size("num_attention_heads")?;
    let kv_heads = keys.size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            keys.invalid("num_key_value_heads", &format!("it must divide the {heads} attention heads"))
        );
    }
    let head_size = match family.default_head_size {
        _ if keys.is_set("head_dim") => read_width(keys, "head_dim")?,
        Some(size) => size,
        None if hidden.is_multiple_of(heads * 16) => hidden / heads,
        None => {
            let advice = format!("each head's share of hidden_size, {hidden}, must be a multiple of 16");
            return Err(keys.unsupported("num_attention_heads", &advice));
        }
    };
    let layers = keys.require_size("num_hidden_layers")?;
    for (key, count) in
        [("num_hidden_layers", layers), ("num_attention_heads", heads), ("head_dim", head_size)]
    {
        if count > MAX_COUNT {
            return Err(
                keys.unsupported(key, &format!("it comes to {count}, and must be at most {MAX_COUNT}"))
            );
        }
    }
    let context = keys.size("max_position_embeddings")?.unwrap_or(family.default_context);
    let (rotation, context) = rope::read(keys, head_size, context)?;
    let layer = |span: Option<usize>| {
        let window = span.filter(|&span| span < context).map(|span| Window { span, sinks: 0 });
        Attention::new(AttentionShape { heads, kv_heads, head_size, window }, rotation.clone())
    };
    Ok(Config {
        family,
        attention_layers: (family.read_spans)(keys, layers)?.into_iter().map(layer).collect(),
        hidden,
        intermediate: read_width(keys, "intermediate_size")?,
        vocab: keys.require_size("vocab_size")?,
        context,
        norm_epsilon: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        tied: keys.get("tie_word_embeddings")?.unwrap_or(false),
        diffusion: None,
    })
}

fn read_diffusion(keys: &Keys, config: &Config) -> Result<BlockDiffusion, ModelError> {
    let block_size: u32 = keys.require("block_size")?;
    if !PAGE_TOKENS.is_multiple_of(block_size as usize) {
        return Err(keys.unsupported("block_size", &format!("it must divide the page size, {PAGE_TOKENS}")));
    }
    let mask_token: TokenId = keys.require("mask_token_id")?;
    if mask_token.index() >= config.vocab {
        return Err(keys.invalid("mask_token_id", &format!("it must be below vocab_size, {}", config.vocab)));
    }
    if config.windows().next().is_some() {
        return Err(keys.unsupported("use_sliding_window", "blocks attend to all that comes before them"));
    }
    Ok(BlockDiffusion { block_size, mask_token })
}

fn read_width(keys: &Keys, key: &str) -> Result<usize, ModelError> {
    let width = keys.require_size(key)?;
    if width.is_multiple_of(16) {
        Ok(width)
    } else {
        Err(keys.unsupported(key, "it must be a multiple of 16"))
    }
}
