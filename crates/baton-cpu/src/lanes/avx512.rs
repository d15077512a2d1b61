//! AVX-512, with and without BF16: a vector is one of the thirty-two 512-bit registers.

use std::arch::asm;
use std::arch::x86_64::*;

/// With `BF16`, one instruction multiplies a pair of inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub(crate) fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let newer = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vnni");
        (base && (!BF16 || newer)).then_some(Self(()))
    }

    #[inline(always)]
    fn barrier(self, vector: __m512) -> __m512 {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn barrier(mut vector: __m512) -> __m512 {
            // SAFETY: the assembly has no instructions.
            unsafe { asm!("/* {} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
            vector
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { barrier(vector) }
    }

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn avx512_bf16<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { if BF16 { avx512_bf16(work) } else { avx512(work) } }
    }
}

/// Implements `Lanes` with whichever intrinsics are in scope, so that tests can run this very code on
/// a software model of them.
macro_rules! avx512_lanes {
    ($name:ident) => {
        use std::mem::transmute;

        use $crate::lanes::{Int8Pairs, Lanes, Line, TILE_ROWS, operand};
        use $crate::lanes::twelve_bit::{CodedBlock, CodeTable};

        impl<const BF16: bool> Lanes for $name<BF16> {
            type Vector = __m512;

            const PAIRED: bool = BF16;
            const TILE_PANELS: [usize; TILE_ROWS] = [4; TILE_ROWS];

            #[inline(always)]
            fn enter<T>(self, work: impl FnOnce() -> T) -> T {
                self.enable(work)
            }

            #[inline(always)]
            fn compiler_barrier(self, vector: __m512) -> __m512 {
                self.barrier(vector)
            }

            avx512_lanes! { @methods
                splat(value: f32) -> __m512 = _mm512_set1_ps(value);
                load(from: &Line) -> __m512 = _mm512_loadu_ps(from.as_ptr());
                store(to: &mut Line, vector: __m512) -> () = _mm512_storeu_ps(to.as_mut_ptr(), vector);
                add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
                sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
                mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
                div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
                max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
                min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
                at_least(a: __m512, b: __m512) -> u16 = _mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b);
                keep_bits(vector: __m512, mask: u32) -> __m512 =
                    _mm512_and_ps(vector, _mm512_set1_ps(f32::from_bits(mask)));
                first_of_pair(pairs: __m512) -> __m512 =
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(pairs)));
                to_exponent(vector: __m512) -> __m512 =
                    _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)));
                dot(sums: __m512, a: __m512, b: __m512) -> __m512 = if BF16 {
                    _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
                } else {
                    _mm512_fmadd_ps(a, b, sums)
                };
                store_inputs(to: &mut [f32], vector: __m512) -> () = {
                    let is_tiny = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(_mm512_abs_ps(vector), _mm512_set1_ps(operand::LEAST));
                    let vector = _mm512_maskz_mov_ps(!is_tiny, vector);
                    if BF16 {
                        to[..8].copy_from_slice(&transmute::<__m256bh, [f32; 8]>(_mm512_cvtneps_pbh(vector)));
                    } else {
                        let bits = _mm512_castps_si512(vector);
                        let is_odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                        let bits = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), is_odd);
                        let rounded = _mm512_and_si512(bits, _mm512_set1_epi32(!0xffff));
                        _mm512_storeu_ps(to[..16].as_mut_ptr(), _mm512_castsi512_ps(rounded));
                    }
                };
                widen_int8(pairs: &Int8Pairs, word: usize) -> __m512 = {
                    let first = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(pairs[0].as_ptr().cast())));
                    let second = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(pairs[1].as_ptr().cast())));
                    if BF16 {
                        // The low half of each word is zero, since a code has at most seven significant bits.
                        let first = _mm512_srli_epi32::<16>(_mm512_castps_si512(first));
                        _mm512_or_ps(_mm512_castsi512_ps(first), second)
                    } else {
                        [first, second][word]
                    }
                };
                decode(block: &CodedBlock, table: &CodeTable) -> [__m512; 2] = {
                    let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
                    let codes = _mm512_broadcast_i64x4(_mm256_loadu_si256(block.codes.as_ptr().cast()));
                    let codes = _mm512_srlv_epi64(codes, transmute::<[u64; 8], __m512i>([0, 0, 0, 0, 4, 4, 4, 4]));
                    let high = _mm512_shuffle_epi8(table, _mm512_and_si512(codes, _mm512_set1_epi8(15)));
                    let low = _mm512_loadu_si512(block.low.as_ptr().cast());
                    [
                        _mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high)),
                        _mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high)),
                    ]
                };
            }
        }
    };
    (@methods $($method:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves the instruction set, pointers come from references of the size that
            // is read or written, and any bits are valid for the transmuted types.
            unsafe { $body }
        }
    )*};
}

#[cfg(test)]
pub(super) use avx512_lanes;

avx512_lanes!(Avx512);
