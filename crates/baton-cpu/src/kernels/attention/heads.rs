//! Reads a buffer head by head, and norms and rotates each on the way.

use baton_model::Program;

use super::rope::AngleTable;
use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::norm::norm_in_place;
use crate::kernels::rows::{Rows, Writer, for_rows};
use crate::lanes::Lanes;
use crate::memory::Buffer;

/// The queries or the keys of a step.
pub(crate) struct Heads<'a> {
    pub(crate) rows: Rows<'a>,
    pub(crate) head_size: usize,
    pub(crate) norm: Option<HeadNorm<'a>>,
    /// Set if the heads are rotated.
    pub(crate) angles: Option<&'a AngleTable>,
    /// For each row, the index of its token in the step, which selects its row in `angles`.
    pub(crate) tokens: &'a [u32],
}

#[derive(Clone, Copy)]
pub(crate) struct HeadNorm<'a> {
    pub(crate) weights: &'a [f32],
    pub(crate) epsilon: f32,
}

/// One thread's working space for norming and rotating a head.
pub(crate) struct HeadScratch {
    normed: Buffer,
    rotated: Buffer,
}

impl HeadScratch {
    pub(crate) fn new(program: &Program) -> Result<Self, CpuError> {
        let cached = program.cache.layers.iter().map(|layer| layer.head_size);
        let rotated = program.buffers.iter().filter_map(|buffer| buffer.head_size);
        let head_size = cached.chain(rotated).max().unwrap_or(0);
        Ok(Self { normed: Buffer::new(head_size)?, rotated: Buffer::new(head_size)? })
    }
}

impl Heads<'_> {
    /// The number of heads in a row.
    #[inline(always)]
    pub(super) fn count(&self) -> usize {
        self.rows.width / self.head_size
    }

    #[inline(always)]
    pub(super) fn read<'a, L: Lanes>(
        &'a self,
        lanes: L,
        row: usize,
        head: usize,
        scratch: &'a mut HeadScratch,
    ) -> &'a [f32] {
        let size = self.head_size;
        let mut values = &self.rows.row(row)[head * size..][..size];
        if let Some(HeadNorm { weights, epsilon }) = self.norm {
            let normed = &mut scratch.normed[..size];
            normed.copy_from_slice(values);
            norm_in_place(lanes, normed, weights, epsilon);
            values = normed;
        }
        if let Some(angles) = self.angles {
            let rotated = &mut scratch.rotated[..size];
            angles.rotate(self.tokens[row] as usize, values, rotated);
            values = rotated;
        }
        values
    }

    /// Writes every head to `to`.
    pub(crate) fn copy_to<L: Lanes>(&self, lanes: L, threads: &mut Threads, to: &Writer<'_>) {
        for_rows(
            lanes,
            threads,
            self.rows.count,
            #[inline(always)]
            |scratch, rows| {
                for row in rows {
                    for head in 0..self.count() {
                        let values = self.read(lanes, row, head, &mut scratch.head);
                        // SAFETY: only this task writes this row.
                        unsafe { to.write_all(lanes, row, head * self.head_size, values) };
                    }
                }
            },
        );
    }
}
