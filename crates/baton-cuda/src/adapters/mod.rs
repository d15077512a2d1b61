//! LoRA adapters on a card.
//!
//! The kernels read which rows have which adapter, and each slot's LoRA ranks and scales, from tables in the card's
//! memory. The launches therefore depend only on the step's bucket, and one graph replays any mix of adapters.

mod slots;
mod tiles;

use std::collections::HashMap;
use std::sync::Arc;

use baton_model::Program;
use baton_model::program::{BufferId, MAX_ADAPTER_RANK};

pub(crate) use self::slots::{Slots, slots_bytes};
pub(crate) use self::tiles::{RowSorter, TableSizes};
use crate::driver::{Function, Gpu, Module};
use crate::grid::WARP;
use crate::source::KernelSource;
use crate::{Result, arguments};

/// The most rows that one thread block takes.
const TILE_ROWS: usize = 16;
/// The input columns that one warp of `adapter_shrink` takes. A block has at most `SPLIT_CHUNKS` warps.
const CHUNK_COLUMNS: usize = 128;
const SPLIT_CHUNKS: usize = 8;
/// The warps in a block of `adapter_expand`, and the columns of an output that each takes.
const EXPAND_WARPS: usize = 4;
const EXPAND_WARP_OUTPUTS: usize = 64;

/// The number of parts into which `adapter_shrink` cuts an input of this length. Their sums are added in order.
pub(crate) fn splits(inputs: usize) -> usize {
    inputs.div_ceil(SPLIT_CHUNKS * CHUNK_COLUMNS)
}

/// The blocks of `adapter_expand` that cover an output of this width.
pub(crate) fn pieces(width: usize) -> usize {
    width.div_ceil(EXPAND_WARPS * EXPAND_WARP_OUTPUTS)
}

/// For each matmul output, the index of its first target in [`Program::adapter_targets`].
pub(crate) fn first_targets(program: &Program) -> HashMap<BufferId, usize> {
    let mut places = HashMap::new();
    for (place, shape) in program.adapter_targets().into_iter().enumerate() {
        places.entry(shape.target.output).or_insert(place);
    }
    places
}

/// The grid of an adapter launch: the tiles into which the rows are cut, and the heads of each row.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) tiles: usize,
    pub(crate) heads: usize,
}

pub(crate) struct AdapterKernels {
    pub(crate) sort_choices: Function<arguments::SortAdaptedChoices>,
    shrink: Function<arguments::AdapterProduct>,
    expand: Function<arguments::AdapterProduct>,
}

impl AdapterKernels {
    pub(crate) fn source(capability: u32) -> KernelSource {
        KernelSource::new(
            capability,
            &["adapters.cu"],
            vec![format!("-DMAX_ADAPTER_RANK={MAX_ADAPTER_RANK}")],
        )
    }

    pub(crate) fn load(gpu: &Arc<Gpu>) -> Result<Self> {
        let module = Module::load(gpu, &Self::source(gpu.card.capability).cubin()?)?;
        Ok(Self {
            sort_choices: module.function(c"sort_adapted_choices")?,
            shrink: module.function(c"adapter_shrink")?,
            expand: module.function(c"adapter_expand")?,
        })
    }

    pub(crate) fn shrink(&self, grid: Grid, product: arguments::AdapterProduct) -> Result<()> {
        let warps = (product.input_count as usize).div_ceil(CHUNK_COLUMNS).min(SPLIT_CHUNKS);
        let pieces = (product.splits * product.output_count) as usize;
        self.shrink.launch([grid.tiles, pieces, grid.heads], warps * WARP, product)
    }

    pub(crate) fn expand(&self, grid: Grid, product: arguments::AdapterProduct) -> Result<()> {
        let pieces = product.outputs.iter().map(|output| pieces(output.width as usize)).sum();
        self.expand.launch([grid.tiles, pieces, grid.heads], EXPAND_WARPS * WARP, product)
    }
}
