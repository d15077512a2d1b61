//! Copies one rank's weights from the checkpoint to its device.

use baton_engine::DeviceError;
use baton_quant::Packed;
use half::bf16;
use half::slice::HalfBitsSliceExt;

use crate::program::{Adjustment, Matrix, MatrixId, TensorPart, VectorId, Widening};
use crate::{Checkpoint, Device, ModelError, Program};

/// The values of one of a program's weights.
pub(crate) enum Weight<'a> {
    Matrix(MatrixId, &'a [bf16]),
    Packed(MatrixId, Packed<'a>),
    Vector(VectorId, &'a [f32]),
}

impl Checkpoint {
    /// Loads the weights of `program`, which is this model's program or one of its shards. `proceed` is called before
    /// each weight, and an error from it stops the load.
    pub fn load(
        &self,
        program: &Program,
        device: &mut impl Device,
        proceed: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        self.read_weights(program, |weight| {
            proceed()?;
            match weight {
                Weight::Matrix(id, values) => device.load_matrix(id, values),
                Weight::Packed(id, matrix) => device.load_packed(id, matrix),
                Weight::Vector(id, values) => device.load_vector(id, values),
            }
        })
    }

    /// Reads each of the program's weights in turn, and passes it to `take`.
    pub(crate) fn read_weights<E: From<ModelError>>(
        &self,
        program: &Program,
        mut take: impl FnMut(Weight<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let largest = program.vocab_matrices();
        let others = (0..program.matrices.len()).map(MatrixId).filter(|id| !largest.contains(id)).collect();
        // The vocabulary's matrices are the largest. They go first and their staging buffer is freed before the rest
        // load, so that loading adds little to the peak of memory.
        for ids in [largest.clone(), others] {
            let mut staging =
                vec![0; ids.iter().map(|&id| program[id].bytes().div_ceil(2)).max().unwrap_or(0)];
            for id in ids {
                self.read_matrix(id, &program[id], &mut staging, &mut take)?;
            }
        }
        for (index, vector) in program.vectors.iter().enumerate() {
            let mut values = vec![0.0; vector.length];
            stack(&vector.parts, 1, &mut values, |part, into| self.read_f32(part, into))?;
            if vector.adjustment != Adjustment::NONE {
                let Adjustment { offset, factor } = vector.adjustment;
                values.iter_mut().for_each(|value| *value = (*value + offset) * factor);
            }
            take(Weight::Vector(VectorId(index), &values))?;
        }
        Ok(())
    }

    fn read_matrix<E: From<ModelError>>(
        &self,
        id: MatrixId,
        matrix: &Matrix,
        staging: &mut [u16],
        take: impl FnOnce(Weight<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Matrix { inputs, parts, .. } = matrix;
        let Some(encoding) = matrix.encoding else {
            let bits = &mut staging[..matrix.size()];
            stack(parts, *inputs, bits, |part, into| self.read_bf16(part, into))?;
            return take(Weight::Matrix(id, bits.reinterpret_cast()));
        };
        let bytes = &mut bytemuck::cast_slice_mut(staging)[..matrix.bytes()];
        stack(parts, encoding.row_bytes(*inputs), bytes, |part, into| {
            self.read_packed(part, encoding, into)
        })?;
        let order = self.column_order(&parts[0], encoding)?;
        take(Weight::Packed(id, Packed { encoding, inputs: *inputs, bytes, order: &order }))
    }
}

/// Fills `into` with each part and its padding, one after another. A row is `row_size` items of `into`.
fn stack<T: Copy + Default>(
    parts: &[TensorPart],
    row_size: usize,
    mut into: &mut [T],
    read: impl Fn(&TensorPart, &mut [T]) -> Result<(), ModelError>,
) -> Result<(), ModelError> {
    for part in parts {
        let (own, rest) = into.split_at_mut(part.height() * row_size);
        let (values, padding) = own.split_at_mut((part.height() - part.padding) * row_size);
        if (part.row_widening, part.column_widening) != (Widening::NONE, Widening::NONE) {
            let mut stored = vec![T::default(); part.len()];
            read(part, &mut stored)?;
            widen(part, &stored, values);
        } else if !values.is_empty() {
            read(part, values)?;
        }
        padding.fill(T::default());
        into = rest;
    }
    Ok(())
}

/// Fills `into` with the part's `stored` values, and with zeros where its rows or columns are widened.
fn widen<T: Copy + Default>(part: &TensorPart, stored: &[T], into: &mut [T]) {
    into.fill(T::default());
    for (row, values) in stored.chunks(part.row_length).enumerate() {
        let into = &mut into[part.row_widening.place(row) * part.width()..];
        for (column, &value) in values.iter().enumerate() {
            into[part.column_widening.place(column)] = value;
        }
    }
}
