//! A quantized matrix on its way from a checkpoint to a device.

use crate::{Codes, Encoding, Offsets, Scales};

/// A matrix with a row for each output. A row whose bytes are all zero has weights that are all zero.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    /// The encoding of every row.
    pub encoding: Encoding,
    /// The weights in a row. A multiple of 16.
    pub inputs: usize,
    /// One [`Row`] after another.
    pub bytes: &'a [u8],
    /// For each stored column, the input that it multiplies. Empty unless [`Encoding::reordered`] is set.
    pub order: &'a [u32],
}

/// The bytes of one output, which are stored in the order of these fields.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    encoding: Encoding,
    /// One for each weight.
    pub codes: &'a [u8],
    /// One for each group.
    pub scales: &'a [u8],
    /// One f32 for each [`Scales::weights_per_factor`], or none.
    pub factors: &'a [u8],
    /// One for each group, or none.
    pub offsets: &'a [u8],
    /// The factors of [`Offsets::Stored`], laid out as `factors` is.
    pub offset_factors: &'a [u8],
}

/// A [`Row`] that is being written.
#[expect(missing_docs, reason = "the fields are those of `Row`")]
pub struct RowMut<'a> {
    pub codes: &'a mut [u8],
    pub scales: &'a mut [u8],
    pub factors: &'a mut [u8],
    pub offsets: &'a mut [u8],
    pub offset_factors: &'a mut [u8],
}

impl Encoding {
    /// Cuts the [`Self::row_bytes`] of one row into its fields.
    pub fn row<'a>(&self, inputs: usize, mut bytes: &'a [u8]) -> Row<'a> {
        let [codes, scales, factors, offsets, offset_factors] =
            self.sections(inputs).map(|size| bytes.split_off(..size).expect("the row is whole"));
        Row { encoding: *self, codes, scales, factors, offsets, offset_factors }
    }

    /// Cuts the bytes of one row into its fields, for writing.
    pub fn row_mut<'a>(&self, inputs: usize, mut bytes: &'a mut [u8]) -> RowMut<'a> {
        let [codes, scales, factors, offsets, offset_factors] =
            self.sections(inputs).map(|size| bytes.split_off_mut(..size).expect("the row is whole"));
        RowMut { codes, scales, factors, offsets, offset_factors }
    }
}

impl Row<'_> {
    /// The scale of a group, with its factor.
    pub fn scale(&self, group: usize) -> f32 {
        self.with_factor(self.scales, self.factors, group)
    }

    /// What is added to each weight of a group.
    pub fn offset(&self, group: usize) -> f32 {
        match self.encoding.offsets {
            Offsets::None => 0.0,
            Offsets::ZeroPoints => -Codes::Int8.value(self.offsets, group) * self.scale(group),
            Offsets::Stored => self.with_factor(self.offsets, self.offset_factors, group),
        }
    }

    fn with_factor(&self, numbers: &[u8], factors: &[u8], group: usize) -> f32 {
        let Encoding { scales, group: size, .. } = self.encoding;
        let factor = scales
            .weights_per_factor()
            .map_or(1.0, |weights| Scales::F32.value(factors, group * size / weights));
        scales.value(numbers, group) * factor
    }
}

impl<'a> Packed<'a> {
    /// The number of rows.
    pub fn outputs(&self) -> usize {
        self.bytes.len() / self.encoding.row_bytes(self.inputs)
    }

    /// The row of one output.
    pub fn row(&self, output: usize) -> Row<'a> {
        let size = self.encoding.row_bytes(self.inputs);
        self.encoding.row(self.inputs, &self.bytes[output * size..][..size])
    }

    /// All weights, row after row and in the order of the inputs. Kernels are checked against this.
    pub fn unpack(&self) -> Vec<f32> {
        let mut weights = vec![0.0; self.outputs() * self.inputs];
        for (output, weights) in weights.chunks_exact_mut(self.inputs).enumerate() {
            let row = self.row(output);
            for (group, start) in (0..self.inputs).step_by(self.encoding.group).enumerate() {
                let scale = row.scale(group);
                let offset = row.offset(group);
                for column in start..self.inputs.min(start + self.encoding.group) {
                    let input = self.order.get(column).map_or(column, |&input| input as usize);
                    weights[input] = self.encoding.codes.value(row.codes, column) * scale + offset;
                }
            }
        }
        weights
    }

    /// The first row that may have a weight that is NaN or infinite.
    pub fn first_not_finite(&self) -> Option<usize> {
        let largest_code = if self.encoding.codes == Codes::Fp8 { 448.0 } else { 128.0 };
        (0..self.outputs()).find(|&output| {
            let row = self.row(output);
            let bound = |group| largest_code * row.scale(group).abs() + row.offset(group).abs();
            let has_nan_code = || row.codes.iter().fold(false, |found, code| found | (code & 0x7f == 0x7f));
            (0..self.encoding.groups(self.inputs)).any(|group| !bound(group).is_finite())
                || (self.encoding.codes == Codes::Fp8 && has_nan_code())
        })
    }
}
