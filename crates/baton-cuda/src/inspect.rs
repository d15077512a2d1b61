//! Lets `baton-check` see the result of each launch, so that it can compare them with its interpreter's.

use baton_check::{Inspect, KernelTrace};
use baton_engine::{DeviceError, Step};
use baton_model::PAGE_TOKENS;
use baton_model::program::{Buffer, BufferId, KvLayerId};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::attention::AttentionKernel;
use crate::kv_cache::KvHalf;
use crate::launcher::Launcher;
use crate::plan::{Block, Launch, Stored};
use crate::{CudaDevice, Result};

impl Inspect for CudaDevice {
    const SAMPLER: &'static str = "sample";
    const SHOWS_CACHE: bool = true;

    fn trace(&mut self, step: &Step) -> Result<Vec<KernelTrace>> {
        self.start_step(step)?;
        let launcher = self.launcher()?;
        let mut kernels = Vec::new();
        for (launch, stored) in launcher.plan.launches.iter().zip(&launcher.plan.results) {
            let name = name_of(&launcher, launch);
            // A kernel's fault is reported only by the next wait, so each launch is waited for to name the right
            // kernel.
            let outcome = launcher.launch(launch).and_then(|()| self.gpu.finish());
            outcome.map_err(|error| DeviceError(format!("in {name}, {error}")))?;
            let mut results = Vec::new();
            for &(buffer, stored) in stored {
                results.push((buffer, read(&launcher, step, buffer, stored)?));
            }
            kernels.push(KernelTrace { name, results });
        }
        self.end_step(step)?;
        Ok(kernels)
    }
}

fn name_of(launcher: &Launcher<'_>, launch: &Launch) -> String {
    let name = match launch {
        Launch::Embed { table, .. } if launcher.program[*table].encoding.is_some() => "embed_packed",
        Launch::Embed { .. } => "embed",
        Launch::PickEmbeddings { .. } => "pick_embeddings",
        Launch::Copy { .. } => "copy_rows",
        Launch::Add { .. } | Launch::AddBias { .. } => "add_rows",
        Launch::AddNorm(_) => "add_norm",
        Launch::Scale { .. } => "scale_rows",
        Launch::Activate { .. } => "activate",
        Launch::LayerNorm { .. } => "layer_norm",
        Launch::Gelu { .. } => "gelu",
        Launch::Feed(_) => "feed",
        Launch::CapLogits { .. } => "cap_logits",
        Launch::Route { .. } => "route",
        Launch::SortChoices { .. } => "sort_choices",
        Launch::SortAdaptedChoices { .. } => "sort_adapted_choices",
        Launch::AdapterShrink(_) => "adapter_shrink",
        Launch::AdapterExpand(_) => "adapter_expand",
        Launch::Combine { .. } => "combine",
        Launch::ExpertMatMul(matmul) => {
            return launcher.tiling(&matmul.sorted).kernel.name().to_string_lossy().into();
        }
        Launch::PackedMatMul(matmul) => {
            return launcher.packed_kernel(matmul).name().to_string_lossy().into();
        }
        Launch::ReorderInputs(_) => "reorder_inputs",
        Launch::MatMul { .. } | Launch::Head { .. } => "matmul",
        Launch::AllGather(_) => "NCCL all-gather",
        Launch::NormHeads { .. } => "norm_heads",
        Launch::Rope { .. } => "rope",
        Launch::WriteKv { .. } => "write_kv",
        Launch::Rotate(_) => "rotate",
        Launch::WriteLatent { .. } => "write_latent",
        Launch::Convolve(_) => "convolve",
        Launch::Scan(_) => "scan",
        Launch::HeadMatMul { .. } => return launcher.head_matmul_kernel().name().to_string_lossy().into(),
        Launch::Attend(attend) => {
            let blocks = &launcher.shape.attention_blocks[attend.kind];
            let launched = AttentionKernel::ALL.into_iter().filter(|&kernel| blocks[kernel as usize] > 0);
            let head = launcher.plan.attention_kinds[attend.kind].head;
            return launched
                .map(|kernel| kernel.name(head).to_string_lossy())
                .collect::<Vec<_>>()
                .join(" and ");
        }
    };
    name.to_owned()
}

/// Reads `buffer` back from the card, with the rows of every token of the step. Traces run on a single rank.
fn read(launcher: &Launcher<'_>, step: &Step, buffer: BufferId, stored: Stored) -> Result<Vec<f32>> {
    let Buffer { width, rows_per_token, .. } = launcher.program[buffer];
    let rows = step.inputs.len() * rows_per_token;
    match stored {
        Stored::Exact(source) => {
            let block: Vec<f32> = read_block(launcher, source.block, rows * source.pitch)?;
            Ok(block.chunks(source.pitch).flat_map(|row| &row[source.column..][..width]).copied().collect())
        }
        Stored::Rounded(block) => Ok(read_block::<bf16>(launcher, block, rows * width)?.to_f32_vec()),
        Stored::HiddenStates => launcher.memory.hidden_states.to_vec(0..rows * width),
        Stored::Keys(layer) => read_cache(launcher, step, layer, KvHalf::Keys),
        Stored::Values(layer) => read_cache(launcher, step, layer, KvHalf::Values),
    }
}

fn read_block<T: bytemuck::Pod>(launcher: &Launcher<'_>, block: Block, len: usize) -> Result<Vec<T>> {
    let start = launcher.plan.offset(block, launcher.memory.max_tokens);
    let bytes = launcher.memory.blocks.to_vec(start..start + len * size_of::<T>())?;
    let mut values = bytemuck::zeroed_vec(len);
    bytemuck::cast_slice_mut(&mut values).copy_from_slice(&bytes);
    Ok(values)
}

fn read_cache(launcher: &Launcher<'_>, step: &Step, layer: KvLayerId, half: KvHalf) -> Result<Vec<f32>> {
    let layer = &launcher.program[layer];
    let tokens = step.rows.iter().flat_map(|row| {
        let table = &step.pages[row.page_table(layer.group)];
        let positions = (row.position as usize..).take(row.inputs.len());
        positions.map(|position| (table[position / PAGE_TOKENS], position))
    });
    Ok(launcher.memory.kv_cache.read(layer, half, tokens)?.to_f32_vec())
}
