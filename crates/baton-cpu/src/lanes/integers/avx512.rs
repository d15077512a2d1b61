//! The integer instructions of AVX-512, and VNNI where the processor has it.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::lanes::avx512::Avx512;

fn has_vnni() -> bool {
    is_x86_feature_detected!("avx512vnni")
}

/// VNNI's dot product of bytes. It is in assembly, since the intrinsic would need a second copy of every caller,
/// compiled with VNNI enabled.
///
/// # Safety
/// The processor has VNNI.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vpdpbusd(mut sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
    // SAFETY: guaranteed by the caller.
    unsafe {
        asm!(
            "vpdpbusd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) weights, in(zmm_reg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Implements `Integers` with whichever intrinsics are in scope, so that tests can run this code on a software
/// model of them.
macro_rules! avx512_integers {
    ($name:ident) => {
        use $crate::lanes::integers::{Dot, Integers};

        impl<const BF16: bool> Integers<__m512> for $name<BF16> {
            // The set with BF16 is detected only together with VNNI.
            const DOTS: &'static [Dot] =
                if BF16 { &[Dot::Unsigned] } else { &[Dot::Unsigned, Dot::Small, Dot::Signed] };
            const HOLDS_TWO_PANELS: bool = true;

            #[inline(always)]
            fn has_dot(self, dot: Dot) -> bool {
                dot != Dot::Unsigned || BF16 || has_vnni()
            }

            #[inline(always)]
            unsafe fn dot_bytes(self, dot: Dot, sums: __m512, weights: __m512, inputs: __m512) -> __m512 {
                match dot {
                    Dot::Unsigned => avx512_integers!(@ |sums, weights, inputs| vpdpbusd(sums, weights, inputs)),
                    Dot::Small => avx512_integers!(@ |sums, weights, inputs| {
                        _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, inputs))
                    }),
                    Dot::Signed => {
                        // With the weights' signs moved to the inputs, two products are at most
                        // 2 × 128 × 127, and do not saturate.
                        let halves = avx512_integers!(@ |weights, inputs| {
                            let is_negative = _mm512_movepi8_mask(weights);
                            let inputs = _mm512_mask_sub_epi8(inputs, is_negative, _mm512_set1_epi8(0), inputs);
                            _mm512_maddubs_epi16(_mm512_abs_epi8(weights), inputs)
                        });
                        self.add_halves(sums, halves)
                    }
                }
            }

            #[inline(always)]
            fn add_halves(self, sums: __m512, halves: __m512) -> __m512 {
                avx512_integers!(@ |sums, halves| {
                    _mm512_add_epi32(sums, _mm512_madd_epi16(halves, _mm512_set1_epi32(0x0001_0001)))
                })
            }

            #[inline(always)]
            fn dot_halves(self, a: __m512, b: __m512) -> __m512 {
                avx512_integers!(@ |a, b| _mm512_madd_epi16(a, b))
            }

            #[inline(always)]
            fn to_floats(self, words: __m512) -> __m512 {
                avx512_integers!(@ |words| _mm512_castps_si512(_mm512_cvtepi32_ps(words)))
            }

            #[inline(always)]
            fn low_bytes(self, words: __m512) -> [u8; 16] {
                // SAFETY: `self` proves the instruction set.
                bytemuck::cast(unsafe { _mm512_cvtepi32_epi8(_mm512_castps_si512(words)) })
            }

            #[inline(always)]
            fn widen_f16(self, bytes: &[u8; 32]) -> __m512 {
                // SAFETY: `self` proves the instruction set, and the reference has the size that is read.
                unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast())) }
            }

            #[inline(always)]
            fn shift_left(self, words: __m512, bits: i32) -> __m512 {
                avx512_integers!(@ |words| _mm512_sllv_epi32(words, _mm512_set1_epi32(bits)))
            }

            #[inline(always)]
            fn shift_right(self, words: __m512, bits: i32) -> __m512 {
                avx512_integers!(@ |words| _mm512_srlv_epi32(words, _mm512_set1_epi32(bits)))
            }

            #[inline(always)]
            fn xor(self, a: __m512, b: __m512) -> __m512 {
                avx512_integers!(@ |a, b| _mm512_xor_si512(a, b))
            }

            #[inline(always)]
            fn limit_bytes(self, bytes: __m512, limit: u8) -> __m512 {
                avx512_integers!(@ |bytes| _mm512_min_epu8(bytes, _mm512_set1_epi8(limit.cast_signed())))
            }

            #[inline(always)]
            fn look_up(self, table: &[u8; 16], indices: __m512) -> __m512 {
                avx512_integers!(@ |indices| {
                    _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
                })
            }
        }
    };
    // Evaluates `$body` on the named vectors, as integers.
    (@ |$($vector:ident),*| $body:expr) => {
        // SAFETY: `self` proves the instruction set, and pointers come from references of the size that is read.
        unsafe {
            $(let $vector = _mm512_castps_si512($vector);)*
            _mm512_castsi512_ps($body)
        }
    };
}

#[cfg(test)]
pub(in crate::lanes) use avx512_integers;

avx512_integers!(Avx512);
