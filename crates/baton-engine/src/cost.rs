//! Learns what a step costs from the steps that ran, and sizes the next one.

use std::ops::RangeInclusive;

use baton_core::{AttentionCost, CacheKind, OtherExperts, StepCost, StepShape};

use crate::{CacheGroup, ModelSize};

/// A step with prefill lasts this many times as long as reading the weights, so that the reading is a small part of it.
const READS_PER_STEP: f64 = 16.0;
/// A step with prefill has time for at least this many tokens, so that the kernels reach their full speed.
const TOKENS_PER_STEP: f64 = 256.0;
/// The longest step, in seconds. A person who reads a stream would notice longer gaps between tokens.
const LONGEST_STEP: f64 = 0.18;
/// A step with prefill lasts at least this many times as long as reading the weights, even beyond [`LONGEST_STEP`].
/// Otherwise prefill would crawl on a large model.
const FEWEST_READS_PER_STEP: f64 = 4.0;
/// The shortest step with prefill, in seconds. In shorter ones, the host's work for each step would be noticeable.
const SHORTEST_STEP: f64 = 0.025;
/// How far one measured step moves the estimates.
const LEARNING_RATE: f64 = 0.3;
/// In a step with adapters, at least this share of the prediction's error is blamed on them. Their true cost may be
/// many times the first guess, and the model's own rates should not drift to make up for that.
const LEAST_ADAPTER_SHARE: f64 = 0.5;
/// The bounds of each [`AdapterFactors`] field. While adapters cost little, noise would otherwise move the factors
/// freely.
const ADAPTER_FACTORS: RangeInclusive<f64> = 1.0 / 16.0..=256.0;

/// What adapters add to a step.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterWork {
    /// The bytes of the adapters' weights. Each adapter is read once in a step.
    pub(crate) bytes: f64,
    pub(crate) flops: f64,
}

/// The attention of several cache groups together.
#[derive(Clone, Copy)]
struct AttentionSize {
    bytes_per_entry: f64,
    flops_per_entry: f64,
    /// See [`AttentionCost::window`].
    window: u32,
}

impl AttentionSize {
    /// `None` if there are no groups.
    fn of(groups: &[CacheGroup]) -> Option<Self> {
        let reach = groups.iter().map(|group| group.kind.reach()).max()?;
        Some(Self {
            bytes_per_entry: groups.iter().map(|group| group.bytes_per_entry).sum(),
            flops_per_entry: groups.iter().map(|group| group.flops_per_entry).sum(),
            window: reach.try_into().unwrap_or(0),
        })
    }
}

/// One number for each kind of work in a step: either its amount, or the seconds that one unit of it takes.
#[derive(Clone, Copy)]
struct PerKindOfWork {
    weight_bytes: f64,
    matmul_flops: f64,
    /// The bytes of keys, values and recurrent states.
    cache_bytes: f64,
    attention_flops: f64,
}

/// How many times as long a byte and a flop of an adapter take as those of the model itself.
#[derive(Clone, Copy)]
struct AdapterFactors {
    bytes: f64,
    flops: f64,
}

/// Predicts a step's time from four kinds of work, each at its own measured rate.
pub(crate) struct CostModel {
    /// The model's size, with the arithmetic of the recurrent layers added to `flops_per_token`. Both kinds of
    /// arithmetic grow with the tokens alone, so no measurement could tell their rates apart.
    size: ModelSize,
    /// The bytes of recurrent state that a row reads and writes.
    state_bytes: f64,
    /// See [`StepCost::wide`].
    wide: AttentionSize,
    narrow: Option<AttentionSize>,
    /// The seconds that one unit of each kind of work takes.
    rates: PerKindOfWork,
    /// These are fitted only to keep the adapters' time out of `rates`.
    adapter_factors: AdapterFactors,
}

