//! The integer instructions that products with quantized weights need in addition to [`Lanes`](super::Lanes).
//!
//! They treat a vector as sixteen 32-bit words, or as four bytes in each word. Integer arithmetic is exact, so
//! every kernel set and every [`Dot`] gives the same bits.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

/// An instruction sequence for the dot product of four weight bytes and four input bytes in each word. The inputs
/// are signed, and for [`Dot::Signed`] they are never −128.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dot {
    /// For unsigned weights. It is VNNI's one instruction.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has VNNI"))]
    Unsigned,
    /// For weights from 0 to [`Dot::SMALL_LIMIT`]. It keeps two 16-bit sums in each word.
    Small,
    /// For signed weights.
    Signed,
}

impl Dot {
    /// The largest weight for [`Dot::Small`]. A sum of sixteen products of this and 127 still fits in 16 bits.
    pub(crate) const SMALL_LIMIT: i32 = 16;

    /// Whether `dots` contains this one. It is `const`, so that a kernel set compiles only the kernels for its own
    /// `dots`.
    pub(crate) const fn is_among(self, dots: &[Self]) -> bool {
        match dots {
            [] => false,
            [first, rest @ ..] => *first as u8 == self as u8 || self.is_among(rest),
        }
    }
}

/// The integer instructions of a kernel set whose vector is `V`.
pub(crate) trait Integers<V>: Copy {
    /// The dot products that this set may have, the quickest first. The last must work for any weights.
    const DOTS: &'static [Dot];
    /// Whether the registers hold a block of weights for two panels at once, and not only for one.
    const HOLDS_TWO_PANELS: bool = false;

    /// Whether this processor has one of [`Self::DOTS`].
    #[inline(always)]
    fn has_dot(self, _: Dot) -> bool {
        true
    }

    /// Adds the four products of the bytes in each word of `weights` and `inputs` to `sums`. `dot` is a
    /// constant wherever this is inlined.
    ///
    /// # Safety
    /// [`Self::has_dot`] is true of `dot`.
    unsafe fn dot_bytes(self, dot: Dot, sums: V, weights: V, inputs: V) -> V;

    /// Adds the two sums that [`Dot::Small`] keeps in each word of `halves` to `sums`.
    fn add_halves(self, _sums: V, _halves: V) -> V {
        unreachable!("this set has no small dot product")
    }

    /// Multiplies the signed 16-bit halves of the words of `a` and `b`, and adds each word's two products.
    fn dot_halves(self, a: V, b: V) -> V;
    /// Converts each signed word, which is small enough to be exact.
    fn to_floats(self, words: V) -> V;
    /// The lowest byte of each word.
    fn low_bytes(self, words: V) -> [u8; 16];
    /// Converts sixteen little-endian f16.
    fn widen_f16(self, bytes: &[u8; 32]) -> V;
    fn shift_left(self, words: V, bits: i32) -> V;
    /// Shifts zeros in.
    fn shift_right(self, words: V, bits: i32) -> V;
    fn xor(self, a: V, b: V) -> V;
    /// Lowers each unsigned byte to at most `limit`.
    fn limit_bytes(self, bytes: V, limit: u8) -> V;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: V) -> V;
}
