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
mod multimodal;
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

pub(crate) use self::bert::HostTensors;
pub(crate) use self::granitemoehybrid::SIZES as GRANITE_SIZES;
pub(crate) use self::multimodal::text_config;
pub(crate) use self::nemotron_h::SIZES as NEMOTRON_SIZES;
pub(crate) use self::qwen3_next::SIZES as QWEN_SIZES;
use crate::config::{Config, Keys, LayerType};
use crate::layers::ExpertLayout;
use crate::{ModelError, Program};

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

/// One supported `model_type`: how to read its config, and how to build its program.
///
/// A family copies the fields that it does not set from a similar one, with `..LLAMA` or the like.
#[derive(Debug)]
pub(crate) struct Family {
    /// The value of `model_type` in config.json.
    pub(crate) model_type: &'static str,
    /// A JSON object, with the defaults of the family's config class in transformers.
    pub(crate) defaults: &'static str,
    /// The keys that this family supports, out of those that are otherwise refused because they change the arithmetic.
    /// See `config/unsupported.rs`.
    pub(crate) own_keys: &'static [&'static str],
    /// Sets the keys that all families share, such as `head_dim`, if this family spells them differently or derives
    /// them. It may also refuse settings.
    pub(crate) common_keys: fn(Keys) -> Result<Keys>,
    /// Reads each layer's type, given the number of layers.
    pub(crate) layer_types: fn(&Keys, usize) -> Result<Vec<LayerType>>,
    /// The config as one layer sees it, given that layer's index and type. The layer's heads and RoPE are read from the
    /// result.
    pub(crate) layer_keys: fn(&Keys, usize, LayerType) -> Result<Keys>,
    /// Substrings of published tensor names, each with its replacement in the names that the program uses.
    pub(crate) renames: &'static [(&'static str, &'static str)],
    /// How the family's checkpoints usually store their experts.
    pub(crate) expert_layout: ExpertLayout,
    /// Whether a stored tensor that the program does not use is safe to ignore, such as one of a draft head. Any other
    /// unused tensor is an error.
    pub(crate) is_spare: fn(&Config, &str) -> bool,
    /// Whether the model fills in blocks of masked tokens instead of predicting the next token.
    pub(crate) diffusion: bool,
    /// Set for a text encoder. It names the tensors that the host applies outside the program.
    pub(crate) host_tensors: Option<fn(&Config) -> Result<HostTensors>>,
    /// Builds the program of the whole model.
    pub(crate) program: fn(&Config) -> Result<Program>,
}

impl Family {
    pub(crate) fn of(keys: &Keys) -> Result<&'static Self> {
        let model_type: String = keys.require("model_type")?;
        ALL.iter().copied().find(|known| known.model_type == model_type).ok_or_else(|| {
            let known = ALL.iter().map(|known| known.model_type).collect::<Vec<_>>().join(", ");
            keys.unsupported("model_type", &format!("choose a model of one of these types: {known}"))
        })
    }

    /// Whether `key` is one of [`Self::own_keys`].
    pub(crate) fn reads(&self, key: &str) -> bool {
        self.own_keys.contains(&key)
    }
}

impl Config {
    /// What the program calls the tensor that a checkpoint stores as `stored`.
    pub(crate) fn tensor_name(&self, stored: &str) -> String {
        let mut name = stored.strip_prefix("model.").unwrap_or(stored);
        if self.is_multimodal {
            name = multimodal::without_text_prefix(name);
            // Before transformers 5, Gemma 3's tower had one more module around it.
            if let Some(rest) = name.strip_prefix("vision_tower.vision_model.") {
                return format!("vision_tower.{rest}");
            }
        }
        self.family.renames.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
    }

    /// Whether the tensor `name`, which the program does not use, is safe to ignore.
    pub(crate) fn is_spare(&self, name: &str) -> bool {
        (self.is_multimodal && multimodal::is_tower(name)) || (self.family.is_spare)(self, name)
    }
}

/// The index of the layer that the tensor `name` belongs to.
fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("layers.")?.split('.').next()?.parse().ok()
}
