//! The launches of a mixture of experts, and the products with a matrix for each head, which use its kernels.

use baton_model::program::{MatrixId, Route, Scoring};

use super::Launcher;
use crate::driver::Address;
use crate::experts::{ExpertKernel, MAX_EXPERTS, Tiling};
use crate::grid::{WARP, threads_for};
use crate::plan::{Block, ExpertMatMul, SortedChoices, Source, Target};
use crate::{Result, arguments};

/// The choices that one sorting thread takes. This gives a prefill enough threads to sort quickly, and a decode so
/// few that they start at once.
const CHOICES_PER_THREAD: usize = 8;

impl Launcher<'_> {
    pub(crate) fn tiling(&self, sorted: &SortedChoices) -> Tiling {
        Tiling::new(self.shape.tokens * sorted.per_token, sorted.experts, self.forced.expert)
    }

    pub(super) fn route(&self, route: &Route, logits: Source, choices: Target) -> Result<()> {
        let arguments = arguments::Route {
            logits: self.source(logits),
            selection_bias: self.optional_vector(route.selection_bias),
            expert_scales: self.optional_vector(route.expert_scales),
            choices: self.target(choices),
            experts: route.experts as u32,
            per_token: route.per_token as u32,
            groups: route.groups.map_or(0, |groups| groups.count as u32),
            kept_groups: route.groups.map_or(0, |groups| groups.kept as u32),
            is_softmax: u32::from(route.scoring == Scoring::Softmax),
            normalizes: u32::from(route.normalize),
            scale: route.scale,
        };
        let threads = route.experts.next_multiple_of(WARP);
        self.kernels.for_experts().route.launch([self.shape.tokens, 1, 1], threads, arguments)
    }

    pub(super) fn sort_choices(&self, choices: Source, sorted: &SortedChoices) -> Result<()> {
        let tokens = self.shape.tokens;
        let Tiling { kernel, tiles } = self.tiling(sorted);
        let arguments = arguments::SortChoices {
            tokens: self.memory.step.tokens(),
            choices: self.address(choices.block),
            sorted: self.address(sorted.list),
            tiles: self.address(sorted.tiles),
            pitch: choices.pitch as u32,
            token_count: tokens as u32,
            experts: sorted.experts as u32,
            per_token: sorted.per_token as u32,
            tile_choices: kernel.choices() as u32,
            tile_count: tiles as u32,
        };
        self.kernels.for_experts().sort_choices.launch([1, 1, 1], self.sorting_threads(sorted), arguments)
    }

    pub(super) fn sorting_threads(&self, sorted: &SortedChoices) -> usize {
        let wanted = sorted.experts.max(self.shape.tokens * sorted.per_token / CHOICES_PER_THREAD);
        threads_for(wanted, MAX_EXPERTS)
    }

    pub(super) fn expert_matmul(&self, launch: &ExpertMatMul) -> Result<()> {
        let matrix = &self.program[launch.first_matrix];
        let Tiling { kernel, tiles } = self.tiling(&launch.sorted);
        let arguments = arguments::ExpertMatMul {
            tiles: self.address(launch.sorted.tiles),
            sorted: self.address(launch.sorted.list),
            weights: self.weights.matrix(launch.first_matrix),
            biases: self.optional_vector(launch.first_bias),
            inputs: self.address(launch.input),
            exact: self.address(launch.product),
            rounded: Address::NULL,
            output_count: matrix.outputs as u32,
            input_count: matrix.inputs as u32,
            choices_per_input: launch.choices_per_input as u32,
            tokens: self.shape.tokens as u32,
        };
        let grid = [matrix.outputs.div_ceil(kernel.outputs()), tiles, 1];
        self.kernels.for_experts().matmul(kernel).launch(grid, ExpertKernel::THREADS, arguments)
    }

    /// A head matmul runs on the expert kernels, with each head as an expert that every token chooses.
    pub(crate) fn head_matmul_kernel(&self) -> ExpertKernel {
        Tiling::new(self.shape.tokens, 1, self.forced.expert).kernel
    }

    pub(super) fn head_matmul(
        &self,
        input: Block,
        matrix: MatrixId,
        heads: usize,
        output: Target,
    ) -> Result<()> {
        let kernel = self.head_matmul_kernel();
        let tokens = self.shape.tokens;
        let outputs = output.width / heads;
        let arguments = arguments::ExpertMatMul {
            tiles: Address::NULL,
            sorted: Address::NULL,
            weights: self.weights.matrix(matrix),
            biases: Address::NULL,
            inputs: self.address(input),
            exact: self.optional_address(output.exact),
            rounded: self.optional_address(output.rounded),
            output_count: outputs as u32,
            input_count: self.program[matrix].inputs as u32,
            choices_per_input: 1,
            tokens: tokens as u32,
        };
        let grid = [outputs.div_ceil(kernel.outputs()), tokens.div_ceil(kernel.choices()), heads];
        self.kernels.for_experts().matmul(kernel).launch(grid, ExpertKernel::THREADS, arguments)
    }

    pub(super) fn combine(
        &self,
        input: Source,
        choices: Source,
        per_token: usize,
        output: Target,
    ) -> Result<()> {
        let arguments = arguments::Combine {
            input: self.source(input),
            choices: self.source(choices),
            output: self.target(output),
            per_token: per_token as u32,
        };
        self.on_rows(&self.kernels.for_experts().combine, output, arguments)
    }
}
