//! Turns a file's metadata into the keys of a config.json and a generation_config.json.

pub(super) mod hybrids;
pub(super) mod latent;
mod shared;

use serde_json::{Map, Value, json};

pub(super) use self::shared::DRAFT_LAYERS;
use super::tensors::{Tensors, has_in_some_layer};
use crate::ModelError;
use crate::config::LayerType;
use crate::keys::ConfigKeys;

/// How to translate one `general.architecture`. The supported ones are listed in `architectures.rs`.
pub(super) struct Architecture {
    pub(super) name: &'static str,
    pub(super) model_type: &'static str,
    /// Replaces `model_type` if the file has experts.
    pub(super) model_type_with_experts: Option<&'static str>,
    /// A JSON object, with config keys that apply unless the metadata gives them.
    pub(super) implied: &'static str,
    /// Keys that a file may lack, though other architectures require them.
    pub(super) optional_keys: &'static [&'static str],
    /// Translates the keys that only this architecture has. It runs after the common keys are translated.
    pub(super) own_keys: fn(&mut Translation<'_>) -> Result<(), ModelError>,
    /// Whether each pair of query or key rows that RoPE turns together is stored side by side. In transformers,
    /// the two are half a head apart.
    pub(super) pairs_rows: bool,
    /// Whether the delta rule's value heads are stored [round-robin](super::order::Order::RoundRobin).
    pub(super) reorders_value_heads: bool,
    /// What the converter added to the weights of every norm, except those inside recurrent layers.
    pub(super) norm_offset: f32,
    /// For a family with sliding windows: one layer in this many is a full layer, unless the metadata says otherwise.
    pub(super) window_period: Option<usize>,
    /// Set for Gemma, whose `query_pre_attn_scalar` no file holds. That value is the head size, except in the 27B
    /// model, where it is the hidden size divided by the heads. This is the number of layers that identifies that
    /// model.
    pub(super) layers_of_27b_model: Option<usize>,
    /// GGUF's name for the module `post_attention_layernorm`.
    pub(super) post_attention_norm: &'static str,
}

const EMBEDDING: &str = "token_embd.weight";
/// What each pair's frequency is divided by. Llama 3's scaling comes in this form.
pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";
const KV_HEADS: &str = "attention.head_count_kv";
const KEY_SIZE: &str = "attention.key_length";
const VALUE_SIZE: &str = "attention.value_length";
const ROTATED_SIZE: &str = "rope.dimension_count";
/// In Granite's families, llama.cpp uses this key to turn RoPE on or off. In the others it has no effect.
const HAS_ROPE: &str = "rope.scaling.finetuned";

/// Each GGUF key without its architecture's prefix, its name in config.json, and whether it is required.
const RENAMED: [(&str, &str, bool); 17] = [
    ("block_count", "num_hidden_layers", true),
    ("context_length", "max_position_embeddings", true),
    ("embedding_length", "hidden_size", true),
    ("feed_forward_length", "intermediate_size", true),
    ("attention.head_count", "num_attention_heads", true),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps", true),
    ("attention.scale", "attention_multiplier", false),
    ("attn_logit_softcapping", "attn_logit_softcapping", false),
    ("final_logit_softcapping", "final_logit_softcapping", false),
    ("embedding_scale", "embedding_multiplier", false),
    ("residual_scale", "residual_multiplier", false),
    ("logit_scale", "logits_scaling", false),
    ("expert_count", "num_local_experts", false),
    ("expert_used_count", "num_experts_per_tok", false),
    ("expert_feed_forward_length", "moe_intermediate_size", false),
    ("rope.freq_base", "rope_theta", false),
    ("rope.freq_base_swa", "rope_local_base_freq", false),
];
/// The GGUF keys that become keys of `rope_scaling`, each with its name there.
const RENAMED_SCALING: [(&str, &str); 7] = [
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];
/// Keys that are ignored, as they change no result. The size of the vocabulary comes from the embedding.
const IGNORED_KEYS: [&str; 3] = ["vocab_size", "tensor_data_layout", "attention.layer_norm_epsilon"];
/// Keys that change no result when they are 1 or true.
const NEUTRAL_AT_ONE: [&str; 3] =
    ["attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"];
/// Prefixes of keys that change the arithmetic, although they are not under the architecture's name.
const ARITHMETIC_PREFIXES: [&str; 2] = ["adapter.", "prism."];
const SAMPLING: [(&str, &str); 5] = [
    ("general.sampling.temp", "temperature"),
    ("general.sampling.top_k", "top_k"),
    ("general.sampling.top_p", "top_p"),
    ("general.sampling.min_p", "min_p"),
    ("general.sampling.penalty_repeat", "repetition_penalty"),
];

