//! The forms in which quantized weights, keys and values are held in memory.
//!
//! A reader turns each of the many file formats into [`Packed`] rows of some [`Encoding`], without changing a
//! weight's value. Devices know only encodings, and lay the rows out as their kernels need.

mod encoding;
mod ggml;
mod kv;
mod packed;
mod quantize;
mod random;
#[cfg(test)]
mod tests;

pub use encoding::{Codes, Encoding, Offsets, Scales};
pub use ggml::{BlockType, FloatType};
pub use kv::KvEncoding;
pub use packed::{Packed, Row, RowMut};
pub use quantize::Scheme;
