//! Copies one rank's weights from the checkpoint to its device.

use baton_engine::DeviceError;
use half::slice::HalfBitsSliceExt;

use crate::program::{Adjustment, MatrixId, Part, VectorId};
use crate::{Checkpoint, Device, ModelError, Program};

impl Checkpoint {
    /// Loads the weights of `program`, which is this model's or one of its shards. Gives up between two
    /// matrices once `proceed` fails.
    pub fn load(
        &self,
        program: &Program,
        device: &mut impl Device,
        proceed: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let largest = program.vocab_matrices();
        let others = (0..program.matrices.len()).map(MatrixId).filter(|id| !largest.contains(id)).collect();
        // The largest matrices go first, and their staging is freed early, so loading adds little to the peak.
        for ids in [largest.clone(), others] {
            let mut staging = vec![0; ids.iter().map(|&id| program[id].size()).max().unwrap_or(0)];
            for id in ids {
                proceed()?;
                let bits = &mut staging[..program[id].size()];
                stack(&program[id].parts, bits, |part, into| self.read_bf16(part, into))?;
                device.load_matrix(id, bits.reinterpret_cast())?;
            }
        }
        for (index, vector) in program.vectors.iter().enumerate() {
            let mut values = vec![0.0; vector.length];
            stack(&vector.parts, &mut values, |part, into| self.read_f32(part, into))?;
            if vector.adjustment != Adjustment::NONE {
                let Adjustment { offset, factor } = vector.adjustment;
                values.iter_mut().for_each(|value| *value = (*value + offset) * factor);
            }
            device.load_vector(VectorId(index), &values)?;
        }
        Ok(())
    }
}

/// Fills `into` with each part and its padding, one after another.
fn stack<T: Copy + Default>(
    parts: &[Part],
    mut into: &mut [T],
    read: impl Fn(&Part, &mut [T]) -> Result<(), ModelError>,
) -> Result<(), ModelError> {
    for part in parts {
        let (values, rest) = into.split_at_mut(part.len());
        let (padding, rest) = rest.split_at_mut(part.padding * part.row_length);
        read(part, values)?;
        padding.fill(T::default());
        into = rest;
    }
    Ok(())
}
