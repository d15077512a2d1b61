//! Quantizes bf16 weights as they load.
//!
//! Only plain f32 arithmetic is used, in one order, so every machine gets the same bytes.

use float8::F8E4M3;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::{Codes, Encoding, RowMut, Scales};

const GROUP: usize = 32;
/// The largest value of E4M3.
const FP8_MAX: f32 = 448.0;

/// What `--quantize` can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// 8.5 bits for each weight.
    Int8,
    /// 4.5 bits for each weight.
    Int4,
    /// 8 bits for each weight, and one scale for each row.
    Fp8,
}

impl Scheme {
    /// The scheme's name. Revisions contain it, so a change that gives different bytes needs a new name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::Fp8 => "fp8",
        }
    }

    /// The encoding of the rows that [`Self::quantize`] writes.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Int8 => Encoding::new(Codes::Int8, GROUP, Scales::Bf16),
            Self::Int4 => Encoding::new(Codes::INT4, GROUP, Scales::Bf16),
            Self::Fp8 => Encoding::new(Codes::Fp8, Encoding::WHOLE_ROW, Scales::F32),
        }
    }

    /// Packs rows of `inputs` finite weights each.
    pub fn quantize(self, weights: &[bf16], inputs: usize, into: &mut [u8]) {
        let encoding = self.encoding();
        let rows = weights.par_chunks(inputs).zip(into.par_chunks_mut(encoding.row_bytes(inputs)));
        rows.for_each(|(weights, bytes)| {
            let weights = weights.to_f32_vec();
            let row = encoding.row_mut(inputs, bytes);
            match self {
                Self::Int8 => to_int8(&weights, row),
                Self::Int4 => to_int4(&weights, row),
                Self::Fp8 => to_fp8(&weights, row),
            }
        });
    }
}

fn to_fp8(weights: &[f32], row: RowMut<'_>) {
    let scale = (extreme(weights).abs() / FP8_MAX).max(f32::MIN_POSITIVE);
    row.scales.copy_from_slice(&scale.to_le_bytes());
    for (code, weight) in row.codes.iter_mut().zip(weights) {
        *code = F8E4M3::from_f32((weight / scale).clamp(-FP8_MAX, FP8_MAX)).to_bits();
    }
}

fn to_int8(weights: &[f32], row: RowMut<'_>) {
    let grid = Grid { lowest: -128.0, highest: 127.0, divisors: &[128.0, 127.0, 126.0, 125.0, 124.0, 123.0] };
    let groups = weights.chunks(GROUP).zip(row.codes.chunks_mut(GROUP));
    for ((weights, codes), scale) in groups.zip(row.scales.as_chunks_mut().0) {
        let fit = grid.best_fit(weights);
        *scale = fit.scale.to_le_bytes();
        for (code, value) in codes.iter_mut().zip(fit.codes) {
            *code = (value as i8).cast_unsigned();
        }
    }
}

fn to_int4(weights: &[f32], row: RowMut<'_>) {
    let grid = Grid { lowest: -8.0, highest: 7.0, divisors: &[8.0, 7.1, 7.4, 7.7, 8.3, 8.6, 8.9, 9.2] };
    let groups = weights.chunks(GROUP).zip(row.codes.chunks_mut(GROUP / 2));
    for ((weights, codes), scale) in groups.zip(row.scales.as_chunks_mut().0) {
        let fit = grid.best_fit(weights);
        *scale = fit.scale.to_le_bytes();
        for (code, [first, second]) in codes.iter_mut().zip(fit.codes.as_chunks().0) {
            *code = (first + 8.0) as u8 | ((second + 8.0) as u8) << 4;
        }
    }
}

/// The whole numbers that a group's weights are rounded to.
struct Grid {
    lowest: f32,
    highest: f32,
    /// The scales to try, each as the number of steps from zero to the group's extreme weight. That weight always
    /// gets a negative code, because the grid has one more code below zero than above.
    divisors: &'static [f32],
}

/// A group's weights, rounded with one scale.
struct Fit {
    scale: bf16,
    codes: [f32; GROUP],
    error: f32,
}

impl Grid {
    fn best_fit(&self, weights: &[f32]) -> Fit {
        let mut group = [0.0; GROUP];
        group[..weights.len()].copy_from_slice(weights);
        let largest = extreme(&group);
        if !largest.is_normal() {
            return Fit { scale: bf16::ZERO, codes: [0.0; GROUP], error: 0.0 };
        }
        // Large weights matter most. Counting all errors alike would clip them, which harms a model more.
        let squares = group.map(|weight| (weight / largest) * (weight / largest));
        let mean_square = sum(|index| squares[index]) / GROUP as f32;
        let importance = squares.map(|square| square + mean_square);
        let fits = self.divisors.iter().map(|divisor| self.fit(&group, &importance, -largest / divisor));
        fits.min_by(|a, b| a.error.total_cmp(&b.error)).expect("a grid has scales to try")
    }

    /// Rounds to multiples of `step`, and then takes the scale that suits those codes best.
    fn fit(&self, weights: &[f32; GROUP], importance: &[f32; GROUP], step: f32) -> Fit {
        let codes = weights.map(|weight| round((weight / step).clamp(self.lowest, self.highest)));
        let with_codes =
            |values: &[f32; GROUP]| sum(|index| importance[index] * codes[index] * values[index]);
        let scale = bf16::from_f32(with_codes(weights) / with_codes(&codes));
        let step = scale.to_f32();
        let error = |index: usize| weights[index] - codes[index] * step;
        Fit { scale, codes, error: sum(|index| importance[index] * error(index) * error(index)) }
    }
}

/// Adds a term for each weight of a group. Eight sums run side by side, so that the compiler can use vectors
/// without changing their order.
fn sum(term: impl Fn(usize) -> f32) -> f32 {
    let mut sums = [0.0; 8];
    for start in (0..GROUP).step_by(8) {
        sums.iter_mut().enumerate().for_each(|(lane, sum)| *sum += term(start + lane));
    }
    sums.iter().sum()
}

/// The weight that is furthest from zero.
fn extreme(weights: &[f32]) -> f32 {
    weights.iter().fold(0.0, |found: f32, &weight| if weight.abs() > found.abs() { weight } else { found })
}

/// Rounds a small number to a whole one. `round_ties_even` would be a slow library call on baseline x86-64.
fn round(value: f32) -> f32 {
    const PUSHES_OUT_FRACTIONS: f32 = 1.5 * (1 << 23) as f32;
    value + PUSHES_OUT_FRACTIONS - PUSHES_OUT_FRACTIONS
}
