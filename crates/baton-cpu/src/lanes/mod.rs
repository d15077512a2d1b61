//! The SIMD abstraction. Every kernel is written once, over vectors of sixteen f32 lanes, and each kernel set
//! implements those vectors with one instruction set.
//!
//! All sets give the same bits. Each method is one IEEE operation on each lane, or moves bits. Only
//! [`Lanes::dot`] may fuse a multiply with an add, and [`operand`] says why that changes nothing.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(all(test, target_arch = "x86_64"))]
pub(crate) mod avx512_model;
mod integers;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod operand;
pub(crate) mod portable;
mod set;
pub(crate) mod twelve_bit;

pub(crate) use integers::Dot;
use integers::Integers;
pub use set::KernelSet;
pub(crate) use set::{Kernels, with_lanes};

use self::twelve_bit::{CodeTable, CodedBlock};

pub(crate) const LANES: usize = 16;

/// Adding this to a small f32 rounds it to a whole number, ties to even, and leaves that number in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// One vector as it lies in memory, which is also one cache line. Each of its 32-bit *words* holds an f32, or two
/// bf16.
pub(crate) type Line = [f32; LANES];

/// Sixteen pairs of int8: the first members of all pairs, and then the second members.
pub(crate) type Int8Pairs = [[i8; LANES]; 2];

/// The most rows that a tile keeps in registers.
pub(crate) const TILE_ROWS: usize = 6;

/// One instruction set. Holding a value proves that the processor has it.
///
/// The methods become single instructions only inside [`Lanes::enter`], so every function between
/// that call and them is `#[inline(always)]`.
pub(crate) trait Lanes: Integers<<Self as Lanes>::Vector> + Send + Sync {
    type Vector: Copy;

    /// Whether [`Lanes::dot`] takes two bf16 in each word, instead of one that is widened to f32.
    const PAIRED: bool = false;
    /// The words that two consecutive matmul inputs take.
    const PAIR_WORDS: usize = if Self::PAIRED { 1 } else { 2 };
    /// How many vectors wide a tile of 1, 2, … rows can be without running out of registers.
    const TILE_PANELS: [usize; TILE_ROWS];
    /// The same limits for a tile that also needs registers to decode 12-bit weights.
    const DECODING_PANELS: [usize; TILE_ROWS] = Self::TILE_PANELS;

    /// Runs `work` in a function that is compiled for this instruction set.
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, from: &Line) -> Self::Vector;
    fn store(self, to: &mut Line, vector: Self::Vector);
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds the products of the [`operand`]s in each word of `a` and `b` to `sums`. Of a pair, the second
    /// is added first, as `vdpbf16ps` does.
    fn dot(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Rounds 16 values as [`operand::round`] does, and writes them to the first `words(16)` of `to`, in the form
    /// that [`Lanes::dot`] takes. A NaN stays a NaN if its low 16 bits are clear, which is true of every NaN that
    /// arithmetic produces.
    fn store_inputs(self, to: &mut [f32], vector: Self::Vector);
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// A bit for each lane where `a >= b`.
    fn at_least(self, a: Self::Vector, b: Self::Vector) -> u16;
    /// Clears the bits of each word that are not in `mask`.
    fn keep_bits(self, vector: Self::Vector, mask: u32) -> Self::Vector;
    /// Shifts each word left by 16, which turns the first bf16 of a pair into an f32.
    fn first_of_pair(self, pairs: Self::Vector) -> Self::Vector;
    /// Shifts each word left by 23, which turns its low bits into an exponent.
    fn to_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// Converts int8 `pairs` to an operand of [`Lanes::dot`]. If a pair takes two words, `word` says which of them
    /// to return.
    fn widen_int8(self, pairs: &Int8Pairs, word: usize) -> Self::Vector;
    /// Decodes a block of 12-bit weights into two vectors of bf16 pairs. The caller must still apply the block's
    /// patches.
    fn decode(self, block: &CodedBlock, table: &CodeTable) -> [Self::Vector; 2];

    /// Returns `vector` unchanged, but makes the compiler finish computing it before any later read. Without such
    /// barriers, the compiler interleaves independent work until it runs out of registers.
    #[inline(always)]
    fn compiler_barrier(self, vector: Self::Vector) -> Self::Vector {
        vector
    }

    /// `a × b + c`, rounded twice, since some processors cannot fuse it.
    #[inline(always)]
    fn mul_then_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.add(self.mul(a, b), c)
    }

    /// The words that an even number of matmul inputs take.
    #[inline(always)]
    fn words(inputs: usize) -> usize {
        if Self::PAIRED { inputs / 2 } else { inputs }
    }

    #[inline(always)]
    fn second_of_pair(self, pairs: Self::Vector) -> Self::Vector {
        self.keep_bits(pairs, 0xffff_0000)
    }

    #[inline(always)]
    fn to_line(self, vector: Self::Vector) -> Line {
        let mut line = [0.0; LANES];
        self.store(&mut line, vector);
        line
    }

    /// The sum of the lanes, added in the same tree order in every set.
    #[inline(always)]
    fn total(self, vector: Self::Vector) -> f32 {
        fold(self, vector, Join::Sum)
    }

    /// The greatest lane. A NaN may or may not be chosen.
    #[inline(always)]
    fn greatest(self, vector: Self::Vector) -> f32 {
        fold(self, vector, Join::Greatest)
    }

    /// 2 to the power of `x`, for `x` up to 127, within 3 parts in 10⁷. It is exactly 1 at 0, exactly
    /// 0 from -127 down to minus infinity, and NaN at NaN.
    #[inline(always)]
    fn exp2(self, x: Self::Vector) -> Self::Vector {
        // The extra 127 is the bias of an f32's exponent, so the low bits of the rounded sum are the exponent of 2
        // to that power.
        const BIASED_ROUNDER: f32 = ROUNDER + 127.0;
        // The minimax fit of 2^f over ±½ whose constant term is 1.
        #[expect(clippy::approx_constant, reason = "the fit moves it slightly from ln 2")]
        const FIT: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
        let x = self.max(self.splat(-127.0), x);
        let rounded = self.add(x, self.splat(BIASED_ROUNDER));
        let fraction = self.sub(x, self.sub(rounded, self.splat(BIASED_ROUNDER)));
        let mut power = self.splat(FIT[0]);
        for coefficient in &FIT[1..] {
            power = self.mul_then_add(power, fraction, self.splat(*coefficient));
        }
        self.mul(power, self.to_exponent(rounded))
    }
}

