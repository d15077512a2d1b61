//! Lets `baton-check` see the result of each kernel call, so that it can compare them with its interpreter's.

use baton_check::{Inspect, KernelTrace};
use baton_engine::Step;
use baton_model::program::BufferId;

use super::{CpuDevice, Result};
use crate::lanes::{Kernels, with_lanes};
use crate::workspace::Sources;

impl Inspect for CpuDevice {
    const SAMPLER: &'static str = "sampler";
    const ROUNDS_TO_BYTES: bool = true;

    fn trace(&mut self, step: &Step) -> Result<Vec<KernelTrace>> {
        let kernels = self.resources.kernels;
        let mut traces = Vec::new();
        self.run_calls(step, |call, sources| {
            let result = |buffer| (buffer, read(kernels, sources, buffer));
            let results = call.outputs().into_iter().map(result).collect();
            traces.push(KernelTrace { name: call.name.clone(), results });
        })?;
        Ok(traces)
    }
}

/// A buffer's rows, one after another.
fn read(kernels: Kernels, sources: Sources<'_>, buffer: BufferId) -> Vec<f32> {
    if let Some(inputs) = sources.inputs(buffer) {
        return with_lanes!(kernels, |lanes| inputs.to_vec(lanes));
    }
    let rows = sources.rows(buffer);
    (0..rows.count).flat_map(|row| rows.row(row)).copied().collect()
}