/// The times of the warm-up steps. The step of a single token is bound by memory, and the larger one adds arithmetic.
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
            state_bytes += state.bytes_per_entry;
            size.flops_per_token += state.flops_per_entry;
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
            rates: PerKindOfWork {
                weight_bytes: per_byte,
                matmul_flops: per_flop,
                cache_bytes: per_byte,
                attention_flops: per_flop,
            },
            adapter_factors: AdapterFactors { bytes: 1.0, flops: 1.0 },
        }
    }

    /// The amount of each kind of work in a step of this shape.
    fn work(&self, shape: &StepShape) -> PerKindOfWork {
        let mut cache_bytes = self.state_bytes * shape.rows as f64;
        let mut attention_flops = 0.0;
        for (size, work) in [(Some(self.wide), shape.wide), (self.narrow, shape.narrow)] {
            let Some(size) = size else { continue };
            cache_bytes += size.bytes_per_entry * work.context as f64;
            attention_flops += size.flops_per_entry * work.pairs as f64;
        }
        let matmul_flops = self.size.flops_per_token * shape.tokens as f64
            + self.size.flops_per_output * shape.outputs as f64;
        let weight_bytes = self.size.step_bytes(shape.tokens as usize);
        PerKindOfWork { weight_bytes, matmul_flops, cache_bytes, attention_flops }
    }

    /// Learns from a step that took `seconds`. Each rate takes the prediction's error in proportion to its share of
    /// the step. The error is clamped, so that one stall changes little.
    pub(crate) fn observe(&mut self, shape: &StepShape, adapters: AdapterWork, seconds: f64) {
        let work = self.work(shape);
        let reading_adapters = self.adapter_factors.bytes * self.rates.weight_bytes * adapters.bytes;
        let computing_adapters = self.adapter_factors.flops * self.rates.matmul_flops * adapters.flops;
        let adapter_seconds = reading_adapters + computing_adapters;
        let base_seconds = self.cost().seconds(shape);
        let predicted = base_seconds + adapter_seconds;
        let error = (seconds / predicted).clamp(0.5, 2.0);
        let mut base_share = 1.0;
        if adapter_seconds > 0.0 {
            let share = (adapter_seconds / predicted).max(LEAST_ADAPTER_SHARE);
            base_share -= share;
            let adjust = |factor: &mut f64, part: f64| {
                *factor *= error.powf(LEARNING_RATE * share * part / adapter_seconds);
                *factor = factor.clamp(*ADAPTER_FACTORS.start(), *ADAPTER_FACTORS.end());
            };
            adjust(&mut self.adapter_factors.bytes, reading_adapters);
            adjust(&mut self.adapter_factors.flops, computing_adapters);
        }
        let adjust = |rate: &mut f64, work: f64| {
            *rate *= error.powf(LEARNING_RATE * base_share * *rate * work / base_seconds);
        };
        adjust(&mut self.rates.weight_bytes, work.weight_bytes);
        adjust(&mut self.rates.matmul_flops, work.matmul_flops);
        adjust(&mut self.rates.cache_bytes, work.cache_bytes);
        adjust(&mut self.rates.attention_flops, work.attention_flops);
    }

    /// The current rates, in the form that the scheduler and routers use.
    pub(crate) fn cost(&self) -> StepCost {
        let PerKindOfWork {
            weight_bytes: weights,
            matmul_flops: matmul,
            cache_bytes: kv,
            attention_flops: attention,
        } = self.rates;
        let attention_cost = |size: AttentionSize| AttentionCost {
            per_context: kv * size.bytes_per_entry,
            per_pair: attention * size.flops_per_entry,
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

/// The time to aim for in a step with prefill.
pub(crate) fn step_seconds(cost: &StepCost) -> f64 {
    let reading = cost.all_weights_seconds();
    let wanted = (READS_PER_STEP * reading).max(TOKENS_PER_STEP * cost.per_token);
    wanted.clamp(SHORTEST_STEP, LONGEST_STEP).max(FEWEST_READS_PER_STEP * reading)
}

/// The time to aim for on a worker that mainly decodes: the shortest step in which prefill does not crawl.
pub(crate) fn short_step_seconds(cost: &StepCost) -> f64 {
    (FEWEST_READS_PER_STEP * cost.all_weights_seconds()).max(SHORTEST_STEP)
}

/// The time to aim for with a model that does not generate. No stream waits between its steps, so a step may hold all
/// `step_tokens`.
pub(crate) fn full_step_seconds(cost: &StepCost, step_tokens: u32) -> f64 {
    let full = cost.all_weights_seconds() + cost.prefill_seconds(0, step_tokens as usize);
    full.min(LONGEST_STEP).max(step_seconds(cost))
}

/// How many of the `tokens` tokens from `position` on can be added to a step of this `shape`, if it may take at most
/// `seconds`.
pub(crate) fn tokens_within(
    cost: &StepCost,
    shape: &StepShape,
    position: usize,
    tokens: usize,
    seconds: f64,
) -> usize {
    let mut fits = 0;
    let mut too_many = tokens + 1;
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

    const DEVICE_RATES: PerKindOfWork = PerKindOfWork {
        weight_bytes: 4e-11,
        matmul_flops: 7e-12,
        cache_bytes: 6e-11,
        attention_flops: 2e-11,
    };
    const UNIT_RATES: PerKindOfWork =
        PerKindOfWork { weight_bytes: 1.0, matmul_flops: 1.0, cache_bytes: 1.0, attention_flops: 1.0 };
    const STATE: CacheGroup =
        CacheGroup { kind: CacheKind::State { pages: 100 }, bytes_per_entry: 4e7, flops_per_entry: 3e7 };

    /// A group for each window size, where 0 means a full group.
    fn groups(sizes: &[usize]) -> Vec<CacheGroup> {
        let group = |&size: &usize| CacheGroup {
            kind: if size == 0 { CacheKind::Full } else { CacheKind::Sliding(Window { size, sinks: 0 }) },
            bytes_per_entry: 2.3e4,
            flops_per_entry: 6.9e4,
        };
        sizes.iter().map(group).collect()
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
            let device = CostModel { rates: DEVICE_RATES, ..model }.cost();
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
        let parts = |sizes: &[usize]| {
            let cost =
                CostModel { rates: UNIT_RATES, ..CostModel::new(SIZE, &groups(sizes), &FIRST_STEPS) }.cost();
            cost.attention().map(|part| (part.window, part.per_context / 2.3e4)).collect::<Vec<_>>()
        };
        assert_eq!(parts(&[0, 0]), [(0, 2.0)]);
        assert_eq!(parts(&[64, 64, 0, 64]), [(0, 1.0), (64, 3.0)]);
        assert_eq!(parts(&[8, 512, 64]), [(512, 1.0), (64, 2.0)]);
    }

    #[test]
    fn a_state_costs_bytes_for_each_row_and_arithmetic_for_each_token_and_leaves_attention_alone() {
        let cost = |groups: &[CacheGroup]| {
            CostModel { rates: UNIT_RATES, ..CostModel::new(SIZE, groups, &FIRST_STEPS) }.cost()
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
