//! Checks that a sequence has the same bits in steps of every size.

use std::ops::Range;

use baton_engine::Step;

use crate::compare::{INT8_TOLERANCE_FACTOR, require_same_bits, require_within};
use crate::driver::TokenResult;
use crate::sequence::Sequence;
use crate::{Driver, Outcome, SeededRng};

/// The length of the sequence that is checked. It is long enough for a GPU to cut attention into two splits.
const TOKENS: usize = 300;
/// A sequence this long has more splits than a GPU merges at once.
const LONG_CONTEXT: usize = 8500;
/// The longest row of a *neighbour*: another sequence that only shares a step with the one being checked.
const NEIGHBOUR_TOKENS: usize = 256;
/// How far a model's results may differ between two devices, measured like a kernel's tolerance. It is larger, because
/// each device rounds to bf16 in every kernel, and at different points.
const MODEL_TOLERANCE: f32 = 0.15;
/// One token in this many may exceed the tolerance, since rounding can flip a near-tie between two experts.
const REROUTED_SHARE: usize = 10;

/// The logits and hidden states of one random sequence that ran alone.
pub struct Baseline {
    pub(crate) sequence: Sequence,
    pub(crate) results: Vec<TokenResult>,
    has_experts: bool,
    tolerance: f32,
}

impl Baseline {
    /// The tokens that the page pool must hold for these checks, with the largest steps that any device takes.
    pub const KV_TOKENS: usize = 32 << 10;

    /// Runs a random sequence alone. It stays in the driver's first pages, for `check_prefill` and `check_decode`.
    pub fn record(driver: &mut Driver) -> Outcome<Self> {
        driver.free_all_pages();
        let tokens = TOKENS.min(driver.context);
        let sequence = driver.sequence(SeededRng::new(7).tokens(tokens, driver.vocab), 1);
        Self::of(driver, sequence)
    }

    /// Runs `sequence` alone.
    pub(crate) fn of(driver: &mut Driver, sequence: Sequence) -> Outcome<Self> {
        let tokens = sequence.tokens.len();
        let results = driver.run_alone(&sequence, driver.scorable_rows(tokens, 1))?;
        let tolerance =
            if driver.rounds_to_bytes { INT8_TOLERANCE_FACTOR * MODEL_TOLERANCE } else { MODEL_TOLERANCE };
        Ok(Self { sequence, results, has_experts: driver.has_experts, tolerance })
    }

    /// Fails unless `other`, from another device, is the same up to rounding. Returns the largest relative error.
    pub fn require_close_to(&self, other: &Self) -> Outcome<f32> {
        let mut largest = 0f32;
        let mut allowed_outliers = if self.has_experts { self.results.len() / REROUTED_SHARE } else { 0 };
        for (position, (found, expected)) in self.results.chunks(1).zip(other.results.chunks(1)).enumerate() {
            let outcome = compare(position, found, expected, |found, expected| {
                largest = largest.max(require_within(self.tolerance, found, expected, expected.len())?);
                Ok(())
            });
            if outcome.is_err() && allowed_outliers > 0 {
                allowed_outliers -= 1;
            } else {
                outcome?;
            }
        }
        Ok(largest)
    }

    /// Fails unless another run gave the same bits.
    pub fn require_same_as(&self, other: &Self) -> Outcome {
        compare(0, &self.results, &other.results, same_bits)
    }

    /// Computes the end of the sequence again, in a step that other prompts fill up to `tokens` tokens.
    pub fn check_prefill(&self, driver: &mut Driver, tokens: usize) -> Outcome {
        let own = self.results.len().min(tokens - tokens / 4);
        let longest = NEIGHBOUR_TOKENS.min(driver.context);
        let neighbours =
            crate::driver::cut_into_rows(tokens - own, &[longest]).iter().map(Range::len).collect();
        self.check_among(driver, self.results.len() - own..self.results.len(), neighbours)
            .map_err(|error| format!("in a prefill of {tokens} tokens, {error}").into())
    }

    /// Computes single tokens of the sequence again, each in a step of `rows` single tokens: an early one,
    /// and the last, whose attention a GPU may split.
    pub fn check_decode(&self, driver: &mut Driver, rows: usize) -> Outcome {
        for end in [self.results.len().div_ceil(3), self.results.len()] {
            self.check_among(driver, end - 1..end, vec![1; rows - 1])
                .map_err(|error| format!("in a decode of {rows} rows, {error}"))?;
        }
        Ok(())
    }

    /// Computes `positions` again, at a random place in a step among new sequences with the lengths in `neighbours`.
    fn check_among(&self, driver: &mut Driver, positions: Range<usize>, neighbours: Vec<usize>) -> Outcome {
        driver.free_pages_after(&self.sequence);
        driver.rewind(&self.sequence, positions.start)?;
        let mut rng = SeededRng::new((positions.len() + neighbours.len()) as u64);
        let (before, after) = neighbours.split_at(rng.below(neighbours.len() + 1));
        let mut add = |step: &mut Step, lengths: &[usize]| {
            for &length in lengths {
                let neighbour = driver.neighbour(rng.tokens(length, driver.vocab));
                let inputs = neighbour.add_row(step, 0..length);
                step.outputs.push(inputs.end - 1);
            }
        };
        let mut step = Step::default();
        add(&mut step, before);
        let inputs = self.sequence.add_row(&mut step, positions.clone());
        add(&mut step, after);
        compare(positions.start, &driver.run_step(step, inputs)?, &self.results[positions], same_bits)
    }
}

impl Driver {
    /// Whether the last token of a long prompt has the same bits in its prefill and alone. Returns the
    /// prompt's length.
    pub fn check_long_context(&mut self) -> Outcome<usize> {
        self.free_all_pages();
        let length = LONG_CONTEXT.min(self.context);
        let sequence = self.sequence(SeededRng::new(10).tokens(length, self.vocab), 1);
        let last_row = length.saturating_sub(self.longest_row());
        self.prefill(&sequence, last_row)?;
        let mut last_result = |start: usize| {
            // A recurrent model first needs its state at `start`. The state from before the last row is still there to
            // compute it from.
            if !sequence.can_start_at(start) {
                let mut step = Step::default();
                sequence.add_row(&mut step, last_row..start);
                self.run_step(step, 0..0)?;
            }
            let mut step = Step::default();
            let end = sequence.add_row(&mut step, start..length).end;
            self.run_step(step, end - 1..end)
        };
        let in_prefill = last_result(last_row)?;
        let alone = last_result(length - 1)?;
        compare(length - 1, &alone, &in_prefill, same_bits).map(|()| length)
    }
}

pub(crate) fn same_bits(found: &[f32], expected: &[f32]) -> Outcome {
    require_same_bits(found, expected, expected.len())
}

/// Applies `require` to the hidden states and the logits of the tokens from `first_position` on.
pub(crate) fn compare(
    first_position: usize,
    found: &[TokenResult],
    expected: &[TokenResult],
    mut require: impl FnMut(&[f32], &[f32]) -> Outcome,
) -> Outcome {
    for (position, (found, expected)) in (first_position..).zip(found.iter().zip(expected)) {
        require(&found.hidden, &expected.hidden)
            .map_err(|error| format!("the hidden state at position {position} differs: {error}"))?;
        if let (Some(found), Some(expected)) = (&found.logits, &expected.logits) {
            require(found, expected)
                .map_err(|error| format!("the logits at position {position} differ: {error}"))?;
        }
    }
    Ok(())
}
