//! The compiled kernels on one card.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use baton_engine::DeviceError;
use baton_model::Program;
use baton_model::program::{KvLayer, Op};
use baton_quant::Encoding;

use crate::adapters::AdapterKernels;
use crate::attention::{AttentionKernels, HeadKind};
use crate::driver::{Function, Gpu, Module};
use crate::experts::{ExpertKernels, MAX_EXPERTS};
use crate::packed::{PackedKernels, PackedLayout};
use crate::recurrent::ScanKind;
use crate::source::KernelSource;
use crate::{Result, arguments};

/// The largest head size. A tile of larger keys would not fit the shared memory of every supported card.
const LARGEST_HEAD: usize = 512;
/// The most parts that a latent can be cut into. Each part takes a warp whose threads use all the registers that
/// they can have.
const MAX_LATENT_PARTS: usize = 4;

pub(crate) struct Kernels {
    /// A hash of everything that decides the kernels' machine code.
    pub(crate) digest: blake3::Hash,
    pub(crate) embed: Function<arguments::Embed>,
    pub(crate) copy_rows: Function<arguments::CopyRows>,
    pub(crate) add_rows: Function<arguments::AddRows>,
    pub(crate) add_norm: Function<arguments::AddNorm>,
    pub(crate) scale_rows: Function<arguments::ScaleRows>,
    pub(crate) activate: Function<arguments::Activate>,
    pub(crate) layer_norm: Function<arguments::LayerNorm>,
    pub(crate) gelu: Function<arguments::Gelu>,
    pub(crate) feed: Function<arguments::Feed>,
    pub(crate) convolve: Function<arguments::Convolve>,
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
    /// Keyed by the size of a head.
    heads: BTreeMap<usize, HeadKernels>,
    attention: BTreeMap<HeadKind, AttentionKernels>,
    write_latent: BTreeMap<HeadKind, Function<arguments::WriteLatent>>,
    scans: BTreeMap<ScanKind, Function<arguments::Scan>>,
    /// `None` unless [`needs_expert_kernels`].
    experts: Option<ExpertKernels>,
    packed: BTreeMap<PackedLayout, PackedKernels>,
    /// `None` without slots for adapters.
    adapters: Option<AdapterKernels>,
}

/// The kernels before attention, for one size of head.
pub(crate) struct HeadKernels {
    pub(crate) norm_heads: Function<arguments::NormHeads>,
    pub(crate) rope: Function<arguments::Rope>,
    pub(crate) write_kv: Function<arguments::WriteKv>,
    pub(crate) rotate: Function<arguments::Rotate>,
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
    for head in HeadKind::all_in(program) {
        if head.is_latent() && head.parts() > MAX_LATENT_PARTS {
            return Err(DeviceError(format!(
                "the model's latent has {} values, and the CUDA kernels take up to {MAX_LATENT_PARTS} equal parts, \
                 each a multiple of 16 up to 128; use --device cpu",
                head.size
            )));
        }
    }
    for op in &program.ops {
        if let Op::Route(route) = op
            && route.experts > MAX_EXPERTS
        {
            return refuse("number of experts", route.experts, MAX_EXPERTS);
        }
    }
    Ok(())
}

/// The encodings of the program's quantized matrices.
pub(crate) fn encodings(program: &Program) -> BTreeSet<Encoding> {
    program.matrices.iter().filter_map(|matrix| matrix.encoding).collect()
}

/// Whether `program` has a matrix for each expert or for each head. The same kernels multiply by both.
pub(crate) fn needs_expert_kernels(program: &Program) -> bool {
    program.has_experts() || program.ops.iter().any(|op| matches!(op, Op::HeadMatMul(_)))
}

/// The sizes of the heads that `program` norms or rotates.
fn head_sizes(program: &Program) -> BTreeSet<usize> {
    let size = |op: &Op| match op {
        Op::Norm(norm) => program[norm.input].head_size,
        Op::Rope(rope) => program[rope.input].head_size,
        _ => None,
    };
    program.ops.iter().filter_map(size).collect()
}

