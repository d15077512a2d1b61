//! Reads the rows of a part from GGUF files, on several cores.

use std::collections::BTreeMap;

use baton_quant::{Encoding, FloatType};
use half::bf16;
use rayon::prelude::*;

use super::order::Order;
use super::table::GgufTable;
use super::tensors::Storage;
use crate::ModelError;
use crate::checkpoint::finite::first_not_finite;
use crate::checkpoint::weights::{WeightFile, Weights};
use crate::program::TensorPart;

/// About how many bytes a thread reads at a time. They are converted while they are still in the core's cache.
const READ_BYTES: usize = 256 << 10;

pub(super) struct GgufWeights {
    pub(super) files: Vec<WeightFile>,
    pub(super) table: GgufTable,
}

impl GgufWeights {
    /// Fills `into` with the rows of a part, which must be whole rows of its tensor. `convert` makes each of them
    /// from its stored bytes.
    fn read_rows<T: Send>(
        &self,
        part: &TensorPart,
        into: &mut [T],
        convert: impl Fn(&[u8], &mut [T]) + Sync,
    ) -> Result<(), ModelError> {
        let entry = &self.table.0[&part.name];
        let order = entry.orders.rows;
        let row_size = into.len() / part.rows.len();
        let stored_row = |row: usize| {
            let row = part.place(row * part.row_length) / part.row_length;
            order.map_or(row, |order| order.stored(row))
        };
        let rows_at_once =
            READ_BYTES.div_ceil(entry.row_bytes).next_multiple_of(order.map_or(1, Order::head_size));
        into.par_chunks_mut(rows_at_once * row_size).enumerate().try_for_each(|(chunk, into)| {
            let stored_rows = (chunk * rows_at_once..).map(stored_row);
            let mut rows: Vec<(&mut [T], usize)> = into.chunks_exact_mut(row_size).zip(stored_rows).collect();
            rows.sort_unstable_by_key(|&(_, stored)| stored);
            for neighbours in rows.chunk_by_mut(|(_, stored), (_, next)| stored + 1 == *next) {
                let (_, first) = neighbours[0];
                let mut bytes = vec![0; neighbours.len() * entry.row_bytes];
                self.files[entry.tensor.file]
                    .read(entry.start + (first * entry.row_bytes) as u64, &mut bytes)?;
                for ((row, _), stored) in neighbours.iter_mut().zip(bytes.chunks_exact(entry.row_bytes)) {
                    convert(stored, row);
                }
            }
            Ok(())
        })
    }

    /// Fills `into` with the values of any part of a tensor that is not quantized.
    fn read_values<T: Copy + Default + Send>(
        &self,
        part: &TensorPart,
        into: &mut [T],
        convert: fn(FloatType, &[u8], &mut [T]),
    ) -> Result<(), ModelError> {
        let whole = part.tensor();
        if part.column_stride != 1 || part.row_length != whole.row_length {
            let mut values = vec![T::default(); whole.len()];
            self.read_values(&whole, &mut values, convert)?;
            part.pick(&values, 0, into);
            return Ok(());
        }
        let floats = self.float_type(part);
        let columns = self.table.0[&part.name].orders.columns;
        self.read_rows(part, into, |stored, row| {
            convert(floats, stored, row);
            if let Some(order) = columns {
                order.restore(row);
            }
        })
    }

    fn float_type(&self, part: &TensorPart) -> FloatType {
        match self.table.0[&part.name].tensor.storage {
            Storage::Floats(floats) => floats,
            Storage::Blocks(_) => unreachable!("a quantized tensor is a matrix, and has an encoding"),
        }
    }

    fn not_finite(&self, part: &TensorPart, value: f32) -> ModelError {
        let tensor = &self.table.0[&part.name].tensor;
        let problem = format!(
            "holds a weight that loads as {value}, in {}; download the model again, or choose a file whose weights \
             are all finite",
            tensor.name
        );
        ModelError::file(&self.files[tensor.file].path, problem)
    }
}

impl Weights for GgufWeights {
    fn files(&self) -> &[WeightFile] {
        &self.files
    }

    fn encodings(&self) -> BTreeMap<String, Encoding> {
        self.table.encodings()
    }

    fn read_bf16(&self, part: &TensorPart, into: &mut [u16]) -> Result<(), ModelError> {
        self.read_values(part, into, FloatType::to_bf16)?;
        match first_not_finite(into) {
            None => Ok(()),
            Some(index) => Err(self.not_finite(part, bf16::from_bits(into[index]).to_f32())),
        }
    }

    fn read_f32(&self, part: &TensorPart, into: &mut [f32]) -> Result<(), ModelError> {
        self.read_values(part, into, FloatType::to_f32)?;
        let restore = self.table.0[&part.name].restore;
        into.iter_mut().for_each(|value| *value = restore.apply(*value));
        match into.iter().find(|value| !value.is_finite()) {
            None => Ok(()),
            Some(&value) => Err(self.not_finite(part, value)),
        }
    }

    fn read_packed(&self, part: &TensorPart, into: &mut [u8]) -> Result<(), ModelError> {
        let Storage::Blocks(blocks) = self.table.0[&part.name].tensor.storage else {
            unreachable!("only a quantized tensor has an encoding")
        };
        self.read_rows(part, into, |stored, row| blocks.repack(stored, row))
    }

    /// A quantized block may span several heads, so the columns cannot be reordered. The device reorders its inputs
    /// instead.
    fn column_order(&self, part: &TensorPart) -> Result<Vec<u32>, ModelError> {
        let columns = self.table.0[&part.name].orders.columns;
        let order = columns.expect("only a tensor with an order of columns has a reordered encoding");
        let mut inputs = vec![0; part.row_length];
        for input in 0..part.row_length {
            inputs[order.stored(input)] = input as u32;
        }
        Ok(inputs)
    }
}
