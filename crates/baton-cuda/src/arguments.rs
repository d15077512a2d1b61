//! The Rust mirrors of the structs that the kernels take, and the constants that size them. Each struct must have
//! the same layout as the one of the same name in `kernels/`, where its fields are documented.

use baton_core::MAX_TOP_LOGPROBS;
use baton_engine::MAX_STATE_WRITES;
use bytemuck::{Pod, Zeroable};

use crate::driver::Address;

/// The most outputs of a product that one adapter launch updates.
pub(crate) const MAX_OUTPUTS: usize = 8;
/// The most quantized matrices that one launch multiplies by.
pub(crate) const MAX_PRODUCTS: usize = 3;
/// The most convolutions that one launch computes.
pub(crate) const MAX_CONVS: usize = 3;
/// The keys in a *split* of attention. A softmax restarts at each multiple of this position, so changing it changes
/// the bits.
pub(crate) const SPLIT_KEYS: u32 = 256;

/// Stands for an index that is absent.
pub(crate) const NONE: i32 = -1;

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    Sigmoid,
    Relu,
    Clamped,
}

/// Declares `repr(C)` structs whose fields the crate can set, grouped by type as C does.
macro_rules! kernel_structs {
    ($($(#[$attribute:meta])* $name:ident { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy)]
        $(#[$attribute])*
        #[repr(C)]
        pub(crate) struct $name { $($(pub(crate) $field: $type,)+)+ }
    )+};
}

kernel_structs! {
    #[derive(Pod, Zeroable)]
    Token {
        id, slot, position, page_entry, table_length, output, hidden, state_row, feature_row: i32;
        rotary_positions: [i32; 3];
    }

    #[derive(Pod, Zeroable)]
    StateWrite { tokens: u32; state: i32; }

    #[derive(Pod, Zeroable)]
    StateRow { first_token, tokens: u32; read: i32; write_count: u32; writes: [StateWrite; MAX_STATE_WRITES]; }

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
        output, slot, given, logprobs, processed, certainty: i32;
        edits, edit_count, allowed, first_masked: i32;
        noise_low, noise_high, top_k: u32;
        temperature, top_p, min_p, greedy_above: f32;
    }

    #[derive(Pod, Zeroable)]
    TokenLogprob { token: i32; logprob: f32; }

    #[derive(Pod, Zeroable)]
    Drawn { taken: TokenLogprob; confidence, entropy: f32; top: [TokenLogprob; MAX_TOP_LOGPROBS as usize]; }

    Source { start: Address; pitch, first: u32; }

    Target { exact, rounded: Address; fours: u32; }

    Embed { tokens, slots, table: Address; output: Target; first_id, end_id: u32; }

    CopyRows { input: Source; output: Target; wanted: Address; }

    AddRows { first, second: Source; sum: Target; scale: f32; }

    ScaleRows {
        tokens: Address;
        input: Source;
        output: Target;
        columns: Address;
        gates: Source;
        learned: Address;
        constant: f32;
        period, rows_per_token: u32;
    }

    AddNorm {
        input, update: Source;
        sum: Target;
        weight: Address;
        normed: Target;
        wanted: Address;
        fours: u32;
        update_scale, epsilon: f32;
    }

    Activate { gate, up: Source; product: Target; function: Activation; slope, limit: f32; }

    LayerNorm { input: Source; weight, bias: Address; output: Target; epsilon: f32; }

    Gelu { input: Source; output: Target; is_exact: u32; }

    Feed { tokens: Address; base, features: Source; output: Target; is_added: u32; }

    CapLogits { logits: Target; divisor, cap: f32; }

    Route {
        logits: Source;
        selection_bias, expert_scales: Address;
        choices: Target;
        experts, per_token, groups, kept_groups, is_softmax, normalizes: u32;
        scale: f32;
    }

    ExpertTile { expert, first, count: u32; }

    SortChoices {
        tokens, choices, sorted, tiles: Address;
        pitch, token_count, experts, per_token, tile_choices, tile_count: u32;
    }

    ExpertMatMul {
        tiles, sorted, weights, biases, inputs, exact, rounded: Address;
        output_count, input_count, choices_per_input, tokens: u32;
    }

    Combine { input, choices: Source; output: Target; per_token: u32; }

    PackedMatrix { start: Address; expert_bytes: u64; outputs, inputs: u32; }

    PackedProduct { matrix: PackedMatrix; biases, inputs, results: Address; }

    PackedMatMul {
        products: [PackedProduct; MAX_PRODUCTS];
        tokens, tiles, sorted: Address;
        rows, tile_count, tile_parts, choices_per_input: u32;
    }

    EmbedPacked { tokens, slots: Address; table: PackedMatrix; output: Target; first_id, end_id, is_reordered: u32; }

    Reordering { matrix: PackedMatrix; reordered: Address; }

    ReorderInputs {
        reorderings: [Reordering; MAX_PRODUCTS];
        inputs, choices: Address;
        pitch, per_token, choices_per_input: u32;
    }

    #[derive(Pod, Zeroable)]
    AdapterTile { slot, expert, first, count: u32; }

    #[derive(Pod, Zeroable)]
    LowRank { start: u64; rank: u32; scale: f32; }

    AdaptedOutput { results: Address; pitch, width, first_target, first_piece: u32; }

    AdapterProduct {
        outputs: [AdaptedOutput; MAX_OUTPUTS];
        tiles, sorted, slots, inputs, partials: Address;
        slot_bytes: u64;
        output_count, input_count, splits, choices_per_input: u32;
    }

    SortAdaptedChoices {
        runs, tokens, choices, sorted, tiles: Address;
        pitch, experts, per_token, tile_count: u32;
    }

    PickEmbeddings { tokens, slots, gathered: Address; output: Target; vocab_stride: u32; }

    #[derive(Pod, Zeroable)]
    PickPlace { output, slot: i32; }

    GatherSlices { places, logits, slices: Address; fours: u32; }

    StoreSlots { places, drawn, slots: Address; picks: u32; }

    JoinLogits { slices, logits: Address; fours: u32; }

    Pages { start: Address; pitch: u32; }

    CacheLayer { step: Address; pages: Pages; group: u32; }

    Rotation { inverse_frequencies, axes: Address; scale: f32; }

    NormHeads { input: Source; weight: Address; output: Target; heads: u32; epsilon: f32; }

    Rope {
        tokens: Address;
        input: Source;
        rotation: Rotation;
        output: Target;
        heads: u32;
        last_position: i32;
        pairs: u32;
    }

    WriteKv { tokens: Address; keys, values: Source; layer: CacheLayer; kv_heads: u32; }

    Rotate {
        tokens: Address;
        queries, keys, values: Source;
        query_bias, key_bias, value_bias, query_norm, key_norm: Address;
        rotation: Rotation;
        rotated_queries, sink_queries: Target;
        layer: CacheLayer;
        heads, kv_heads: u32;
        last_sink_position: i32;
        epsilon: f32;
    }

    Attend {
        step, list, queries, sink_queries: Address;
        pages: Pages;
        partials, exact, rounded: Address;
        group, kv_heads, window: u32;
        scale, cap_scale: f32;
        null_logits, rotated_queries: Address;
    }

    WriteLatent { tokens: Address; latents, rotated_keys: Source; layer: CacheLayer; }

    States { step, rows, pool: Address; pitch, page_blocks: u32; }

    StateLayer { first_block, share_columns: u32; }

    Conv { input: Source; weights, bias: Address; output: Target; layer: StateLayer; }

    Convolve { convs: [Conv; MAX_CONVS]; tokens: Address; states: States; shares: u32; }

    Scan {
        queries, keys, values, time_steps, strengths: Source;
        time_bias, log_rates, skips: Address;
        output: Target;
        states: States;
        layer: StateLayer;
        step_tokens, head_size, first_head, group: u32;
        least_step, most_step, length_epsilon: f32;
    }

    Sample { upload, picks, logits, slots, drawn: Address; vocab, stride: u32; }

    RepeatRow { rows: Address; width: u32; }

    CompareRows { rows, differs: Address; width: u32; }

    FillRandom { pairs: Address; count: u64; }

    ReadAll { rows: Address; width: u32; }

    Delay { microseconds: u32; }
}

impl Source {
    pub(crate) const NONE: Self = Self { start: Address::NULL, pitch: 0, first: 0 };

    /// `pitch` and `first` are in f32 values. The kernels count them in groups of four.
    pub(crate) fn new(start: Address, pitch: usize, first: usize) -> Self {
        Self { start, pitch: pitch as u32 / 4, first: first as u32 / 4 }
    }
}

impl Target {
    /// `width` is in values. The kernels count it in groups of four.
    pub(crate) fn new(exact: Address, rounded: Address, width: usize) -> Self {
        Self { exact, rounded, fours: width as u32 / 4 }
    }
}

impl AdaptedOutput {
    pub(crate) const NONE: Self =
        Self { results: Address::NULL, pitch: 0, width: 0, first_target: 0, first_piece: 0 };
}

impl PackedMatrix {
    const NONE: Self = Self { start: Address::NULL, expert_bytes: 0, outputs: 0, inputs: 0 };
}

impl Reordering {
    pub(crate) const NONE: Self = Self { matrix: PackedMatrix::NONE, reordered: Address::NULL };
}

impl PackedMatMul {
    /// The arguments for a matmul without experts, for a kernel whose tiles have `tile_rows` rows. Unused entries
    /// of `products` get no outputs, so the kernel skips them.
    pub(crate) fn dense(
        products: impl IntoIterator<Item = PackedProduct>,
        rows: usize,
        tile_rows: usize,
    ) -> Self {
        const NULL: Address = Address::NULL;
        let none = PackedProduct { matrix: PackedMatrix::NONE, biases: NULL, inputs: NULL, results: NULL };
        let mut products = products.into_iter();
        Self {
            products: std::array::from_fn(|_| products.next().unwrap_or(none)),
            tokens: NULL,
            tiles: NULL,
            sorted: NULL,
            rows: rows as u32,
            tile_count: rows.div_ceil(tile_rows) as u32,
            tile_parts: 1,
            choices_per_input: 1,
        }
    }
}
