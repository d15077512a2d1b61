//! NEON with the dot product extension: a vector is four of the thirty-two 128-bit registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::twelve_bit::{CodeTable, CodedBlock};
use super::{Int8Pairs, Lanes, Line, TILE_ROWS, operand};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

pub(super) type Quarters = [float32x4_t; 4];

/// Evaluates `$body` for `$quarter` = 0 to 3.
macro_rules! quarters {
    (|$quarter:ident| $body:expr) => {
        quarters!($quarter in [0, 1, 2, 3] => $body)
    };
    ($quarter:ident in [$($index:literal),*] => $body:expr) => {
        // SAFETY: `self` proves the instruction set, and pointers come from references of the size that is used.
        unsafe {
            [$({
                let $quarter: usize = $index;
                $body
            }),*]
        }
    };
}

/// Evaluates `$body` for each quarter of the named vectors, as unsigned words.
macro_rules! wordwise {
    (|$($vector:ident),*| $body:expr) => {
        $crate::lanes::neon::quarters!(|quarter| {
            $(let $vector = vreinterpretq_u32_f32($vector[quarter]);)*
            vreinterpretq_f32_u32($body)
        })
    };
}

pub(super) use quarters;
pub(super) use wordwise;

macro_rules! lanewise {
    ($($name:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: Quarters, b: Quarters) -> Quarters {
            quarters!(|quarter| $intrinsic(a[quarter], b[quarter]))
        }
    )*};
}

impl Lanes for Neon {
    type Vector = Quarters;

    const TILE_PANELS: [usize; TILE_ROWS] = [2, 2, 1, 1, 1, 1];
    const DECODING_PANELS: [usize; TILE_ROWS] = [2, 1, 1, 1, 1, 1];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod")]
        fn neon<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { neon(work) }
    }

    lanewise! { add: vaddq_f32, sub: vsubq_f32, mul: vmulq_f32, div: vdivq_f32 }

    // NEON's own maximum and minimum treat NaN and the two zeros differently from the other sets, so these compare
    // and select.
    #[inline(always)]
    fn max(self, a: Quarters, b: Quarters) -> Quarters {
        quarters!(|quarter| vbslq_f32(vcgtq_f32(a[quarter], b[quarter]), a[quarter], b[quarter]))
    }

    #[inline(always)]
    fn min(self, a: Quarters, b: Quarters) -> Quarters {
        quarters!(|quarter| vbslq_f32(vcltq_f32(a[quarter], b[quarter]), a[quarter], b[quarter]))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Quarters {
        quarters!(|_quarter| vdupq_n_f32(value))
    }

    #[inline(always)]
    fn load(self, from: &Line) -> Quarters {
        quarters!(|quarter| vld1q_f32(from.as_ptr().add(4 * quarter)))
    }

    #[inline(always)]
    fn store(self, to: &mut Line, vector: Quarters) {
        quarters!(|quarter| vst1q_f32(to.as_mut_ptr().add(4 * quarter), vector[quarter]));
    }

    #[inline(always)]
    fn dot(self, sums: Quarters, a: Quarters, b: Quarters) -> Quarters {
        quarters!(|quarter| vfmaq_f32(sums[quarter], a[quarter], b[quarter]))
    }

    #[inline(always)]
    fn store_inputs(self, to: &mut [f32], vector: Quarters) {
        let rounded = wordwise!(|vector| {
            let is_tiny = vcaltq_f32(vreinterpretq_f32_u32(vector), vdupq_n_f32(operand::LEAST));
            let bits = vbicq_u32(vector, is_tiny);
            let is_odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), is_odd)
        });
        self.store(&mut to.as_chunks_mut().0[0], self.keep_bits(rounded, 0xffff_0000));
    }

    #[inline(always)]
    fn at_least(self, a: Quarters, b: Quarters) -> u16 {
        let bits = quarters!(|quarter| {
            let lane_bits = vld1q_u32([1, 2, 4, 8].as_ptr());
            vaddvq_u32(vandq_u32(vcgeq_f32(a[quarter], b[quarter]), lane_bits)) << (4 * quarter)
        });
        (bits[0] | bits[1] | bits[2] | bits[3]) as u16
    }

    #[inline(always)]
    fn keep_bits(self, vector: Quarters, mask: u32) -> Quarters {
        wordwise!(|vector| vandq_u32(vector, vdupq_n_u32(mask)))
    }

    #[inline(always)]
    fn first_of_pair(self, pairs: Quarters) -> Quarters {
        wordwise!(|pairs| vshlq_n_u32::<16>(pairs))
    }

    #[inline(always)]
    fn to_exponent(self, vector: Quarters) -> Quarters {
        wordwise!(|vector| vshlq_n_u32::<23>(vector))
    }

    #[inline(always)]
    fn widen_int8(self, pairs: &Int8Pairs, word: usize) -> Quarters {
        quarters!(|quarter| {
            let codes = vmovl_s8(vld1_s8(pairs[word].as_ptr().add(quarter / 2 * 8)));
            vcvtq_f32_s32(if quarter.is_multiple_of(2) {
                vmovl_s16(vget_low_s16(codes))
            } else {
                vmovl_high_s16(codes)
            })
        })
    }

    #[inline(always)]
    fn compiler_barrier(self, [mut a, mut b, mut c, mut d]: Quarters) -> Quarters {
        // SAFETY: the assembly has no instructions.
        unsafe {
            asm!(
                "/* {:v} {:v} {:v} {:v} */",
                inout(vreg) a, inout(vreg) b, inout(vreg) c, inout(vreg) d,
                options(nostack, preserves_flags),
            );
        }
        [a, b, c, d]
    }

    #[inline(always)]
    fn decode(self, block: &CodedBlock, table: &CodeTable) -> [Quarters; 2] {
        let low = quarters!(|quarter| vld1q_u8(block.low.as_ptr().add(16 * quarter)));
        let high = quarters!(|quarter| {
            let codes = vld1q_u8(block.codes.as_ptr().add(quarter % 2 * 16));
            let codes = if quarter < 2 { vandq_u8(codes, vdupq_n_u8(15)) } else { vshrq_n_u8::<4>(codes) };
            vqtbl1q_u8(vld1q_u8(table.as_ptr()), codes)
        });
        [
            quarters!(|quarter| vreinterpretq_f32_u8(vzip1q_u8(low[quarter], high[quarter]))),
            quarters!(|quarter| vreinterpretq_f32_u8(vzip2q_u8(low[quarter], high[quarter]))),
        ]
    }
}
