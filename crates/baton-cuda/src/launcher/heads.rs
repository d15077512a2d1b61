//! The launches that work on heads: those before attention, and attention itself.

use std::f32::consts::LOG2_E;

use baton_model::program::{KvLayerId, Rope, VectorId};

use super::Launcher;
use crate::attention::AttentionKernel;
use crate::driver::{Address, Function};
use crate::grid::WARP;
use crate::plan::{Attend, Rotate, Source, Target};
use crate::{Result, arguments};

/// The most blocks along a grid's second axis.
const TALLEST_GRID: usize = 65_535;
/// A block of the kernels for heads has this many warps, and each takes one head.
const HEADS_IN_A_BLOCK: usize = 4;

impl Launcher<'_> {
    pub(super) fn norm_heads(
        &self,
        input: Source,
        weight: VectorId,
        epsilon: f32,
        output: Target,
    ) -> Result<()> {
        let head_size = self.program[weight].length;
        let arguments = arguments::NormHeads {
            input: self.source(input),
            weight: self.weights.vector(weight),
            output: self.target(output),
            heads: (output.width / head_size) as u32,
            epsilon,
        };
        self.on_heads(&self.kernels.for_head_size(head_size).norm_heads, arguments.heads, arguments)
    }

    pub(super) fn rope(&self, rope: &Rope, input: Source, output: Target) -> Result<()> {
        let head_size = self.program[rope.input].head_size.expect("only heads are rotated");
        let arguments = arguments::Rope {
            tokens: self.memory.step.tokens(),
            input: self.source(input),
            rotation: self.weights.rotation(rope.rotation),
            output: self.target(output),
            heads: (output.width / head_size) as u32,
            last_position: position_limit(rope.last_position),
            pairs: self.program[rope.rotation].inverse_frequencies.len() as u32,
        };
        self.on_heads(&self.kernels.for_head_size(head_size).rope, arguments.heads, arguments)
    }

    pub(super) fn write_kv(&self, keys: Source, values: Source, layer: KvLayerId) -> Result<()> {
        let arguments = arguments::WriteKv {
            tokens: self.memory.step.tokens(),
            keys: self.source(keys),
            values: self.source(values),
            layer: self.cache_layer(layer),
            kv_heads: self.program[layer].kv_heads as u32,
        };
        let kernel = &self.kernels.for_head_size(self.program[layer].head_size).write_kv;
        self.on_heads(kernel, arguments.kv_heads, arguments)
    }

    pub(super) fn rotate(&self, launch: &Rotate) -> Result<()> {
        let layer = &self.program[launch.layer];
        let bias_of = |input: Source| {
            launch.bias.map_or(Address::NULL, |bias| self.weights.vector(bias).float(input.column))
        };
        let arguments = arguments::Rotate {
            tokens: self.memory.step.tokens(),
            queries: self.source(launch.queries),
            keys: self.source(launch.keys),
            values: self.source(launch.values),
            query_bias: bias_of(launch.queries),
            key_bias: bias_of(launch.keys),
            value_bias: bias_of(launch.values),
            query_norm: self.optional_vector(launch.query_norm),
            key_norm: self.optional_vector(launch.key_norm),
            rotation: self.weights.rotation(launch.rotation),
            rotated_queries: self.target(launch.rotated_queries),
            sink_queries: self.target(launch.sink_queries),
            layer: self.cache_layer(launch.layer),
            heads: (launch.rotated_queries.width / layer.head_size) as u32,
            kv_heads: layer.kv_heads as u32,
            last_sink_position: position_limit(launch.last_sink_position),
            epsilon: launch.epsilon,
        };
        let kernel = &self.kernels.for_head_size(layer.head_size).rotate;
        self.on_heads(kernel, arguments.heads + arguments.kv_heads, arguments)
    }

    pub(super) fn write_latent(&self, latents: Source, rotated_keys: Source, layer: KvLayerId) -> Result<()> {
        let arguments = arguments::WriteLatent {
            tokens: self.memory.step.tokens(),
            latents: self.source(latents),
            rotated_keys: self.source(rotated_keys),
            layer: self.cache_layer(layer),
        };
        self.kernels.write_latent(&self.program[layer]).launch([self.shape.tokens, 1, 1], WARP, arguments)
    }

    pub(super) fn attend(&self, launch: &Attend) -> Result<()> {
        let step = &self.memory.step;
        let kind = &self.plan.attention_kinds[launch.kind];
        let blocks = &self.shape.attention_blocks[launch.kind];
        let output = self.target(launch.output);
        for kernel in AttentionKernel::ALL {
            // A kernel that cannot run with this head or on this card is not loaded, and the planner gives it no
            // tasks.
            let Some(function) = self.kernels.for_attention(kind.head).get(kernel) else { continue };
            let arguments = arguments::Attend {
                step: step.start(),
                list: step.list(launch.kind, kernel),
                queries: self.address(launch.queries),
                sink_queries: self.address(launch.sink_queries),
                pages: self.memory.kv_cache.pages(&self.program[launch.layer]),
                partials: self.memory.partials.address(),
                exact: output.exact,
                rounded: output.rounded,
                group: kind.group,
                kv_heads: kind.kv_heads as u32,
                window: kind.window.size,
                scale: launch.soft_cap.map_or(LOG2_E / launch.score_divisor, |cap| LOG2_E * cap),
                cap_scale: launch.soft_cap.map_or(0.0, |cap| 2.0 * LOG2_E / (launch.score_divisor * cap)),
                null_logits: self.optional_vector(launch.null_logits),
                rotated_queries: self.optional_address(launch.rotated_queries),
            };
            let grid = [kind.kv_heads, blocks[kernel as usize].min(TALLEST_GRID), kind.depth(kernel, blocks)];
            function.launch(grid, kernel.threads(kind.head), arguments)?;
        }
        Ok(())
    }

    fn on_heads<A>(&self, kernel: &Function<A>, heads: u32, arguments: A) -> Result<()> {
        let grid = [self.shape.tokens, (heads as usize).div_ceil(HEADS_IN_A_BLOCK), 1];
        kernel.launch(grid, HEADS_IN_A_BLOCK * WARP, arguments)
    }

    fn cache_layer(&self, id: KvLayerId) -> arguments::CacheLayer {
        let layer = &self.program[id];
        let step = self.memory.step.start();
        let pages = self.memory.kv_cache.pages(layer);
        arguments::CacheLayer { step, pages, group: layer.group as u32 }
    }
}

fn position_limit(last_position: Option<usize>) -> i32 {
    last_position.and_then(|position| position.try_into().ok()).unwrap_or(i32::MAX)
}
