//! The supported GGUF architectures, with what llama.cpp knows about each although no file says it.

use super::config::{self, Translation, hybrids, latent};
use crate::ModelError;
use crate::config::Keys;

/// One supported `general.architecture`.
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
    /// Whether the delta rule's value heads are stored [round-robin](super::order::Order::InTurns).
    pub(super) reorders_value_heads: bool,
    /// What the converter added to the weights of every norm, except those inside recurrent layers.
    pub(super) norm_offset: f32,
    /// For a family with sliding windows: one layer in this many is a full layer, unless the metadata says otherwise.
    pub(super) window_period: Option<usize>,
    /// Set for Gemma, whose `query_pre_attn_scalar` no file holds. That value is the head size, except in the 27B
    /// model, where it is the hidden size divided by the heads. This is the number of layers that identifies that
    /// model.
    pub(super) layers_of_odd_query_scale: Option<usize>,
    /// GGUF's name for the module `post_attention_layernorm`.
    pub(super) post_attention_norm: &'static str,
}

const PLAIN: Architecture = Architecture {
    name: "",
    model_type: "",
    model_type_with_experts: None,
    implied: "{}",
    optional_keys: &[],
    own_keys: config::require_plain_attention,
    pairs_rows: false,
    reorders_value_heads: false,
    norm_offset: 0.0,
    window_period: None,
    layers_of_odd_query_scale: None,
    post_attention_norm: "ffn_norm",
};
const PAIRED: Architecture = Architecture { pairs_rows: true, ..PLAIN };
const POST_NORMED: Architecture = Architecture { post_attention_norm: "post_attention_norm", ..PLAIN };
const GEMMA: Architecture = Architecture { norm_offset: 1.0, ..POST_NORMED };
const GRANITE: Architecture = Architecture { own_keys: hybrids::granite_3_or_4, ..PAIRED };
const QWEN3_NEXT: Architecture = Architecture { own_keys: hybrids::qwen, norm_offset: 1.0, ..POST_NORMED };
const QWEN3_5: Architecture = Architecture { reorders_value_heads: true, ..QWEN3_NEXT };
const NEMOTRON_H: Architecture = Architecture {
    model_type: "nemotron_h",
    optional_keys: &["attention.layer_norm_rms_epsilon"],
    own_keys: hybrids::nemotron,
    ..PAIRED
};

const ALL: &[Architecture] = &[
    Architecture { name: "deepseek2", model_type: "deepseek_v3", own_keys: latent::deepseek, ..PLAIN },
    Architecture {
        name: "gemma2",
        model_type: "gemma2",
        implied: r#"{"sliding_window": 4096}"#,
        window_period: Some(2),
        layers_of_odd_query_scale: Some(46),
        ..GEMMA
    },
    Architecture {
        name: "gemma3",
        model_type: "gemma3_text",
        window_period: Some(6),
        layers_of_odd_query_scale: Some(62),
        ..GEMMA
    },
    Architecture {
        name: "gpt-oss",
        model_type: "gpt_oss",
        implied: r#"{"rope_scaling": {"truncate": false}}"#,
        window_period: Some(2),
        ..POST_NORMED
    },
    Architecture {
        name: "granite",
        model_type: "granite",
        model_type_with_experts: Some("granitemoe"),
        ..GRANITE
    },
    Architecture {
        name: "granitehybrid",
        model_type: "granitemoehybrid",
        own_keys: hybrids::granite_4,
        ..PAIRED
    },
    Architecture { name: "granitemoe", model_type: "granitemoe", ..GRANITE },
    Architecture { name: "llama", model_type: "llama", model_type_with_experts: Some("mixtral"), ..PAIRED },
    Architecture { name: "nemotron_h", ..NEMOTRON_H },
    Architecture { name: "nemotron_h_moe", ..NEMOTRON_H },
    Architecture { name: "olmo2", model_type: "olmo2", ..POST_NORMED },
    Architecture { name: "qwen2", model_type: "qwen2", ..PLAIN },
    Architecture { name: "qwen3", model_type: "qwen3", ..PLAIN },
    Architecture { name: "qwen35", model_type: "qwen3_5_text", ..QWEN3_5 },
    Architecture {
        name: "qwen35moe",
        model_type: "qwen3_5_moe_text",
        optional_keys: &["feed_forward_length"],
        ..QWEN3_5
    },
    Architecture {
        name: "qwen3moe",
        model_type: "qwen3_moe",
        implied: r#"{"norm_topk_prob": true}"#,
        ..PLAIN
    },
    Architecture { name: "qwen3next", model_type: "qwen3_next", ..QWEN3_NEXT },
    Architecture { name: "smollm3", model_type: "smollm3", ..PAIRED },
];

impl Architecture {
    pub(super) fn of(metadata: &Keys) -> Result<&'static Self, ModelError> {
        const KEY: &str = "general.architecture";
        let name: String = metadata.require(KEY)?;
        ALL.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = ALL.iter().map(|known| known.name).collect::<Vec<_>>().join(", ");
            metadata.unsupported(KEY, &format!("choose a GGUF file of one of these architectures: {known}"))
        })
    }
}
