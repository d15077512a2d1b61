//! config.json, checked and reduced to what the forward pass needs.

pub(crate) mod generation;
mod keys;
mod rope;

use std::path::Path;

use baton_core::{BlockDiffusion, TokenId};

pub(crate) use self::keys::Keys;
use crate::architectures::Architecture;
use crate::{ModelError, PAGE_TOKENS, Rank, Shape, Window, files};

/// The longest sequence under a window that the operator set. A hand-off replays all of it.
const WINDOWED_CONTEXT: usize = 131_072;
/// The most layers, heads, or values in a head. It keeps the model's size in bytes from overflowing.
const MAX_COUNT: usize = 1024;

/// Keys that change the arithmetic when they are set, in ways that the forward pass lacks.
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

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) architecture: &'static Architecture,
    /// The whole model, as a single rank would compute it.
    pub(crate) shape: Shape,
    /// Whether the output head is the embedding.
    pub(crate) tied: bool,
    pub(crate) diffusion: Option<BlockDiffusion>,
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self, ModelError> {
        Self::new(&Keys::parse(path, &files::read_text(path)?)?)
    }

    pub(crate) fn new(keys: &Keys) -> Result<Self, ModelError> {
        let architecture = Architecture::of(keys)?;
        refuse_foreign_arithmetic(keys, architecture)?;
        let tied = keys.get("tie_word_embeddings")?.unwrap_or(false);
        let mut shape = read_shape(keys, architecture)?;
        let diffusion = architecture.diffusion.then(|| read_diffusion(keys, &shape)).transpose()?;
        if diffusion.is_some() {
            // A sequence's last block is computed whole, whatever its length.
            shape.context = (shape.context / PAGE_TOKENS).max(1) * PAGE_TOKENS;
        }
        Ok(Self { architecture, shape, tied, diffusion })
    }

    /// Puts every layer under `window`, which lets sequences outgrow the model's own context.
    pub(crate) fn set_window(&mut self, window: Window) -> Result<(), ModelError> {
        let Window { span, sinks } = window;
        if self.diffusion.is_some() {
            let refusal = "--sliding-window does not apply to a block-diffusion model; leave it out";
            return Err(ModelError::Unsupported(refusal.to_owned()));
        }
        let shape = &mut self.shape;
        let own_span = shape.windows.iter().flatten().map(|own| own.span).min();
        let reach = own_span.unwrap_or(shape.context);
        if span == 0 || span.saturating_add(sinks) > reach {
            return Err(ModelError::Unsupported(format!(
                "--sliding-window is {span} with {sinks} attention sinks; the window must be at least 1, and \
                 both together at most the {reach} tokens that this model attends to"
            )));
        }
        shape.windows.fill(Some(window));
        shape.context = shape.context.max(WINDOWED_CONTEXT);
        Ok(())
    }
}

fn refuse_foreign_arithmetic(keys: &Keys, architecture: &Architecture) -> Result<(), ModelError> {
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
    if architecture.diffusion {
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

fn read_shape(keys: &Keys, architecture: &Architecture) -> Result<Shape, ModelError> {
    let hidden = read_width(keys, "hidden_size")?;
    let heads = keys.require_size("num_attention_heads")?;
    let kv_heads = keys.size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            keys.invalid("num_key_value_heads", &format!("it must divide the {heads} attention heads"))
        );
    }
    let head_size = match architecture.default_head_size {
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
    let context = keys.size("max_position_embeddings")?.unwrap_or(architecture.default_context);
    let (rope, context) = rope::read(keys, head_size, context)?;
    let window =
        |span: Option<usize>| span.filter(|&span| span < context).map(|span| Window { span, sinks: 0 });
    Ok(Shape {
        rank: Rank { index: 0, count: 1 },
        windows: (architecture.spans)(keys, layers)?.into_iter().map(window).collect(),
        hidden,
        heads,
        kv_heads,
        head_size,
        intermediate: read_width(keys, "intermediate_size")?,
        vocab: keys.require_size("vocab_size")?,
        context,
        norm_epsilon: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        rope,
    })
}

fn read_diffusion(keys: &Keys, shape: &Shape) -> Result<BlockDiffusion, ModelError> {
    let block_size: u32 = keys.require("block_size")?;
    if !PAGE_TOKENS.is_multiple_of(block_size as usize) {
        return Err(keys.unsupported("block_size", &format!("it must divide the page size, {PAGE_TOKENS}")));
    }
    let mask_token: TokenId = keys.require("mask_token_id")?;
    if mask_token.index() >= shape.vocab {
        return Err(keys.invalid("mask_token_id", &format!("it must be below vocab_size, {}", shape.vocab)));
    }
    if shape.windows.iter().any(Option::is_some) {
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
