//! The attention kernels as the host sees them, and the kinds of layer that they serve.

mod planner;

use std::collections::BTreeSet;
use std::ffi::CStr;

use baton_model::program::{Attend, Op};
use baton_model::{Program, Window};
use baton_quant::KvEncoding;

use self::AttentionKernel::{Merge, Narrow, Wide, Widest};
pub(crate) use self::planner::{Planner, Policy, WidestUse};
use crate::kernels::WARP;

/// Softmaxes restart at multiples of this position. Changing it changes the bits.
pub(crate) const SPLIT_KEYS: u32 = 256;
const TILE_KEYS: usize = 64;
/// The most columns of a head's result that one block adds up.
const MOST_COLUMNS: usize = 128;

/// The kernels that take lists of tasks, in the order of their launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttentionKernel {
    Widest,
    Wide,
    Narrow,
    Merge,
}

/// One of something for each [`AttentionKernel`].
pub(crate) type PerKernel<T> = [T; 4];

impl AttentionKernel {
    pub(crate) const ALL: PerKernel<Self> = [Widest, Wide, Narrow, Merge];

    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Widest => c"attend_widest",
            Wide => c"attend_wide",
            Narrow => c"attend_narrow",
            Merge => c"merge_splits",
        }
    }

    /// The most queries that a block takes at once.
    pub(crate) fn queries(self) -> u32 {
        match self {
            Widest => 256,
            Wide => 64,
            Narrow => 16,
            Merge => 4,
        }
    }

    pub(crate) fn threads(self) -> usize {
        match self {
            Widest | Merge => 8 * WARP,
            Wide => 4 * WARP,
            Narrow => WARP,
        }
    }

    /// A padded tile of bf16 keys and one of values, the queries' f32 totals, and for the widest kernel
    /// the bf16 queries themselves.
    pub(crate) fn shared_bytes(self, head: HeadKind) -> usize {
        let columns = head.size / head.parts();
        let tiles = TILE_KEYS * (head.size + 8 + columns + 8) * 2;
        let elements = self.queries() as usize * columns;
        match self {
            Widest => tiles + elements * (4 + 2),
            Wide | Narrow => tiles + elements * 4,
            Merge => 0,
        }
    }
}

/// What the kernels for heads are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HeadKind {
    pub(crate) size: usize,
    pub(crate) has_soft_cap: bool,
    pub(crate) has_null_logits: bool,
    pub(crate) kv: KvEncoding,
}

impl HeadKind {
    fn of(program: &Program, attend: &Attend) -> Self {
        let (has_soft_cap, has_null_logits) = (attend.soft_cap.is_some(), attend.null_logits.is_some());
        let layer = &program[attend.layer];
        Self { size: layer.head_size, has_soft_cap, has_null_logits, kv: layer.encoding }
    }

    /// Each kind that `program` attends with, and one for any other size of head that it has.
    pub(crate) fn all_in(program: &Program) -> BTreeSet<Self> {
        let attends =
            program.ops.iter().filter_map(|op| if let Op::Attend(attend) = op { Some(attend) } else { None });
        let mut kinds: BTreeSet<Self> = attends.map(|attend| Self::of(program, attend)).collect();
        for size in program.buffers.iter().filter_map(|buffer| buffer.head_size) {
            if kinds.iter().all(|kind| kind.size != size) {
                kinds.insert(Self {
                    size,
                    has_soft_cap: false,
                    has_null_logits: false,
                    kv: program.cache.layers[0].encoding,
                });
            }
        }
        kinds
    }

    /// The blocks that share one head's result: equal parts, each as wide as a warp's registers allow.
    pub(crate) fn parts(self) -> usize {
        let columns =
            (16..=MOST_COLUMNS).rev().find(|&columns| columns % 16 == 0 && self.size.is_multiple_of(columns));
        self.size / columns.expect("a head's size is a multiple of 16")
    }
}

/// A layer's window as numbers. With no window, the span is longer than any sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WindowBounds {
    pub(crate) span: u32,
    pub(crate) sinks: u32,
}

impl From<Option<Window>> for WindowBounds {
    fn from(window: Option<Window>) -> Self {
        const ENDLESS: usize = 1 << 30;
        let Window { span, sinks } = window.unwrap_or(Window { span: ENDLESS, sinks: 0 });
        Self { span: span.min(ENDLESS) as u32, sinks: sinks.min(ENDLESS) as u32 }
    }
}

/// All that decides a layer's tasks. Layers of one kind share their lists.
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
    pub(crate) fn of(program: &Program, attend: &Attend) -> Self {
        let layer = &program[attend.layer];
        let heads = program[attend.queries].width / layer.head_size;
        Self {
            head: HeadKind::of(program, attend),
            kv_heads: layer.kv_heads,
            group: (heads / layer.kv_heads) as u32,
            window: layer.window.into(),
            cache_group: layer.group,
        }
    }

    /// The blocks of one task, but for a merge.
    fn blocks_per_task(&self) -> usize {
        self.kv_heads * self.head.parts()
    }

    /// The third size of a kernel's grid, in a step whose kernels have these `blocks`. Merges share out their
    /// queries along it, and the other kernels the parts of a head.
    pub(crate) fn depth(&self, kernel: AttentionKernel, blocks: &PerKernel<usize>) -> usize {
        if kernel != Merge {
            return self.head.parts();
        }
        let queries = if blocks[Wide as usize] > 0 { Wide.queries() } else { self.group };
        queries.div_ceil(Merge.queries()) as usize * self.head.parts()
    }
}
