//! Sends picks to the card, and launches the sampler on them.

use std::sync::Arc;

use baton_core::{LogitEdit, MAX_TOP_LOGPROBS};
use baton_engine::Pick;

use crate::Result;
use crate::arguments::{self, NONE};
use crate::driver::{Address, Buffer, Gpu};
use crate::grid::WARP;
use crate::kernels::Kernels;
use crate::staging::{Staging, UploadWriter, words_in};

/// The sparse logit edits that an upload has room for, for each slot. If a step's picks need more, they are sent in
/// several uploads.
const USUAL_EDITS: usize = 512;

pub(crate) struct Sampler {
    staging: Staging,
    vocab: usize,
    /// The newest token of each sequence.
    pub(crate) slots: Buffer<u32>,
    pub(crate) drawn: Buffer<arguments::Drawn>,
}

/// Where the logits of some picks are.
struct Rows {
    logits: Address,
    stride: usize,
    /// Set if the picks are one rank's share of the step's: the number of the first of them.
    first_of_share: Option<usize>,
}

impl Sampler {
    pub(crate) fn new(gpu: &Arc<Gpu>, vocab: usize, ranks: usize, slots: usize) -> Result<Self> {
        let edits = (slots * USUAL_EDITS).max(vocab) * words_in::<LogitEdit>();
        let words = slots * (words_in::<arguments::Pick>() + vocab.div_ceil(32)) + edits;
        Ok(Self {
            staging: Staging::new(gpu, words)?,
            vocab,
            slots: Buffer::zeroed(gpu, slots)?,
            // Ranks gather equal shares of the results, so there must be room for a multiple of the ranks.
            drawn: Buffer::zeroed(gpu, slots.next_multiple_of(ranks))?,
        })
    }

    /// Queues the draws from `logits`, whose rows are `stride` apart.
    pub(crate) fn sample(
        &mut self,
        kernels: &Kernels,
        logits: Address,
        stride: usize,
        picks: &[Pick],
    ) -> Result<()> {
        self.launch(kernels, Rows { logits, stride, first_of_share: None }, picks)
    }

    /// Queues one rank's share of the draws, which start at pick number `first` of the step. Row i of `logits` is
    /// for `picks[i]`. The tokens are not stored in their slots, which happens after all ranks' draws are gathered.
    pub(crate) fn sample_share(
        &mut self,
        kernels: &Kernels,
        logits: Address,
        stride: usize,
        picks: &[Pick],
        first: usize,
    ) -> Result<()> {
        self.launch(kernels, Rows { logits, stride, first_of_share: Some(first) }, picks)
    }

    fn launch(&mut self, kernels: &Kernels, rows: Rows, picks: &[Pick]) -> Result<()> {
        let Rows { logits, stride, first_of_share } = rows;
        let threads = (self.vocab / 32).next_power_of_two().clamp(2 * WARP, 1024);
        let mut done = 0;
        while done < picks.len() {
            let sent = self.staging.send(|words| {
                let sent = pack(&picks[done..], self.vocab, words);
                if first_of_share.is_some() {
                    for (pick, row) in words.get::<arguments::Pick>(0, sent).iter_mut().zip(done..) {
                        pick.output = row as i32;
                        pick.slot = NONE;
                    }
                }
                sent
            })?;
            let arguments = arguments::Sample {
                upload: self.staging.at(0),
                picks: self.staging.at(0),
                logits,
                slots: self.slots.address(),
                drawn: self.drawn.at(first_of_share.unwrap_or(0) + done),
                vocab: self.vocab as u32,
                stride: stride as u32,
            };
            kernels.sample.launch([sent, 1, 1], threads, arguments)?;
            done += sent;
        }
        Ok(())
    }
}

/// How many of the likeliest tokens a pick reports, if it reports log-probs.
pub(crate) fn top_count(pick: &Pick, vocab: usize) -> Option<usize> {
    pick.draw.logprobs.map(|count| (count.min(MAX_TOP_LOGPROBS) as usize).min(vocab))
}

/// Writes as many of `picks` as fit, and returns that number. The first always fits.
fn pack(picks: &[Pick], vocab: usize, words: &mut UploadWriter<'_>) -> usize {
    words.extend::<arguments::Pick>(picks.len());
    for (index, pick) in picks.iter().enumerate() {
        let draw = &pick.draw;
        let edits = &pick.draw.edits;
        let allowed = &edits.allowed[..edits.allowed.len().min(vocab.div_ceil(32))];
        if index > 0 && edits.sparse.len() * words_in::<LogitEdit>() + allowed.len() > words.room() {
            return index;
        }
        let edits_at = words.len();
        for (packed, edit) in words.extend(edits.sparse.len()).iter_mut().zip(&edits.sparse) {
            *packed = [edit.token.0, edit.bias.to_bits(), edit.repetition.to_bits(), edit.penalty.to_bits()];
        }
        let allowed_at = words.len();
        words.extend(allowed.len()).copy_from_slice(allowed);

        let covered = if allowed.is_empty() { vocab } else { vocab.min(32 * allowed.len()) };
        words.get(0, picks.len())[index] = arguments::Pick {
            output: pick.output as i32,
            slot: pick.slot.map_or(NONE, |slot| slot.0 as i32),
            given: draw.given.map_or(NONE, |token| token.0 as i32),
            logprobs: top_count(pick, vocab).map_or(NONE, |count| count as i32),
            processed: draw.processed_logprobs.into(),
            certainty: draw.certainty.into(),
            edits: edits_at as i32,
            edit_count: edits.sparse.len() as i32,
            allowed: if allowed.is_empty() { NONE } else { allowed_at as i32 },
            first_masked: edits.first_masked.map_or(covered, |token| token.index().min(covered)) as i32,
            noise_low: draw.noise.0 as u32,
            noise_high: (draw.noise.0 >> 32) as u32,
            top_k: if (draw.top_k as usize) < vocab { draw.top_k } else { 0 },
            temperature: draw.temperature,
            top_p: draw.top_p,
            min_p: draw.min_p,
            greedy_above: draw.greedy_above.unwrap_or(f32::INFINITY),
        };
    }
    picks.len()
}
