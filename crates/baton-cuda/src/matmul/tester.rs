//! Tries algorithms on one size of weight: which bits they give, and how long they take.
//!
//! All rows of the test input are the same random row. A batch-invariant algorithm therefore gives one and the same
//! output row, in every place and for every number of rows. Two algorithms that add in different orders give
//! different rows.

use std::sync::Arc;
use std::time::Duration;

use baton_check::{SeededRng, require_close, require_same_bits};
use baton_engine::DeviceError;
use half::bf16;
use half::vec::HalfFloatVecExt;

use super::{MatrixSize, SizeGroup};
use crate::Result;
use crate::arguments::{CompareRows, RepeatRow};
use crate::driver::{Address, Algorithm, Buffer, Cublas, Gpu, Operands, Problem};
use crate::grid::{LOAD_BYTES, threads_for};
use crate::kernels::Kernels;
use crate::step::buckets;
use crate::timing::{read_all, time_once};

/// A matrix with at most this many outputs, such as a router or a gate, may have just one output that is not
/// padding.
const FEW_OUTPUTS: usize = 16;
/// Two orders of addition can agree on a few outputs by chance. A matrix with few outputs is therefore tested on
/// this many different rows, with random weights in all its outputs.
const ROWS_FOR_FEW_OUTPUTS: usize = 8;
/// The sum of fewer products than this is often exact in f32, and then has the same bits in any order. A matrix with
/// such short rows is also tested on [`with_spread_exponents`].
const SHORT_ROW: usize = 256;

/// Scales the values of `row` by powers of two from 1 down to 2⁻¹², so that sums of their products must round.
fn with_spread_exponents(row: &[bf16]) -> Vec<bf16> {
    let scaled = |(index, value): (usize, &bf16)| value.to_f32() / f32::from(1u16 << (index * 5 % 13));
    row.iter().enumerate().map(scaled).map(bf16::from_f32).collect()
}

/// One number of rows that steps are padded to.
pub(super) struct Bucket {
    pub(super) rows: usize,
    pub(super) problem: Problem,
}

/// A buffer that holds `values` this many `times`. The card makes the copies.
pub(super) fn repeated(
    gpu: &Arc<Gpu>,
    kernels: &Kernels,
    values: &[bf16],
    times: usize,
) -> Result<Buffer<bf16>> {
    let buffer = Buffer::new(gpu, times * values.len())?;
    buffer.write(values)?;
    let width = size_of_val(values) / LOAD_BYTES;
    let copies = RepeatRow { rows: buffer.address(), width: width as u32 };
    kernels.repeat_row.launch([times - 1, 1, 1], threads_for(width, 256), copies)?;
    Ok(buffer)
}

pub(super) struct AlgorithmTester<'a> {
    pub(super) gpu: &'a Arc<Gpu>,
    pub(super) cublas: &'a Cublas,
    pub(super) size: MatrixSize,
    pub(super) buckets: Vec<Bucket>,
    pub(super) group: &'a SizeGroup,
    pub(super) kernels: &'a Kernels,
    /// The test inputs, of which there is at least one. Each repeats one random row.
    inputs: Vec<Buffer<bf16>>,
    /// The weights to test with, for a size with few outputs. The real weights are then used only by
    /// [`Self::compare_with_host`].
    random_weights: Option<Buffer<bf16>>,
    outputs: Buffer<f32>,
    differs: Buffer<u32>,
    cache_filler: Buffer<u8>,
}

impl<'a> AlgorithmTester<'a> {
    pub(super) fn new(
        gpu: &'a Arc<Gpu>,
        kernels: &'a Kernels,
        cublas: &'a Cublas,
        group: &'a SizeGroup,
        max_rows: usize,
    ) -> Result<Self> {
        let size = group.first.size;
        let mut row = group.test_row.to_vec();
        let mut inputs = Vec::new();
        let has_few_outputs = size.outputs <= FEW_OUTPUTS;
        for _ in 0..if has_few_outputs { ROWS_FOR_FEW_OUTPUTS } else { 1 } {
            inputs.push(repeated(gpu, kernels, &row, max_rows)?);
            row.rotate_left(1);
        }
        if size.inputs < SHORT_ROW {
            inputs.push(repeated(gpu, kernels, &with_spread_exponents(&row), max_rows)?);
        }
        let make_up_weights = || {
            let weights = SeededRng::new(4).floats(size.outputs * size.inputs, 1.0);
            Buffer::holding(gpu, &Vec::from_f32_slice(&weights))
        };
        let random_weights = has_few_outputs.then(make_up_weights).transpose()?;
        let bucket = |rows| Ok(Bucket { rows, problem: Problem::new(size.outputs, size.inputs, rows)? });
        let buckets = buckets(max_rows).map(bucket).collect::<Result<_>>()?;
        let outputs = Buffer::new(gpu, max_rows * size.outputs)?;
        let differs = Buffer::new(gpu, 1)?;
        let cache_filler = Buffer::zeroed(gpu, 2 * gpu.card.l2_cache_bytes)?;
        Ok(Self {
            gpu,
            cublas,
            size,
            buckets,
            kernels,
            group,
            inputs,
            random_weights,
            outputs,
            differs,
            cache_filler,
        })
    }

