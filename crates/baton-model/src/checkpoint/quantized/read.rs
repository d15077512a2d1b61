//! Turns the tensors of a quantized matrix into packed rows.

use std::ops::Range;

use baton_quant::{Codes, RowMut, Scales};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{GlobalScale, QuantizedTensor};
use crate::ModelError;
use crate::checkpoint::entry::TensorEntry;
use crate::checkpoint::weights::WeightFile;
use crate::config::Packing;
use crate::program::TensorPart;

/// Where each of eight neighbouring outputs lies in a word of AWQ, counted in nibbles.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The stored bytes of one quantized matrix.
struct StoredBytes {
    /// The output of the first row of `codes`, if they are stored in rows.
    first_output: usize,
    codes: Vec<u8>,
    scales: Vec<u8>,
    /// Empty if there are none.
    zero_points: Vec<u8>,
    global_scale: f32,
    /// Empty unless the columns are reordered.
    order: Vec<u32>,
}

impl QuantizedTensor {
    pub(in crate::checkpoint) fn read(
        &self,
        files: &[WeightFile],
        part: &TensorPart,
        into: &mut [u8],
    ) -> Result<(), ModelError> {
        let size = self.outputs * self.inputs;
        let place = |row: usize| part.place(row * part.row_length);
        let output = |row| match part.column_stride {
            1 => place(row) % size / self.inputs,
            _ => place(row) % self.outputs,
        };
        let matrices = part.dimensions.iter().product::<usize>() / size;
        let matrix = StackedMatrix { index: place(0) / size, count: matrices };
        let outputs = || (0..part.rows.len()).map(output);
        let span = outputs().min().unwrap_or(0)..outputs().max().unwrap_or(0) + 1;
        let loaded = self.load(files, matrix, span)?;
        into.par_chunks_mut(self.encoding.row_bytes(self.inputs)).enumerate().try_for_each(|(row, bytes)| {
            let mut packed = self.encoding.row_mut(self.inputs, bytes);
            self.copy_codes(&loaded, output(row), packed.codes);
            self.copy_scales(&loaded, output(row), &mut packed);
            self.copy_zero_points(files, &loaded, output(row), packed.offsets)
        })
    }

    /// The inputs sorted by their group, which makes each group a run of columns. Empty if they are not reordered.
    pub(in crate::checkpoint) fn column_order(&self, files: &[WeightFile]) -> Result<Vec<u32>, ModelError> {
        let Some(entry) = &self.group_indices else { return Ok(Vec::new()) };
        let bytes = entry.read(files, 0..4 * self.inputs)?;
        let mut order: Vec<u32> = (0..self.inputs as u32).collect();
        if self.encoding.reordered {
            order.sort_by_key(|&input| word(&bytes, input as usize));
        }
        let mut groups = order.iter().map(|&input| word(&bytes, input as usize) as usize).enumerate();
        if groups.any(|(column, group)| group != column / self.encoding.group) {
            return Err(contradiction(files, entry, "other groups than group_size and desc_act give"));
        }
        Ok(if self.encoding.reordered { order } else { Vec::new() })
    }

    fn load(
        &self,
        files: &[WeightFile],
        matrix: StackedMatrix,
        outputs: Range<usize>,
    ) -> Result<StoredBytes, ModelError> {
        let codes = match self.format.packing {
            Packing::Rows => {
                let first = matrix.index * self.outputs;
                let size = self.code_bytes();
                self.codes.read(files, (first + outputs.start) * size..(first + outputs.end) * size)?
            }
            Packing::Gptq { .. } | Packing::Awq => matrix.read(files, &self.codes)?,
        };
        let global = |entry: &TensorEntry| {
            let index = matrix.index % entry.length();
            entry.read(files, 4 * index..4 * index + 4).map(|bytes| Scales::F32.value(&bytes, 0))
        };
        Ok(StoredBytes {
            first_output: outputs.start,
            codes,
            scales: matrix.read(files, &self.scales)?,
            zero_points: self
                .zero_points
                .as_ref()
                .map_or(Ok(Vec::new()), |entry| matrix.read(files, entry))?,
            global_scale: match &self.global_scale {
                None => 1.0,
                Some(GlobalScale::Factor(entry)) => global(entry)?,
                Some(GlobalScale::Divisor(entry)) => global(entry)?.recip(),
            },
            order: self.column_order(files)?,
        })
    }

    /// The size of one output's codes.
    fn code_bytes(&self) -> usize {
        self.inputs * self.encoding.codes.bits() / 8
    }

