//! The host's view of the kernels for quantized weights. They all give the same bits, so the choice among them is
//! only about speed.

mod layout;

use std::ffi::CStr;
use std::sync::Arc;

use half::bf16;

use self::PackedKernel::{Medium, Narrow, Wide, Widest};
use self::layout::{CHUNK, RECORD_ROWS};
pub(crate) use self::layout::{PackedLayout, PackedShape};
use crate::driver::{Address, Function, Gpu, Module};
use crate::grid::WARP;
use crate::{Result, arguments};

/// The parts into which a row is cut, whose sums are added in order.
const SLICES: usize = 8;
/// The records that a warp takes of each chunk.
const WARP_RECORDS: usize = 2;

/// The sizes of block that multiply by a quantized matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PackedKernel {
    Narrow,
    Medium,
    Wide,
    Widest,
}

impl PackedKernel {
    pub(crate) const ALL: [Self; 4] = [Narrow, Medium, Wide, Widest];

    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Narrow => c"packed_narrow",
            Medium => c"packed_medium",
            Wide => c"packed_wide",
            Widest => c"packed_widest",
        }
    }

    /// The rows of inputs in a block's tile.
    pub(crate) fn rows(self) -> usize {
        match self {
            Narrow => 8,
            Medium => 32,
            Wide | Widest => 64,
        }
    }

    fn warps(self) -> usize {
        match self {
            Narrow | Medium => SLICES,
            Wide => 4,
            Widest => 8,
        }
    }

    /// The rows of a matrix that one block takes.
    fn outputs(self) -> usize {
        match self {
            Narrow | Medium => WARP_RECORDS * RECORD_ROWS,
            Wide | Widest => self.warps() * WARP_RECORDS * RECORD_ROWS,
        }
    }

    /// The kernel's dynamic shared memory. Each pipeline stage holds one chunk of every warp's records. In the wide
    /// kernels it also holds a chunk of the inputs.
    fn shared_bytes(self, layout: PackedLayout) -> usize {
        let records = self.warps() * WARP_RECORDS * layout.record_bytes();
        match self {
            Narrow | Medium => 16 / layout.code_bits() * records,
            Wide | Widest => {
                let stages = if layout.code_bits() == 4 { 3 } else { 2 };
                stages * (records + self.rows() * CHUNK * size_of::<bf16>())
            }
        }
    }
}

/// A quantized matrix on the card. If it is an expert's, the matrices of the layer's later experts follow it.
#[derive(Clone, Copy)]
pub(crate) struct PackedMatrix {
    pub(crate) start: Address,
    pub(crate) shape: PackedShape,
}

impl From<PackedMatrix> for arguments::PackedMatrix {
    fn from(PackedMatrix { start, shape }: PackedMatrix) -> Self {
        Self {
            start,
            expert_bytes: shape.bytes() as u64,
            outputs: shape.outputs as u32,
            inputs: shape.inputs as u32,
        }
    }
}

/// The kernels that are compiled for one layout.
pub(crate) struct PackedKernels {
    pub(crate) embed: Function<arguments::EmbedPacked>,
    pub(crate) reorder_inputs: Function<arguments::ReorderInputs>,
    /// Indexed by [`PackedKernel`]. The widest is missing if the card has too little shared memory for it.
    matmuls: Vec<Function<arguments::PackedMatMul>>,
    multiprocessors: usize,
}

impl PackedKernels {
    pub(crate) fn load(gpu: &Arc<Gpu>, layout: PackedLayout) -> Result<Self> {
        let module = Module::load(gpu, &layout.source(gpu.card.capability).cubin()?)?;
        let fits = |kernel: &PackedKernel| {
            *kernel != Widest || kernel.shared_bytes(layout) <= gpu.card.block_shared_bytes
        };
        let load = |kernel: PackedKernel| {
            module.function(kernel.name())?.with_shared_memory(kernel.shared_bytes(layout))
        };
        Ok(Self {
            embed: module.function(c"embed_packed")?,
            reorder_inputs: module.function(c"reorder_inputs")?,
            matmuls: PackedKernel::ALL.into_iter().filter(fits).map(load).collect::<Result<_>>()?,
            multiprocessors: gpu.card.multiprocessors,
        })
    }

    /// The matmul kernels that fit the card, from the narrowest on.
    pub(crate) fn available(&self) -> &'static [PackedKernel] {
        &PackedKernel::ALL[..self.matmuls.len()]
    }

    /// Chooses the fastest kernel for a number of `matrices` with this many `outputs`, each of which multiplies
    /// about this many `rows`.
    pub(crate) fn choose(&self, rows: usize, outputs: usize, matrices: usize) -> PackedKernel {
        let blocks = |kernel: PackedKernel| {
            matrices * rows.div_ceil(kernel.rows()) * outputs.div_ceil(kernel.outputs())
        };
        if rows <= Narrow.rows() {
            Narrow
        // A wide block does the work of eight medium ones, in about the time of three.
        } else if rows <= Medium.rows() || 3 * blocks(Wide) < self.multiprocessors {
            Medium
        } else if blocks(Widest) < 2 * self.multiprocessors || !self.available().contains(&Widest) {
            Wide
        } else {
            Widest
        }
    }

    /// Launches `kernel`, with `row_blocks` blocks along the tiles of rows. The wide kernels need a block for every
    /// tile, while the others loop over the tiles.
    pub(crate) fn multiply(
        &self,
        kernel: PackedKernel,
        row_blocks: usize,
        arguments: arguments::PackedMatMul,
    ) -> Result<()> {
        let outputs = arguments.products.iter().map(|product| product.matrix.outputs as usize);
        let pieces = outputs.clone().max().unwrap_or(0).div_ceil(kernel.outputs());
        let grid = [row_blocks, pieces, outputs.filter(|&outputs| outputs > 0).count()];
        self.matmuls[kernel as usize].launch(grid, kernel.warps() * WARP, arguments)
    }
}

#[cfg(test)]
mod tests {
    use baton_quant::{Codes, Encoding, Offsets, Scales};

    use super::*;

    #[test]
    fn the_largest_records_fit_the_card_with_the_least_shared_memory() {
        for codes in [Codes::Int8, Codes::INT4] {
            let layout = PackedLayout::of(Encoding {
                offsets: Offsets::Stored,
                ..Encoding::new(codes, 16, Scales::F32)
            });
            for kernel in [Narrow, Medium, Wide] {
                assert!(kernel.shared_bytes(layout) <= 99 << 10, "{kernel:?} for {layout:?}");
            }
        }
    }

    #[test]
    fn a_large_matrix_takes_at_most_an_eighth_more_on_the_card() {
        for encoding in Encoding::SAMPLES {
            let (outputs, inputs) = (1024, 4096);
            let bytes = PackedShape { encoding, outputs, inputs }.bytes();
            let stored = outputs * encoding.row_bytes(inputs);
            assert!(bytes <= stored * 9 / 8, "{encoding}: {bytes} for {stored}");
        }
    }
}
