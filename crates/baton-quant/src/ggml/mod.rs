//! The tensor types of GGUF files, and their conversion to [`Encoding`]s.

mod blocks;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Codes, Encoding, Offsets, Scales};

/// The values of IQ4_NL's and IQ4_XS's codes.
const IQ4: Codes = Codes::Nibbles([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

/// A tensor type that holds each value as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

/// A quantized tensor type. A row is a run of blocks, each with its own codes and scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, non_camel_case_types, reason = "these are ggml's names")]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

impl FloatType {
    /// The size of a value.
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Fills `into` with the values in `stored`.
    pub fn to_f32(self, stored: &[u8], into: &mut [f32]) {
        match self {
            Self::F32 => convert(stored, into, f32::from_le_bytes),
            Self::F16 => {
                let mut halves = vec![f16::ZERO; into.len()];
                convert(stored, &mut halves, f16::from_le_bytes);
                halves.convert_to_f32_slice(into);
            }
            Self::Bf16 => convert(stored, into, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        }
    }

    /// Fills `into` with the bits of the values in `stored`, rounded to bf16.
    pub fn to_bf16(self, stored: &[u8], into: &mut [u16]) {
        if self == Self::Bf16 {
            return convert(stored, into, u16::from_le_bytes);
        }
        let mut values = vec![0.0; into.len()];
        self.to_f32(stored, &mut values);
        for (bits, value) in into.iter_mut().zip(values) {
            *bits = bf16::from_f32(value).to_bits();
        }
    }
}

fn convert<T, const BYTES: usize>(stored: &[u8], into: &mut [T], value_of: impl Fn([u8; BYTES]) -> T) {
    for (value, bytes) in into.iter_mut().zip(stored.as_chunks().0) {
        *value = value_of(*bytes);
    }
}

impl BlockType {
    /// The encoding that holds the same weights.
    pub fn encoding(self) -> Encoding {
        let plain = Encoding::new;
        let with_offsets =
            |codes, group, scales| Encoding { offsets: Offsets::Stored, ..plain(codes, group, scales) };
        match self {
            Self::Q4_0 => plain(Codes::INT4, 32, Scales::F16),
            Self::Q4_1 => with_offsets(Codes::UINT4, 32, Scales::F16),
            Self::Q5_0 | Self::Q8_0 => plain(Codes::Int8, 32, Scales::F16),
            Self::Q5_1 => with_offsets(Codes::Int8, 32, Scales::F16),
            Self::Q2_K => with_offsets(Codes::UINT4, 16, Scales::Int8),
            Self::Q3_K => plain(Codes::INT4, 16, Scales::Int8),
            Self::Q4_K => with_offsets(Codes::UINT4, 32, Scales::Int8),
            Self::Q5_K => with_offsets(Codes::Int8, 32, Scales::Int8),
            Self::Q6_K => plain(Codes::Int8, 16, Scales::Int8),
            Self::IQ4_NL => plain(IQ4, 32, Scales::F16),
            Self::IQ4_XS => plain(IQ4, 32, Scales::Int8),
            Self::MXFP4 => plain(Codes::FP4, 32, Scales::Exponent),
        }
    }

    /// The number of weights in a block.
    pub fn weights(self) -> usize {
        self.encoding().scales.weights_per_factor().unwrap_or(32)
    }

    /// The size of a block.
    pub fn bytes(self) -> usize {
        match self {
            Self::MXFP4 => 17,
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2_K => 84,
            Self::Q3_K => 110,
            Self::IQ4_XS => 136,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// Turns the blocks of one row into a row of [`Self::encoding`].
    pub fn repack(self, stored: &[u8], into: &mut [u8]) {
        let inputs = stored.len() / self.bytes() * self.weights();
        let mut row = blocks::RowWriter(self.encoding().row_mut(inputs, into));
        for block in stored.chunks_exact(self.bytes()) {
            row.add_block(self, block);
        }
    }
}
