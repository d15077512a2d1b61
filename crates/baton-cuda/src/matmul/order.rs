//! Identifies the order in which an algorithm adds up each output, in a way that can be compared across rank
//! counts.
//!
//! A rank multiplies by only some rows of each matrix, and cuBLASLt chooses its algorithm by the size of that
//! shard. To compare shards of different sizes, the algorithm multiplies a made-up matrix of the shard's size, in
//! which a few random rows repeat. Those rows and the inputs depend only on the length of a row, which is the same
//! for any number of ranks. Algorithms that add in the same order thus give the same products.

use baton_check::SeededRng;
use half::bf16;

use super::tester::{AlgorithmTester, repeated};
use crate::Result;
use crate::driver::{Algorithm, Buffer, Operands};

/// The number of distinct rows in the made-up matrix. Every matrix has a multiple of this many rows.
const PERIOD: usize = 16;

/// Returns a digest of the products. It is `None` if an output's bits depend on its place in the matrix, or if the
/// card has no room for the made-up matrix.
pub(super) fn summation_order(
    tester: &AlgorithmTester<'_>,
    algorithm: &Algorithm,
) -> Result<Option<blake3::Hash>> {
    let gpu = tester.gpu;
    let size = tester.size;
    let bucket = &tester.buckets[0];
    let weights = size.outputs * size.inputs;
    if 2 * weights * size_of::<bf16>() > gpu.free_bytes()? {
        return Ok(None);
    }
    let mut rng = SeededRng::new(2);
    let mut random_rows = |rows: usize| -> Vec<bf16> {
        rng.floats(rows * size.inputs, 1.0).into_iter().map(bf16::from_f32).collect()
    };
    let weight = repeated(gpu, tester.kernels, &random_rows(PERIOD), size.outputs / PERIOD)?;
    let inputs = Buffer::holding(gpu, &random_rows(bucket.rows))?;
    let outputs = Buffer::<u32>::zeroed(gpu, bucket.rows * size.outputs)?;
    let operands =
        Operands { weight: weight.address(), inputs: inputs.address(), outputs: outputs.address() };
    tester.cublas.multiply(&bucket.problem, algorithm, operands)?;

    let mut digest = blake3::Hasher::new();
    for row in outputs.to_vec(0..outputs.len())?.chunks(size.outputs) {
        let first = &row[..PERIOD];
        if row.chunks(PERIOD).any(|repeat| repeat != first) {
            return Ok(None);
        }
        digest.update(bytemuck::cast_slice(first));
    }
    Ok(Some(digest.finalize()))
}
