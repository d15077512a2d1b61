//! Random weights that need only the config, for benchmarks.
//!
//! A value depends only on its tensor's name and its index, so every number of ranks computes the same model. Rows are
//! pieced together from a small table of random values, which is as fast as copying them.

use baton_core::{NoiseKey, TokenId};
use baton_quant::Encoding;
use half::bf16;

use crate::program::TensorPart;

const TABLE: usize = 4096;
/// This many consecutive values are copied from one place in the table.
const PIECE: usize = 16;

/// Fills `into` with the bits of the part's values as bf16.
pub(super) fn fill(part: &TensorPart, into: &mut [u16]) {
    let seed = seed(part);
    let table = table(part, seed);
    let row_noise = |row: usize| NoiseKey::new(seed, 1, row as u32);
    let piece = |noise: NoiseKey, piece: usize| {
        let start = (noise.uniform(TokenId(piece as u32)) * TABLE as f32) as usize;
        &table[start..start + PIECE]
    };
    if part.row_length == 1 {
        for (index, value) in part.rows.clone().zip(into) {
            *value = piece(row_noise(0), index / PIECE)[index % PIECE];
        }
        return;
    }
    for (row, values) in part.rows.clone().zip(into.chunks_exact_mut(part.row_length)) {
        let noise = row_noise(row);
        for (index, values) in values.as_chunks_mut::<PIECE>().0.iter_mut().enumerate() {
            values.copy_from_slice(piece(noise, index));
        }
    }
}

/// Fills `into` with the part's rows in `encoding`.
pub(super) fn fill_packed(part: &TensorPart, encoding: Encoding, into: &mut [u8]) {
    let size = (part.row_length as f32).sqrt().recip();
    encoding.fill_random(part.row_length, size, seed(part).wrapping_add(part.rows.start as u64), into);
}

pub(super) fn seed(part: &TensorPart) -> u64 {
    let mut name = blake3::Hasher::new();
    name.update(part.name.as_bytes());
    if part.origin > 0 {
        // One tensor may hold several matrices.
        name.update(&part.origin.to_le_bytes());
    }
    let mut seed = [0; 8];
    name.finalize_xof().fill(&mut seed);
    u64::from_le_bytes(seed)
}

/// The random values that a part's rows are copied from. A matrix keeps the variance of its inputs, so activations stay
/// finite at any depth.
fn table(part: &TensorPart, seed: u64) -> Vec<u16> {
    let (middle, half_width) = match part.row_length {
        1 if part.name.ends_with("bias") => (0.0, 0.5),
        // Slow decays, so that a recurrent state has an effect for many tokens.
        1 if part.name.ends_with("A_log") => (-3.0, 2.0),
        1 if part.name.ends_with("conv1d.weight") => (0.0, 1.0),
        1 => (1.0, 0.25),
        inputs => (0.0, (3.0 / inputs as f32).sqrt()),
    };
    let noise = NoiseKey::new(seed, 0, 0);
    let value = |index: usize| middle + half_width * (2.0 * noise.uniform(TokenId(index as u32)) - 1.0);
    (0..TABLE + PIECE).map(|index| bf16::from_f32(value(index)).to_bits()).collect()
}
