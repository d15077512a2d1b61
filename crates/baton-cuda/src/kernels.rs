//! The compiled kernels on one card.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_engine::DeviceError;
use baton_model::Program;

use crate::attention::{AttentionKernel, PerKernel};
use crate::driver::{Function, Gpu, Module};
use crate::source::Source;
use crate::{Result, arguments};

pub(crate) const WARP: usize = 32;
/// What one thread of the probing kernels loads at a time.
pub(crate) const LOAD_BYTES: usize = 16;
/// Attention keeps a head's results in registers, and a larger one would spill.
const LARGEST_HEAD: usize = 128;

pub(crate) struct Kernels {
    /// Covers all that decides their machine code.
    pub(crate) digest: blake3::Hash,
    pub(crate) embed: Function<arguments::Embed>,
    pub(crate) copy_rows: Function<arguments::CopyRows>,
    pub(crate) add_rows: Function<arguments::AddRows>,
    pub(crate) add_norm: Function<arguments::AddNorm>,
    pub(crate) silu_multiply: Function<arguments::SiluMultiply>,
    pub(crate) pick_embeddings: Function<arguments::PickEmbeddings>,
    pub(crate) gather_slices: Function<arguments::GatherSlices>,
    pub(crate) join_logits: Function<arguments::JoinLogits>,
    pub(crate) store_slots: Function<arguments::StoreSlots>,
    pub(crate) sample: Function<arguments::Sample>,
    pub(crate) repeat_row: Function<arguments::RepeatRow>,
    pub(crate) compare_rows: Function<arguments::CompareRows>,
    pub(crate) fill_random: Function<arguments::FillRandom>,
    pub(crate) read_all: Function<arguments::ReadAll>,
    pub(crate) delay: Function<arguments::Delay>,
    by_head_size: BTreeMap<usize, HeadKernels>,
}

/// The kernels that are compiled for one size of head.
pub(crate) struct HeadKernels {
    pub(crate) norm_heads: Function<arguments::NormHeads>,
    pub(crate) rope: Function<arguments::Rope>,
    pub(crate) write_kv: Function<arguments::WriteKv>,
    pub(crate) rotate: Function<arguments::Rotate>,
    attention: PerKernel<Function<arguments::Attend>>,
    /// How many blocks of each attention kernel a multiprocessor runs at once: 0 if it does not fit.
    pub(crate) occupancy: PerKernel<usize>,
}

/// Each size of head in `program`.
pub(crate) fn head_sizes(program: &Program) -> BTreeSet<usize> {
    program.buffers.iter().filter_map(|buffer| buffer.head_size).collect()
}

impl Kernels {
    pub(crate) fn load(gpu: &Arc<Gpu>, head_sizes: &BTreeSet<usize>) -> Result<Self> {
        if let Some(head_size) = head_sizes.last().filter(|&&size| size > LARGEST_HEAD) {
            return Err(DeviceError(format!(
                "the model's head size is {head_size}, and the CUDA kernels take up to {LARGEST_HEAD}; use --device cpu"
            )));
        }
        let source = Source::general(gpu.card.capability);
        let module = Module::load(gpu, &source.cubin()?)?;
        let by_head_size = head_sizes.iter().map(|&size| Ok((size, HeadKernels::load(gpu, size)?)));
        Ok(Self {
            digest: source.digest()?,
            embed: module.function(c"embed")?,
            copy_rows: module.function(c"copy_rows")?,
            add_rows: module.function(c"add_rows")?,
            add_norm: module.function(c"add_norm")?,
            silu_multiply: module.function(c"silu_multiply")?,
            pick_embeddings: module.function(c"pick_embeddings")?,
            gather_slices: module.function(c"gather_slices")?,
            join_logits: module.function(c"join_logits")?,
            store_slots: module.function(c"store_slots")?,
            sample: module.function(c"sample")?,
            repeat_row: module.function(c"repeat_row")?,
            compare_rows: module.function(c"compare_rows")?,
            fill_random: module.function(c"fill_random")?,
            read_all: module.function(c"read_all")?,
            delay: module.function(c"delay")?,
            by_head_size: by_head_size.collect::<Result<_>>()?,
        })
    }

    /// `head_size` is one of those that were loaded.
    pub(crate) fn for_heads(&self, head_size: usize) -> &HeadKernels {
        &self.by_head_size[&head_size]
    }
}

impl HeadKernels {
    fn load(gpu: &Arc<Gpu>, head_size: usize) -> Result<Self> {
        let module = Module::load(gpu, &Source::for_heads(gpu.card.capability, head_size).cubin()?)?;
        let mut occupancy = PerKernel::default();
        let [widest, wide, narrow, merge] = AttentionKernel::ALL.map(|kernel| {
            let (function, bytes) = (module.function(kernel.name())?, kernel.shared_bytes(head_size));
            if kernel == AttentionKernel::Widest && bytes > gpu.card.block_shared_bytes {
                return Ok(function);
            }
            let function = function.with_shared_memory(bytes)?;
            occupancy[kernel as usize] = function.occupancy(kernel.threads())?;
            Result::Ok(function)
        });
        Ok(Self {
            norm_heads: module.function(c"norm_heads")?,
            rope: module.function(c"rope")?,
            write_kv: module.function(c"write_kv")?,
            rotate: module.function(c"rotate")?,
            attention: [widest?, wide?, narrow?, merge?],
            occupancy,
        })
    }

    pub(crate) fn attention(&self, kernel: AttentionKernel) -> &Function<arguments::Attend> {
        &self.attention[kernel as usize]
    }

    pub(crate) fn widest_fits(&self) -> bool {
        self.occupancy[AttentionKernel::Widest as usize] > 0
    }
}

/// Whole warps for `items`, up to `most` threads.
pub(crate) fn threads_for(items: usize, most: usize) -> usize {
    items.next_multiple_of(WARP).min(most)
}

/// Launches a kernel in which each thread stores four columns of one of the `rows` of `output`.
pub(crate) fn launch_on_rows<A>(
    kernel: &Function<A>,
    rows: usize,
    output: arguments::Target,
    arguments: A,
) -> Result<()> {
    let fours = output.fours as usize;
    let threads = threads_for(fours, 256);
    kernel.launch([rows, fours.div_ceil(threads), 1], threads, arguments)
}
