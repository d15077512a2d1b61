//! A *record* is one block of one row of inputs, as the kernel for quantized weights reads it: the inputs as bytes
//! or as bf16, and then a [`BlockSummary`]. Nothing in a record depends on another row.

use bytemuck::{Pod, Zeroable, cast_mut};

use crate::memory::SharedSlice;

/// What the kernel needs to know about one block of one row, besides its rounded inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BlockSummary {
    /// The bits of the integer that each dot product starts from, which cancels the bias that was added to the
    /// weights. If the inputs have a zero point, the start differs from output to output. This field then holds two
    /// i16 to compute it from: the zero point, and the sum of the rounded inputs.
    pub(super) start: f32,
    /// The scale of the rounded inputs.
    pub(super) scale: f32,
    /// The sum of the inputs, which the weights' offset multiplies.
    pub(super) total: f32,
}

pub(super) const SUMMARY_WORDS: usize = size_of::<BlockSummary>() / 4;

/// The records of one row, from some block on.
pub(super) struct Records<'a> {
    words: &'a SharedSlice<'a, f32>,
    start: usize,
    stride: usize,
    length: usize,
}

impl<'a> Records<'a> {
    /// # Safety
    /// No other thread has the same ones.
    #[inline(always)]
    pub(super) unsafe fn new(
        words: &'a SharedSlice<'a, f32>,
        start: usize,
        stride: usize,
        length: usize,
    ) -> Self {
        Self { words, start, stride, length }
    }

    /// The inputs and the summary of a block.
    #[inline(always)]
    pub(super) fn of(&mut self, block: usize) -> (&mut [f32], &mut BlockSummary) {
        // SAFETY: guaranteed by the caller of `new`, and the result borrows `self`.
        let record = unsafe { self.words.part(self.start + block * self.stride, self.length) };
        let (inputs, summary) = record.split_last_chunk_mut().expect("a record ends in a summary");
        (inputs, cast_mut::<[f32; SUMMARY_WORDS], _>(summary))
    }
}
