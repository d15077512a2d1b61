//! The kernels, and the twins of the structs that they take. `kernels/` explains the fields.

use std::sync::Arc;

use baton_core::MAX_TOP_LOGPROBS;
use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::attention::{AttentionKernel, PerKernel};
use crate::driver::{Address, Function, Gpu, Module};
use crate::source::Source;

pub(crate) const WARP: usize = 32;
/// What one thread of the copying and probing kernels loads at a time.
pub(crate) const LOAD_BYTES: usize = 16;
/// Stands for an index that is absent.
pub(crate) const NONE: i32 = -1;

pub(crate) struct Kernels {
    pub(crate) digest: blake3::Hash,
    pub(crate) embed: Function<Embed>,
    pub(crate) add_norm: Function<AddNorm>,
    pub(crate) silu_multiply: Function<SiluMultiply>,
    pub(crate) sum_ranks: Function<SumRanks>,
    pub(crate) gather_slices: Function<GatherSlices>,
    pub(crate) join_logits: Function<JoinLogits>,
    pub(crate) store_slots: Function<StoreSlots>,
    pub(crate) copy_runs: Function<CopyRuns>,
    pub(crate) rotate: Function<Rotate>,
    attention: PerKernel<Function<Attend>>,
    /// How many blocks of each attention kernel a multiprocessor runs at once: 0 if it does not fit.
    pub(crate) occupancy: PerKernel<usize>,
    pub(crate) sample: Function<Sample>,
    pub(crate) repeat_row: Function<RepeatRow>,
    pub(crate) compare_rows: Function<CompareRows>,
    pub(crate) fill_random: Function<FillRandom>,
    pub(crate) read_all: Function<ReadAll>,
    pub(crate) delay: Function<Delay>,
}

impl Kernels {
    pub(crate) fn load(gpu: &Arc<Gpu>, head_size: usize) -> Result<Self> {
        let source = Source::new(gpu.card.capability, head_size);
        let module = Module::load(gpu, &source.cubin()?)?;
        let mut occupancy = PerKernel::default();
        let mut attention = |kernel: AttentionKernel, name| {
            let (function, bytes) = (module.function(name)?, kernel.shared_bytes(head_size));
            if kernel == AttentionKernel::Widest && bytes > gpu.card.block_shared_bytes {
                return Ok(function);
            }
            let function = function.with_shared_memory(bytes)?;
            occupancy[kernel as usize] = function.occupancy(kernel.threads())?;
            Result::Ok(function)
        };
        Ok(Self {
            attention: [
                attention(AttentionKernel::Widest, c"attend_widest")?,
                attention(AttentionKernel::Wide, c"attend_wide")?,
                attention(AttentionKernel::Narrow, c"attend_narrow")?,
                attention(AttentionKernel::Merge, c"merge_splits")?,
            ],
            occupancy,
            digest: source.digest()?,
            embed: module.function(c"embed")?,
            add_norm: module.function(c"add_norm")?,
            silu_multiply: module.function(c"silu_multiply")?,
            sum_ranks: module.function(c"sum_ranks")?,
            gather_slices: module.function(c"gather_slices")?,
            join_logits: module.function(c"join_logits")?,
            store_slots: module.function(c"store_slots")?,
            copy_runs: module.function(c"copy_runs")?,
            rotate: module.function(c"rotate")?,
            sample: module.function(c"sample")?,
            repeat_row: module.function(c"repeat_row")?,
            compare_rows: module.function(c"compare_rows")?,
            fill_random: module.function(c"fill_random")?,
            read_all: module.function(c"read_all")?,
            delay: module.function(c"delay")?,
        })
    }

    pub(crate) fn attention(&self, kernel: AttentionKernel) -> &Function<Attend> {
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

/// Declares `repr(C)` structs whose fields the crate can set, grouped by type as C does.
macro_rules! twins {
    ($($(#[$attribute:meta])* $name:ident { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy)]
        $(#[$attribute])*
        #[repr(C)]
        pub(crate) struct $name { $($(pub(crate) $field: $type,)+)+ }
    )+};
}

twins! {
    #[derive(Pod, Zeroable)]
    Token { id, slot, position, page, output, state: i32; }

    #[derive(Debug, PartialEq, Pod, Zeroable)]
    KeyRange { first, end, first_unmasked, end_unmasked, are_sinks: u32; }

    #[derive(Debug, PartialEq, Pod, Zeroable)]
    Task {
        row_start, row_position, page_table, block: u32;
        first_query, queries: u32;
        sinks, others: KeyRange;
        partial: i32;
        splits: u32;
    }

    #[derive(Pod, Zeroable)]
    Pick {
        output, slot, given, logprobs, certainty: i32;
        edits, edit_count, allowed, first_masked: i32;
        noise_low, noise_high, top_k: u32;
        temperature, top_p, min_p, greedy_above: f32;
    }

    #[derive(Pod, Zeroable)]
    TokenLogprob { token: i32; logprob: f32; }

    #[derive(Pod, Zeroable)]
    Drawn { taken: TokenLogprob; confidence, entropy: f32; top: [TokenLogprob; MAX_TOP_LOGPROBS as usize]; }

    Embed { tokens, slots, table, update, residual: Address; fours, first_id, end_id: u32; }

    AddNorm { residual, update, weight, normed, tokens, states: Address; fours: u32; epsilon: f32; }

    SiluMultiply { gate_up, product: Address; fours: u32; }

    SumRanks { parts, sum: Address; fours, ranks: u32; }

    #[derive(Pod, Zeroable)]
    PickPlace { output, slot: i32; }

    GatherSlices { places, logits, slices: Address; fours: u32; }

    StoreSlots { places, drawn, slots: Address; picks: u32; }

    JoinLogits { slices, logits: Address; fours: u32; }

    CopyRuns { from, to: Address; pitch, width: u64; }

    Rotate {
        tokens, qkv, bias, query_norm, key_norm, inverse_frequencies, queries, sink_queries, pages: Address;
        heads, kv_heads, last_sink_position: u32;
        epsilon, rope_scale: f32;
    }

    Attend {
        step, list, queries, sink_queries, pages, partials, attended: Address;
        group, kv_heads, span: u32;
        scale: f32;
    }

    Sample { upload, picks, logits, slots, drawn: Address; vocab, stride: u32; }

    RepeatRow { rows: Address; width: u32; }

    CompareRows { rows, differs: Address; width: u32; }

    FillRandom { pairs: Address; count: u64; }

    ReadAll { rows: Address; width: u32; }

    Delay { microseconds: u32; }
}