/// The keys of the config.json that matches a file's metadata. `rope_factors` are the values of the tensor
/// [`ROPE_FACTORS`], if it exists and has been read.
pub(super) fn model_keys(
    metadata: &ConfigKeys,
    architecture: &Architecture,
    tensors: &Tensors,
    rope_factors: Option<Vec<f32>>,
) -> Result<Map<String, Value>, ModelError> {
    let config = serde_json::from_str(architecture.implied).expect("the implied keys are JSON");
    let mut translation = Translation { metadata, architecture, tensors, used: Vec::new(), config };
    for (name, key, is_required) in RENAMED {
        match translation.take(name)? {
            Some(value) => translation.set(key, value),
            None if is_required && !architecture.optional_keys.contains(&name) => {
                return Err(metadata.missing(&translation.full_name(name)));
            }
            None => {}
        }
    }
    translation.add_type_and_tensors();
    translation.add_heads()?;
    translation.add_windows()?;
    translation.add_rope(rope_factors)?;
    (architecture.own_keys)(&mut translation)?;
    translation.refuse_the_rest()?;
    Ok(translation.config)
}

pub(super) fn sampling_keys(metadata: &ConfigKeys) -> Result<Map<String, Value>, ModelError> {
    let mut keys = Map::new();
    for (name, key) in SAMPLING {
        keys.extend(metadata.get::<Value>(name)?.map(|value| (key.to_owned(), value)));
    }
    Ok(keys)
}

/// For the architectures whose layers all have ordinary attention, and rotate whole heads.
pub(super) fn require_plain_attention(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    translation.require_head_size(VALUE_SIZE)?;
    translation.require_head_size(ROTATED_SIZE)?;
    if translation.take(HAS_ROPE)? == Some(false.into()) && translation.config.contains_key("logits_scaling")
    {
        return Err(translation.unsupported(HAS_ROPE, "choose a model that encodes positions"));
    }
    Ok(())
}

/// A config.json that is being built from a file's metadata.
pub(super) struct Translation<'a> {
    metadata: &'a ConfigKeys,
    architecture: &'a Architecture,
    tensors: &'a Tensors,
    /// The full names of the metadata keys that have been handled.
    used: Vec<String>,
    config: Map<String, Value>,
}

