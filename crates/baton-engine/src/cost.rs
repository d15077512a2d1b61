//! Learns what a step costs from the steps that ran, and sizes the next one.

use baton_core::{AttentionCost, CacheKind, OtherExperts, StepCost, StepShape};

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
/// Adapters learn as if they took at least this share of their steps. Their true cost may be many times the first
/// guess, and the model's own rates should not make up for that meanwhile.
const LEAST_ADAPTER_SHARE: f64 = 0.5;
/// The bounds of [`CostModel::adapter_factors`], which noise would otherwise move freely while adapters cost little.
const ADAPTER_FACTORS: (f64, f64) = (1.0 / 16.0, 256.0);

/// What adapters add to a step.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterWork {
    /// Of their weights, each of which is read once.
    pub(crate) bytes: f64,
    pub(crate) flops: f64,
}

/// The attention of several cache groups together.
#[derive(Clone, Copy)]
struct AttentionSize {
    kv_bytes_per_token: f64,
    flops_per_pair: f64,
    /// See [`AttentionCost::window`].
    window: u32,
}

impl AttentionSize {
    /// `None` if there are no groups.
    fn of(groups: &[CacheGroup]) -> Option<Self> {
        let reach = groups.iter().map(|group| group.kind.reach()).max()?;
        Some(Self {
            kv_bytes_per_token: groups.iter().map(|group| group.kv_bytes_per_token).sum(),
            flops_per_pair: groups.iter().map(|group| group.flops_per_pair).sum(),
            window: reach.try_into().unwrap_or(0),
        })
    }
}

/// A step's time as four kinds of work, each at its own measured rate.
pub(crate) struct CostModel {
    /// Its arithmetic for a token includes the recurrent layers'. Both grow with the tokens alone, so no step could
    /// tell their rates apart.
    size: ModelSize,
    /// What a row reads and writes of its recurrent state.
    state_bytes: f64,
    /// See [`StepCost::wide`].
    wide: AttentionSize,
    narrow: Option<AttentionSize>,
    /// Seconds for one byte of weights, one matmul flop, one byte of KV or state, and one attention flop.
    rates: [f64; 4],
    /// How many times as long as the model's own a byte and a flop of an adapter take. They are fitted only so that
    /// the rates stay those of the base model.
    adapter_factors: [f64; 2],
}

/// The first steps on a device: one of a single token, which is bound by memory, and a larger one.
pub(crate) struct FirstSteps {
    pub(crate) lone_seconds: f64,
    pub(crate) larger_tokens: usize,
    pub(crate) larger_seconds: f64,
}

impl CostModel {
    pub(crate) fn new(mut size: ModelSize, groups: &[CacheGroup], first: &FirstSteps) -> Self {
        let &FirstSteps { lone_seconds, larger_tokens, larger_seconds } = first;
        let (states, groups): (Vec<CacheGroup>, Vec<CacheGroup>) =
            groups.iter().partition(|group| matches!(group.kind, CacheKind::State { .. }));
        let mut state_bytes = 0.0;
        for state in states {
            state_bytes += state.kv_bytes_per_token;
            size.flops_per_token += state.flops_per_pair;
        }

        let per_byte = lone_seconds.max(1e-7) / (size.weight_bytes + state_bytes);
        let arithmetic_seconds = (larger_seconds - lone_seconds).max(larger_seconds / 20.0).max(1e-9);
        let per_flop =
            arithmetic_seconds / (size.flops_per_token * larger_tokens as f64 + size.flops_per_output);

        let furthest = groups.iter().map(|group| group.kind.reach()).max();
        let (wide, narrow): (Vec<_>, Vec<_>) =
            groups.iter().partition(|group| Some(group.kind.reach()) == furthest);
        Self {
            size,
            state_bytes,
            wide: AttentionSize::of(&wide).expect("a model has a group of KV"),
            narrow: AttentionSize::of(&narrow),
            rates: [per_byte, per_flop, per_byte, per_flop],
            adapter_factors: [1.0; 2],
        }
    }

    /// The amount of each kind of work, in the order of the rates.
    fn work(&self, shape: &StepShape) -> [f64; 4] {
        let mut cache_bytes = self.state_bytes * shape.rows as f64;
        let mut attention_flops = 0.0;
        for (size, work) in [(Some(self.wide), shape.wide), (self.narrow, shape.narrow)] {
            let Some(size) = size else { continue };
            cache_bytes += size.kv_bytes_per_token * work.context as f64;
            attention_flops += size.flops_per_pair * work.pairs as f64;
        }
        let matmul_flops = self.size.flops_per_token * shape.tokens as f64
            + self.size.flops_per_output * shape.outputs as f64;
        [self.size.step_bytes(shape.tokens as usize), matmul_flops, cache_bytes, attention_flops]
    }

