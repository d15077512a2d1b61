//! What the CUDA device shows to the check of its kernels.

use baton_check::{Activation, Inspect};
use baton_engine::Step;
use baton_model::{PAGE_TOKENS, Shape};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::attention::AttentionKernel;
use crate::driver::Buffer;
use crate::workspace::Workspace;
use crate::{CudaDevice, Result};

impl Inspect for CudaDevice {
    fn kernel_name(&self, activation: Activation) -> String {
        use Activation::*;
        let kernels = &self.kernels;
        match activation {
            Embedded => kernels.embed.name(),
            Normed | MlpNormed | Hidden => kernels.add_norm.name(),
            Qkv | AfterAttention | GateUp | AfterMlp | Logits => "matmul".to_owned(),
            Rotated(_) => kernels.rotate.name(),
            Gated => kernels.silu_multiply.name(),
            Drawn => kernels.sample.name(),
            Attended(_) => {
                let launched =
                    AttentionKernel::ALL.into_iter().filter(|&kernel| self.extent.launches(kernel));
                launched.map(|kernel| kernels.attention(kernel).name()).collect::<Vec<_>>().join(" and ")
            }
        }
    }

    fn read(&mut self, activation: Activation, step: &Step) -> Result<Option<Vec<f32>>> {
        use Activation::*;
        let (memory, tokens) = (self.memory()?, step.inputs.len());
        let Shape { hidden, heads, kv_heads, head_size, intermediate, .. } = self.shape;
        Ok(Some(match activation {
            Embedded | AfterAttention | AfterMlp => {
                // The next norm will add the update.
                let [residual, update] =
                    [&memory.residual, &memory.update].map(|terms| terms.to_vec(0..tokens * hidden));
                residual?.iter().zip(update?).map(|(residual, update)| residual + update).collect()
            }
            Normed => widened(&memory.inputs, tokens * hidden)?,
            Qkv => memory.fused.to_vec(0..tokens * (heads + 2 * kv_heads) * head_size)?,
            Rotated(layer) => rotated(memory, &self.shape, layer, step)?,
            Attended(_) => widened(&memory.inputs, tokens * heads * head_size)?,
            GateUp => memory.fused.to_vec(0..tokens * 2 * intermediate)?,
            Gated => widened(&memory.inputs, tokens * intermediate)?,
            // By now SiLU's output has replaced the MLP's norm.
            MlpNormed | Hidden | Logits | Drawn => return Ok(None),
        }))
    }
}

fn widened(buffer: &Buffer<bf16>, len: usize) -> Result<Vec<f32>> {
    Ok(buffer.to_vec(0..len)?.to_f32_vec())
}

/// Each token's queries, then its keys and its values from their page.
fn rotated(memory: &Workspace, shape: &Shape, layer: usize, step: &Step) -> Result<Vec<f32>> {
    let Shape { heads, kv_heads, head_size, .. } = *shape;
    let queries = widened(&memory.queries, step.inputs.len() * heads * head_size)?;
    let (pages, mut queries) = (memory.read_pages(layer)?.to_f32_vec(), queries.chunks(heads * head_size));
    let mut rows = Vec::new();
    for row in &step.rows {
        for position in (row.position as usize..).take(row.inputs.len()) {
            rows.extend(queries.next().unwrap_or_default());
            let page = step.pages[row.pages.start as usize + position / PAGE_TOKENS].index();
            for keys_or_values in 0..2 {
                for head in 0..kv_heads {
                    let part = (page * kv_heads + head) * 2 + keys_or_values;
                    rows.extend(
                        &pages[(part * PAGE_TOKENS + position % PAGE_TOKENS) * head_size..][..head_size],
                    );
                }
            }
        }
    }
    Ok(rows)
}
