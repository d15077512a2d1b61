//! Quantized matrices in safetensors files. Each is spread over several tensors, which are found here from the
//! headers alone.

mod read;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use baton_quant::{Codes, Encoding, Scales};
use safetensors::Dtype;

use super::entry::TensorEntry;
use crate::config::{Format, Packing};
use crate::program::TensorPart;

/// Suffixes of the tensors that calibration leaves behind. Baton ignores them, as it scales activations and KV at run
/// time.
const CALIBRATION_SUFFIXES: [&str; 13] = [
    ".activation_scale",
    ".input_global_scale",
    ".input_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".prob_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_zero_point",
    ".v_zero_point",
];

pub(super) fn is_calibration(name: &str) -> bool {
    CALIBRATION_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// The tensors of one quantized matrix, or of one for each expert.
pub(super) struct QuantizedTensor {
    pub(super) encoding: Encoding,
    /// The config's format, corrected by what the stored codes and scales show.
    format: Format,
    /// The rows of one matrix.
    outputs: usize,
    inputs: usize,
    codes: TensorEntry,
    scales: TensorEntry,
    zero_points: Option<TensorEntry>,
    global_scale: Option<GlobalScale>,
    /// The group of each input.
    group_indices: Option<TensorEntry>,
    /// The names of all its tensors.
    pub(super) members: Vec<String>,
}

/// NVFP4's second scale, which applies to a whole matrix.
enum GlobalScale {
    /// As compressed-tensors has it.
    Divisor(TensorEntry),
    /// As ModelOpt has it.
    Factor(TensorEntry),
}

/// Looks up the tensors that belong to the weight `name`, and remembers which were found.
struct Candidates<'a> {
    name: &'a str,
    entries: &'a BTreeMap<String, TensorEntry>,
    taken: Vec<String>,
}

impl Candidates<'_> {
    /// The first tensor that has one of these endings. An ending that is empty or starts with `_` is appended to the
    /// weight's name, and any other to the name of its module.
    fn take(&mut self, endings: &[&str]) -> Option<TensorEntry> {
        let module = self.name.strip_suffix("weight").unwrap_or(self.name);
        let full_name = |ending: &&str| match ending.chars().next() {
            None | Some('_') => format!("{}{ending}", self.name),
            Some(_) => format!("{module}{ending}"),
        };
        let name = endings.iter().map(full_name).find(|name| self.entries.contains_key(name))?;
        let entry = self.entries[&name].clone();
        self.taken.push(name);
        Some(entry)
    }
}

/// What is wrong with a quantized tensor: the rest of a sentence that starts with the name of its file.
pub(super) struct Mismatch {
    pub(super) file: usize,
    pub(super) problem: String,
}

impl Mismatch {
    fn shape(entry: &TensorEntry, expected: &[usize]) -> Self {
        let TensorEntry { stored_name, dtype, dimensions, file, .. } = entry;
        let problem = format!(
            "holds {stored_name} as {dtype} with the shape {dimensions:?}, but its quantization config makes the \
             shape {expected:?}"
        );
        Self { file: *file, problem }
    }

    fn dtype(entry: &TensorEntry) -> Self {
        let problem = format!(
            "holds {} as {}, which its quantization config does not allow",
            entry.stored_name, entry.dtype
        );
        Self { file: entry.file, problem }
    }

    fn lacking(codes: &TensorEntry, what: &str) -> Self {
        Self { file: codes.file, problem: format!("holds {} without its {what}", codes.stored_name) }
    }
}

impl QuantizedTensor {
    /// The quantized tensor of `part` in the first of `formats` that fits it, or `None` if it is not quantized.
    pub(super) fn find(
        part: &TensorPart,
        entries: &BTreeMap<String, TensorEntry>,
        formats: &[Format],
    ) -> Result<Option<Self>, Mismatch> {
        let mut first_mismatch = None;
        for &format in formats.iter().filter(|_| part.row_length > 1) {
            let mut candidates = Candidates { name: &part.name, entries, taken: Vec::new() };
            let codes = candidates.take(&["qweight", "_packed", "_blocks", ""]);
            let Some(codes) =
                codes.filter(|codes| !matches!(codes.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32))
            else {
                break;
            };
            match Self::in_format(part, format, codes, candidates) {
                Ok(tensor) => return Ok(Some(tensor)),
                Err(mismatch) => first_mismatch = first_mismatch.or(Some(mismatch)),
            }
        }
        first_mismatch.map_or(Ok(None), Err)
    }

