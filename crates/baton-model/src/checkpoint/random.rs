//! Weights made from nothing but the config, for benchmarks.
//!
//! A value depends only on its tensor's name and its place, so all rank counts compute one model.
//! Rows are pieced together from a small table of random values, which is as fast as copying them.

use baton_core::{NoiseKey, TokenId};
use half::bf16;

use crate::program::Part;

const TABLE: usize = 4096;
/// Rows, and the parts of a vector, start and end at a multiple of this.
const PIECE: usize = 16;

/// Fills `into` with the bits of the part's values as bf16.
pub(super) fn fill(part: &Part, into: &mut [u16]) {
    let mut seed = [0; 8];
    blake3::Hasher::new().update(part.name.as_bytes()).finalize_xof().fill(&mut seed);
    let seed = u64::from_le_bytes(seed);
    let table = table(part, seed);
    let (rows, columns) = match part.dimensions[..] {
        [_, inputs] => (part.rows.clone(), 0..inputs),
        _ => (0..1, part.rows.clone()),
    };
    let mut pieces = into.as_chunks_mut::<PIECE>().0.iter_mut();
    for row in rows {
        let noise = NoiseKey::new(seed, 1, row as u32);
        for (piece, values) in (columns.start / PIECE..columns.end / PIECE).zip(&mut pieces) {
            let start = (noise.uniform(TokenId(piece as u32)) * TABLE as f32) as usize;
            values.copy_from_slice(&table[start..start + PIECE]);
        }
    }
}

/// Matrices keep the variance of their inputs, so activations stay finite through any depth.
fn table(part: &Part, seed: u64) -> Vec<u16> {
    let (middle, reach) = match part.dimensions[..] {
        [_, inputs] => (0.0, (3.0 / inputs as f32).sqrt()),
        _ if part.name.ends_with("bias") => (0.0, 0.5),
        _ => (1.0, 0.25),
    };
    let noise = NoiseKey::new(seed, 0, 0);
    let value = |index: usize| middle + reach * (2.0 * noise.uniform(TokenId(index as u32)) - 1.0);
    (0..TABLE + PIECE).map(|index| bf16::from_f32(value(index)).to_bits()).collect()
}
