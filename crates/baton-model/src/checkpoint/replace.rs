//! Whether a checkpoint can take the place of one that is being served.

use super::Checkpoint;
use crate::program::{Adjustment, Matrix};
use crate::{ModelError, Program};

impl Checkpoint {
    /// Checks that this checkpoint differs from `old` in nothing that a device was set up for. Then it reads every
    /// weight, so that a bad one is found before any old weight is overwritten.
    pub fn check_replaces(&self, old: &Self) -> Result<(), ModelError> {
        if let Some(difference) = self.first_difference(old) {
            return Err(ModelError::Unsupported(format!(
                "the new checkpoint differs from the one being served in {difference}; only the weights' values, the \
                 tokenizer, the template and the generation settings may change, so start new workers for it"
            )));
        }
        self.pooled_head()?;
        self.position_features()?;
        let encoder = self.image_encoder()?;
        let mut all = encoder.iter().map(|encoder| encoder.checkpoint()).chain([self]);
        all.try_for_each(|checkpoint| self.read_weights(checkpoint.program(), |_| Ok(())))
    }

    fn first_difference(&self, old: &Self) -> Option<String> {
        if self.architecture() != old.architecture() || self.diffusion() != old.diffusion() {
            return Some(format!("its kind: it is {}, not {}", self.architecture(), old.architecture()));
        }
        let tower_shape =
            |checkpoint: &Self| checkpoint.config().tower.as_ref().map(|tower| tower.program().shape());
        if self.kind() != old.kind() {
            return Some("its task".to_owned());
        } else if self.images() != old.images() || tower_shape(self) != tower_shape(old) {
            return Some("its image encoder".to_owned());
        }
        let new = self.program().shape();
        let old = old.program().shape();
        let sizes = [
            ("vocabulary", new.vocab, old.vocab),
            ("hidden size", new.hidden, old.hidden),
            ("number of layers", new.layers(), old.layers()),
            ("context", new.context, old.context),
        ];
        if let Some((size, new, old)) = sizes.into_iter().find(|(_, new, old)| new != old) {
            return Some(format!("its {size}: {new}, not {old}"));
        }
        let encodings = |program: &Program| {
            let mut all: Vec<_> = program.matrices.iter().map(|matrix| matrix.encoding).collect();
            all.dedup();
            all
        };
        let part = if new == old {
            return None;
        } else if encodings(&new) != encodings(&old) {
            "its quantization"
        } else if new.vocab_matrices().len() != old.vocab_matrices().len() {
            "whether its output head is tied to its embedding"
        } else if new.rotations != old.rotations {
            "its RoPE"
        } else {
            "the sizes or the settings of its layers"
        };
        Some(part.to_owned())
    }
}

impl Program {
    /// The program without its adapter slots, its buffers' names and the sources of its weights. A device that was set
    /// up for one program can load the weights of any other with the same shape.
    pub(crate) fn shape(&self) -> Self {
        let mut shape = self.clone();
        shape.adapter_slots = Default::default();
        for buffer in &mut shape.buffers {
            buffer.name.clear();
        }
        for matrix in &mut shape.matrices {
            *matrix = Matrix { parts: Vec::new(), ..*matrix };
        }
        for vector in &mut shape.vectors {
            vector.parts.clear();
            vector.adjustment = Adjustment::NONE;
        }
        shape
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use crate::fixtures::{self, open_fixture, random_checkpoint};
    use crate::{Checkpoint, ModelOptions, files};

    #[test]
    fn a_checkpoint_of_another_shape_is_refused_by_what_differs() {
        let old = random_checkpoint(json!({}));
        random_checkpoint(json!({"eos_token_id": 7})).check_replaces(&old).unwrap();
        for (change, words) in [
            (json!({"model_type": "qwen2"}), "it is qwen2, not llama"),
            (json!({"vocab_size": 640}), "vocabulary: 640, not 512"),
            (json!({"num_hidden_layers": 2}), "number of layers: 2, not 1"),
            (json!({"tie_word_embeddings": true}), "output head is tied"),
            (json!({"rope_theta": 5e5}), "its RoPE"),
            (
                json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}),
                "its quantization",
            ),
            (json!({"rms_norm_eps": 1e-3}), "settings of its layers"),
        ] {
            let error = random_checkpoint(change).check_replaces(&old).expect_err(words).to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    /// A trainer saves experts stacked, where the published checkpoint has a tensor for each.
    #[test]
    fn the_layout_of_the_files_may_change_but_every_weight_must_be_finite() {
        let folder = tempfile::tempdir().unwrap();
        let weights = folder.path().join(files::WEIGHTS);
        for (kind, file) in
            [("models", files::TOKENIZER), ("resaved", files::CONFIG), ("resaved", files::WEIGHTS)]
        {
            fs::copy(fixtures::path(kind).join("mixtral").join(file), folder.path().join(file)).unwrap();
        }
        let check = || {
            let new = Checkpoint::open(&ModelOptions::new(folder.path().to_string_lossy())).unwrap();
            new.check_replaces(&open_fixture("mixtral"))
        };
        check().unwrap();

        let mut bytes = fs::read(&weights).unwrap();
        *bytes.last_chunk_mut().unwrap() = half::bf16::NAN.to_le_bytes();
        fs::write(&weights, bytes).unwrap();
        assert!(check().unwrap_err().to_string().contains("loads as NaN"));
    }
}
