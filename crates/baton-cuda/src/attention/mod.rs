//! The host's view of the attention kernels: their sizes, and the kinds of layer that they serve.

mod kernels;
mod planner;

use std::collections::BTreeSet;
use std::ffi::CStr;

use baton_model::program::{KvLayer, Op};
use baton_model::{Program, Window};
use baton_quant::KvEncoding;

use self::AttentionKernel::{Merge, Narrow, Wide, Widest};
pub(crate) use self::kernels::AttentionKernels;
pub(crate) use self::planner::{AttentionPolicy, Planner, WidestUse};
use crate::grid::WARP;
use crate::source::KernelSource;

const TILE_KEYS: usize = 64;
const TILE_LATENTS: usize = 32;
/// The most columns of a head's result that one warp adds up.
const MAX_COLUMNS: usize = 128;

/// The attention kernels, in the order of their launches. Each takes a list of tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttentionKernel {
    /// For long prefills.
    Widest,
    /// For prefills.
    Wide,
    /// For decodes.
    Narrow,
    /// Folds the partial results of tasks whose splits ran in separate blocks.
    Merge,
}

/// An array with an entry for each [`AttentionKernel`].
pub(crate) type PerKernel<T> = [T; 4];

impl AttentionKernel {
    pub(crate) const ALL: PerKernel<Self> = [Widest, Wide, Narrow, Merge];

    pub(crate) fn name(self, head: HeadKind) -> &'static CStr {
        match self {
            Widest => c"attend_widest",
            Wide if head.is_latent() => c"attend_latent_wide",
            Narrow if head.is_latent() => c"attend_latent_narrow",
            Wide => c"attend_wide",
            Narrow => c"attend_narrow",
            Merge => c"merge_splits",
        }
    }

    /// The most queries that a block takes at once.
    pub(crate) fn queries(self, head: HeadKind) -> u32 {
        match self {
            Widest => 256,
            Wide if head.is_latent() => 32,
            Wide => 64,
            Narrow => 16,
            Merge => 4,
        }
    }

    pub(crate) fn threads(self, head: HeadKind) -> usize {
        match self {
            Widest | Merge => 8 * WARP,
            Wide if head.is_latent() => 2 * head.parts() * WARP,
            Narrow if head.is_latent() => head.parts() * WARP,
            Wide => 4 * WARP,
            Narrow => WARP,
        }
    }

    /// The kernel's dynamic shared memory, which must match `Shared` in its source.
    ///
    /// That is a padded tile of bf16 keys, one of values, and the queries' f32 totals. The widest kernel also keeps
    /// the bf16 queries there. Latent attention has two padded tiles of latents, and each part's f32 scores for one
    /// tile.
    pub(crate) fn shared_bytes(self, head: HeadKind) -> usize {
        let queries = self.queries(head) as usize;
        let columns = head.size / head.parts();
        let tiles = TILE_KEYS * (head.size + 8 + columns + 8) * 2;
        match (self, head.rotated_size) {
            (Merge, _) => 0,
            (_, Some(rotated_size)) => {
                TILE_LATENTS * (2 * (head.size + rotated_size + 8) * 2 + head.parts() * queries * 4)
            }
            (Widest, None) => tiles + queries * columns * (4 + 2),
            (Wide | Narrow, None) => tiles + queries * columns * 4,
        }
    }
}

/// What the attention kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HeadKind {
    pub(crate) size: usize,
    /// The size of the rotated key in latent attention, where `size` is that of the latent.
    pub(crate) rotated_size: Option<usize>,
    pub(crate) has_soft_cap: bool,
    pub(crate) has_null_logits: bool,
    pub(crate) kv: KvEncoding,
}

impl HeadKind {
    /// A head of bf16 keys and values, with no soft cap, null logits or latent.
    pub(crate) fn plain(size: usize) -> Self {
        Self { size, rotated_size: None, has_soft_cap: false, has_null_logits: false, kv: KvEncoding::Bf16 }
    }

    /// The head of `layer`, without the soft cap and the null logits that an operation may add.
    pub(crate) fn of_layer(layer: &KvLayer) -> Self {
        Self { rotated_size: layer.rotated_size, kv: layer.encoding, ..Self::plain(layer.head_size) }
    }

    /// Each kind that `program` attends with.
    pub(crate) fn all_in(program: &Program) -> BTreeSet<Self> {
        program.ops.iter().filter_map(|op| AttentionKind::of(program, op)).map(|kind| kind.head).collect()
    }

