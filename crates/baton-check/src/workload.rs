//! Drives an executor as the engine does, to measure its speed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_core::{AdapterSlot, CacheKind, Draw, PageId, SlotId, TokenId};
use baton_engine::{CacheGroup, Executor, Input, Pick, Readback, Row, Step};
use baton_model::{KernelTime, PAGE_TOKENS, Profile, Program};

use crate::driver::cut_into_rows;
use crate::sequence::{CacheShape, Sequence};
use crate::{Outcome, ensure};

/// How many decode steps a profile runs, spread evenly over the workload's.
const PROFILED_STEPS: usize = 4;

/// Prompts that are prefilled, and then all decode together. The decode is measured, or the prefill if `steps` is 0.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The length of each stream's prompt.
    pub prompts: Vec<usize>,
    /// The tokens that each stream then draws.
    pub steps: usize,
}

/// The least work that some steps needed, and the time that they took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Measurement {
    /// The tokens that went through the model.
    pub tokens: usize,
    /// The weights, keys and values that had to be read, and the states that had to be read and written.
    pub bytes: f64,
    /// The floating-point operations.
    pub flops: f64,
    /// The part of `flops` that multiplies weights.
    pub matmul_flops: f64,
    /// The wall-clock time on the host.
    pub elapsed: Duration,
}

impl Measurement {
    fn add_attention(&mut self, row: &Row, group: &CacheGroup) {
        let reach = group.kind.reach();
        let position = row.position as usize;
        let tokens = row.inputs.len();
        let pairs: usize = (position + 1..=position + tokens).map(|keys| keys.min(reach)).sum();
        let read =
            if matches!(group.kind, CacheKind::State { .. }) { 1 } else { position.min(reach) + tokens };
        self.bytes += read as f64 * group.bytes_per_entry;
        self.flops += pairs as f64 * group.flops_per_entry;
    }
}

/// A step, with a greedy pick for each row.
#[derive(Default)]
struct Planned {
    step: Step,
    picks: Vec<Pick>,
}

impl Workload {
    /// The tokens that the page pool must hold to run this workload on `program`.
    pub fn kv_tokens(&self, program: &Program) -> usize {
        let lengths = self.prompts.iter().map(|prompt| (prompt + self.steps).next_multiple_of(PAGE_TOKENS));
        lengths.sum::<usize>() + CacheShape::of(program).tokens_for_states(self.prompts.len())
    }

    /// Runs the workload, and times its measured part.
    pub fn measure(&self, executor: &mut impl Executor) -> Outcome<Measurement> {
        self.measure_with_adapters(executor, &[])
    }

    /// [`Self::measure`], with the streams spread evenly over the adapters in `slots`. Only the time grows with them:
    /// the bytes and the arithmetic are the base model's.
    pub fn measure_with_adapters(
        &self,
        executor: &mut impl Executor,
        slots: &[AdapterSlot],
    ) -> Outcome<Measurement> {
        let prefill = self.prefill(executor, slots);
        // A GPU records its graphs in its first step, so a measured prefill is preceded by one warm-up step.
        run(executor, if self.steps == 0 { &prefill[..1] } else { &prefill })?;
        let counted = if self.steps == 0 {
            prefill
        } else {
            (0..self.steps).map(|step| self.decode(executor, slots, step)).collect()
        };
        let start = Instant::now();
        run(executor, &counted)?;
        let mut measurement = Measurement { elapsed: start.elapsed(), ..Measurement::default() };

        let size = executor.model_size();
        for Planned { step, .. } in &counted {
            measurement.tokens += step.inputs.len();
            measurement.bytes += size.step_bytes(step.inputs.len());
            for row in &step.rows {
                let matmul_flops = row.inputs.len() as f64 * size.flops_per_token + size.flops_per_output;
                measurement.matmul_flops += matmul_flops;
                measurement.flops += matmul_flops;
                for group in executor.cache_groups() {
                    measurement.add_attention(row, group);
                }
            }
        }
        Ok(measurement)
    }

