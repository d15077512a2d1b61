//! The integer instructions of NEON, with its signed dot product.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Dot, Integers};
use crate::lanes::neon::{Neon, Quarters, quarters, wordwise};

/// The signed dot product of bytes. It is in assembly, since Rust has no stable intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches nothing but its registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Integers<Quarters> for Neon {
    const DOTS: &'static [Dot] = &[Dot::Signed];

    #[inline(always)]
    unsafe fn dot_bytes(self, _: Dot, sums: Quarters, weights: Quarters, inputs: Quarters) -> Quarters {
        wordwise!(|sums, weights, inputs| sdot(sums, weights, inputs))
    }

    #[inline(always)]
    fn dot_halves(self, a: Quarters, b: Quarters) -> Quarters {
        wordwise!(|a, b| {
            let a = vreinterpretq_s16_u32(a);
            let b = vreinterpretq_s16_u32(b);
            vreinterpretq_u32_s32(vpaddq_s32(
                vmull_s16(vget_low_s16(a), vget_low_s16(b)),
                vmull_high_s16(a, b),
            ))
        })
    }

    #[inline(always)]
    fn to_floats(self, words: Quarters) -> Quarters {
        quarters!(|quarter| vcvtq_f32_s32(vreinterpretq_s32_f32(words[quarter])))
    }

    #[inline(always)]
    fn low_bytes(self, words: Quarters) -> [u8; 16] {
        let [a, b, c, d] = quarters!(|quarter| vreinterpretq_u8_f32(words[quarter]));
        // SAFETY: `self` proves the instruction set, and any bits are valid for the transmuted type.
        unsafe { transmute::<uint8x16_t, [u8; 16]>(vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d))) }
    }

    #[inline(always)]
    fn widen_f16(self, bytes: &[u8; 32]) -> Quarters {
        quarters!(|quarter| {
            let halves = vld1_u8(bytes.as_ptr().add(8 * quarter));
            let floats: float32x4_t;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
            floats
        })
    }

    #[inline(always)]
    fn shift_left(self, words: Quarters, bits: i32) -> Quarters {
        wordwise!(|words| vshlq_u32(words, vdupq_n_s32(bits)))
    }

    #[inline(always)]
    fn shift_right(self, words: Quarters, bits: i32) -> Quarters {
        wordwise!(|words| vshlq_u32(words, vdupq_n_s32(-bits)))
    }

    #[inline(always)]
    fn xor(self, a: Quarters, b: Quarters) -> Quarters {
        wordwise!(|a, b| veorq_u32(a, b))
    }

    #[inline(always)]
    fn limit_bytes(self, bytes: Quarters, limit: u8) -> Quarters {
        wordwise!(|bytes| vreinterpretq_u32_u8(vminq_u8(vreinterpretq_u8_u32(bytes), vdupq_n_u8(limit))))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], indices: Quarters) -> Quarters {
        wordwise!(|indices| {
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(indices)))
        })
    }
}
