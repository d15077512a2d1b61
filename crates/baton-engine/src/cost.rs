//! Learns what a step costs from the steps that ran, and sizes the next one.

use baton_core::{StepCost, StepShape};

use crate::{CacheGroup, ModelSize};

/// A step should be long enough that reading the weights is a small part of it,
const READS_PER_STEP: f64 = 16.0;
/// and hold enough tokens for the kernels to reach their speed,
const TOKENS_PER_STEP: f64 = 256.0;
/// but no longer than a person who reads a stream would notice,
const LONGEST_STEP: f64 = 0.18;
/// unless the weights are so large that prefill would crawl.
const FEWEST_READS_PER_STEP: f64 = 4.0;
/// Below this, the host's work for each step would show.
const SHORTEST_STEP: f64 = 0.025;
/// How far one step moves the estimate.
const LEARNING_RATE: f64 = 0.3;

/// A step's time as four kinds of work, each at its own measured rate.
pub(crate) struct CostModel {
    size: ModelSize,
    group: CacheGroup,
    /// Seconds for one byte of weights, one matmul flop, one byte of KV, and one attention flop.
    rates: [f64; 4],
    /// See [`StepCost::window`].
    window: u32,
}

impl CostModel {
    /// Starts from a step of one token, which is bound by memory, and a larger one.
    pub(crate) fn new(
        size: ModelSize,
        group: CacheGroup,
        lone_seconds: f64,
        larger: &StepShape,
        larger_seconds: f64,
    ) -> Self {
        let per_byte = lone_seconds.max(1e-7) / size.weight_bytes;
        let arithmetic_seconds = (larger_seconds - lone_seconds).max(larger_seconds / 20.0).max(1e-9);
        let per_flop = arithmetic_seconds / Self::work(&size, &group, larger)[1];
        Self { size, group, rates: [per_byte, per_flop, per_byte, per_flop], window: 0 }
    }

    /// For a model in which a token sees at most `reach` positions.
    pub(crate) fn within(self, reach: usize) -> Self {
        Self { window: reach.try_into().unwrap_or(0), ..self }
    }

    fn work(size: &ModelSize, group: &CacheGroup, shape: &StepShape) -> [f64; 4] {
        [
            size.weight_bytes,
            size.flops_per_token * shape.tokens as f64 + size.flops_per_output * shape.outputs as f64,
            group.kv_bytes_per_token * shape.context as f64,
            group.flops_per_pair * shape.pairs as f64,
        ]
    }

    /// Moves each rate by the error, in proportion to its share of the step. One stall moves it little.
    pub(crate) fn observe(&mut self, shape: &StepShape, seconds: f64) {
        let work = Self::work(&self.size, &self.group, shape);
        let predicted = self.cost().seconds(shape);
        let error = (seconds / predicted).clamp(0.5, 2.0);
        for (rate, work) in self.rates.iter_mut().zip(work) {
            *rate *= error.powf(LEARNING_RATE * *rate * work / predicted);
        }
    }

    pub(crate) fn cost(&self) -> StepCost {
        let [weights, matmul, kv, attention] = self.rates;
        StepCost {
            per_step: weights * self.size.weight_bytes,
            per_token: matmul * self.size.flops_per_token,
            per_output: matmul * self.size.flops_per_output,
            per_context: kv * self.group.kv_bytes_per_token,
            per_pair: attention * self.group.flops_per_pair,
            window: self.window,
        }
    }
}

/// The seconds to which a step is filled with prefill.
pub(crate) fn step_seconds(cost: &StepCost) -> f64 {
    let wanted = (READS_PER_STEP * cost.per_step).max(TOKENS_PER_STEP * cost.per_token);
    wanted.clamp(SHORTEST_STEP, LONGEST_STEP).max(FEWEST_READS_PER_STEP * cost.per_step)
}

/// The most of `tokens` tokens from `position` on whose prefill fits into `seconds`.
pub(crate) fn tokens_within(cost: &StepCost, position: usize, tokens: usize, seconds: f64) -> usize {
    let (mut fits, mut too_many) = (0, tokens + 1);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        *(if cost.prefill_seconds(position, middle) <= seconds { &mut fits } else { &mut too_many }) = middle;
    }
    fits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(rows: usize, position: usize, tokens: usize) -> StepShape {
        let mut shape = StepShape::default();
        (0..rows).for_each(|_| shape.add_row(position, tokens, 1));
        shape
    }

    #[test]
    fn a_wrong_first_guess_converges_on_the_devices_times() {
        let size = ModelSize { weight_bytes: 2.7e8, flops_per_token: 2.1e8, flops_per_output: 5.7e7 };
        let group = CacheGroup {
            kind: baton_core::CacheKind::Full,
            kv_bytes_per_token: 2.3e4,
            flops_per_pair: 6.9e4,
        };
        let device = CostModel { size, group, rates: [4e-11, 7e-12, 6e-11, 2e-11], window: 0 }.cost();
        let mut model = CostModel::new(size, group, 0.1, &shape(1, 0, 32), 0.11);
        let steps = [shape(1, 50, 1), shape(1, 0, 128), shape(8, 4000, 1), shape(1, 6000, 32)];
        for step in steps.iter().cycle().take(1000) {
            model.observe(step, device.seconds(step));
        }
        for step in steps.iter().chain([&shape(32, 500, 1)]) {
            let ratio = model.cost().seconds(step) / device.seconds(step);
            assert!((0.95..1.05).contains(&ratio), "{step:?} is off by {ratio}");
        }
    }

    #[test]
    fn a_chunk_shrinks_as_its_context_grows() {
        let cost = StepCost { per_token: 1.0, per_pair: 0.01, ..StepCost::default() };
        assert_eq!([0, 1000].map(|position| tokens_within(&cost, position, 500, 100.0)), [72, 9]);
        assert_eq!(tokens_within(&cost, 0, 5, 100.0), 5);
    }
}