    /// Each kernel's launches and time over the measured part. For a decode, they are scaled up from a few of its
    /// steps, which read the keys and values that [`Self::measure`] left.
    pub fn profile(
        &self,
        executor: &mut impl Executor,
        profile: &Profile,
    ) -> Outcome<BTreeMap<String, KernelTime>> {
        if self.steps == 0 {
            let prefill = self.prefill(executor, &[]);
            return profile.record(|| run(executor, &prefill));
        }
        let count = PROFILED_STEPS.min(self.steps);
        let middles = (0..count).map(|part| (2 * part + 1) * self.steps / (2 * count));
        let sample: Vec<Planned> = middles.map(|step| self.decode(executor, &[], step)).collect();
        let mut kernels = profile.record(|| run(executor, &sample))?;
        for kernel in kernels.values_mut() {
            kernel.launches = kernel.launches * self.steps / count;
            kernel.time = kernel.time * self.steps as u32 / count as u32;
        }
        Ok(kernels)
    }

    fn sequences(&self, executor: &impl Executor, adapters: &[AdapterSlot]) -> Vec<(SlotId, Sequence)> {
        let mut pages = (0..).map(PageId);
        let mut adapters = adapters.iter().copied().cycle();
        let sequence = |(stream, prompt): (u32, &usize)| {
            let positions = 0..(prompt + self.steps) as u32;
            // Every vocabulary has a token for each byte.
            let tokens = positions.map(|position| TokenId((stream + 7 * position) % 256)).collect();
            let sequence =
                Sequence::new(tokens, CacheShape::of_groups(executor.cache_groups()), 1, &mut pages);
            (SlotId(stream), sequence.with_adapter(adapters.next()))
        };
        (0..).zip(&self.prompts).map(sequence).collect()
    }

    fn prefill(&self, executor: &impl Executor, adapters: &[AdapterSlot]) -> Vec<Planned> {
        let most = executor.capacity().step_tokens as usize;
        let mut steps = Vec::<Planned>::new();
        for ((slot, sequence), &prompt) in self.sequences(executor, adapters).into_iter().zip(&self.prompts) {
            for positions in cut_into_rows(prompt, &[most]) {
                let has_room = |planned: &mut Planned| planned.step.inputs.len() + positions.len() <= most;
                let mut planned = steps.pop_if(has_room).unwrap_or_default();
                let inputs = sequence.add_row(&mut planned.step, positions);
                planned.pick(inputs.end - 1, slot);
                steps.push(planned);
            }
        }
        steps
    }

    fn decode(&self, executor: &impl Executor, adapters: &[AdapterSlot], step: usize) -> Planned {
        let mut planned = Planned::default();
        for ((slot, sequence), prompt) in self.sequences(executor, adapters).into_iter().zip(&self.prompts) {
            sequence.assume_state_at(prompt + step);
            let input = sequence.add_row(&mut planned.step, prompt + step..prompt + step + 1).start;
            planned.step.inputs[input as usize] = Input::Slot(slot);
            planned.pick(input, slot);
        }
        planned
    }
}

impl Planned {
    fn pick(&mut self, input: u32, slot: SlotId) {
        self.picks.push(Pick {
            output: self.step.outputs.len() as u32,
            slot: Some(slot),
            draw: Draw::default(),
        });
        self.step.outputs.push(input);
    }
}

/// Runs the steps as the engine's step-ahead loop does: each is queued before the one before it is read back.
fn run(executor: &mut impl Executor, steps: &[Planned]) -> Outcome {
    let mut readback = Readback::default();
    executor.forward(&steps[0].step)?;
    for (index, planned) in steps.iter().enumerate() {
        executor.sample(&planned.picks)?;
        if let Some(next) = steps.get(index + 1) {
            executor.forward(&next.step)?;
        }
        executor.wait(&mut readback)?;
        ensure!(!readback.drawn.contains(&None), "the logits are not finite, so the timing would mislead");
    }
    Ok(())
}