impl Translation<'_> {
    fn full_name(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture.name)
    }

    /// Marks one of the architecture's keys as handled, and returns its value. As in llama.cpp, 0 means that it is not
    /// set.
    fn take(&mut self, name: &str) -> Result<Option<Value>, ModelError> {
        let name = self.full_name(name);
        let value = self.metadata.get::<Value>(&name)?;
        self.used.push(name);
        Ok(value.filter(|value| *value != 0))
    }

    fn take_size(&mut self, name: &str) -> Result<Option<usize>, ModelError> {
        self.take(name)?.map(|_| self.metadata.require_size(&self.full_name(name))).transpose()
    }

    fn require_size(&mut self, name: &str) -> Result<usize, ModelError> {
        self.take_size(name)?.ok_or_else(|| self.metadata.missing(&self.full_name(name)))
    }

    /// A size that may be listed for each layer, with 0 for the layers that have no use for it.
    fn take_common_size(&mut self, name: &str) -> Result<Option<usize>, ModelError> {
        if !self.take(name)?.is_some_and(|value| value.is_array()) {
            return self.take_size(name);
        }
        let mut sizes: Vec<u32> = self.metadata.require(&self.full_name(name))?;
        sizes.retain(|&size| size != 0);
        sizes.dedup();
        match sizes[..] {
            [] => Ok(None),
            [size] => Ok(Some(size as usize)),
            _ => Err(self.unsupported(name, "it must be the same in all layers in which it is not 0")),
        }
    }

    fn unsupported(&self, name: &str, advice: &str) -> ModelError {
        self.metadata.unsupported(&self.full_name(name), advice)
    }

    fn require_count(&self, name: &str) -> Result<usize, ModelError> {
        self.metadata.require_count(&self.full_name(name))
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config.insert(key.to_owned(), value.into());
    }

    fn add_type_and_tensors(&mut self) {
        let tensors = self.tensors;
        let Architecture { model_type, model_type_with_experts, .. } = *self.architecture;
        let has_experts = self.config.contains_key("num_local_experts");
        self.set("model_type", model_type_with_experts.filter(|_| has_experts).unwrap_or(model_type));
        self.set("vocab_size", tensors.get(EMBEDDING).map_or(1, |embedding| embedding.dimensions[0]));
        self.set("tie_word_embeddings", !tensors.contains_key("output.weight"));
        self.set("attention_bias", has_in_some_layer(tensors, "attn_output.bias"));
        self.set("mlp_bias", has_in_some_layer(tensors, "ffn_down.bias"));
    }

    /// The hidden size divided by the number of heads.
    fn hidden_per_head(&self) -> Result<usize, ModelError> {
        let hidden = self.metadata.require_size(&self.full_name("embedding_length"))?;
        Ok(hidden / self.require_count("attention.head_count")?)
    }

    fn head_size(&mut self) -> Result<usize, ModelError> {
        self.take_size(KEY_SIZE)?.map_or_else(|| self.hidden_per_head(), Ok)
    }

    /// Refuses the key if it gives any other size than that of a head.
    fn require_head_size(&mut self, name: &str) -> Result<(), ModelError> {
        let head_size = self.head_size()?;
        if self.take_size(name)?.is_some_and(|size| size != head_size) {
            return Err(self.unsupported(name, &format!("it must be the size of a head, {head_size}")));
        }
        Ok(())
    }

    fn add_heads(&mut self) -> Result<(), ModelError> {
        let heads = self.require_count("attention.head_count")?;
        let kv_heads = self.take_common_size(KV_HEADS)?.unwrap_or(heads);
        let head_size = self.head_size()?;
        self.set("num_key_value_heads", kv_heads);
        self.set("head_dim", head_size);
        if let Some(layers) = self.architecture.layers_of_27b_model {
            let is_27b_model = self.require_count("block_count")? == layers;
            self.set("query_pre_attn_scalar", if is_27b_model { self.hidden_per_head()? } else { head_size });
        }
        if self.config.contains_key("logits_scaling") {
            self.add_usual_attention_multiplier()?;
        }
        Ok(())
    }

    /// Defaults `attention_multiplier` to 1 ÷ √head size. The default of Granite's config class, 1, would leave the
    /// scores unscaled.
    fn add_usual_attention_multiplier(&mut self) -> Result<(), ModelError> {
        let usual = (self.head_size()? as f64).sqrt().recip();
        self.config.entry("attention_multiplier").or_insert(usual.into());
        Ok(())
    }

    fn add_windows(&mut self) -> Result<(), ModelError> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(usual_period) = self.architecture.window_period else { return Ok(()) };
        if let Some(size) = self.take_size("attention.sliding_window")? {
            self.set("sliding_window", size);
        }
        let layers = self.require_count("block_count")?;
        let slides = if self.take(PATTERN)?.is_some_and(|pattern| pattern.is_array()) {
            self.metadata.list(&self.full_name(PATTERN), layers)?.unwrap_or_default()
        } else {
            let period = self.take_size(PATTERN)?.unwrap_or(usual_period);
            (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
        };
        let has_window = self.config.contains_key("sliding_window");
        let types = slides.into_iter().map(|slides: bool| LayerType::sliding_if(slides && has_window).name());
        self.set("layer_types", types.collect::<Vec<_>>());
        Ok(())
    }

    fn add_rope(&mut self, factors: Option<Vec<f32>>) -> Result<(), ModelError> {
        const TYPE: &str = "rope.scaling.type";
        const PATTERN: &str = "attention.rope_pattern";
        self.config.entry("rope_theta").or_insert(10_000.into());
        if self.take(PATTERN)?.is_some() {
            let has_rope: Vec<bool> = self.metadata.require(&self.full_name(PATTERN))?;
            self.set("no_rope_layers", has_rope.into_iter().map(u8::from).collect::<Vec<_>>());
        }

        let mut scaling = self.config.remove("rope_scaling").unwrap_or_else(|| json!({}));
        for (name, key) in RENAMED_SCALING {
            if let Some(value) = self.take(name)? {
                scaling[key] = value;
            }
        }
        let kind = self.take(TYPE)?.unwrap_or_else(|| "linear".into());
        let is_scaled = kind != "none" && scaling.get("factor").is_some_and(|factor| *factor != 1);
        if !["none", "linear", "yarn"].iter().any(|known| kind == *known) || (is_scaled && factors.is_some())
        {
            let advice = format!("the supported kinds are none, linear and yarn, or else {ROPE_FACTORS}");
            return Err(self.unsupported(TYPE, &advice));
        }
        scaling["rope_type"] = if is_scaled { kind } else { "default".into() };
        if let Some(factors) = factors {
            // A longrope with one table and no factor on the scores just divides each frequency, which is what is
            // needed.
            scaling = json!({
                "rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0,
            });
        }
        self.set("rope_scaling", scaling);
        Ok(())
    }

    /// Refuses any key of the architecture that has not been handled and is not off, since it may change the
    /// arithmetic.
    fn refuse_the_rest(&self) -> Result<(), ModelError> {
        let prefix = self.full_name("");
        for name in self.metadata.names().filter(|name| !self.used.iter().any(|used| used == name)) {
            let is_harmless = match name.strip_prefix(&prefix) {
                None => !ARITHMETIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
                Some(own) if IGNORED_KEYS.contains(&own) => true,
                Some(own) => {
                    let is_on = NEUTRAL_AT_ONE.contains(&own);
                    let value: Value = self.metadata.require(name)?;
                    value == is_on || value == u8::from(is_on)
                }
            };
            if !is_harmless {
                return Err(self.metadata.unsupported(name, "choose a model without it"));
            }
        }
        Ok(())
    }
}