#[derive(Clone, Copy)]
enum Join {
    Sum,
    Greatest,
}

/// Reduces `vector` to one number by joining its two halves, then the halves of the result, and so on. The steps
/// are written out, since a loop would be compiled to branches and scalar code.
#[inline(always)]
fn fold<L: Lanes>(lanes: L, vector: L::Vector, join: Join) -> f32 {
    #[inline(always)]
    fn halve<L: Lanes, const HALF: usize>(lanes: L, vector: L::Vector, join: Join) -> L::Vector {
        let mut line = lanes.to_line(vector);
        for lane in 0..HALF {
            line[lane] = line[lane + HALF];
        }
        match join {
            Join::Sum => lanes.add(vector, lanes.load(&line)),
            Join::Greatest => lanes.max(vector, lanes.load(&line)),
        }
    }
    let vector = halve::<L, 8>(lanes, vector, join);
    let vector = halve::<L, 4>(lanes, vector, join);
    let vector = halve::<L, 2>(lanes, vector, join);
    lanes.to_line(halve::<L, 1>(lanes, vector, join))[0]
}

/// `values`, whose length is a multiple of 16, as lines.
#[inline(always)]
pub(crate) fn lines(values: &[f32]) -> &[Line] {
    values.as_chunks().0
}

/// `values`, whose length is a multiple of 16, as lines.
#[inline(always)]
pub(crate) fn lines_mut(values: &mut [f32]) -> &mut [Line] {
    values.as_chunks_mut().0
}

/// Does what `array::map` does, but is always inlined, and so becomes vector instructions.
#[inline(always)]
pub(crate) fn line_of<T: Copy>(items: [T; LANES], convert: impl Fn(T) -> f32) -> Line {
    let mut line = [0.0; LANES];
    for lane in 0..LANES {
        line[lane] = convert(items[lane]);
    }
    line
}

/// Prefetches the line at `address` into the first-level cache. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Prefetches the line at `address` into the second-level cache. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    fn exp2(kernels: Kernels, x: f32) -> f32 {
        with_lanes!(kernels, |lanes| lanes.to_line(lanes.exp2(lanes.splat(x)))[5])
    }

    #[test]
    fn exp2_is_accurate_over_its_range() {
        for kernels in Kernels::under_test() {
            for x in (-12_500..12_700).map(|step| step as f32 * 0.01) {
                let error = f64::from(exp2(kernels, x)) / f64::from(x).exp2() - 1.0;
                assert!(error.abs() < 3e-7, "{kernels:?}: 2^{x} is off by {error}");
            }
        }
    }

    #[test]
    fn every_set_rounds_inputs_to_the_nearest_bf16_and_tiny_ones_to_zero() {
        // Each bf16 with its neighbours and the ties between them, but for NaNs that no arithmetic makes.
        let lows = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        let all = (0..=0xffff_u32).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)));
        let values: Vec<f32> = all.map(|value| if value.is_nan() { -f32::NAN } else { value }).collect();
        for kernels in Kernels::under_test() {
            for line in lines(&values) {
                let found = with_lanes!(kernels, |lanes| rounded(lanes, line));
                for (value, found) in line.iter().zip(found) {
                    let wanted =
                        if value.abs() < operand::LEAST { bf16::ZERO } else { bf16::from_f32(*value) };
                    let agrees = found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan();
                    assert!(agrees, "{kernels:?}: {value:e} became {found:e}");
                }
            }
        }
    }

    fn rounded<L: Lanes>(lanes: L, line: &Line) -> [bf16; LANES] {
        let mut words = [0.0; LANES];
        lanes.store_inputs(&mut words, lanes.load(line));
        let halves: [u16; 2 * LANES] = bytemuck::cast(words);
        std::array::from_fn(|lane| bf16::from_bits(halves[if L::PAIRED { lane } else { 2 * lane + 1 }]))
    }

    #[test]
    fn exp2_is_exact_where_masking_needs_it() {
        for kernels in Kernels::under_test() {
            assert_eq!(
                [0.0, -127.0, -1e30, f32::NEG_INFINITY].map(|x| exp2(kernels, x)),
                [1.0, 0.0, 0.0, 0.0]
            );
            assert!(exp2(kernels, f32::NAN).is_nan());
        }
    }
}
