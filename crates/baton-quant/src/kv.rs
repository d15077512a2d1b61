//! How keys and values are stored in the cache.

use half::bf16;

/// The form of one token's key or value in one head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum KvEncoding {
    /// Two bytes for each element.
    #[default]
    Bf16,
    /// A signed byte for each element, and one bf16 scale for all of them. No token shares a scale with another,
    /// so its bits are its own.
    Int8,
}

impl KvEncoding {
    /// What fingerprints call it, so it never changes.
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

    /// The scale of an [`Self::Int8`] head whose largest element has this size. It is rounded up, so that no
    /// code passes 127.
    #[inline]
    pub fn int8_scale(largest: f32) -> bf16 {
        bf16::from_bits(((largest / 127.0).to_bits().saturating_add(0xffff) >> 16) as u16)
    }

    /// Replaces the elements of a head by what [`Self::Int8`] would give back for them.
    pub fn round_to_int8(head: &mut [f32]) {
        let largest = head.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let scale = Self::int8_scale(largest).to_f32();
        if scale != 0.0 {
            head.iter_mut().for_each(|value| *value = (*value / scale).round_ties_even() * scale);
        }
    }
}
