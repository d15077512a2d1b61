//! Products with quantized weights, which stay packed until they are in registers.
//!
//! Each sum is made a block of 32 or 16 inputs at a time. A block's dot product is multiplied by its scales
//! and added to the sum, and no multiply is fused with an add. The dot product is exact for integer codes, and
//! is [`Lanes::dot`](crate::lanes::Lanes::dot) for FP8. So every kernel set gives the same bits.

mod codes;
mod inputs;
mod kernel;
mod layout;
mod matrix;
mod numbers;
mod records;
mod rounding;
#[cfg(test)]
mod tests;

pub(crate) use inputs::QuantizedInputs;
pub(super) use inputs::{RecordLayout, RecordView};
pub(super) use kernel::{BAND_ROWS, TILE_ROWS, multiply};
pub(crate) use matrix::PackedMatrix;