    /// Moves each rate by the error, in proportion to its share of the step. One stall moves it little.
    pub(crate) fn observe(&mut self, shape: &StepShape, adapters: AdapterWork, seconds: f64) {
        let work = self.work(shape);
        let ([per_byte, per_flop, ..], [of_bytes, of_flops]) = (self.rates, self.adapter_factors);
        let adapter_parts = [of_bytes * per_byte * adapters.bytes, of_flops * per_flop * adapters.flops];
        let adapter_seconds: f64 = adapter_parts.iter().sum();
        let base_seconds = self.cost().seconds(shape);
        let predicted = base_seconds + adapter_seconds;
        let error = (seconds / predicted).clamp(0.5, 2.0);
        let mut base_share = 1.0;
        if adapter_seconds > 0.0 {
            let share = (adapter_seconds / predicted).max(LEAST_ADAPTER_SHARE);
            base_share -= share;
            for (factor, part) in self.adapter_factors.iter_mut().zip(adapter_parts) {
                *factor *= error.powf(LEARNING_RATE * share * part / adapter_seconds);
                *factor = factor.clamp(ADAPTER_FACTORS.0, ADAPTER_FACTORS.1);
            }
        }
        for (rate, work) in self.rates.iter_mut().zip(work) {
            *rate *= error.powf(LEARNING_RATE * base_share * *rate * work / base_seconds);
        }
    }

    pub(crate) fn cost(&self) -> StepCost {
        let [weights, matmul, kv, attention] = self.rates;
        let attention_cost = |size: AttentionSize| AttentionCost {
            per_context: kv * size.kv_bytes_per_token,
            per_pair: attention * size.flops_per_pair,
            window: size.window,
        };
        StepCost {
            per_step: weights * self.size.weight_bytes,
            other_experts: self
                .size
                .other_experts
                .map(|bytes| OtherExperts { total: weights * bytes.total, ..bytes }),
            per_row: kv * self.state_bytes,
            per_token: matmul * self.size.flops_per_token,
            per_output: matmul * self.size.flops_per_output,
            wide: attention_cost(self.wide),
            narrow: self.narrow.map(attention_cost),
        }
    }
}

/// The seconds to which a step is filled with prefill.
pub(crate) fn step_seconds(cost: &StepCost) -> f64 {
    let reading = cost.all_weights_seconds();
    let wanted = (READS_PER_STEP * reading).max(TOKENS_PER_STEP * cost.per_token);
    wanted.clamp(SHORTEST_STEP, LONGEST_STEP).max(FEWEST_READS_PER_STEP * reading)
}

/// The same for an engine that is kept for decoding: the shortest step in which prefill does not crawl.
pub(crate) fn short_step_seconds(cost: &StepCost) -> f64 {
    (FEWEST_READS_PER_STEP * cost.all_weights_seconds()).max(SHORTEST_STEP)
}

/// The same for a model that does not generate. No stream waits between its steps, so they may hold all `step_tokens`.
pub(crate) fn full_step_seconds(cost: &StepCost, step_tokens: u32) -> f64 {
    let full = cost.all_weights_seconds() + cost.prefill_seconds(0, step_tokens as usize);
    full.min(LONGEST_STEP).max(step_seconds(cost))
}

/// The most of `tokens` tokens from `position` on that a step of this `shape` can add and still take at most `seconds`.
pub(crate) fn tokens_within(
    cost: &StepCost,
    shape: &StepShape,
    position: usize,
    tokens: usize,
    seconds: f64,
) -> usize {
    let (mut fits, mut too_many) = (0, tokens + 1);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        let mut longer = *shape;
        cost.add_row(&mut longer, position, middle, 0);
        if cost.seconds(&longer) <= seconds {
            fits = middle;
        } else {
            too_many = middle;
        }
    }
    fits
}

#[cfg(test)]
mod tests {
    use baton_core::Window;

    use super::*;

    const SIZE: ModelSize = ModelSize {
        weight_bytes: 2.7e8,
        other_experts: None,
        flops_per_token: 2.1e8,
        flops_per_output: 5.7e7,
    };
    const FIRST_STEPS: FirstSteps = FirstSteps { lone_seconds: 0.1, larger_tokens: 32, larger_seconds: 0.11 };

