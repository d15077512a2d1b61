//! How keys and values are stored in the cache.

use half::bf16;

/// The form of one token's key or value in one head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum KvEncoding {
    /// Two bytes for each element.
    #[default]
    Bf16,
    /// A signed byte for each element, and one bf16 scale for the whole head. No two tokens share a scale, so a
    /// token's bits do not depend on its neighbours.
    Int8,
}

impl KvEncoding {
    /// The encoding's name. Fingerprints contain it, so it must never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }

    /// The size of one element, without the scale.
    pub fn element_bytes(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::Int8 => 1,
        }
    }

    /// The size of one key or one value.
    pub fn head_bytes(self, head_size: usize) -> usize {
        let scale_bytes = if self == Self::Int8 { 2 } else { 0 };
        head_size * self.element_bytes() + scale_bytes
    }

    /// The scale for an [`Self::Int8`] head in which `largest` is the greatest magnitude. It is rounded up, so that
    /// no code exceeds 127.
    #[inline]
    pub fn int8_scale(largest: f32) -> bf16 {
        bf16::from_bits(((largest / 127.0).to_bits().saturating_add(0xffff) >> 16) as u16)
    }

    /// Rounds the elements of a head to the values that storing them as [`Self::Int8`] would give.
    pub fn round_to_int8(head: &mut [f32]) {
        let largest = head.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let scale = Self::int8_scale(largest).to_f32();
        if scale != 0.0 {
            head.iter_mut().for_each(|value| *value = (*value / scale).round_ties_even() * scale);
        }
    }
}