impl Kernels {
    /// Compiles, or takes from the cache, all kernels that `program` needs, and loads them.
    pub(crate) fn load(gpu: &Arc<Gpu>, program: &Program) -> Result<Self> {
        require_supported(program)?;
        let mut kernels = Self::general(gpu)?;
        for kind in HeadKind::all_in(program) {
            kernels.load_attention(gpu, kind)?;
        }
        for size in head_sizes(program) {
            if let Entry::Vacant(entry) = kernels.heads.entry(size) {
                let source =
                    KernelSource::new(gpu.card.capability, &["heads.cu"], HeadKind::plain(size).defines());
                let module = Module::load(gpu, &source.cubin()?)?;
                entry.insert(HeadKernels::find_in(&module)?);
            }
        }
        for kind in ScanKind::all_in(program) {
            kernels.scans.insert(kind, kind.load(gpu)?);
        }
        kernels.experts = needs_expert_kernels(program).then(|| ExpertKernels::load(gpu)).transpose()?;
        for layout in encodings(program).into_iter().map(PackedLayout::of).collect::<BTreeSet<_>>() {
            kernels.packed.insert(layout, PackedKernels::load(gpu, layout)?);
        }
        if program.adapter_slots.count > 0 {
            kernels.adapters = Some(AdapterKernels::load(gpu)?);
        }
        Ok(kernels)
    }

    /// Loads the kernels that attend with `kind`, and those that fill its cache.
    fn load_attention(&mut self, gpu: &Arc<Gpu>, kind: HeadKind) -> Result<()> {
        let module = Module::load(gpu, &kind.source(gpu.card.capability).cubin()?)?;
        self.attention.insert(kind, AttentionKernels::load(&gpu.card, &module, kind)?);
        if kind.is_latent() {
            self.write_latent.insert(kind, module.function(c"write_latent")?);
        } else {
            self.heads.insert(kind.size, HeadKernels::find_in(&module)?);
        }
        Ok(())
    }

    /// Loads only the kernels that every model needs. Those for heads, scans, experts, quantized weights and
    /// adapters are left out.
    pub(crate) fn general(gpu: &Arc<Gpu>) -> Result<Self> {
        let source = KernelSource::general(gpu.card.capability);
        let module = Module::load(gpu, &source.cubin()?)?;
        Ok(Self {
            digest: source.digest()?,
            embed: module.function(c"embed")?,
            copy_rows: module.function(c"copy_rows")?,
            add_rows: module.function(c"add_rows")?,
            add_norm: module.function(c"add_norm")?,
            scale_rows: module.function(c"scale_rows")?,
            activate: module.function(c"activate")?,
            layer_norm: module.function(c"layer_norm")?,
            gelu: module.function(c"gelu")?,
            feed: module.function(c"feed")?,
            convolve: module.function(c"convolve")?,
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
            attention: BTreeMap::new(),
            write_latent: BTreeMap::new(),
            scans: BTreeMap::new(),
            experts: None,
            packed: BTreeMap::new(),
            adapters: None,
        })
    }

    /// Panics unless the loaded program attends with `kind`.
    pub(crate) fn for_attention(&self, kind: HeadKind) -> &AttentionKernels {
        &self.attention[&kind]
    }

    /// Panics unless the loaded program has heads of this `size`.
    pub(crate) fn for_head_size(&self, size: usize) -> &HeadKernels {
        &self.heads[&size]
    }

    /// Panics unless `layer` is a latent attention layer of the loaded program.
    pub(crate) fn write_latent(&self, layer: &KvLayer) -> &Function<arguments::WriteLatent> {
        &self.write_latent[&HeadKind::of_layer(layer)]
    }

    /// Panics unless the loaded program has a scan of this `kind`.
    pub(crate) fn for_scan(&self, kind: ScanKind) -> &Function<arguments::Scan> {
        &self.scans[&kind]
    }

    pub(crate) fn for_experts(&self) -> &ExpertKernels {
        self.experts.as_ref().expect("the expert kernels are loaded for a program that needs them")
    }

    pub(crate) fn for_adapters(&self) -> &AdapterKernels {
        self.adapters.as_ref().expect("the adapter kernels are loaded for a program with slots")
    }

    /// Panics unless the loaded program has a matrix in this `encoding`.
    pub(crate) fn for_packed(&self, encoding: Encoding) -> &PackedKernels {
        &self.packed[&PackedLayout::of(encoding)]
    }
}

impl HeadKernels {
    fn find_in(module: &Rc<Module>) -> Result<Self> {
        Ok(Self {
            norm_heads: module.function(c"norm_heads")?,
            rope: module.function(c"rope")?,
            write_kv: module.function(c"write_kv")?,
            rotate: module.function(c"rotate")?,
        })
    }
}
