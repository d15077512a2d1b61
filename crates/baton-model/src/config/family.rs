//! What each model family says about itself. The families are in `models/`.

use super::{Config, LayerType, multimodal};
use crate::keys::ConfigKeys;
use crate::layers::ExpertLayout;
use crate::program::TensorPart;
use crate::{ModelError, Program};

type Result<T> = std::result::Result<T, ModelError>;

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
    pub(crate) common_keys: fn(ConfigKeys) -> Result<ConfigKeys>,
    /// Reads each layer's type, given the number of layers.
    pub(crate) layer_types: fn(&ConfigKeys, usize) -> Result<Vec<LayerType>>,
    /// The config as one layer sees it, given that layer's index and type. The layer's heads and RoPE are read from the
    /// result.
    pub(crate) layer_keys: fn(&ConfigKeys, usize, LayerType) -> Result<ConfigKeys>,
    /// Substrings of published tensor names, each with its replacement in the names that the program uses.
    pub(crate) renames: &'static [(&'static str, &'static str)],
    /// How the family's checkpoints usually store their experts.
    pub(crate) expert_layout: ExpertLayout,
    /// Whether a stored tensor that the program does not use is safe to ignore, such as one of a draft head. Any other
    /// unused tensor is an error.
    pub(crate) is_ignorable: fn(&Config, &str) -> bool,
    /// Whether the model fills in blocks of masked tokens instead of predicting the next token.
    pub(crate) diffusion: bool,
    /// Set for a text encoder. It names the tensors that the host applies outside the program.
    pub(crate) host_tensors: Option<fn(&Config) -> Result<HostTensors>>,
    /// Builds the program of the whole model.
    pub(crate) program: fn(&Config) -> Result<Program>,
}

/// The tensors of a text encoder that the host applies, before and after the program.
pub(crate) struct HostTensors {
    pub(crate) positions: TensorPart,
    pub(crate) token_types: TensorPart,
    /// Set for RoBERTa, whose positions start at this token's id plus one, and do not count padding tokens.
    pub(crate) padding_token: Option<usize>,
    pub(crate) classifier: ClassifierTensors,
}

/// The two linear layers that turn a cross-encoder's pooled hidden state into its score.
pub(crate) struct ClassifierTensors {
    pub(crate) dense: TensorPart,
    pub(crate) dense_bias: TensorPart,
    pub(crate) output: TensorPart,
    pub(crate) output_bias: TensorPart,
}

impl Family {
    /// The one of `families` that has the config's `model_type`.
    pub(super) fn of(keys: &ConfigKeys, families: &[&'static Self]) -> Result<&'static Self> {
        let model_type: String = keys.require("model_type")?;
        families.iter().copied().find(|known| known.model_type == model_type).ok_or_else(|| {
            let known = families.iter().map(|known| known.model_type).collect::<Vec<_>>().join(", ");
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
    pub(crate) fn is_ignorable(&self, name: &str) -> bool {
        (self.is_multimodal && multimodal::is_tower(name)) || (self.family.is_ignorable)(self, name)
    }
}
