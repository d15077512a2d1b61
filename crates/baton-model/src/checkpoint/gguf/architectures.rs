//! The supported GGUF architectures, with what llama.cpp knows about each although no file says it.

use super::config::{self, Architecture, hybrids, latent};
use crate::ModelError;
use crate::keys::ConfigKeys;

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
    layers_of_27b_model: None,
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
        layers_of_27b_model: Some(46),
        ..GEMMA
    },
    Architecture {
        name: "gemma3",
        model_type: "gemma3_text",
        window_period: Some(6),
        layers_of_27b_model: Some(62),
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
    pub(super) fn of(metadata: &ConfigKeys) -> Result<&'static Self, ModelError> {
        const KEY: &str = "general.architecture";
        let name: String = metadata.require(KEY)?;
        ALL.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = ALL.iter().map(|known| known.name).collect::<Vec<_>>().join(", ");
            metadata.unsupported(KEY, &format!("choose a GGUF file of one of these architectures: {known}"))
        })
    }
}
