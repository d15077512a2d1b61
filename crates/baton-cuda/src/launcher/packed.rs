//! The launches that read quantized weights.

use super::Launcher;
use crate::arguments::MAX_PRODUCTS;
use crate::driver::Address;
use crate::experts::Tiling;
use crate::grid::threads_for;
use crate::packed::{PackedKernel, PackedKernels, PackedMatrix};
use crate::plan::{PackedMatMul, PackedProduct, PackedRows, ReorderInputs, Target};
use crate::{Result, arguments};

/// The threads of `embed_packed` that share a chunk.
const CHUNK_THREADS: usize = 4;

impl Launcher<'_> {
    pub(super) fn embed_packed(&self, table: PackedMatrix, output: Target) -> Result<()> {
        let ids = self.program.vocab_slice();
        let arguments = arguments::EmbedPacked {
            tokens: self.memory.step.tokens(),
            slots: self.memory.sampler.slots.address(),
            table: table.into(),
            output: self.target(output),
            first_id: ids.start as u32,
            end_id: ids.end as u32,
            is_reordered: table.shape.encoding.reordered.into(),
        };
        let items = CHUNK_THREADS * table.shape.chunks();
        let threads = threads_for(items, 256);
        let kernel = &self.kernels.for_packed(table.shape.encoding).embed;
        kernel.launch([self.shape.tokens, items.div_ceil(threads), 1], threads, arguments)
    }

    pub(super) fn reorder_inputs(&self, launch: &ReorderInputs) -> Result<()> {
        let mut reorderings = [arguments::Reordering::NONE; MAX_PRODUCTS];
        for (reordering, target) in reorderings.iter_mut().zip(&launch.targets) {
            let matrix = self.weights.packed(target.matrix).into();
            let reordered = self.address(target.reordered);
            *reordering = arguments::Reordering { matrix, reordered };
        }
        let (per_token, choices_per_input) = match launch.rows {
            PackedRows::Choices { sorted, per_input } => (sorted.per_token as u32, per_input as u32),
            PackedRows::Tokens | PackedRows::Outputs => (1, 1),
        };
        let arguments = arguments::ReorderInputs {
            reorderings,
            inputs: self.address(launch.input),
            choices: launch.choices.map_or(Address::NULL, |choices| self.address(choices.block)),
            pitch: launch.choices.map_or(0, |choices| choices.pitch as u32),
            per_token,
            choices_per_input,
        };
        let shape = self.weights.packed(launch.targets[0].matrix).shape;
        let threads = threads_for(shape.inputs / 4, 256);
        let grid = [self.row_count(launch.rows), (shape.inputs / 4).div_ceil(threads), launch.targets.len()];
        self.kernels.for_packed(shape.encoding).reorder_inputs.launch(grid, threads, arguments)
    }

    /// Chooses the kernel for `launch`. The choice depends only on the step's bucket, so a graph can record it.
    pub(crate) fn packed_kernel(&self, launch: &PackedMatMul) -> PackedKernel {
        let kernels = self.packed_kernels(launch);
        if let Some(kernel) = self.forced.packed.filter(|kernel| kernels.available().contains(kernel)) {
            return kernel;
        }
        let outputs = launch.products.iter().map(|product| self.program[product.matrix].outputs).sum();
        let rows = self.row_count(launch.rows);
        let PackedRows::Choices { sorted, .. } = launch.rows else { return kernels.choose(rows, outputs, 1) };
        // Experts are used unevenly, so a tile should have room for more than the average.
        let expert_rows = (2 * rows.div_ceil(sorted.experts)).min(self.shape.tokens);
        let tile_rows = self.tiling(&sorted).kernel.choices();
        kernels.choose(expert_rows.min(tile_rows), outputs, rows.div_ceil(tile_rows))
    }

    pub(super) fn packed_matmul(&self, launch: &PackedMatMul) -> Result<()> {
        let kernel = self.packed_kernel(launch);
        let rows = self.row_count(launch.rows);
        let products = launch.products.iter().map(|product| self.packed_product(product));
        let mut arguments = arguments::PackedMatMul::dense(products, rows, kernel.rows());
        let mut row_blocks = arguments.tile_count as usize;
        match launch.rows {
            PackedRows::Outputs => {}
            PackedRows::Tokens => arguments.tokens = self.memory.step.tokens(),
            PackedRows::Choices { sorted, per_input } => {
                let Tiling { kernel: cut_for, tiles } = self.tiling(&sorted);
                // No token chooses an expert twice, so a tile never has more choices than the step has tokens.
                let parts = cut_for.choices().min(self.shape.tokens).div_ceil(kernel.rows());
                arguments.tiles = self.address(sorted.tiles);
                arguments.sorted = self.address(sorted.list);
                arguments.tile_count = (tiles * parts) as u32;
                arguments.tile_parts = parts as u32;
                arguments.choices_per_input = per_input as u32;
                // The smallest bucket often holds a single token, so most of its tiles are empty. The narrow kernel
                // can loop over tiles, so it gets only one token's worth of blocks.
                let loops = kernel == PackedKernel::Narrow && parts == 1;
                row_blocks = if loops { sorted.per_token } else { tiles * parts };
            }
        }
        self.packed_kernels(launch).multiply(kernel, row_blocks, arguments)
    }

    fn packed_product(&self, product: &PackedProduct) -> arguments::PackedProduct {
        arguments::PackedProduct {
            matrix: self.weights.packed(product.matrix).into(),
            biases: self.optional_vector(product.bias),
            inputs: self.address(product.input),
            results: product.results.map_or(self.memory.logits.address(), |block| self.address(block)),
        }
    }

    fn packed_kernels(&self, launch: &PackedMatMul) -> &PackedKernels {
        self.kernels.for_packed(self.weights.packed(launch.products[0].matrix).shape.encoding)
    }

    fn row_count(&self, rows: PackedRows) -> usize {
        match rows {
            PackedRows::Tokens => self.shape.tokens,
            PackedRows::Outputs => self.shape.outputs,
            PackedRows::Choices { sorted, .. } => self.shape.tokens * sorted.per_token,
        }
    }
}
