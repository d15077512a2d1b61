//! Holds the results for single blocks of keys when a sequence is split among threads, until they are folded.

use super::softmax::Softmax;
use crate::memory::SharedSlice;

#[derive(Default)]
pub(super) struct Partials {
    softmaxes: Vec<Option<Softmax>>,
    sums: Vec<f32>,
}

impl Partials {
    /// Makes room for `rows` results, and returns a view that several threads can write.
    pub(super) fn share(&mut self, rows: usize, head_size: usize) -> SharedPartials<'_> {
        self.softmaxes.resize(self.softmaxes.len().max(rows), None);
        self.sums.resize(self.sums.len().max(rows * head_size), 0.0);
        SharedPartials {
            softmaxes: SharedSlice::new(&mut self.softmaxes),
            sums: SharedSlice::new(&mut self.sums),
            head_size,
        }
    }
}

pub(super) struct SharedPartials<'a> {
    softmaxes: SharedSlice<'a, Option<Softmax>>,
    sums: SharedSlice<'a, f32>,
    head_size: usize,
}

impl SharedPartials<'_> {
    /// # Safety
    /// No other thread is using these rows.
    #[inline(always)]
    pub(super) unsafe fn rows(&self, first: usize, count: usize) -> BlockResults<'_> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            BlockResults {
                softmaxes: self.softmaxes.part(first, count),
                sums: self.sums.part(first * self.head_size, count * self.head_size),
            }
        }
    }
}

/// The results of some query rows over one block of keys.
pub(super) struct BlockResults<'a> {
    /// `None` for a row that sees none of the block.
    pub(super) softmaxes: &'a mut [Option<Softmax>],
    /// Each row's weighted values.
    pub(super) sums: &'a mut [f32],
}
