//! The logits of a step. Every rank computes its slice of the vocabulary, and rank 0 holds and samples them all.

use std::ops::Range;

use baton_core::{Drawn, SlotId};
use baton_engine::Pick;
use baton_model::Program;

use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::activations::soft_cap;
use crate::kernels::matmul::{Epilogue, Matrix, QuantizedInputs, multiply};
use crate::kernels::matmul_inputs::Inputs;
use crate::kernels::rows::Writer;
use crate::lanes::{LANES, Lanes, lines_mut};
use crate::memory::{Buffer, SharedSlice};
use crate::rank_group::RankMember;

/// This rank's slice of the output head.
pub(crate) struct OutputHead<'a> {
    pub(crate) matrix: &'a Matrix,
    pub(crate) quantized: &'a mut QuantizedInputs,
    pub(crate) divisor: f32,
    pub(crate) soft_cap: Option<f32>,
}

impl OutputHead<'_> {
    /// Writes the logits of each of `inputs` to its row of `to`.
    fn project<L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        inputs: &Inputs,
        to: &mut [f32],
        stride: usize,
    ) {
        multiply(
            lanes,
            threads,
            self.matrix,
            inputs,
            self.quantized,
            Epilogue::plain(&Writer::store(to, stride)),
            None,
        );
        if self.divisor == 1.0 && self.soft_cap.is_none() {
            return;
        }
        let to = SharedSlice::new(to);
        let width = self.matrix.outputs().next_multiple_of(LANES);
        threads.run(inputs.rows(), 1, &|_, claim| {
            // SAFETY: only this task writes this row.
            let row = unsafe { to.part(claim.start * stride, width) };
            lanes.enter(
                #[inline(always)]
                || {
                    for line in lines_mut(row) {
                        let mut logits = lanes.div(lanes.load(line), lanes.splat(self.divisor));
                        if let Some(cap) = self.soft_cap {
                            logits = soft_cap(lanes, cap, logits);
                        }
                        lanes.store(line, logits);
                    }
                },
            );
        });
    }
}

pub(crate) struct Logits {
    is_first_rank: bool,
    vocab: usize,
    /// The number of columns that one rank computes.
    slice: usize,
    /// The number of columns of all ranks together. With padding, it may be more than `vocab`.
    stride: usize,
    /// The current step's logits, with a row for each output. Empty except on rank 0.
    current: Buffer,
    /// Logits that are kept for a later step because their grammar mask was late, with a row for each slot. Only
    /// the rows that are used become resident. Empty except on rank 0.
    kept: Buffer,
}

impl Logits {
    pub(crate) fn new(program: &Program, slots: usize) -> Result<Self, CpuError> {
        let is_first_rank = program.rank.index == 0;
        let slice = program.vocab_stride();
        let stride = slice * program.rank.count;
        let words = if is_first_rank { slots * stride } else { 0 };
        let current = Buffer::new(words)?;
        let kept = Buffer::new(words)?;
        Ok(Self { is_first_rank, vocab: program.vocab, slice, stride, current, kept })
    }

    /// One rank's share of the memory that the logits of the largest step make resident.
    pub(crate) fn bytes(program: &Program, slots: usize) -> usize {
        2 * 4 * slots * program.vocab_stride()
    }

    /// Computes a row for each of `inputs`.
    pub(crate) fn compute<L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        member: &mut RankMember,
        mut head: OutputHead<'_>,
        inputs: &Inputs,
    ) -> Result<(), CpuError> {
        let mut project = |to: &mut [f32], stride| head.project(lanes, threads, inputs, to, stride);
        if !self.is_first_rank {
            member.exchange(|message| project(message, self.slice))?;
            return Ok(());
        }
        // Rank 0 writes its own slice in place, and copies in those of the others.
        project(&mut self.current, self.stride);
        let messages = member.exchange(|_| ())?;
        for (output, row) in self.current.chunks_exact_mut(self.stride).take(inputs.rows()).enumerate() {
            for (rank, part) in row.chunks_exact_mut(self.slice).enumerate().skip(1) {
                part.copy_from_slice(&messages.of(rank)[output * self.slice..][..self.slice]);
            }
            row[self.vocab..].fill(f32::NEG_INFINITY);
        }
        Ok(())
    }

    /// The logits of one output, or none on a rank other than 0.
    pub(crate) fn of(&self, output: u32) -> &[f32] {
        let row = &self.current[self.row(output)];
        &row[..row.len().min(self.vocab)]
    }

    pub(crate) fn keep(&mut self, output: u32, slot: SlotId) {
        let from = self.row(output);
        let to = self.row(slot.0);
        self.kept[to].copy_from_slice(&self.current[from]);
    }

    pub(crate) fn restore(&mut self, slot: SlotId, output: u32) {
        let from = self.row(slot.0);
        let to = self.row(output);
        self.current[to].copy_from_slice(&self.kept[from]);
    }

    /// Samples a token for each pick, and replaces `drawn` with the results. Only rank 0 may call it.
    pub(crate) fn draw<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        picks: &[Pick],
        drawn: &mut Vec<Option<Drawn>>,
    ) {
        drawn.resize(picks.len(), None);
        let drawn = SharedSlice::new(drawn);
        threads.run(picks.len(), 1, &|scratch, claim| {
            let Pick { output, draw, .. } = &picks[claim.start];
            // SAFETY: only this task writes this pick's result.
            let drawn = unsafe { &mut drawn.part(claim.start, 1)[0] };
            // The vector of an earlier result's top log-probs is reused, so that drawing allocates nothing.
            let top = drawn.take().map(|old| old.top).unwrap_or_default();
            *drawn = scratch.sampler.draw(lanes, &self.current[self.row(*output)], self.vocab, draw, top);
        });
    }

    /// The range of a row in `current` or `kept`. It is empty on a rank that holds no logits.
    fn row(&self, index: u32) -> Range<usize> {
        let length = if self.is_first_rank { self.stride } else { 0 };
        index as usize * length..(index as usize + 1) * length
    }
}
