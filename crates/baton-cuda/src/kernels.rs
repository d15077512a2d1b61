//! The compiled kernels on one card.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_engine::DeviceError;
use baton_model::Program;
use baton_model::program::Op;
use baton_quant::{Encoding, KvEncoding};

use crate::attention::{AttentionKernel, HeadKind, PerKernel};
use crate::driver::{Function, Gpu, Module};
use crate::experts::{ExpertKernels, MOST_EXPERTS};
use crate::packed::{Layout, PackedKernels};
use crate::source::Source;
use crate::{Result, arguments};

pub(crate) const WARP: usize = 32;
/// What one thread of the probing kernels loads at a time.
pub(crate) const LOAD_BYTES: usize = 16;
/// A tile of larger keys would not fit the shared memory of every supported card.
const LARGEST_HEAD: usize = 512;

pub(crate) struct Kernels {
    /// Covers all that decides their machine code.
    pub(crate) digest: blake3::Hash,
    pub(crate) embed: Function<arguments::Embed>,
    pub(crate) copy_rows: Function<arguments::CopyRows>,
    pub(crate) add_rows: Function<arguments::AddRows>,
    pub(crate) add_norm: Function<arguments::AddNorm>,
    pub(crate) scale_rows: Function<arguments::ScaleRows>,
    pub(crate) activate: Function<arguments::Activate>,
    pub(crate) cap_logits: Function<arguments::CapLogits>,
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
    heads: BTreeMap<HeadKind, HeadKernels>,
    /// `None` for a model without experts.
    experts: Option<ExpertKernels>,
    packed: BTreeMap<Layout, PackedKernels>,
}

/// The kernels that are compiled for one kind of head.
pub(crate) struct HeadKernels {
    pub(crate) norm_heads: Function<arguments::NormHeads>,
    pub(crate) rope: Function<arguments::Rope>,
    pub(crate) write_kv: Function<arguments::WriteKv>,
    pub(crate) rotate: Function<arguments::Rotate>,
    attention: PerKernel<Function<arguments::Attend>>,
    /// How many blocks of each attention kernel a multiprocessor runs at once: 0 if it does not fit.
    pub(crate) occupancy: PerKernel<usize>,
}

fn require_supported(program: &Program) -> Result<()> {
    let refuse = |what: &str, found: usize, most: usize| {
        let limit = format!("the CUDA kernels take up to {most}");
        Err(DeviceError(format!("the model's {what} is {found}, and {limit}; use --device cpu")))
    };
    let head_size = program.buffers.iter().filter_map(|buffer| buffer.head_size).max().unwrap_or(0);
    if head_size > LARGEST_HEAD {
        return refuse("head size", head_size, LARGEST_HEAD);
    }
    for op in &program.ops {
        if let Op::Route(route) = op
            && route.experts > MOST_EXPERTS
        {
            return refuse("number of experts", route.experts, MOST_EXPERTS);
        }
    }
    Ok(())
}

/// Those of the program's quantized matrices.
pub(crate) fn encodings(program: &Program) -> BTreeSet<Encoding> {
    program.matrices.iter().filter_map(|matrix| matrix.encoding).collect()
}

impl Kernels {
    /// All that `program` needs.
    pub(crate) fn load(gpu: &Arc<Gpu>, program: &Program) -> Result<Self> {
        require_supported(program)?;
        let mut kernels = Self::general(gpu)?;
        for kind in HeadKind::all_in(program) {
            kernels.heads.insert(kind, HeadKernels::load(gpu, kind)?);
        }
        kernels.experts = program.has_experts().then(|| ExpertKernels::load(gpu)).transpose()?;
        for layout in encodings(program).into_iter().map(Layout::of).collect::<BTreeSet<_>>() {
            kernels.packed.insert(layout, PackedKernels::load(gpu, layout)?);
        }
        Ok(kernels)
    }

    /// None for heads, experts or quantized weights.
    pub(crate) fn general(gpu: &Arc<Gpu>) -> Result<Self> {
        let source = Source::general(gpu.card.capability);
        let module = Module::load(gpu, &source.cubin()?)?;
        Ok(Self {
            digest: source.digest()?,
            embed: module.function(c"embed")?,
            copy_rows: module.function(c"copy_rows")?,
            add_rows: module.function(c"add_rows")?,
            add_norm: module.function(c"add_norm")?,
            scale_rows: module.function(c"scale_rows")?,
            activate: module.function(c"activate")?,
            cap_logits: module.function(c"cap_logits")?,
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
            heads: BTreeMap::new(),
            experts: None,
            packed: BTreeMap::new(),
        })
    }

    /// `kind` is one of the program's.
    pub(crate) fn for_heads(&self, kind: HeadKind) -> &HeadKernels {
        &self.heads[&kind]
    }

    /// For the kernels before attention, which are the same in all kinds of one size.
    pub(crate) fn for_head_size(&self, size: usize) -> &HeadKernels {
        let found = self.heads.iter().find(|(kind, _)| kind.size == size);
        found.expect("each of the program's sizes is loaded").1
    }

    pub(crate) fn for_experts(&self) -> &ExpertKernels {
        self.experts.as_ref().expect("they are loaded for a program with experts")
    }

    /// `encoding` is one of the program's.
    pub(crate) fn for_packed(&self, encoding: Encoding) -> &PackedKernels {
        &self.packed[&Layout::of(encoding)]
    }
}

impl HeadKernels {
    fn load(gpu: &Arc<Gpu>, kind: HeadKind) -> Result<Self> {
        let module = Module::load(gpu, &Source::for_heads(gpu.card.capability, kind).cubin()?)?;
        let mut occupancy = PerKernel::default();
        let [widest, wide, narrow, merge] = AttentionKernel::ALL.map(|kernel| {
            let (function, bytes) = (module.function(kernel.name())?, kernel.shared_bytes(kind));
            // A narrower kernel stands in for one that does not fit.
            let is_left_out = match kernel {
                AttentionKernel::Widest => {
                    let needs_registers =
                        kind.parts() > 1 || kind.has_soft_cap || kind.kv == KvEncoding::Int8;
                    needs_registers || bytes > gpu.card.block_shared_bytes
                }
                AttentionKernel::Wide => bytes > gpu.card.block_shared_bytes,
                AttentionKernel::Narrow | AttentionKernel::Merge => false,
            };
            if is_left_out {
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