    fn copy_codes(&self, loaded: &StoredBytes, output: usize, into: &mut [u8]) {
        let bits = self.encoding.codes.bits();
        match self.format.packing {
            Packing::Rows => {
                into.copy_from_slice(
                    &loaded.codes[(output - loaded.first_output) * into.len()..][..into.len()],
                );
            }
            Packing::Gptq { .. } => {
                for (index, bytes) in into.as_chunks_mut().0.iter_mut().enumerate() {
                    *bytes = word(&loaded.codes, index * self.outputs + output).to_le_bytes();
                }
            }
            Packing::Awq => {
                let stride = self.outputs.next_multiple_of(8);
                let place = awq_place(output);
                fill_fields(into, bits, |input| field(&loaded.codes, bits, input * stride + place));
            }
        }
        if !loaded.order.is_empty() {
            let stored = into.to_vec();
            fill_fields(into, bits, |column| field(&stored, bits, loaded.order[column] as usize));
        }
        // In 32-bit words, 8-bit codes are stored plus 128. 4-bit codes are stored plus 8, which their lookup table
        // subtracts.
        if self.encoding.codes == Codes::Int8 && self.codes.dtype == Dtype::I32 {
            into.iter_mut().for_each(|code| *code ^= 0x80);
        }
    }

    /// Where a group's scale lies among those of its matrix.
    fn scale_index(&self, output: usize, group: usize) -> usize {
        match self.format.packing {
            Packing::Rows => output / self.format.block_rows * self.encoding.groups(self.inputs) + group,
            Packing::Gptq { .. } | Packing::Awq => group * self.outputs + output,
        }
    }

    fn copy_scales(&self, loaded: &StoredBytes, output: usize, row: &mut RowMut<'_>) {
        let size = self.encoding.scales.bytes();
        for (group, scale) in row.scales.chunks_exact_mut(size).enumerate() {
            scale.copy_from_slice(&loaded.scales[self.scale_index(output, group) * size..][..size]);
        }
        // Baton's FP4 lookup table holds doubled values, so the scales are halved.
        match (self.encoding.codes, self.encoding.scales) {
            (Codes::FP4, Scales::Fp8) => {
                row.factors.copy_from_slice(&(loaded.global_scale / 2.0).to_le_bytes())
            }
            (Codes::FP4, _) => Scales::halve_exponents(row.scales),
            _ => {}
        }
    }

    /// `into` is empty for a symmetric format, whose stored zero points must then all stand for zero.
    fn copy_zero_points(
        &self,
        files: &[WeightFile],
        loaded: &StoredBytes,
        output: usize,
        into: &mut [u8],
    ) -> Result<(), ModelError> {
        let Some(entry) = &self.zero_points else { return Ok(()) };
        for group in 0..self.encoding.groups(self.inputs) {
            let zero_point = match entry.dtype {
                Dtype::I32 => self.packed_zero_point(&loaded.zero_points, output, group),
                _ => loaded.zero_points[self.scale_index(output, group)],
            };
            match into.get_mut(group) {
                Some(place) => *place = zero_point,
                None if zero_point == 0 => {}
                None => {
                    return Err(contradiction(files, entry, "zero points, though the scheme is symmetric"));
                }
            }
        }
        Ok(())
    }

    /// One zero point, as a signed byte. A stored word holds the zero points of neighbouring outputs, each plus half
    /// its range.
    fn packed_zero_point(&self, stored: &[u8], output: usize, group: usize) -> u8 {
        let bits = self.encoding.codes.bits();
        let in_word = 32 / bits;
        let groups = self.encoding.groups(self.inputs);
        let output = if self.format.packing == Packing::Awq { awq_place(output) } else { output };
        let mut word = match self.format.packing {
            Packing::Rows => word(stored, output / in_word * groups + group),
            _ => word(stored, group * self.outputs.div_ceil(in_word) + output / in_word),
        };
        if self.format.packing == (Packing::Gptq { zeros_less_one: true }) {
            // GPTQ subtracts one from every field with a single subtraction on the word, so a zero borrowed from its
            // neighbour. Adding to the whole word undoes that.
            word = word.wrapping_add(u32::MAX / ((1 << bits) - 1));
        }
        field(&word.to_le_bytes(), bits, output % in_word).wrapping_sub(1 << (bits - 1))
    }
}

/// Selects one expert's matrix, in a tensor that stacks `count` of them.
#[derive(Clone, Copy)]
struct StackedMatrix {
    index: usize,
    count: usize,
}

impl StackedMatrix {
    fn read(self, files: &[WeightFile], entry: &TensorEntry) -> Result<Vec<u8>, ModelError> {
        let size = entry.length() * entry.dtype.bitsize() / 8 / self.count;
        entry.read(files, self.index * size..(self.index + 1) * size)
    }
}

fn contradiction(files: &[WeightFile], entry: &TensorEntry, what: &str) -> ModelError {
    let problem = format!("has {what} in {}; use the config that came with these weights", entry.stored_name);
    ModelError::file(&files[entry.file].path, problem)
}

fn awq_place(output: usize) -> usize {
    output / 8 * 8 + AWQ_PLACES[output % 8]
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

/// Number `index` among fields of 4 or 8 bits.
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    if bits == 8 { bytes[index] } else { bytes[index / 2] >> (index % 2 * 4) & 15 }
}

fn fill_fields(into: &mut [u8], bits: usize, field: impl Fn(usize) -> u8) {
    for (index, byte) in into.iter_mut().enumerate() {
        *byte = if bits == 8 { field(index) } else { field(2 * index) | field(2 * index + 1) << 4 };
    }
}
