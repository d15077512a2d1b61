//! Encodings: how the value of a quantized weight is computed from its bytes.

use std::fmt;

use float8::F8E4M3;
use half::{bf16, f16};

/// A weight is `code × scale + offset`. A group of neighbours in a row shares one scale and one offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Encoding {
    /// What each weight stores.
    pub codes: Codes,
    /// The weights in a group: 16, or a multiple of 32. A row's last group may be shorter.
    pub group: usize,
    /// How each group's scale is stored.
    pub scales: Scales,
    /// How each group's offset is stored.
    pub offsets: Offsets,
    /// Whether the columns are stored in a different order from the inputs. [`Packed::order`](crate::Packed::order)
    /// then gives that order.
    pub reordered: bool,
}

/// What is stored for each weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Codes {
    /// A signed byte, which may be −128.
    Int8,
    /// A float of 8 bits: E4M3.
    Fp8,
    /// Four bits that pick an entry of this table. Of two neighbours, the first is in a byte's low half.
    Nibbles([i8; 16]),
}

/// How each group's scale is stored. A stored offset has the same format. All formats are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scales {
    /// An f32.
    F32,
    /// An f16.
    F16,
    /// A bf16.
    Bf16,
    /// The exponent byte of an f32, so the scale is a power of two or zero.
    Exponent,
    /// An E4M3 byte, times an f32 factor for the whole row.
    Fp8,
    /// A signed byte, times an f32 factor for each 256 weights. The group must divide 256.
    Int8,
}

/// What is added to the weights of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Offsets {
    /// Nothing.
    None,
    /// A signed byte, the code that stands for zero. So the offset is `−zero × scale`.
    ZeroPoints,
    /// An offset in the same format as the scales. If the scales have factors, the offsets have their own.
    Stored,
}

impl Encoding {
    /// A [`Self::group`] so large that every row is a single group.
    pub const WHOLE_ROW: usize = 1 << 30;

    /// An encoding with no offsets, whose columns are not reordered.
    pub const fn new(codes: Codes, group: usize, scales: Scales) -> Self {
        Self { codes, group, scales, offsets: Offsets::None, reordered: false }
    }

    /// The number of groups in a row of `inputs` weights.
    pub fn groups(&self, inputs: usize) -> usize {
        inputs.div_ceil(self.group)
    }

    /// The size of a row of `inputs` weights.
    pub fn row_bytes(&self, inputs: usize) -> usize {
        self.sections(inputs).iter().sum()
    }

    /// The sizes of a [`Row`](crate::Row)'s fields, in the order in which they are stored.
    pub(crate) fn sections(&self, inputs: usize) -> [usize; 5] {
        let scales = self.groups(inputs) * self.scales.bytes();
        let factors = self.scales.weights_per_factor().map_or(0, |weights| 4 * inputs.div_ceil(weights));
        let (offsets, offset_factors) = match self.offsets {
            Offsets::None => (0, 0),
            Offsets::ZeroPoints => (self.groups(inputs), 0),
            Offsets::Stored => (scales, factors),
        };
        [inputs * self.codes.bits() / 8, scales, factors, offsets, offset_factors]
    }
}

impl Codes {
    /// −8 to 7.
    pub const INT4: Self = Self::Nibbles([-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7]);
    /// 0 to 15.
    pub const UINT4: Self = Self::Nibbles([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
    /// The values of FP4 (E2M1), doubled to make them whole numbers. A reader must halve the scales to match.
    pub const FP4: Self = Self::Nibbles([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

    /// The size of a code.
    pub fn bits(&self) -> usize {
        if let Self::Nibbles(_) = self { 4 } else { 8 }
    }

    /// The value of code number `index` in `bytes`.
    #[inline]
    pub fn value(&self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::Int8 => f32::from(bytes[index].cast_signed()),
            Self::Fp8 => F8E4M3::from_bits(bytes[index]).to_f32(),
            Self::Nibbles(table) => f32::from(table[usize::from(bytes[index / 2] >> (index % 2 * 4) & 15)]),
        }
    }
}

impl Scales {
    /// The size of one stored scale, without its factor.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Exponent | Self::Fp8 | Self::Int8 => 1,
        }
    }

    /// How many weights share one factor, which is a second-level f32 scale. `None` if this format has no factors.
    pub fn weights_per_factor(self) -> Option<usize> {
        match self {
            Self::Fp8 => Some(Encoding::WHOLE_ROW),
            Self::Int8 => Some(256),
            Self::F32 | Self::F16 | Self::Bf16 | Self::Exponent => None,
        }
    }

    /// Halves scales of the kind [`Self::Exponent`], as [`Codes::FP4`] needs. The byte for NaN stays as it is.
    pub fn halve_exponents(scales: &mut [u8]) {
        for scale in scales.iter_mut().filter(|scale| **scale != u8::MAX) {
            *scale = scale.saturating_sub(1);
        }
    }

    /// The value of scale number `index` in `bytes`, without its factor.
    #[inline]
    pub fn value(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::Exponent => f32::from_bits(u32::from(bytes[index]) << 23),
            Self::Fp8 => Codes::Fp8.value(bytes, index),
            Self::Int8 => Codes::Int8.value(bytes, index),
        }
    }
}

/// A description for messages, such as `int4 with f16 scales and zero points for each 128`.
impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let codes = match self.codes {
            Codes::Int8 => "int8",
            Codes::Fp8 => "fp8",
            Codes::INT4 | Codes::UINT4 => "int4",
            Codes::FP4 => "fp4",
            Codes::Nibbles(_) => "4-bit table",
        };
        let scales = match self.scales {
            Scales::F32 => "f32",
            Scales::F16 => "f16",
            Scales::Bf16 => "bf16",
            Scales::Exponent => "power-of-two",
            Scales::Fp8 => "fp8",
            Scales::Int8 => "int8",
        };
        let offsets = match self.offsets {
            Offsets::None => "",
            Offsets::ZeroPoints => " and zero points",
            Offsets::Stored => " and offsets",
        };
        let group = if self.group == Self::WHOLE_ROW { "row".to_owned() } else { self.group.to_string() };
        let order = if self.reordered { ", reordered" } else { "" };
        write!(f, "{codes} with {scales} scales{offsets} for each {group}{order}")
    }
}