    fn in_format(
        part: &TensorPart,
        mut format: Format,
        codes: TensorEntry,
        mut candidates: Candidates<'_>,
    ) -> Result<Self, Mismatch> {
        let shape = Shape::of(part);
        // Four-bit integers may be stored one to a byte.
        if codes.dtype == Dtype::I8 && format.codes == Codes::INT4 {
            format.codes = Codes::Int8;
        }
        shape.check_codes(&format, &codes)?;
        let scales = candidates.take(&["scales", "_scale_inv", "_scale", "_scales"]);
        let scales = scales.ok_or_else(|| Mismatch::lacking(&codes, "scales"))?;
        shape.fit_to_scales(&mut format, &scales)?;
        let encoding = format.encoding(scale_type(&format, &scales)?);

        let zero_points = candidates.take(&["qzeros", "_zero_point"]);
        match &zero_points {
            Some(zero_points) => shape.check_zero_points(&format, zero_points, &scales)?,
            None if format.zero_points => return Err(Mismatch::lacking(&codes, "zero points")),
            None => {}
        }
        let group_indices = candidates.take(&["g_idx", "_g_idx"]);
        match &group_indices {
            Some(indices) => require(indices, Dtype::I32, &[shape.inputs])?,
            None if format.reordered => return Err(Mismatch::lacking(&codes, "g_idx")),
            None => {}
        }
        let mut global_scale = None;
        if encoding.scales == Scales::Fp8 {
            let divisor = candidates.take(&["_global_scale"]).map(GlobalScale::Divisor);
            let found = divisor.or_else(|| candidates.take(&["_scale_2"]).map(GlobalScale::Factor));
            let found = found.ok_or_else(|| Mismatch::lacking(&codes, "global scale"))?;
            let (GlobalScale::Divisor(entry) | GlobalScale::Factor(entry)) = &found;
            if entry.dtype != Dtype::F32 || ![1, shape.matrices()].contains(&entry.length()) {
                return Err(Mismatch::shape(entry, &[1]));
            }
            global_scale = Some(found);
        }
        // The program already knows the shape, so this tensor is only marked as used.
        candidates.take(&["_shape"]);
        Ok(Self {
            encoding,
            format,
            outputs: shape.outputs,
            inputs: shape.inputs,
            codes,
            scales,
            zero_points,
            global_scale,
            group_indices,
            members: candidates.taken,
        })
    }
}

fn scale_type(format: &Format, scales: &TensorEntry) -> Result<Scales, Mismatch> {
    match (scales.dtype, format.codes == Codes::FP4) {
        (Dtype::U8 | Dtype::F8_E8M0, _) => Ok(Scales::Exponent),
        (Dtype::F8_E4M3, true) => Ok(Scales::Fp8),
        (Dtype::F32, false) => Ok(Scales::F32),
        (Dtype::F16, false) => Ok(Scales::F16),
        (Dtype::BF16, false) => Ok(Scales::Bf16),
        _ => Err(Mismatch::dtype(scales)),
    }
}

fn require(entry: &TensorEntry, dtype: Dtype, dimensions: &[usize]) -> Result<(), Mismatch> {
    if entry.dtype != dtype {
        return Err(Mismatch::dtype(entry));
    }
    if entry.dimensions == dimensions { Ok(()) } else { Err(Mismatch::shape(entry, dimensions)) }
}

/// The shape of a weight before it was quantized.
struct Shape<'a> {
    /// The number of experts, if the tensor has a matrix for each.
    leading: &'a [usize],
    outputs: usize,
    inputs: usize,
    /// Whether the unquantized tensor has a row for each input.
    is_transposed: bool,
}

