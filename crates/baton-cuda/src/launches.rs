//! The operations of the forward pass as launches. None waits, allocates or looks at the step, so
//! any of them can be recorded in a graph.

use std::f32::consts::LOG2_E;

use baton_model::{QkvWeights, Shape};

use crate::attention::{AttentionKernel, WindowBounds};
use crate::collective::Collective;
use crate::driver::{Address, Buffer};
use crate::kernels::{AddNorm, Attend, Embed, Kernels, Rotate, SiluMultiply, WARP, threads_for};
use crate::matmul::Matmuls;
use crate::recording::Recorder;
use crate::step::Extent;
use crate::workspace::Workspace;
use crate::{CudaDevice, CudaMatrix, CudaVector, Result};

/// The most blocks along a grid's second axis.
const TALLEST_GRID: usize = 65_535;

pub(crate) struct Launches<'a> {
    pub(crate) shape: &'a Shape,
    pub(crate) kernels: &'a Kernels,
    pub(crate) matmuls: &'a Matmuls,
    pub(crate) collective: Option<&'a Collective>,
    pub(crate) inverse_frequencies: &'a Buffer<f32>,
    pub(crate) memory: &'a Workspace,
    pub(crate) extent: Extent,
    /// Set while the launches are recorded instead of run.
    pub(crate) recorder: &'a mut Option<Recorder>,
    /// Whether the residual still lacks [`Workspace::update`]. The next norm adds it.
    pub(crate) update_pending: &'a mut bool,
}

impl Launches<'_> {
    pub(crate) fn embed(&mut self, table: &CudaMatrix) -> Result<()> {
        let (memory, ids, fours) = (self.memory, self.shape.vocab_slice(), self.shape.hidden / 4);
        let arguments = Embed {
            tokens: memory.step.tokens(),
            slots: memory.sampler.slots.address(),
            table: table.values.address(),
            update: memory.update.address(),
            residual: memory.residual.address(),
            fours: fours as u32,
            first_id: ids.start as u32,
            end_id: ids.end as u32,
        };
        self.kernels.embed.launch([self.extent.tokens, 1, 1], threads_for(fours, 1024), arguments)?;
        self.sum_update()
    }

    pub(crate) fn project_qkv(&mut self, layer: usize, weights: &QkvWeights<CudaDevice>) -> Result<()> {
        let (shape, memory, window) =
            (self.shape, self.memory, WindowBounds::from(self.shape.windows[layer]));
        self.norm(&weights.norm, Address::NULL)?;
        self.project(&weights.matrix, &memory.fused)?;
        let address = |vector: Option<&CudaVector>| vector.map_or(Address::NULL, |vector| vector.0.address());
        let arguments = Rotate {
            tokens: memory.step.tokens(),
            qkv: memory.fused.address(),
            bias: address(weights.bias.as_ref()),
            query_norm: address(weights.head_norms.as_ref().map(|norms| &norms.0)),
            key_norm: address(weights.head_norms.as_ref().map(|norms| &norms.1)),
            inverse_frequencies: self.inverse_frequencies.address(),
            queries: memory.queries.address(),
            sink_queries: if window.sinks > 0 { memory.sink_queries.address() } else { Address::NULL },
            pages: memory.pages(layer),
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            last_sink_position: window.sinks + window.span - 1,
            epsilon: shape.norm_epsilon,
            rope_scale: shape.rope.scale,
        };
        let grid = [self.extent.tokens, (shape.heads + shape.kv_heads).div_ceil(4), 1];
        self.kernels.rotate.launch(grid, 4 * WARP, arguments)
    }

    pub(crate) fn attend(&self, layer: usize) -> Result<()> {
        let (shape, memory, window) =
            (self.shape, self.memory, WindowBounds::from(self.shape.windows[layer]));
        let group = shape.heads / shape.kv_heads;
        AttentionKernel::ALL.into_iter().try_for_each(|kernel| {
            let arguments = Attend {
                step: memory.step.start(),
                list: memory.step.list(window, kernel),
                queries: memory.queries.address(),
                sink_queries: memory.sink_queries.address(),
                pages: memory.pages(layer),
                partials: memory.partials.address(),
                attended: memory.inputs.address(),
                group: group as u32,
                kv_heads: shape.kv_heads as u32,
                span: window.span,
                scale: LOG2_E / (shape.head_size as f32).sqrt(),
            };
            let tasks = self.extent.attention_blocks[kernel as usize].min(TALLEST_GRID);
            let depth = if kernel == AttentionKernel::Merge { self.merge_depth(group) } else { 1 };
            self.kernels.attention(kernel).launch([shape.kv_heads, tasks, depth], kernel.threads(), arguments)
        })
    }

    pub(crate) fn project_gated(&mut self, norm: &CudaVector, gate_up: &CudaMatrix) -> Result<()> {
        let (memory, fours) = (self.memory, self.shape.intermediate / 4);
        self.norm(norm, Address::NULL)?;
        self.project(gate_up, &memory.fused)?;
        let arguments = SiluMultiply {
            gate_up: memory.fused.address(),
            product: memory.inputs.address(),
            fours: fours as u32,
        };
        let threads = threads_for(fours, 256);
        self.kernels.silu_multiply.launch(
            [self.extent.tokens, fours.div_ceil(threads), 1],
            threads,
            arguments,
        )
    }

    pub(crate) fn add_projection(&mut self, matrix: &CudaMatrix) -> Result<()> {
        self.project(matrix, &self.memory.update)?;
        self.sum_update()
    }

    pub(crate) fn project_logits(&mut self, norm: &CudaVector, head: &CudaMatrix) -> Result<()> {
        let memory = self.memory;
        self.norm(norm, memory.step.tokens())?;
        self.matmuls.multiply(head, memory.inputs.address(), memory.logits.address(), self.extent.outputs)
    }

    /// The blocks that share the queries of one merge.
    fn merge_depth(&self, group: usize) -> usize {
        let wide = AttentionKernel::Wide;
        let queries = if self.extent.launches(wide) { wide.queries() as usize } else { group };
        queries.div_ceil(AttentionKernel::Merge.queries() as usize)
    }

    /// With `tokens`, it writes only the rows that they name.
    fn norm(&mut self, weight: &CudaVector, tokens: Address) -> Result<()> {
        let (memory, fours) = (self.memory, self.shape.hidden / 4);
        let arguments = AddNorm {
            residual: memory.residual.address(),
            update: if std::mem::take(self.update_pending) { memory.update.address() } else { Address::NULL },
            weight: weight.0.address(),
            normed: memory.inputs.address(),
            tokens,
            states: memory.states.address(),
            fours: fours as u32,
            epsilon: self.shape.norm_epsilon,
        };
        self.kernels.add_norm.launch([self.extent.tokens, 1, 1], threads_for(fours, 1024), arguments)
    }

    fn project(&self, matrix: &CudaMatrix, outputs: &Buffer<f32>) -> Result<()> {
        self.matmuls.multiply(matrix, self.memory.inputs.address(), outputs.address(), self.extent.tokens)
    }

    fn sum_update(&mut self) -> Result<()> {
        *self.update_pending = true;
        let Some(collective) = self.collective else { return Ok(()) };
        match self.recorder.take() {
            Some(recorder) => *self.recorder = Some(recorder.cut()?),
            None => collective.sum(self.kernels, self.memory, self.extent.tokens)?,
        }
        Ok(())
    }
}
