//! The model families, one file each. `docs/programs.md` says how to add one.

mod bert;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod granitemoe;
mod granitemoehybrid;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mixtral;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod sdar;
mod smollm3;

use std::path::Path;

pub(crate) use self::granitemoehybrid::SIZES as GRANITE_SIZES;
pub(crate) use self::nemotron_h::SIZES as NEMOTRON_SIZES;
pub(crate) use self::qwen3_next::SIZES as QWEN_SIZES;
use crate::config::{Config, Family};
use crate::keys::ConfigKeys;
use crate::{ModelError, files};

type Result<T> = std::result::Result<T, ModelError>;

/// Every supported family, by `model_type`.
const ALL: &[&Family] = &[
    &bert::BERT,
    &deepseek_v3::DEEPSEEK_V3,
    &gemma2::GEMMA2,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &glm4_moe::GLM4_MOE,
    &gpt_oss::GPT_OSS,
    &granite::GRANITE,
    &granitemoe::GRANITEMOE,
    &granitemoehybrid::GRANITEMOEHYBRID,
    &deepseek_v3::KIMI_K2,
    &llama::LLAMA,
    &minimax_m2::MINIMAX_M2,
    &ministral3::MINISTRAL3,
    &mistral::MISTRAL,
    &mixtral::MIXTRAL,
    &nemotron_h::NEMOTRON_H,
    &olmo2::OLMO2,
    &olmo3::OLMO3,
    &phi3::PHI3,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &qwen3_moe::QWEN3_MOE,
    &qwen3_next::QWEN3_NEXT,
    &qwen3::QWEN3_VL,
    &bert::ROBERTA,
    &sdar::SDAR,
    &sdar::SDAR_MOE,
    &smollm3::SMOLLM3,
    &bert::XLM_ROBERTA,
];

/// The config of [`Checkpoint::self_test`](crate::Checkpoint::self_test). Changing any value changes the recorded
/// results that devices compare themselves with.
pub(crate) const SELF_TEST_CONFIG: &str = r#"{
    "model_type": "qwen3", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 208,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    "tie_word_embeddings": true
}"#;

impl Config {
    /// Reads the config.json at `path`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::new(&ConfigKeys::parse(path, &files::read_text(path)?)?)
    }

    /// `top` is all of config.json, which may be of any supported family.
    pub(crate) fn new(top: &ConfigKeys) -> Result<Self> {
        Self::read_as_one_of(ALL, top)
    }
}

/// The index of the layer that the tensor `name` belongs to.
fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("layers.")?.split('.').next()?.parse().ok()
}
