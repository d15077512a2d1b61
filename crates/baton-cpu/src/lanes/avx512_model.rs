//! The AVX-512 intrinsics that Baton uses, in software, so that AVX2 processors can test those kernel sets.
#![allow(non_camel_case_types, reason = "the types stand in for those of std::arch")]

use std::array::from_fn;
use std::cell::Cell;

use bytemuck::{Pod, cast};

use super::avx2::Avx2;
use super::avx512::avx512_lanes;
use super::integers::avx512::avx512_integers;

thread_local! {
    /// Makes this thread imitate a processor whose `vdpbf16ps` adds a pair's products in the other order.
    pub(crate) static ADDS_EVEN_FIRST: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Model<const BF16: bool>(());

impl<const BF16: bool> Avx512Model<BF16> {
    pub(crate) fn detect() -> Option<Self> {
        Avx2::detect().map(|_| Self(()))
    }

    fn barrier(self, vector: __m512) -> __m512 {
        vector
    }

    #[inline(never)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

avx512_lanes!(Avx512Model);
avx512_integers!(Avx512Model);

/// The model without BF16 imitates a Skylake, which has no VNNI.
fn has_vnni() -> bool {
    false
}

type __m512 = [f32; 16];
type __m512i = [u8; 64];
type __m512bh = [u16; 32];
type __m256bh = [u16; 16];

const _CMP_LT_OQ: i32 = 0x11;
const _CMP_GE_OQ: i32 = 0x1d;

/// Declares functions that are `unsafe`, as intrinsics are, and never inlined, which compiles quickly.
macro_rules! intrinsics {
    ($($name:ident $([$constant:ident: $kind:ty])? ($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(never)]
        #[target_feature(enable = "avx2,fma")]
        unsafe fn $name $(<const $constant: $kind>)? ($($argument: $type),*) -> $result {
            $body
        }
    )*};
}

intrinsics! {
    // SAFETY: as for the real intrinsic, the caller passes a pointer to that many bytes.
    _mm512_loadu_ps(from: *const f32) -> __m512 = unsafe { from.cast::<__m512>().read() };
    // SAFETY: as above.
    _mm512_storeu_ps(to: *mut f32, a: __m512) -> () = unsafe { to.cast::<__m512>().write(a) };
    // SAFETY: as above.
    _mm512_loadu_si512(from: *const __m512i) -> __m512i = unsafe { from.read() };
    // SAFETY: as above.
    _mm256_loadu_si256(from: *const [u8; 32]) -> [u8; 32] = unsafe { from.read() };
    // SAFETY: as above.
    _mm_loadu_si128(from: *const [u8; 16]) -> [u8; 16] = unsafe { from.read() };

    _mm512_set1_ps(a: f32) -> __m512 = [a; 16];
    _mm512_set1_epi8(a: i8) -> __m512i = [a as u8; 64];
    _mm512_set1_epi32(a: i32) -> __m512i = cast([a; 16]);
    _mm512_broadcast_i32x4(a: [u8; 16]) -> __m512i = cast([a; 4]);
    _mm512_broadcast_i64x4(a: [u8; 32]) -> __m512i = cast([a; 2]);
    _mm512_castps_si512(a: __m512) -> __m512i = cast(a);
    _mm512_castsi512_ps(a: __m512i) -> __m512 = cast(a);

    _mm512_add_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| a[j] + b[j]);
    _mm512_sub_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| a[j] - b[j]);
    _mm512_mul_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| a[j] * b[j]);
    _mm512_div_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| a[j] / b[j]);
    _mm512_max_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| if a[j] > b[j] { a[j] } else { b[j] });
    _mm512_min_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| if a[j] < b[j] { a[j] } else { b[j] });
    _mm512_fmadd_ps(a: __m512, b: __m512, c: __m512) -> __m512 = from_fn(|j| a[j].mul_add(b[j], c[j]));
    _mm512_cmp_ps_mask[PREDICATE: i32](a: __m512, b: __m512) -> u16 = {
        let holds = |j: usize| match PREDICATE {
            _CMP_LT_OQ => a[j] < b[j],
            _CMP_GE_OQ => a[j] >= b[j],
            _ => unreachable!("the model lacks this comparison"),
        };
        (0..16).map(|j| u16::from(holds(j)) << j).sum()
    };
    _mm512_abs_ps(a: __m512) -> __m512 = a.map(f32::abs);
    _mm512_maskz_mov_ps(mask: u16, a: __m512) -> __m512 = from_fn(|j| if mask >> j & 1 == 1 { a[j] } else { 0.0 });

    _mm512_and_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| f32::from_bits(a[j].to_bits() & b[j].to_bits()));
    _mm512_or_ps(a: __m512, b: __m512) -> __m512 = from_fn(|j| f32::from_bits(a[j].to_bits() | b[j].to_bits()));
    _mm512_cvtepi8_epi32(a: [u8; 16]) -> __m512i = cast(a.map(|byte| i32::from(byte as i8)));
    _mm512_cvtepi32_ps(a: __m512i) -> __m512 = cast::<_, [i32; 16]>(a).map(|word| word as f32);
    _mm512_and_si512(a: __m512i, b: __m512i) -> __m512i = from_fn(|j| a[j] & b[j]);
    _mm512_slli_epi32[COUNT: u32](a: __m512i) -> __m512i = cast(cast::<_, [u32; 16]>(a).map(|word| word << COUNT));
    _mm512_srli_epi32[COUNT: u32](a: __m512i) -> __m512i = cast(cast::<_, [u32; 16]>(a).map(|word| word >> COUNT));
    _mm512_add_epi32(a: __m512i, b: __m512i) -> __m512i = zip_as::<u32, 16>(a, b, u32::wrapping_add);
    _mm512_srlv_epi64(a: __m512i, counts: __m512i) -> __m512i = {
        let [a, counts]: [[u64; 8]; 2] = cast([a, counts]);
        cast::<[u64; 8], _>(from_fn(|j| if counts[j] < 64 { a[j] >> counts[j] } else { 0 }))
    };
    // The next three work within each 128-bit quarter.
    _mm512_shuffle_epi8(a: __m512i, b: __m512i) -> __m512i =
        from_fn(|j| if b[j] & 0x80 != 0 { 0 } else { a[(j & 0x30) + usize::from(b[j] & 15)] });
    _mm512_unpacklo_epi8(a: __m512i, b: __m512i) -> __m512i = from_fn(|j| [a, b][j % 2][(j & 0x30) + j % 16 / 2]);
    _mm512_unpackhi_epi8(a: __m512i, b: __m512i) -> __m512i = from_fn(|j| [a, b][j % 2][(j & 0x30) + 8 + j % 16 / 2]);

    _mm512_xor_si512(a: __m512i, b: __m512i) -> __m512i = from_fn(|j| a[j] ^ b[j]);
    _mm512_min_epu8(a: __m512i, b: __m512i) -> __m512i = from_fn(|j| a[j].min(b[j]));
    _mm512_abs_epi8(a: __m512i) -> __m512i = a.map(|byte| byte.cast_signed().unsigned_abs());
    _mm512_movepi8_mask(a: __m512i) -> u64 = (0..64).map(|j| u64::from(a[j] >> 7) << j).sum();
    _mm512_mask_sub_epi8(kept: __m512i, mask: u64, a: __m512i, b: __m512i) -> __m512i =
        from_fn(|j| if mask >> j & 1 == 1 { a[j].wrapping_sub(b[j]) } else { kept[j] });
    _mm512_sllv_epi32(a: __m512i, counts: __m512i) -> __m512i = zip_as::<u32, 16>(a, counts, u32::unbounded_shl);
    _mm512_srlv_epi32(a: __m512i, counts: __m512i) -> __m512i = zip_as::<u32, 16>(a, counts, u32::unbounded_shr);
    _mm512_add_epi16(a: __m512i, b: __m512i) -> __m512i = zip_as::<i16, 32>(a, b, i16::wrapping_add);
    _mm512_cvtepi32_epi8(a: __m512i) -> [u8; 16] = from_fn(|j| a[4 * j]);
    _mm512_cvtph_ps(a: [u8; 32]) -> __m512 = cast::<_, [u16; 16]>(a).map(|bits| half::f16::from_bits(bits).to_f32());
    _mm512_madd_epi16(a: __m512i, b: __m512i) -> __m512i = {
        let [a, b]: [[i16; 32]; 2] = cast([a, b]);
        let product = |j: usize| i32::from(a[j]) * i32::from(b[j]);
        cast::<[i32; 16], _>(from_fn(|j| product(2 * j).wrapping_add(product(2 * j + 1))))
    };
    // The next two multiply unsigned bytes by signed ones. The first saturates.
    _mm512_maddubs_epi16(a: __m512i, b: __m512i) -> __m512i = {
        let product = |j: usize| i16::from(a[j]) * i16::from(b[j].cast_signed());
        cast::<[i16; 32], _>(from_fn(|j| product(2 * j).saturating_add(product(2 * j + 1))))
    };
    vpdpbusd(sums: __m512i, a: __m512i, b: __m512i) -> __m512i = {
        let sums: [i32; 16] = cast(sums);
        let product = |j: usize| i32::from(a[j]) * i32::from(b[j].cast_signed());
        cast::<[i32; 16], _>(from_fn(|j| (4 * j..4 * j + 4).map(product).fold(sums[j], i32::wrapping_add)))
    };

    // Two fused multiply-adds, the odd element first. Denormals count as zero, going in and coming out.
    _mm512_dpbf16_ps(sums: __m512, a: __m512bh, b: __m512bh) -> __m512 = {
        let (mut sums, [a, b]): (_, [[u32; 16]; 2]) = (sums, cast([a, b]));
        for shift in if ADDS_EVEN_FIRST.get() { [16, 0] } else { [0, 16] } {
            for j in 0..16 {
                let element = |pair: u32| flush(f32::from_bits((pair << shift) & 0xffff_0000));
                sums[j] = flush(element(a[j]).mul_add(element(b[j]), flush(sums[j])));
            }
        }
        sums
    };
    // Rounds to nearest, ties to even. A denormal becomes zero, and a NaN becomes quiet.
    _mm512_cvtneps_pbh(a: __m512) -> __m256bh = a.map(|value| {
        let bits = flush(value).to_bits();
        if value.is_nan() { (bits >> 16) as u16 | 0x40 } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
    });
}

/// Treats `a` and `b` as `N` integers of type `T`, and applies `join` to each pair.
#[inline(always)]
fn zip_as<T: Pod, const N: usize>(a: __m512i, b: __m512i, join: impl Fn(T, T) -> T) -> __m512i
where
    [T; N]: Pod,
{
    let (a, b): ([T; N], [T; N]) = (cast(a), cast(b));
    cast::<[T; N], _>(from_fn(|j| join(a[j], b[j])))
}

#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0.0f32.copysign(value) } else { value }
}