    /// Like [`Self::bits`], for an algorithm that was suggested for another bucket and may not support this one.
    pub(super) fn borrowed_bits(
        &self,
        bucket: &Bucket,
        algorithm: &Algorithm,
    ) -> Result<Option<blake3::Hash>> {
        if self.cublas.supports(&bucket.problem, algorithm) { self.bits(bucket, algorithm) } else { Ok(None) }
    }

    /// A digest of each input's output row. `None` if the library refuses the algorithm, or if its rows differ.
    pub(super) fn bits(&self, bucket: &Bucket, algorithm: &Algorithm) -> Result<Option<blake3::Hash>> {
        let mut digest = blake3::Hasher::new();
        for inputs in &self.inputs {
            let Some(row) = self.common_row(bucket, algorithm, inputs)? else { return Ok(None) };
            digest.update(bytemuck::cast_slice(&row));
        }
        Ok(Some(digest.finalize()))
    }

    /// The output that every row of `inputs` gets, if they all get the same.
    fn common_row(
        &self,
        bucket: &Bucket,
        algorithm: &Algorithm,
        inputs: &Buffer<bf16>,
    ) -> Result<Option<Vec<f32>>> {
        // Clear the outputs, or an algorithm that skips some would pass with those that the previous one wrote.
        self.outputs.clear_first(bucket.rows * self.size.outputs)?;
        // An error here is taken as the library refusing the algorithm. A fault of the card is not lost, since the
        // next wait reports it again.
        if self.multiply_operands(bucket, algorithm, self.weights(), inputs).is_err() {
            return Ok(None);
        }
        self.differs.clear()?;
        let rows = self.outputs.address();
        let width = self.size.outputs * size_of::<f32>() / LOAD_BYTES;
        let comparison = CompareRows { rows, differs: self.differs.address(), width: width as u32 };
        self.kernels.compare_rows.launch([bucket.rows, 1, 1], threads_for(width / 8 + 1, 256), comparison)?;
        if self.differs.to_vec(0..1)? != [0] {
            return Ok(None);
        }
        self.output_rows(1).map(Some)
    }

    /// Times one run. It first evicts the L2 cache, since a step never finds its weights there.
    pub(super) fn time(&self, bucket: &Bucket, algorithm: &Algorithm) -> Result<Duration> {
        read_all(self.kernels, &self.cache_filler)?;
        time_once(self.gpu, self.kernels, || self.multiply(bucket, algorithm))
    }

    /// Fails unless `algorithm`, run on the first bucket, agrees with the host's arithmetic.
    pub(super) fn compare_with_host(&self, algorithm: &Algorithm) -> Result<()> {
        self.multiply_operands(
            &self.buckets[0],
            algorithm,
            self.group.first.values.address(),
            &self.inputs[0],
        )?;
        let row = self.output_rows(1)?;
        let (found, expected): (Vec<f32>, Vec<f32>) =
            self.group.expected.iter().map(|&(output, product)| (row[output], product)).unzip();
        require_close(&found, &expected, expected.len().max(1)).map(drop).map_err(|difference| {
            let index = self.gpu.card.index;
            let size = self.size;
            DeviceError(format!(
                "GPU {index}'s matmul of {size} disagrees with the host's on some of its outputs: {difference}; \
                 use another card or another version of cuBLASLt"
            ))
        })
    }

    /// Runs `algorithms`, one for each bucket, and describes the first value that differs from the first bucket's
    /// first row.
    pub(super) fn first_difference(&self, algorithms: &[Algorithm]) -> Result<Option<String>> {
        let mut first_row = Vec::new();
        for (bucket, algorithm) in self.buckets.iter().zip(algorithms) {
            self.multiply(bucket, algorithm)?;
            if first_row.is_empty() {
                first_row = self.output_rows(1)?;
            }
            let found = self.output_rows(bucket.rows)?;
            let expected = first_row.repeat(bucket.rows);
            if let Err(difference) = require_same_bits(&found, &expected, self.size.outputs) {
                return Ok(Some(difference.to_string()));
            }
        }
        Ok(None)
    }

    fn multiply(&self, bucket: &Bucket, algorithm: &Algorithm) -> Result<()> {
        self.multiply_operands(bucket, algorithm, self.weights(), &self.inputs[0])
    }

    fn weights(&self) -> Address {
        self.random_weights.as_ref().unwrap_or(&self.group.first.values).address()
    }

    fn multiply_operands(
        &self,
        bucket: &Bucket,
        algorithm: &Algorithm,
        weight: Address,
        inputs: &Buffer<bf16>,
    ) -> Result<()> {
        let operands = Operands { weight, inputs: inputs.address(), outputs: self.outputs.address() };
        self.cublas.multiply(&bucket.problem, algorithm, operands)
    }

    fn output_rows(&self, rows: usize) -> Result<Vec<f32>> {
        self.outputs.to_vec(0..rows * self.size.outputs)
    }
}
