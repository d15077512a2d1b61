//! An executor that computes nothing, and says how long each step would have taken on a real device.

use std::collections::BTreeSet;
use std::time::Duration;

use baton_core::{AttentionWork, CacheKind, Capacity, Drawn};
use baton_engine::{CacheGroup, DeviceError, Executor, ModelSize, Pick, Readback, Row, Step, Transfer};

use super::design::{Speed, WorkerDesign};

/// The shares of a datasheet's peak figures that kernels are assumed to reach.
const BANDWIDTH_SHARE: f64 = 0.8;
const MATMUL_SHARE: f64 = 0.6;
const ATTENTION_SHARE: f64 = 0.5;
const LINK_SHARE: f64 = 0.7;
/// What a step on a GPU is assumed to take for launches, norms and sampling.
const STEP_OVERHEAD_SECONDS: f64 = 0.0005;
/// What one exchange between GPUs is assumed to take before its first byte.
const GATHER_LATENCY_SECONDS: f64 = 10e-6;

/// Every token that it draws is token 0.
pub(super) struct SimulatedDevice {
    design: WorkerDesign,
    capacity: Capacity,
    groups: Vec<CacheGroup>,
    /// The time of the forward pass that has not been sampled yet.
    queued_seconds: f64,
    /// The time of the step that was sampled last, which the next readback reports.
    sampled_seconds: f64,
    /// The number of tokens that the next readback returns.
    picks: usize,
}

/// How fast attention reads the cache and computes, over all ranks.
#[derive(Clone, Copy)]
struct AttentionRates {
    bytes_per_second: f64,
    flops_per_second: f64,
}

impl SimulatedDevice {
    pub(super) fn new(design: &WorkerDesign) -> Self {
        Self {
            design: design.clone(),
            capacity: design.capacity(),
            groups: design.costs.cache_groups(design.page_tokens),
            queued_seconds: 0.0,
            sampled_seconds: 0.0,
            picks: 0,
        }
    }

    fn step_seconds(&self, step: &Step) -> f64 {
        let costs = &self.design.costs;
        let tokens = step.inputs.len() as f64;
        let weight_bytes = costs.size.step_bytes(step.inputs.len());
        let matmul_flops =
            costs.size.flops_per_token * tokens + costs.size.flops_per_output * step.outputs.len() as f64;
        // Each adapter in the step is read once.
        let adapters = step.adapters.iter().flatten().collect::<BTreeSet<_>>().len();
        let adapter_bytes = adapters as f64 * self.design.adapters.bytes() as f64;
        match &self.design.speed {
            // The measured times include launches, sampling and the exchanges between ranks.
            Speed::Measured(rates) => {
                let attention = AttentionRates {
                    bytes_per_second: rates.kv_bytes_per_second,
                    flops_per_second: rates.attention_flops_per_second,
                };
                rates.matmul_seconds(weight_bytes + adapter_bytes, matmul_flops)
                    + self.attention_seconds(step, attention)
            }
            Speed::Datasheet(card) => {
                let ranks = costs.ranks as f64;
                let bytes_per_second = ranks * card.gigabytes_per_second * 1e9 * BANDWIDTH_SHARE;
                let peak_flops = ranks * card.tflops * 1e12;
                let matmuls =
                    (weight_bytes / bytes_per_second).max(matmul_flops / (peak_flops * MATMUL_SHARE));
                let attention =
                    AttentionRates { bytes_per_second, flops_per_second: peak_flops * ATTENTION_SHARE };
                let link_bytes_per_second = card.link_gigabytes_per_second * 1e9 * LINK_SHARE;
                let gathers = costs.gathers.count as f64 * GATHER_LATENCY_SECONDS
                    + costs.gathers.bytes_per_token * tokens / link_bytes_per_second;
                STEP_OVERHEAD_SECONDS
                    + matmuls
                    + self.attention_seconds(step, attention)
                    + adapter_bytes / bytes_per_second
                    + gathers
            }
        }
    }

    /// In each cache group, a row takes the longer of the times for its reading and for its arithmetic.
    fn attention_seconds(&self, step: &Step, rates: AttentionRates) -> f64 {
        let mut seconds = 0.0;
        for row in &step.rows {
            for group in &self.groups {
                let work = attention_work(row, group.kind);
                let reading = group.bytes_per_entry * work.context as f64 / rates.bytes_per_second;
                let arithmetic = group.flops_per_entry * work.pairs as f64 / rates.flops_per_second;
                seconds += reading.max(arithmetic);
            }
        }
        seconds
    }
}

fn attention_work(row: &Row, kind: CacheKind) -> AttentionWork {
    if let CacheKind::State { .. } = kind {
        // A row reads and writes its recurrent state once, however many tokens it has.
        return AttentionWork { context: 1, pairs: row.inputs.len() as u64 };
    }
    let mut work = AttentionWork::default();
    work.add_row(kind.reach(), row.position as usize, row.inputs.len());
    work
}

impl Executor for SimulatedDevice {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn model_size(&self) -> ModelSize {
        self.design.costs.size
    }

    fn cache_groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    fn adapter_slots(&self) -> usize {
        self.design.adapters.slots() as usize
    }

    fn forward(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.queued_seconds = self.step_seconds(step);
        Ok(())
    }

    fn transfer(&mut self, _: &[Transfer]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn read_logits(&mut self, _: u32, _: &mut Vec<f32>) -> Result<(), DeviceError> {
        Err(DeviceError("a simulated device has no logits".into()))
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<(), DeviceError> {
        self.sampled_seconds = std::mem::take(&mut self.queued_seconds);
        self.picks = picks.len();
        Ok(())
    }

    fn wait(&mut self, readback: &mut Readback) -> Result<(), DeviceError> {
        readback.drawn.clear();
        readback.drawn.resize_with(self.picks, || Some(Drawn::default()));
        readback.busy = Duration::from_secs_f64(self.sampled_seconds);
        Ok(())
    }
}
