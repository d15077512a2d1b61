//! One choice of a block-diffusion generation: its unfinished block, and which masks each pass reveals.

use std::collections::VecDeque;
use std::ops::Range;

use baton_core::{
    Certainty, Diffusion, Draw, Drawn, Ending, Generation, LogitEdit, NoiseKey, Remasking, Report, Result,
    Rules, TokenId,
};

use crate::tokens::Tokens;

/// The unfinished block of a choice. The prompt and the finished blocks before it are in the sequence's `text`.
pub(crate) struct Denoising {
    pub(crate) index: u32,
    pub(crate) rules: Box<dyn Rules>,
    pub(crate) max_length: usize,
    pub(crate) block_length: usize,
    steps: usize,
    remasking: Remasking,
    mask: TokenId,
    seed: u64,
    /// The positions of the block that are to be generated. The end of the prompt may take the block's first
    /// positions.
    open: Range<usize>,
    /// For each position in `open`, its token and the pass that revealed it, or `None` while it is masked.
    revealed: Vec<Option<(Drawn, u32)>>,
    /// The positions that the next pass samples, in rising order.
    sampled: Vec<usize>,
    /// The number of passes so far, over all blocks.
    passes: u32,
    passes_in_block: usize,
    /// After a hand-off in the middle of a block, the block's tokens that the caller and the rules already have. They
    /// are drawn again, but not reported again.
    replayed: VecDeque<TokenId>,
}

impl Denoising {
    /// Starts the choice with this `index`. The tokens that it resumes from are added to `text`, the prompt, as far
    /// as they fill whole blocks.
    pub(crate) fn new(
        generation: &Generation,
        diffusion: &Diffusion,
        index: u32,
        rules: Box<dyn Rules>,
        text: &mut Tokens,
    ) -> Self {
        let prompt = text.len();
        let block_length = diffusion.block_length as usize;
        let given = generation.choices[index as usize].as_deref().unwrap_or_default();
        let settled = ((prompt + given.len()) / block_length * block_length).saturating_sub(prompt);
        text.extend(&given[..settled]);
        let mut choice = Self {
            index,
            rules,
            max_length: generation.stopping.max_length(prompt),
            block_length,
            steps: diffusion.denoising_steps as usize,
            remasking: diffusion.remasking,
            mask: diffusion.mask_token,
            seed: generation.sampling.seed,
            open: 0..0,
            revealed: Vec::new(),
            sampled: Vec::new(),
            passes: diffusion.given_steps(index)[..settled].iter().copied().max().unwrap_or(0),
            passes_in_block: 0,
            replayed: given[settled..].iter().copied().collect(),
        };
        choice.open_block(text.len());
        choice
    }

    fn open_block(&mut self, length: usize) {
        self.open = length..(length + 1).next_multiple_of(self.block_length);
        self.revealed.resize(self.open.len(), None);
        self.passes_in_block = 0;
        self.choose_sampled();
    }

    /// The positions of the unfinished block.
    pub(crate) fn block(&self) -> Range<usize> {
        self.open.end - self.block_length..self.open.end
    }