    const STATE: CacheGroup =
        CacheGroup { kind: CacheKind::State { pages: 100 }, kv_bytes_per_token: 4e7, flops_per_pair: 3e7 };

    /// A group for each span; 0 is a full one.
    fn groups(spans: &[usize]) -> Vec<CacheGroup> {
        let group = |&span: &usize| CacheGroup {
            kind: if span == 0 { CacheKind::Full } else { CacheKind::Sliding(Window { span, sinks: 0 }) },
            kv_bytes_per_token: 2.3e4,
            flops_per_pair: 6.9e4,
        };
        spans.iter().map(group).collect()
    }

    #[test]
    fn a_wrong_first_guess_converges_on_the_devices_times() {
        let sparse =
            ModelSize { other_experts: Some(OtherExperts { total: 1.5e9, token_share: 0.125 }), ..SIZE };
        let hybrid = [groups(&[0]), vec![STATE]].concat();
        for (size, groups) in [
            (SIZE, groups(&[0])),
            (SIZE, groups(&[512, 512, 512, 0])),
            (sparse, groups(&[0])),
            (SIZE, hybrid),
        ] {
            let mut model = CostModel::new(size, &groups, &FIRST_STEPS);
            let device = CostModel { rates: [4e-11, 7e-12, 6e-11, 2e-11], ..model }.cost();
            let shape = |rows: usize, position: usize, tokens: usize| {
                let mut shape = StepShape::default();
                (0..rows).for_each(|_| device.add_row(&mut shape, position, tokens, 1));
                shape
            };
            let steps = [shape(1, 50, 1), shape(1, 0, 128), shape(8, 4000, 1), shape(1, 6000, 32)];
            for step in steps.iter().cycle().take(1000) {
                model.observe(step, AdapterWork::default(), device.seconds(step));
            }
            for step in steps.iter().chain([&shape(32, 500, 1)]) {
                let ratio = model.cost().seconds(step) / device.seconds(step);
                assert!((0.95..1.05).contains(&ratio), "{step:?} is off by {ratio}");
            }
        }
    }

    #[test]
    fn the_groups_that_see_furthest_are_costed_apart_from_the_rest() {
        let parts = |spans: &[usize]| {
            let cost =
                CostModel { rates: [1.0; 4], ..CostModel::new(SIZE, &groups(spans), &FIRST_STEPS) }.cost();
            cost.attention().map(|part| (part.window, part.per_context / 2.3e4)).collect::<Vec<_>>()
        };
        assert_eq!(parts(&[0, 0]), [(0, 2.0)]);
        assert_eq!(parts(&[64, 64, 0, 64]), [(0, 1.0), (64, 3.0)]);
        assert_eq!(parts(&[8, 512, 64]), [(512, 1.0), (64, 2.0)]);
    }

    #[test]
    fn a_state_costs_bytes_for_each_row_and_arithmetic_for_each_token_and_leaves_attention_alone() {
        let cost = |groups: &[CacheGroup]| {
            CostModel { rates: [1.0; 4], ..CostModel::new(SIZE, groups, &FIRST_STEPS) }.cost()
        };
        for kv_groups in [groups(&[0]), groups(&[64, 0]), groups(&[64])] {
            let plain = cost(&kv_groups);
            let hybrid = cost(&[kv_groups, vec![STATE]].concat());
            assert_eq!(hybrid, StepCost { per_row: 4e7, per_token: plain.per_token + 3e7, ..plain });
        }
    }

    #[test]
    fn a_filled_step_is_sized_by_all_the_experts_and_its_chunk_pays_for_reading_them() {
        let other_experts = Some(OtherExperts { total: 0.007, token_share: 0.125 });
        let cost = StepCost { per_step: 0.001, other_experts, per_token: 0.000_11, ..StepCost::default() };
        assert!((step_seconds(&cost) - 16.0 * 0.008).abs() < 1e-9);
        // The 120 ms that the reading leaves.
        assert_eq!(tokens_within(&cost, &StepShape::default(), 0, 5000, step_seconds(&cost)), 1090);
    }

    #[test]
    fn a_chunk_shrinks_as_its_context_grows() {
        let wide = AttentionCost { per_pair: 0.01, ..AttentionCost::default() };
        let cost = StepCost { per_token: 1.0, wide, ..StepCost::default() };
        assert_eq!(
            [0, 1000].map(|position| tokens_within(&cost, &StepShape::default(), position, 500, 100.0)),
            [72, 9]
        );
        assert_eq!(tokens_within(&cost, &StepShape::default(), 0, 5, 100.0), 5);
    }
}
