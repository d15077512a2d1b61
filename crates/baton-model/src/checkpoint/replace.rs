//! Whether a checkpoint can take the place of one that is being served.

use super::Checkpoint;
use crate::program::{Adjustment, Matrix};
use crate::{ModelError, Program};

impl Checkpoint {
    /// Checks that this differs from `old` in nothing that a device was set up for. Then it reads every weight, so
    /// that a bad one shows before any of the old ones is overwritten.
    pub fn check_replaces(&self, old: &Self) -> Result<(), ModelError> {
        if let Some(difference) = self.first_difference(old) {
            return Err(ModelError::Unsupported(format!(
                "the new checkpoint differs from the one being served in {difference}; only the weights' values, the \
                 tokenizer, the template and the generation settings may change, so start new workers for it"
            )));
        }
        self.read_weights(self.program(), |_| Ok::<_, ModelError>(()))
    }

    fn first_difference(&self, old: &Self) -> Option<String> {
        if self.architecture() != old.architecture() || self.diffusion() != old.diffusion() {
            return Some(format!("its kind: it is {}, not {}", self.architecture(), old.architecture()));
        }
        let (new, old) = (self.program().shape(), old.program().shape());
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
    /// All that a device is set up for, but for the room for adapters. It leaves out where the weights come from.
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