    /// The model's inputs for the open positions: each revealed token, and the mask token elsewhere.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = TokenId> {
        self.revealed.iter().map(|cell| cell.as_ref().map_or(self.mask, |(drawn, _)| drawn.token))
    }

    pub(crate) fn sampled(&self) -> &[usize] {
        &self.sampled
    }

    /// How many positions the next pass must reveal. If the passes do not divide the block evenly, the first ones each
    /// reveal one more.
    fn quota(&self) -> usize {
        self.block_length / self.steps + usize::from(self.passes_in_block < self.block_length % self.steps)
    }

    fn noise(&self, position: usize) -> NoiseKey {
        NoiseKey::new(self.seed, self.index, position as u32).in_pass(self.passes_in_block as u32)
    }

    /// Chooses the positions that the next pass samples. If the strategy does not look at the draws, only the
    /// positions to reveal need logits.
    fn choose_sampled(&mut self) {
        let mut masked = std::mem::take(&mut self.sampled);
        masked.clear();
        masked
            .extend(self.open.clone().filter(|position| self.revealed[position - self.open.start].is_none()));
        if self.remasking == Remasking::Random {
            // No draw uses the mask token's noise, so it is free to order the positions.
            let rank = |position: &usize| self.noise(*position).uniform(self.mask);
            masked.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        }
        if !self.reveals_by_certainty() {
            masked.truncate(self.quota());
            masked.sort_unstable();
        }
        self.sampled = masked;
    }

    fn reveals_by_certainty(&self) -> bool {
        !matches!(self.remasking, Remasking::Sequential | Remasking::Random)
    }

    /// Fills in the draw for the position at index `place` of [`Self::sampled`].
    pub(crate) fn prepare(&mut self, place: usize, draw: &mut Draw) -> Result<()> {
        self.rules.prepare(draw, None)?;
        draw.noise = self.noise(self.sampled[place]);
        draw.certainty = self.reveals_by_certainty();
        draw.edits.sparse.retain(|edit| edit.token != self.mask);
        draw.edits.sparse.push(LogitEdit { penalty: f32::INFINITY, ..LogitEdit::neutral(self.mask) });
        Ok(())
    }

    /// Takes a pass's draws, one for each of [`Self::sampled`]. Once no mask is left, it reports the block's tokens and
    /// adds them to `text`. Returns the ending, if one of those tokens ends the choice.
    pub(crate) fn take_pass(
        &mut self,
        draws: Vec<Drawn>,
        text: &mut Tokens,
        report: &mut impl FnMut(Report),
    ) -> Result<Option<Ending>> {
        let mut candidates: Vec<_> = self.sampled.iter().copied().zip(draws).collect();
        self.keep_surest(&mut candidates);
        self.passes += 1;
        self.passes_in_block += 1;
        for (position, mut drawn) in candidates {
            let place = position - self.open.start;
            // A worker with other numerics may draw another token, but the caller's is the one that counts.
            drawn.token = self.replayed.get(place).copied().unwrap_or(drawn.token);
            self.revealed[place] = Some((Drawn { certainty: None, ..drawn }, self.passes));
        }
        if self.revealed.contains(&None) {
            self.choose_sampled();
            return Ok(None);
        }
        for (drawn, step) in self.revealed.drain(..).flatten() {
            text.extend(&[drawn.token]);
            if self.replayed.pop_front().is_none() {
                let ending = self.rules.accept(drawn.token)?;
                report(Report::Token { choice: self.index, drawn, ending, unmask_step: Some(step) });
                if ending.is_some() {
                    return Ok(ending);
                }
            }
        }
        self.open_block(text.len());
        Ok(None)
    }

    /// Keeps only the candidates that this pass reveals. The sorts are stable, so ties go to the leftmost.
    fn keep_surest(&self, candidates: &mut Vec<(usize, Drawn)>) {
        let certainty = |(_, drawn): &(usize, Drawn)| -> Certainty { drawn.certainty.unwrap_or_default() };
        let count = if let Remasking::EntropyBounded(bound) = self.remasking {
            candidates.sort_by(|a, b| certainty(a).entropy.total_cmp(&certainty(b).entropy));
            let sums = candidates.iter().scan(0.0, |sum, candidate| {
                *sum += certainty(candidate).entropy;
                Some(*sum)
            });
            sums.take_while(|&sum| sum < bound).count().max(1)
        } else {
            candidates.sort_by(|a, b| certainty(b).confidence.total_cmp(&certainty(a).confidence));
            let threshold =
                if let Remasking::Dynamic(threshold) = self.remasking { threshold } else { f32::INFINITY };
            candidates
                .iter()
                .filter(|candidate| certainty(candidate).confidence > threshold)
                .count()
                .max(self.quota())
        };
        candidates.truncate(count);
    }
}
