//! AVX2 with FMA and F16C: a vector is two of the sixteen 256-bit registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::twelve_bit::{CodeTable, CodedBlock};
use super::{Int8Pairs, Lanes, Line, TILE_ROWS, operand};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let floats = is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (is_x86_feature_detected!("avx2") && floats).then_some(Self(()))
    }
}

pub(super) type Halves = [__m256; 2];

/// Evaluates `$body` for `$half` = 0 and 1.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        // SAFETY: `self` proves the instruction set, and pointers come from references to whole lines.
        unsafe {
            [
                {
                    let $half = 0;
                    $body
                },
                {
                    let $half = 1;
                    $body
                },
            ]
        }
    };
}

macro_rules! lanewise {
    ($($name:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: Halves, b: Halves) -> Halves {
            halves!(|half| $intrinsic(a[half], b[half]))
        }
    )*};
}

impl Lanes for Avx2 {
    type Vector = Halves;

    const TILE_PANELS: [usize; TILE_ROWS] = [4, 2, 1, 1, 1, 1];
    const DECODING_PANELS: [usize; TILE_ROWS] = [4, 1, 1, 1, 1, 1];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { avx2(work) }
    }

    lanewise! {
        add: _mm256_add_ps,
        sub: _mm256_sub_ps,
        mul: _mm256_mul_ps,
        div: _mm256_div_ps,
        max: _mm256_max_ps,
        min: _mm256_min_ps
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Halves {
        halves!(|_half| _mm256_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, from: &Line) -> Halves {
        halves!(|half| _mm256_loadu_ps(from.as_ptr().add(8 * half)))
    }

    #[inline(always)]
    fn store(self, to: &mut Line, vector: Halves) {
        halves!(|half| _mm256_storeu_ps(to.as_mut_ptr().add(8 * half), vector[half]));
    }

    #[inline(always)]
    fn dot(self, sums: Halves, a: Halves, b: Halves) -> Halves {
        halves!(|half| _mm256_fmadd_ps(a[half], b[half], sums[half]))
    }

    #[inline(always)]
    fn store_inputs(self, to: &mut [f32], vector: Halves) {
        let magnitude = self.keep_bits(vector, 0x7fff_ffff);
        let rounded = halves!(|half| {
            let is_tiny = _mm256_cmp_ps::<_CMP_LT_OQ>(magnitude[half], _mm256_set1_ps(operand::LEAST));
            let bits = _mm256_castps_si256(_mm256_andnot_ps(is_tiny, vector[half]));
            let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd))
        });
        self.store(&mut to.as_chunks_mut().0[0], self.keep_bits(rounded, 0xffff_0000));
    }

    #[inline(always)]
    fn at_least(self, a: Halves, b: Halves) -> u16 {
        let [low, high] = halves!(|half| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a[half], b[half])));
        (low | high << 8) as u16
    }

    #[inline(always)]
    fn keep_bits(self, vector: Halves, mask: u32) -> Halves {
        halves!(|half| _mm256_and_ps(vector[half], _mm256_set1_ps(f32::from_bits(mask))))
    }

    #[inline(always)]
    fn first_of_pair(self, pairs: Halves) -> Halves {
        halves!(|half| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs[half]))))
    }

    #[inline(always)]
    fn to_exponent(self, vector: Halves) -> Halves {
        halves!(|half| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(vector[half]))))
    }

    #[inline(always)]
    fn widen_int8(self, pairs: &Int8Pairs, word: usize) -> Halves {
        halves!(|half| {
            let codes = _mm_loadl_epi64(pairs[word].as_ptr().add(8 * half).cast());
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes))
        })
    }

    #[inline(always)]
    fn compiler_barrier(self, vector: Halves) -> Halves {
        #[inline]
        #[target_feature(enable = "avx")]
        fn compiler_barrier([mut low, mut high]: Halves) -> Halves {
            // SAFETY: the assembly has no instructions.
            unsafe {
                asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nostack, preserves_flags))
            };
            [low, high]
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { compiler_barrier(vector) }
    }

    #[inline(always)]
    fn decode(self, block: &CodedBlock, table: &CodeTable) -> [Halves; 2] {
        let low = halves!(|half| _mm256_loadu_si256(block.low.as_ptr().add(32 * half).cast()));
        let high = halves!(|half| {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            let codes = _mm256_loadu_si256(block.codes.as_ptr().cast());
            let codes = if half == 0 { codes } else { _mm256_srli_epi16::<4>(codes) };
            _mm256_shuffle_epi8(table, _mm256_and_si256(codes, _mm256_set1_epi8(15)))
        });
        [
            halves!(|half| _mm256_castsi256_ps(_mm256_unpacklo_epi8(low[half], high[half]))),
            halves!(|half| _mm256_castsi256_ps(_mm256_unpackhi_epi8(low[half], high[half]))),
        ]
    }
}
