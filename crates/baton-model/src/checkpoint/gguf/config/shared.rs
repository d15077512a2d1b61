//! The keys that the hybrids and DeepSeek have in common: those of draft heads, and of sigmoid routers.

use super::Translation;
use crate::ModelError;

/// The config key for the number of multi-token prediction layers, which follow the model's last layer.
pub(in super::super) const DRAFT_LAYERS: &str = "num_nextn_predict_layers";
/// The GGUF key that says how a router scores experts.
pub(super) const SCORING: &str = "expert_gating_func";
const SIGMOID: usize = 2;

impl Translation<'_> {
    /// Gives the config's `key` the value of the file's key `name`, if that is set.
    pub(super) fn copy(&mut self, name: &str, key: &str) -> Result<(), ModelError> {
        if let Some(value) = self.take(name)? {
            self.set(key, value);
        }
        Ok(())
    }

    /// As [`Self::copy`], for a size that the file must give.
    pub(super) fn copy_size(&mut self, name: &str, key: &str) -> Result<usize, ModelError> {
        let size = self.require_size(name)?;
        self.set(key, size);
        Ok(size)
    }

    /// Moves the number of experts to `key`, the family's own name for it. Returns whether the model has experts.
    pub(super) fn rename_expert_count(&mut self, key: &str) -> bool {
        let Some(count) = self.config.remove("num_local_experts") else { return false };
        self.set(key, count);
        true
    }

    /// Sets the number of layers, without those of the draft head, which a file counts among its blocks. Returns that
    /// number.
    pub(super) fn leave_out_draft_layers(&mut self) -> Result<usize, ModelError> {
        const KEY: &str = "nextn_predict_layers";
        let blocks = self.require_count("block_count")?;
        let drafts = self.take_size(KEY)?.unwrap_or(0);
        if drafts >= blocks {
            return Err(self.unsupported(KEY, &format!("it must be below the number of blocks, {blocks}")));
        }
        self.set(DRAFT_LAYERS, drafts);
        self.set("num_hidden_layers", blocks - drafts);
        Ok(blocks - drafts)
    }

    /// Translates a sigmoid router's settings. It sets every key, since the family's defaults differ from llama.cpp's.
    pub(super) fn add_sigmoid_routing(&mut self) -> Result<(), ModelError> {
        if self.take_size(SCORING)?.is_some_and(|function| function != SIGMOID) {
            let advice = format!("it must be {SIGMOID}, a sigmoid, and not a softmax as in DeepSeek V2");
            return Err(self.unsupported(SCORING, &advice));
        }
        self.set("norm_topk_prob", false);
        for key in ["routed_scaling_factor", "n_group", "topk_group"] {
            self.set(key, 1);
        }
        self.copy("expert_weights_norm", "norm_topk_prob")?;
        self.copy("expert_weights_scale", "routed_scaling_factor")?;
        self.copy("expert_group_count", "n_group")?;
        self.copy("expert_group_used_count", "topk_group")?;
        self.copy("expert_shared_count", "n_shared_experts")
    }
}
