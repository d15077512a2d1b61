//! Plays the engine's part: turns sequences into steps, and collects what comes back.

use std::ops::Range;

use baton_core::{Capacity, Drawn, PageId, TokenId};
use baton_engine::{Executor, Pick, Readback, Step};
use baton_model::{ModelExecutor, PAGE_TOKENS, Program};
use baton_quant::KvEncoding;

use crate::sequence::{CacheShape, Sequence};
use crate::{Outcome, ensure};

/// What a device computed for one token.
pub(crate) struct TokenResult {
    /// `None` if the step had no room for this token among its outputs.
    pub(crate) logits: Option<Vec<f32>>,
    pub(crate) hidden: Vec<f32>,
}

/// Runs checks on a model's executor.
pub struct Driver {
    pub(crate) executor: ModelExecutor,
    pub(crate) capacity: Capacity,
    /// Reused for all steps, which catches a device that appends to it instead of replacing its contents.
    pub(crate) readback: Readback,
    pub(crate) vocab: usize,
    pub(crate) context: usize,
    pub(crate) has_experts: bool,
    /// Whether a device may round activations, or keys and values, to 8 bits.
    pub(crate) rounds_to_bytes: bool,
    pub(crate) shape: CacheShape,
    hidden: usize,
    has_logits: bool,
    used_pages: u32,
}

impl Driver {
    /// `program` is the whole program of the model that `executor` runs.
    pub fn new(executor: ModelExecutor, program: &Program) -> Self {
        let Program { vocab, context, hidden, .. } = *program;
        let capacity = executor.capacity();
        Self {
            executor,
            capacity,
            readback: Readback::default(),
            vocab,
            context,
            has_experts: program.has_experts(),
            rounds_to_bytes: program.integer_share() > 0.0
                || program.cache.layers.iter().any(|layer| layer.encoding == KvEncoding::Int8),
            shape: CacheShape::of(program),
            hidden,
            has_logits: program.has_logits(),
            used_pages: 0,
        }
    }

    /// The executor's sizes.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// Whether the model keeps a recurrent state.
    pub fn is_recurrent(&self) -> bool {
        self.shape.state_pages > 0
    }

    /// A sequence of `tokens` in the next unused pages. `block` is the size of its diffusion blocks, or 1.
    pub(crate) fn sequence(&mut self, tokens: Vec<TokenId>, block: u32) -> Sequence {
        self.sequence_with_states(tokens, 2).in_blocks(block)
    }

    /// A sequence whose rows always start at position 0. It gets a recurrent state only while half of the pool is free.
    pub(crate) fn neighbour(&mut self, tokens: Vec<TokenId>) -> Sequence {
        let has_room = self.used_pages as usize + self.shape.state_pages <= self.capacity.pages as usize / 2;
        self.sequence_with_states(tokens, has_room.into())
    }

    /// A sequence of `tokens` in the next unused pages, with this many recurrent states if the model has any.
    pub(crate) fn sequence_with_states(&mut self, tokens: Vec<TokenId>, states: usize) -> Sequence {
        let sequence = Sequence::new(tokens, self.shape, states, &mut (self.used_pages..).map(PageId));
        self.free_pages_after(&sequence);
        sequence
    }

    /// Frees all pages.
    pub(crate) fn free_all_pages(&mut self) {
        self.used_pages = 0;
    }

    /// Frees the pages of all sequences that came after `kept`.
    pub(crate) fn free_pages_after(&mut self, kept: &Sequence) {
        self.used_pages = kept.pages().max().map_or(0, |page| page.0 + 1);
    }

    /// Cuts `0..length` into the longest rows that can have logits for every token.
    pub(crate) fn scorable_rows(&self, length: usize, block: u32) -> Vec<Range<usize>> {
        cut_into_rows(length, &[(self.capacity.slots.min(64) / block).max(1) as usize * block as usize])
    }