    /// The source of the kernels that attend with this kind of head, and of those that fill its cache.
    pub(crate) fn source(self, capability: u32) -> KernelSource {
        let units: &[&str] = if self.is_latent() {
            &["latent.cu", "merge.cu"]
        } else {
            &["heads.cu", "attention.cu", "merge.cu"]
        };
        KernelSource::new(capability, units, self.defines())
    }

    /// The compiler's options that describe this kind of head to the kernels.
    pub(crate) fn defines(self) -> Vec<String> {
        let mut defines = vec![format!("-DHEAD_SIZE={}", self.size)];
        defines.extend(self.has_soft_cap.then(|| "-DSOFT_CAP".to_owned()));
        defines.extend(self.has_null_logits.then(|| "-DNULL_LOGITS".to_owned()));
        defines.extend((self.kv == KvEncoding::Int8).then(|| "-DINT8_KV".to_owned()));
        defines.extend(self.rotated_size.map(|size| format!("-DROTATED_SIZE={size}")));
        defines
    }

    pub(crate) fn is_latent(self) -> bool {
        self.rotated_size.is_some()
    }

    /// The widest kernel has no registers to spare for several parts, latents, a soft cap or int8.
    fn suits_the_widest_kernel(self) -> bool {
        self.parts() == 1 && !self.is_latent() && !self.has_soft_cap && self.kv == KvEncoding::Bf16
    }

    /// The number of equal parts into which the head's result is cut, so that each fits a warp's registers. Each
    /// part gets its own block, or in latent attention its own warp.
    pub(crate) fn parts(self) -> usize {
        let columns =
            (16..=MAX_COLUMNS).rev().find(|&columns| columns % 16 == 0 && self.size.is_multiple_of(columns));
        self.size / columns.expect("a head's size is a multiple of 16")
    }
}

/// A layer's attention window, in the form that the planner needs. Without a window, `size` is longer than any
/// sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WindowBounds {
    pub(crate) size: u32,
    pub(crate) sinks: u32,
}

impl From<Option<Window>> for WindowBounds {
    fn from(window: Option<Window>) -> Self {
        const ENDLESS: usize = 1 << 30;
        let Window { size: length, sinks } = window.unwrap_or(Window { size: ENDLESS, sinks: 0 });
        Self { size: length.min(ENDLESS) as u32, sinks: sinks.min(ENDLESS) as u32 }
    }
}

/// Everything about a layer that affects its attention tasks. Layers of the same kind share their task lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionKind {
    pub(crate) head: HeadKind,
    pub(crate) kv_heads: usize,
    /// The query heads that share each KV head.
    pub(crate) group: u32,
    pub(crate) window: WindowBounds,
    /// Which of a row's page tables it uses.
    pub(crate) cache_group: usize,
}

impl AttentionKind {
    /// The kind of `op`, or `None` if it is not an attention operation.
    pub(crate) fn of(program: &Program, op: &Op) -> Option<Self> {
        let (queries, layer) = match op {
            Op::Attend(attend) => (attend.queries, &program[attend.layer]),
            Op::AttendLatent(attend) => (attend.queries, &program[attend.layer]),
            _ => return None,
        };
        let mut head = HeadKind::of_layer(layer);
        if let Op::Attend(attend) = op {
            head.has_soft_cap = attend.soft_cap.is_some();
            head.has_null_logits = attend.null_logits.is_some();
        }
        let heads = program[queries].width / layer.head_size;
        Some(Self {
            head,
            kv_heads: layer.kv_heads,
            group: (heads / layer.kv_heads) as u32,
            window: layer.window.into(),
            cache_group: layer.group,
        })
    }

    /// A row with up to this many queries goes to the narrow kernel, which is the only one that graphs launch. The
    /// limit covers every decode, also with a few draft tokens.
    fn max_narrow_queries(&self) -> u32 {
        self.group.max(4 * Narrow.queries(self.head))
    }

    /// The blocks that one task needs for each KV head, in every kernel except the merge.
    fn blocks_per_head(&self) -> usize {
        if self.head.is_latent() { 1 } else { self.head.parts() }
    }

    fn blocks_per_task(&self) -> usize {
        self.kv_heads * self.blocks_per_head()
    }

    /// The z size of a kernel's grid, in a step whose kernels have these `blocks`. The merge kernel spreads queries
    /// along z, and the other kernels the parts of a head.
    pub(crate) fn depth(&self, kernel: AttentionKernel, blocks: &PerKernel<usize>) -> usize {
        if kernel != Merge {
            return self.blocks_per_head();
        }
        let in_a_decode = self.group.min(Narrow.queries(self.head));
        let queries = if blocks[Wide as usize] > 0 { Wide.queries(self.head) } else { in_a_decode };
        queries.div_ceil(Merge.queries(self.head)) as usize * self.head.parts()
    }
}
