//! Checks the adapter kernels on rows that are longer than those of the narrow probes that start-up runs.

use std::sync::Arc;

use baton_check::{Finding, SeededRng, require_close};
use baton_model::program::MAX_ADAPTER_RANK;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;

use super::products_on_host;
use crate::Result;
use crate::adapters::{Grid, splits};
use crate::arguments::{AdaptedOutput, AdapterProduct, AdapterTile, LowRank, MAX_OUTPUTS};
use crate::driver::{Buffer, Gpu};
use crate::kernels::Kernels;

/// The inputs make several splits, and the last split ends within its second chunk.
const INPUTS: usize = 2 * 1024 + 144;
/// The outputs end within the second block of `adapter_expand`.
const OUTPUTS: usize = 256 + 80;
const RANK: usize = 48;
const ROWS: usize = 10;

/// Checks that the updates of one tile agree with the host's arithmetic.
pub(super) fn check(gpu: &Arc<Gpu>, kernels: &Kernels) -> Result<Finding> {
    let mut rng = SeededRng::new(3);
    let [rows, down, up] = [ROWS * INPUTS, RANK * INPUTS, OUTPUTS * RANK]
        .map(|count| Vec::<bf16>::from_f32_slice(&rng.floats(count, 1.0)));
    let table = [LowRank { start: size_of::<LowRank>() as u64, rank: RANK as u32, scale: 1.0 }];
    let slot = Buffer::<bf16>::holding(gpu, &[bytemuck::cast_slice(&table), &down[..], &up[..]].concat())?;
    let tiles = Buffer::holding(gpu, &[AdapterTile { slot: 0, expert: 0, first: 0, count: ROWS as u32 }])?;
    let sorted = Buffer::holding(gpu, &Vec::from_iter(0..ROWS as u32))?;
    let inputs = Buffer::holding(gpu, &rows)?;
    let partials = Buffer::<f32>::new(gpu, ROWS * splits(INPUTS) * MAX_ADAPTER_RANK)?;
    let results = Buffer::<f32>::zeroed(gpu, ROWS * OUTPUTS)?;

    let mut outputs = [AdaptedOutput::NONE; MAX_OUTPUTS];
    let width = OUTPUTS as u32;
    outputs[0] = AdaptedOutput { results: results.address(), pitch: width, width, ..AdaptedOutput::NONE };
    let product = AdapterProduct {
        outputs,
        tiles: tiles.address(),
        sorted: sorted.address(),
        slots: slot.address(),
        inputs: inputs.address(),
        partials: partials.address(),
        slot_bytes: 0,
        output_count: 1,
        input_count: INPUTS as u32,
        splits: splits(INPUTS) as u32,
        choices_per_input: 1,
    };
    let grid = Grid { tiles: 1, heads: 1 };
    kernels.for_adapters().shrink(grid, product)?;
    kernels.for_adapters().expand(grid, product)?;

    let narrow = Vec::<bf16>::from_f32_slice(&products_on_host(&down.to_f32_vec(), &rows, INPUTS));
    let expected = products_on_host(&up.to_f32_vec(), &narrow, RANK);
    let error = require_close(&results.to_vec(0..results.len())?, &expected, OUTPUTS);
    let accuracy = error.map(|error| format!("rows of {INPUTS}, within {:.2}%", 100.0 * error));
    Ok(Finding::new("adapter_shrink and adapter_expand", accuracy))
}
