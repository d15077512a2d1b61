//! The values that dot products multiply: bf16, and either zero or at least [`LEAST`] in magnitude.
//!
//! The product of two of them is exact in f32 unless it overflows, so it makes no difference whether a
//! multiply-add is fused. Every product and every sum of products is also a multiple of 2⁻¹²⁶, and so never
//! a denormal, which `vdpbf16ps` would flush to zero where other instructions keep it.

/// 2⁻⁵⁶. The last bit of a bf16 this large is worth 2⁻⁶³.
pub(crate) const LEAST: f32 = f32::from_bits((127 - 56) << 23);

/// Rounds `value` to an operand, and returns its bf16 bits. It rounds to nearest, ties to even, without a branch.
#[inline(always)]
pub(crate) fn round(value: f32) -> u16 {
    let bits = if value.abs() < LEAST { 0 } else { value.to_bits() };
    let bits = if value.is_nan() { 0x7fc0_0000 } else { bits + 0x7fff + (bits >> 16 & 1) };
    (bits >> 16) as u16
}

/// Turns a bf16 weight into an operand. A tiny weight becomes a zero of the same sign, since the matrix may also be
/// read as an embedding table.
#[inline(always)]
pub(crate) fn of_weight(bits: u16) -> u16 {
    if bits & 0x7fff < (LEAST.to_bits() >> 16) as u16 { bits & 0x8000 } else { bits }
}

/// The value of a bf16's bits.
#[inline(always)]
pub(crate) fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}
