//! The model families, one file each. Nothing else in Baton knows how one differs from another.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod sdar;

use crate::ModelError;
use crate::config::Keys;
use crate::layers::Block;

const ALL: &[&Family] = &[&llama::LLAMA, &mistral::MISTRAL, &qwen2::QWEN2, &qwen3::QWEN3, &sdar::SDAR];

/// The config of [`Checkpoint::self_test`](crate::Checkpoint::self_test). Golden bits depend on every value.
pub(crate) const SELF_TEST_CONFIG: &str = r#"{
    "model_type": "qwen3", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 208,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    "tie_word_embeddings": true
}"#;

/// Reads each layer's attention span from the config, given the number of layers.
type ReadSpans = fn(&Keys, usize) -> Result<Vec<Option<usize>>, ModelError>;

/// One supported `model_type`. The defaults are those of its config class in transformers.
#[derive(Debug)]
pub(crate) struct Family {
    pub(crate) model_type: &'static str,
    pub(crate) default_context: usize,
    /// `None` divides the hidden size among the heads.
    pub(crate) default_head_size: Option<usize>,
    pub(crate) read_spans: ReadSpans,
    /// Whether it fills in masked blocks instead of predicting the next token.
    pub(crate) diffusion: bool,
    pub(crate) block: Block,
}

impl Family {
    pub(crate) fn of(keys: &Keys) -> Result<&'static Self, ModelError> {
        let model_type: String = keys.require("model_type")?;
        ALL.iter().copied().find(|known| known.model_type == model_type).ok_or_else(|| {
            let known = ALL.iter().map(|known| known.model_type).collect::<Vec<_>>().join(", ");
            keys.unsupported("model_type", &format!("choose a model of one of these types: {known}"))
        })
    }
}
