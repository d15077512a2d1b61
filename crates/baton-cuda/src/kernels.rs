//! The kernels, and the twins of the structs that they take. `kernels/` explains the fields.

use std::sync::Arc;

use baton_core::MAX_TOP_LOGPROBS;
use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::attention::{NARROW_QUERIES, WIDE_QUERIES, shared_bytes};
use crate::driver::{Address, Function, Gpu, Module};
use crate::source::Source;

pub(crate) const WARP: usize = 32;
/// Stands for an index that is absent.
pub(crate) const NONE: i32 = -1;

pub(crate) struct Kernels {
    pub(crate) digest: blake3::Hash,
    pub(crate) embed: Function<Embed>,
    pub(crate) add_norm: Function<AddNorm>,
    pub(crate) silu_multiply: Function<SiluMultiply>,
    pub(crate) sum_ranks: Function<SumRanks>,
    pub(crate) join_logits: Function<JoinLogits>,
    pub(crate) copy_runs: Function<CopyRuns>,
    pub(crate) rotate: Function<Rotate>,
    pub(crate) attend_narrow: Function<Attend>,
    pub(crate) attend_wide: Function<Attend>,
    pub(crate) merge_splits: Function<Attend>,
    pub(crate) sample: Function<Sample>,
    pub(crate) repeat_row: Function<RepeatRow>,
    pub(crate) compare_rows: Function<CompareRows>,
}

impl Kernels {
    pub(crate) fn load(gpu: &Arc<Gpu>, head_size: usize) -> Result<Self> {
        let source = Source::new(gpu.card.capability, head_size);
        let module = Module::load(gpu, &source.cubin()?)?;
        Ok(Self {
            digest: source.digest()?,
            embed: module.function(c"embed")?,
            add_norm: module.function(c"add_norm")?,
            silu_multiply: module.function(c"silu_multiply")?,
            sum_ranks: module.function(c"sum_ranks")?,
            join_logits: module.function(c"join_logits")?,
            copy_runs: module.function(c"copy_runs")?,
            rotate: module.function(c"rotate")?,
            attend_narrow: module
                .function(c"attend_narrow")?
                .with_shared_memory(shared_bytes(head_size, NARROW_QUERIES))?,
            attend_wide: module
                .function(c"attend_wide")?
                .with_shared_memory(shared_bytes(head_size, WIDE_QUERIES))?,
            merge_splits: module.function(c"merge_splits")?,
            sample: module.function(c"sample")?,
            repeat_row: module.function(c"repeat_row")?,
            compare_rows: module.function(c"compare_rows")?,
        })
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
    Task {
        row_start, row_position, page_table, block: u32;
        first_query, queries: u32;
        sink_keys, first_key, end_key: u32;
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

    CompareRows { rows, expected, differs: Address; width: u32; }
}
