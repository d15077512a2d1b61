//! The integer instructions of AVX2, and AVX-VNNI where the processor has it.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Dot, Integers};
use crate::lanes::avx2::{Avx2, Halves};

/// Evaluates `$body` for each half of the named vectors, as integers.
macro_rules! each_half {
    (|$($vector:ident),*| $body:expr) => {
        [each_half!(0, $($vector),* => $body), each_half!(1, $($vector),* => $body)]
    };
    ($half:literal, $($vector:ident),* => $body:expr) => {
        // SAFETY: `self` proves the instruction set, and any bits are valid for the transmuted types.
        unsafe {
            $(let $vector = _mm256_castps_si256($vector[$half]);)*
            _mm256_castsi256_ps($body)
        }
    };
}

/// VNNI's dot product of bytes. It is in assembly, since the intrinsic would need a second copy of every caller,
/// compiled with VNNI enabled.
///
/// # Safety
/// The processor has AVX-VNNI.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn vpdpbusd(mut sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
    // SAFETY: guaranteed by the caller.
    unsafe {
        asm!(
            "{{vex}} vpdpbusd {}, {}, {}",
            inout(ymm_reg) sums, in(ymm_reg) weights, in(ymm_reg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Integers<Halves> for Avx2 {
    const DOTS: &'static [Dot] = &[Dot::Unsigned, Dot::Small, Dot::Signed];

    #[inline(always)]
    fn has_dot(self, dot: Dot) -> bool {
        dot != Dot::Unsigned || is_x86_feature_detected!("avxvnni")
    }

    #[inline(always)]
    unsafe fn dot_bytes(self, dot: Dot, sums: Halves, weights: Halves, inputs: Halves) -> Halves {
        match dot {
            Dot::Unsigned => each_half!(|sums, weights, inputs| vpdpbusd(sums, weights, inputs)),
            Dot::Small => {
                each_half!(|sums, weights, inputs| _mm256_add_epi16(
                    sums,
                    _mm256_maddubs_epi16(weights, inputs)
                ))
            }
            Dot::Signed => {
                // With the weights' signs moved to the inputs, two products are at most 2 × 128 × 127,
                // and do not saturate.
                let halves = each_half!(|weights, inputs| {
                    _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights))
                });
                self.add_halves(sums, halves)
            }
        }
    }

    #[inline(always)]
    fn add_halves(self, sums: Halves, halves: Halves) -> Halves {
        each_half!(|sums, halves| _mm256_add_epi32(sums, _mm256_madd_epi16(halves, _mm256_set1_epi16(1))))
    }

    #[inline(always)]
    fn dot_halves(self, a: Halves, b: Halves) -> Halves {
        each_half!(|a, b| _mm256_madd_epi16(a, b))
    }

    #[inline(always)]
    fn to_floats(self, words: Halves) -> Halves {
        each_half!(|words| _mm256_castps_si256(_mm256_cvtepi32_ps(words)))
    }

    #[inline(always)]
    fn low_bytes(self, words: Halves) -> [u8; 16] {
        let [low, high] = each_half!(|words| _mm256_and_si256(words, _mm256_set1_epi32(0xff)));
        // SAFETY: `self` proves the instruction set, and any bits are valid for the transmuted type.
        unsafe {
            let halves = _mm256_packus_epi32(_mm256_castps_si256(low), _mm256_castps_si256(high));
            // Packing works within 128 bits, so the words are put back in order.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
            let bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(halves, halves), order);
            transmute::<__m128i, [u8; 16]>(_mm256_castsi256_si128(bytes))
        }
    }

    #[inline(always)]
    fn widen_f16(self, bytes: &[u8; 32]) -> Halves {
        // SAFETY: `self` proves the instruction set, and any bits are valid for the transmuted type.
        unsafe {
            let [low, high] = transmute::<[u8; 32], [__m128i; 2]>(*bytes);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
    }

    #[inline(always)]
    fn shift_left(self, words: Halves, bits: i32) -> Halves {
        each_half!(|words| _mm256_sllv_epi32(words, _mm256_set1_epi32(bits)))
    }

    #[inline(always)]
    fn shift_right(self, words: Halves, bits: i32) -> Halves {
        each_half!(|words| _mm256_srlv_epi32(words, _mm256_set1_epi32(bits)))
    }

    #[inline(always)]
    fn xor(self, a: Halves, b: Halves) -> Halves {
        each_half!(|a, b| _mm256_xor_si256(a, b))
    }

    #[inline(always)]
    fn limit_bytes(self, bytes: Halves, limit: u8) -> Halves {
        each_half!(|bytes| _mm256_min_epu8(bytes, _mm256_set1_epi8(limit.cast_signed())))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], indices: Halves) -> Halves {
        each_half!(|indices| {
            let table = _mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(*table));
            _mm256_shuffle_epi8(table, indices)
        })
    }
}