impl<'a> Shape<'a> {
    fn of(part: &'a TensorPart) -> Self {
        let (leading, &[rows, columns]) =
            part.dimensions.split_last_chunk().expect("the part is of a matrix");
        // A part with a pattern comes from an ordinary linear layer, even if it reads that layer transposed.
        let is_transposed = part.column_stride != 1 && part.pattern.is_none();
        let (outputs, inputs) = if is_transposed { (columns, rows) } else { (rows, columns) };
        Self { leading, outputs, inputs, is_transposed }
    }

    fn matrices(&self) -> usize {
        self.leading.iter().product()
    }

    fn each_matrix(&self, dimensions: &[usize]) -> Vec<usize> {
        [self.leading, dimensions].concat()
    }

    fn check_codes(&self, format: &Format, codes: &TensorEntry) -> Result<(), Mismatch> {
        let Self { outputs, inputs, .. } = *self;
        let words = |count: usize| (count * format.codes.bits()).div_ceil(32);
        let (dtype, dimensions) = match (format.packing, format.codes) {
            (Packing::Rows, Codes::FP4) if codes.stored_name.ends_with("_blocks") => {
                (Dtype::U8, vec![outputs, inputs.div_ceil(32), 16])
            }
            // Only MXFP4's blocks have a known orientation for a transposed weight. For a square matrix, the shape
            // would not reveal a wrong guess.
            _ if self.is_transposed => return Err(Mismatch::dtype(codes)),
            (Packing::Gptq { .. } | Packing::Awq, _) if !self.leading.is_empty() => {
                return Err(Mismatch::dtype(codes));
            }
            (Packing::Gptq { .. }, _) => (Dtype::I32, vec![words(inputs), outputs]),
            (Packing::Awq, _) => (Dtype::I32, vec![inputs, words(outputs)]),
            (Packing::Rows, Codes::FP4) => (Dtype::U8, vec![outputs, inputs / 2]),
            (Packing::Rows, Codes::Fp8) => (Dtype::F8_E4M3, vec![outputs, inputs]),
            (Packing::Rows, _) if codes.dtype == Dtype::I8 => (Dtype::I8, vec![outputs, inputs]),
            (Packing::Rows, _) => (Dtype::I32, vec![outputs, words(inputs)]),
        };
        require(codes, dtype, &self.each_matrix(&dimensions))
    }

    /// Checks the shape of the scales. If a scale covers whole rows, it also finds out whether each row or the whole
    /// matrix has one, and sets `format.block_rows`.
    fn fit_to_scales(&self, format: &mut Format, scales: &TensorEntry) -> Result<(), Mismatch> {
        let groups = self.inputs.div_ceil(format.group);
        let expected = match format.packing {
            Packing::Rows => self.each_matrix(&[self.outputs.div_ceil(format.block_rows), groups]),
            Packing::Gptq { .. } | Packing::Awq => vec![groups, self.outputs],
        };
        let is_uncut = format.packing == Packing::Rows && format.group == Encoding::WHOLE_ROW;
        if is_uncut && scales.length() == self.matrices() {
            format.block_rows = self.outputs;
        } else if scales.dimensions != expected
            && !(is_uncut && scales.length() == expected.iter().product::<usize>())
        {
            return Err(Mismatch::shape(scales, &expected));
        }
        Ok(())
    }

    fn check_zero_points(
        &self,
        format: &Format,
        zero_points: &TensorEntry,
        scales: &TensorEntry,
    ) -> Result<(), Mismatch> {
        let groups = self.inputs.div_ceil(format.group);
        let words = (self.outputs * format.codes.bits()).div_ceil(32);
        match format.packing {
            Packing::Gptq { .. } | Packing::Awq => require(zero_points, Dtype::I32, &[groups, words]),
            Packing::Rows if zero_points.dtype == Dtype::I32 && format.block_rows == 1 => {
                require(zero_points, Dtype::I32, &self.each_matrix(&[words, groups]))
            }
            // Symmetric floats may come with zeros of their own type.
            Packing::Rows if zero_points.dtype == Dtype::F8_E4M3 && !format.zero_points => {
                require(zero_points, Dtype::F8_E4M3, &scales.dimensions)
            }
            Packing::Rows => require(zero_points, Dtype::I8, &scales.dimensions),
        }
    }
}
