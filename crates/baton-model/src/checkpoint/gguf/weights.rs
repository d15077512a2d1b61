//! Reads the rows of a part from GGUF files, on several cores.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_quant::{Encoding, FloatType};
use half::bf16;
use rayon::prelude::*;

use super::table::{Entry, Table};
use super::tensors::Storage;
use crate::ModelError;
use crate::checkpoint::finite::first_not_finite;
use crate::checkpoint::weights::{WeightFile, Weights};
use crate::program::Part;

/// About how much a thread reads at a time. It is converted while it is still in the core's cache.
const READ_BYTES: usize = 256 << 10;

pub(super) struct GgufWeights {
    pub(super) files: Vec<WeightFile>,
    pub(super) table: Table,
}

impl GgufWeights {
    /// Fills `into` with the part's rows. `convert` makes each of them from its stored bytes.
    fn read_rows<T: Send>(
        &self,
        part: &Part,
        into: &mut [T],
        convert: impl Fn(&[u8], &mut [T]) + Sync,
    ) -> Result<(), ModelError> {
        let entry = &self.table.0[&part.name];
        let row_size = into.len() / part.rows.len();
        let rows_at_once =
            READ_BYTES.div_ceil(entry.row_bytes).next_multiple_of(entry.paired_head.unwrap_or(1));
        into.par_chunks_mut(rows_at_once * row_size).enumerate().try_for_each(|(chunk, into)| {
            let first = part.rows.start + chunk * rows_at_once;
            let rows = first..first + into.len() / row_size;
            let span = entry.span(&rows);
            let mut stored = vec![0; span.len() * entry.row_bytes];
            self.files[entry.tensor.file]
                .read(entry.start + (span.start * entry.row_bytes) as u64, &mut stored)?;
            for (row, into) in rows.zip(into.chunks_exact_mut(row_size)) {
                let place = entry.stored_row(row) - span.start;
                convert(&stored[place * entry.row_bytes..][..entry.row_bytes], into);
            }
            Ok(())
        })
    }

    fn float_type(&self, part: &Part) -> FloatType {
        match self.table.0[&part.name].tensor.storage {
            Storage::Floats(floats) => floats,
            Storage::Blocks(_) => unreachable!("a quantized tensor is a matrix, and has an encoding"),
        }
    }

    fn not_finite(&self, part: &Part, value: f32) -> ModelError {
        let tensor = &self.table.0[&part.name].tensor;
        let problem = format!(
            "holds a weight that loads as {value}, in {}; download the model again, or choose a file whose weights \
             are all finite",
            tensor.name
        );
        ModelError::file(&self.files[tensor.file].path, problem)
    }
}

impl Entry {
    /// The stored rows among which all of `rows` are.
    fn span(&self, rows: &Range<usize>) -> Range<usize> {
        let unit = self.paired_head.unwrap_or(1);
        rows.start / unit * unit..rows.end.next_multiple_of(unit)
    }

    fn stored_row(&self, row: usize) -> usize {
        let Some(head_size) = self.paired_head else { return row };
        let (within, pairs) = (row % head_size, head_size / 2);
        row - within + 2 * (within % pairs) + within / pairs
    }
}

impl Weights for GgufWeights {
    fn files(&self) -> &[WeightFile] {
        &self.files
    }

    fn encodings(&self) -> BTreeMap<String, Encoding> {
        self.table.encodings()
    }

    fn read_bf16(&self, part: &Part, into: &mut [u16]) -> Result<(), ModelError> {
        let floats = self.float_type(part);
        self.read_rows(part, into, |stored, row| floats.to_bf16(stored, row))?;
        match first_not_finite(into) {
            None => Ok(()),
            Some(index) => Err(self.not_finite(part, bf16::from_bits(into[index]).to_f32())),
        }
    }

    fn read_f32(&self, part: &Part, into: &mut [f32]) -> Result<(), ModelError> {
        let floats = self.float_type(part);
        self.read_rows(part, into, |stored, row| floats.to_f32(stored, row))?;
        // The family adds it again.
        let offset = self.table.0[&part.name].offset;
        into.iter_mut().for_each(|value| *value -= offset);
        match into.iter().find(|value| !value.is_finite()) {
            None => Ok(()),
            Some(&value) => Err(self.not_finite(part, value)),
        }
    }

    fn read_packed(&self, part: &Part, into: &mut [u8]) -> Result<(), ModelError> {
        let Storage::Blocks(blocks) = self.table.0[&part.name].tensor.storage else {
            unreachable!("only a quantized tensor has an encoding")
        };
        self.read_rows(part, into, |stored, row| blocks.repack(stored, row))
    }
}