    pub(crate) fn read_logits(&mut self, output: usize) -> Outcome<Vec<f32>> {
        let mut logits = vec![f32::NAN; 3];
        self.executor.read_logits(output as u32, &mut logits)?;
        ensure!(logits.len() == self.vocab, "{} logits came back, not {}", logits.len(), self.vocab);
        Ok(logits)
    }

    pub(crate) fn draw(&mut self, picks: &[Pick]) -> Outcome<Vec<Option<Drawn>>> {
        self.executor.sample(picks)?;
        self.collect(picks.len())
    }

    pub(crate) fn collect(&mut self, picks: usize) -> Outcome<Vec<Option<Drawn>>> {
        self.executor.wait(&mut self.readback)?;
        let drawn = &self.readback.drawn;
        ensure!(drawn.len() == picks, "{} draws came back for {picks} picks", drawn.len());
        Ok(drawn.clone())
    }

    /// Runs `step`, and returns the results of its inputs in `wanted`. Each gets its hidden state. The last ones also
    /// get logits, as many as the step has room for beside the outputs that it already has.
    pub(crate) fn run_step(&mut self, mut step: Step, wanted: Range<u32>) -> Outcome<Vec<TokenResult>> {
        let room = if self.has_logits { self.capacity.slots - step.outputs.len() as u32 } else { 0 };
        step.outputs.extend(wanted.start.max(wanted.end.saturating_sub(room))..wanted.end);
        step.outputs.sort_unstable();
        step.hidden = wanted.clone().collect();
        self.executor.forward(&step)?;
        let mut logits = Vec::new();
        for input in wanted {
            logits.push(step.outputs.binary_search(&input).ok().map(|at| self.read_logits(at)).transpose()?);
        }
        self.draw(&[])?;
        let hidden = &self.readback.hidden;
        let count = logits.len();
        ensure!(
            hidden.len() == count * self.hidden,
            "{} hidden values came back for {count} tokens",
            hidden.len()
        );
        let results = logits.into_iter().zip(hidden.chunks(self.hidden));
        Ok(results.map(|(logits, hidden)| TokenResult { logits, hidden: hidden.to_vec() }).collect())
    }

    /// Runs each of `rows` as a step of its own, and returns the results of all their tokens.
    pub(crate) fn run_alone(
        &mut self,
        sequence: &Sequence,
        rows: Vec<Range<usize>>,
    ) -> Outcome<Vec<TokenResult>> {
        let mut results = Vec::new();
        for positions in rows {
            let mut step = Step::default();
            let inputs = sequence.add_row(&mut step, positions);
            results.extend(self.run_step(step, inputs)?);
        }
        Ok(results)
    }

    /// Computes the sequence's first `length` tokens in steps that want nothing back.
    pub(crate) fn prefill(&mut self, sequence: &Sequence, length: usize) -> Outcome {
        for positions in cut_into_rows(length, &[self.longest_row()]) {
            let mut step = Step::default();
            sequence.add_row(&mut step, positions);
            self.run_step(step, 0..0)?;
        }
        Ok(())
    }

    /// Prepares a computed sequence for a row that starts at `position`. A recurrent state cannot go back, so such a
    /// model may have to prefill again.
    pub(crate) fn rewind(&mut self, sequence: &Sequence, position: usize) -> Outcome {
        if sequence.can_start_at(position) { Ok(()) } else { self.prefill(sequence, position) }
    }

    /// The most tokens in a row, rounded down to a multiple of every diffusion block's size.
    pub(crate) fn longest_row(&self) -> usize {
        self.capacity.step_tokens as usize / PAGE_TOKENS * PAGE_TOKENS
    }
}

/// Cuts `0..length` into rows whose lengths cycle through `sizes`.
pub(crate) fn cut_into_rows(length: usize, sizes: &[usize]) -> Vec<Range<usize>> {
    let ends = sizes.iter().cycle().scan(0, |end, size| {
        let start = *end;
        *end = length.min(start + size);
        (start < length).then_some(start..*end)
    });
    ends.collect()
}
