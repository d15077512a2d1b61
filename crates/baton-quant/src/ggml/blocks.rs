//! Where each type of block keeps its codes and scales.
//!
//! Codes of fewer than eight bits lie in planes: in a run of bytes, the lowest bits of all bytes are the first
//! codes, the next bits are the next codes, and so on. Codes of three, five or six bits are cut in two, and each
//! piece has planes of its own.

use std::array;

use half::f16;

use super::BlockType;
use crate::{RowMut, Scales};

/// The part of an encoded row that has not been written yet.
pub(super) struct RowWriter<'a>(pub(super) RowMut<'a>);

impl RowWriter<'_> {
    /// Converts one block, and appends it to the row. Each arm reads the block's fields in the order in which they
    /// are stored.
    pub(super) fn add_block(&mut self, kind: BlockType, block: &[u8]) {
        let fields = &mut Fields(block);
        match kind {
            BlockType::Q4_0 | BlockType::Q4_1 | BlockType::IQ4_NL => {
                append(&mut self.0.scales, fields.next(2));
                if kind == BlockType::Q4_1 {
                    append(&mut self.0.offsets, fields.next(2));
                }
                self.add_nibbles(fields.planes::<32, 4, 16>());
            }
            BlockType::Q5_0 | BlockType::Q5_1 => {
                append(&mut self.0.scales, fields.next(2));
                if kind == BlockType::Q5_1 {
                    append(&mut self.0.offsets, fields.next(2));
                }
                let high = fields.planes::<32, 1, 1>();
                let low = fields.planes::<32, 4, 16>();
                let zero = if kind == BlockType::Q5_0 { 16 } else { 0 };
                append(&mut self.0.codes, &subtract(join(low, 4, high), zero));
            }
            BlockType::Q8_0 => {
                append(&mut self.0.scales, fields.next(2));
                append(&mut self.0.codes, fields.next(32));
            }
            BlockType::MXFP4 => {
                let mut scale = [fields.next(1)[0]];
                Scales::halve_exponents(&mut scale);
                append(&mut self.0.scales, &scale);
                self.add_nibbles(fields.planes::<32, 4, 16>());
            }
            BlockType::Q2_K => {
                let pairs = fields.planes::<32, 4, 16>();
                let (scales, minimums) = pairs.split_at(16);
                append(&mut self.0.scales, scales);
                append(&mut self.0.offsets, minimums);
                self.add_nibbles(fields.planes::<256, 2, 32>());
                self.add_factor(fields.f16());
                self.add_minimum_factor(fields.f16());
            }
            BlockType::Q3_K => {
                let high = fields.planes::<256, 1, 32>();
                let low = fields.planes::<256, 2, 32>();
                // Q3_K's code for zero is 4, and that of `Codes::INT4` is 8.
                self.add_nibbles(join(low, 2, high).map(|code| code + 4));
                let low = fields.planes::<16, 4, 8>();
                let high = fields.planes::<16, 2, 4>();
                append(&mut self.0.scales, &subtract(join(low, 4, high), 32));
                self.add_factor(fields.f16());
            }
            BlockType::Q4_K => {
                self.add_scales_and_minimums(fields);
                self.add_nibbles(fields.planes::<256, 4, 32>());
            }
            BlockType::Q5_K => {
                self.add_scales_and_minimums(fields);
                let high = fields.planes::<256, 1, 32>();
                let low = fields.planes::<256, 4, 32>();
                append(&mut self.0.codes, &join(low, 4, high));
            }
            BlockType::Q6_K => {
                let low = fields.planes::<256, 4, 64>();
                let high = fields.planes::<256, 2, 32>();
                append(&mut self.0.codes, &subtract(join(low, 4, high), 32));
                append(&mut self.0.scales, fields.next(16));
                self.add_factor(fields.f16());
            }
            BlockType::IQ4_XS => {
                self.add_factor(fields.f16());
                let high = fields.planes::<8, 2, 1>();
                let low = fields.planes::<8, 4, 1>();
                append(&mut self.0.scales, &subtract(join(low, 4, high), 32));
                self.add_nibbles(fields.planes::<256, 4, 16>());
            }
        }
    }

    /// Reads the start of a Q4_K or Q5_K block: two factors, then eight scales and eight minimums of six bits.
    fn add_scales_and_minimums(&mut self, fields: &mut Fields<'_>) {
        self.add_factor(fields.f16());
        self.add_minimum_factor(fields.f16());
        let scales = fields.next(4);
        let minimums = fields.next(4);
        let rest = fields.planes::<8, 4, 4>();
        // Each of the first four numbers has a byte to itself. The two spare bits of that byte are the top bits of
        // one of the last four numbers.
        let unfold = |first: &[u8], rest: &[u8]| -> [u8; 8] {
            array::from_fn(|at| if at < 4 { first[at] & 63 } else { rest[at - 4] | first[at - 4] >> 6 << 4 })
        };
        append(&mut self.0.scales, &unfold(scales, &rest[..4]));
        append(&mut self.0.offsets, &unfold(minimums, &rest[4..]));
    }

    fn add_factor(&mut self, factor: f32) {
        append(&mut self.0.factors, &factor.to_le_bytes());
    }

    /// GGUF subtracts its minimums, whereas an encoding adds its offsets, so the factor is negated.
    fn add_minimum_factor(&mut self, factor: f32) {
        append(&mut self.0.offset_factors, &(-factor).to_le_bytes());
    }

    fn add_nibbles<const COUNT: usize>(&mut self, codes: [u8; COUNT]) {
        let bytes = self.0.codes.split_off_mut(..COUNT / 2).expect("the row has room for all its blocks");
        for (byte, [first, second]) in bytes.iter_mut().zip(codes.as_chunks().0) {
            *byte = first | second << 4;
        }
    }
}

#[inline]
fn append(section: &mut &mut [u8], bytes: &[u8]) {
    section.split_off_mut(..bytes.len()).expect("the row has room for all its blocks").copy_from_slice(bytes);
}

/// The part of a block that has not been read yet.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    fn next(&mut self, bytes: usize) -> &'a [u8] {
        self.0.split_off(..bytes).expect("the block is whole")
    }

    fn f16(&mut self) -> f32 {
        f16::from_le_bytes(self.next(2).as_chunks().0[0]).to_f32()
    }

    /// Reads `COUNT` numbers of `BITS` bits each, which are stored in planes over runs of `RUN` bytes.
    #[inline]
    fn planes<const COUNT: usize, const BITS: usize, const RUN: usize>(&mut self) -> [u8; COUNT] {
        let bytes = self.next(COUNT * BITS / 8);
        let mut numbers = [0; COUNT];
        for (numbers, run) in numbers.chunks_exact_mut(RUN * 8 / BITS).zip(bytes.as_chunks::<RUN>().0) {
            for (plane, numbers) in numbers.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                *numbers = run.map(|byte| byte >> (plane * BITS) & ((1 << BITS) - 1));
            }
        }
        numbers
    }
}

/// Puts together numbers whose lowest `low_bits` bits were stored apart from their high bits.
#[inline]
fn join<const COUNT: usize>(low: [u8; COUNT], low_bits: u8, high: [u8; COUNT]) -> [u8; COUNT] {
    array::from_fn(|at| low[at] | high[at] << low_bits)
}

/// Subtracts `zero` from each of the `numbers`, which gives signed bytes.
#[inline]
fn subtract<const COUNT: usize>(numbers: [u8; COUNT], zero: u8) -> [u8; COUNT] {
    numbers.map(|number| number.wrapping_sub(zero))
}
