//! The launches of recurrent layers.

use baton_model::program::{self, Rule, StateLayerId};

use super::Launcher;
use crate::driver::Address;
use crate::grid::threads_for;
use crate::plan::{Conv, Scan, Target};
use crate::recurrent::{CONV_BLOCK_COLUMNS, SCAN_THREADS, STRIP_COLUMNS, ScanKind};
use crate::{Result, arguments};

impl Launcher<'_> {
    pub(super) fn convolve(&self, convs: &[Conv]) -> Result<()> {
        let describe = |Conv { op, input, output }: &Conv| arguments::Conv {
            input: self.source(*input),
            weights: self.weights.vector(op.weights),
            bias: self.optional_vector(op.bias),
            output: self.target(*output),
            layer: self.state_layer(op.layer, *output),
        };
        let shares = self.program.cache.state.shares;
        let arguments = arguments::Convolve {
            // The unused entries repeat the first convolution. No block reads them.
            convs: std::array::from_fn(|index| describe(convs.get(index).unwrap_or(&convs[0]))),
            tokens: self.memory.step.tokens(),
            states: self.states(),
            shares: shares as u32,
        };
        let blocks = convs.iter().map(|conv| self.program[conv.op.layer].blocks.len());
        let fours = shares * blocks.max().unwrap_or(0) * CONV_BLOCK_COLUMNS / 4;
        let threads = threads_for(fours, 128);
        self.kernels.convolve.launch(
            [self.shape.tokens, fours.div_ceil(threads), convs.len()],
            threads,
            arguments,
        )
    }

    pub(super) fn scan(&self, launch: &Scan) -> Result<()> {
        let Scan { op, output, .. } = launch;
        let head_size = self.program[op.values].head_size.expect("a scan's values are heads");
        let key_heads = self.program[op.keys].width / op.key_size;
        let mut arguments = arguments::Scan {
            queries: self.source(launch.queries),
            keys: self.source(launch.keys),
            values: self.source(launch.values),
            time_steps: self.source(launch.time_steps),
            strengths: self.optional_source(launch.strengths),
            time_bias: self.weights.vector(op.time_bias),
            log_rates: self.weights.vector(op.log_rates),
            skips: Address::NULL,
            output: self.target(*output),
            states: self.states(),
            layer: self.state_layer(op.layer, *output),
            step_tokens: self.shape.tokens as u32,
            head_size: head_size as u32,
            first_head: op.first_head as u32,
            group: (output.width / head_size / key_heads) as u32,
            least_step: 0.0,
            most_step: 0.0,
            length_epsilon: program::Scan::LENGTH_EPSILON,
        };
        if let Rule::Mamba { skips, least_step, most_step } = op.rule {
            arguments.skips = self.weights.vector(skips);
            arguments.least_step = least_step;
            arguments.most_step = most_step;
        }
        let grid = [output.width / STRIP_COLUMNS, self.shape.rows, 1];
        self.kernels.for_scan(ScanKind::of(op)).launch(grid, SCAN_THREADS, arguments)
    }

    fn states(&self) -> arguments::States {
        let step = &self.memory.step;
        let kv_cache = &self.memory.kv_cache;
        arguments::States {
            step: step.start(),
            rows: step.state_rows(self.shape),
            pool: kv_cache.start(),
            pitch: kv_cache.page_bytes as u32,
            page_blocks: self.program.cache.state.page_blocks as u32,
        }
    }

    /// Describes the state of layer `id`, which is as wide as its `output`.
    fn state_layer(&self, id: StateLayerId, output: Target) -> arguments::StateLayer {
        arguments::StateLayer {
            first_block: self.program[id].blocks.start as u32,
            share_columns: (output.width / self.program.cache.state.shares) as u32,
        }
    }
}
