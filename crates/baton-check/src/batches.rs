//! Checks that a sequence has the same bits in steps of every size.

use std::ops::Range;

use baton_engine::Step;

use crate::compare::{require_same_bits, require_within};
use crate::driver::{Sequence, State};
use crate::{Dice, Driver, Outcome};

/// Long enough for a GPU to cut attention into two splits.
const TOKENS: usize = 300;
/// The longest row of a neighbour.
const NEIGHBOUR_TOKENS: usize = 256;
/// How far a model's results may be off between two devices, in the terms of a kernel's tolerance.
/// Each rounds to bf16 in every kernel, and in places of its own.
const MODEL_TOLERANCE: f32 = 0.15;

/// The logits and hidden states of one random sequence that ran alone.
pub struct Baseline {
    sequence: Sequence,
    states: Vec<State>,
}

impl Baseline {
    /// The KV pool that these checks need, with the largest steps that any device takes.
    pub const KV_TOKENS: usize = 32 << 10;

    /// Runs the sequence. It stays in the driver's first pages for the checks below.
    pub fn record(driver: &mut Driver) -> Outcome<Self> {
        driver.forget();
        let tokens = TOKENS.min(driver.context);
        let sequence = driver.sequence(Dice::new(7).tokens(tokens, driver.vocab), 1);
        let states = driver.watch_alone(&sequence, driver.scorable_rows(tokens, 1))?;
        Ok(Self { sequence, states })
    }

    /// Fails unless another device computed the same but for rounding. Returns the largest relative error.
    pub fn require_close_to(&self, other: &Self) -> Outcome<f32> {
        let mut largest = 0f32;
        compare(0, &self.states, &other.states, |found, expected| {
            largest = largest.max(require_within(MODEL_TOLERANCE, found, expected, expected.len())?);
            Ok(())
        })?;
        Ok(largest)
    }

    /// Fails unless another run gave the same bits.
    pub fn require_same_as(&self, other: &Self) -> Outcome {
        compare(0, &self.states, &other.states, same_bits)
    }

    /// Computes the end of the sequence again, in a step that neighbours' prompts fill to `tokens`.
    pub fn check_prefill(&self, driver: &mut Driver, tokens: usize) -> Outcome {
        let own = self.states.len().min(tokens - tokens / 4);
        let longest = NEIGHBOUR_TOKENS.min(driver.context);
        let neighbours = crate::driver::cut(tokens - own, &[longest]).iter().map(Range::len).collect();
        self.check_among(driver, own, neighbours)
            .map_err(|error| format!("in a prefill of {tokens} tokens, {error}").into())
    }

    /// Computes the sequence's last token again, in a step of `rows` single tokens.
    pub fn check_decode(&self, driver: &mut Driver, rows: usize) -> Outcome {
        self.check_among(driver, 1, vec![1; rows - 1])
            .map_err(|error| format!("in a decode of {rows} rows, {error}").into())
    }

    /// Runs the last `own` tokens at a random place among new sequences of the `neighbours` lengths.
    fn check_among(&self, driver: &mut Driver, own: usize, neighbours: Vec<usize>) -> Outcome {
        driver.forget_after(&self.sequence);
        let mut dice = Dice::new((own + neighbours.len()) as u64);
        let (before, after) = neighbours.split_at(dice.below(neighbours.len() + 1));
        let mut add = |step: &mut Step, lengths: &[usize]| {
            for &length in lengths {
                let neighbour = driver.sequence(dice.tokens(length, driver.vocab), 1);
                let inputs = neighbour.add_row(step, 0..length);
                step.outputs.push(inputs.end - 1);
            }
        };
        let first = self.states.len() - own;
        let mut step = Step::default();
        add(&mut step, before);
        let inputs = self.sequence.add_row(&mut step, first..self.states.len());
        add(&mut step, after);
        compare(first, &driver.watch(step, inputs)?, &self.states[first..], same_bits)
    }
}

pub(crate) fn same_bits(found: &[f32], expected: &[f32]) -> Outcome {
    require_same_bits(found, expected, expected.len())
}

/// Applies `require` to the hidden states and the logits of the tokens from `first_position` on.
pub(crate) fn compare(
    first_position: usize,
    found: &[State],
    expected: &[State],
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
