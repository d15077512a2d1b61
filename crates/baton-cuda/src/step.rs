//! A step as the card sees it. The kernels read it from one uploaded buffer instead of taking it as arguments,
//! which lets a graph replay any step of the same size.
//!
//! The upload holds, in order:
//!
//! 1. For each kind of attention layer, the start and the length of each kernel's task list.
//! 2. The tokens, padded to a bucket.
//! 3. With recurrent layers, one state row for each token. Most of them may be empty.
//! 4. With adapters, their tables.
//! 5. The pages of the recurrent states, and then the page tables.
//! 6. The attention tasks.
//!
//! A step with image features sends those in a second upload.

use std::sync::Arc;

use baton_core::{Capacity, PageId};
use baton_engine::{Input, Step};
use baton_model::{PAGE_TOKENS, Program};

use crate::Result;
use crate::adapters::{RowSorter, TableSizes};
use crate::arguments::{NONE, StateRow, Task, Token};
use crate::attention::{AttentionKernel, AttentionKind, AttentionPolicy, PerKernel, Planner};
use crate::driver::{Address, Gpu};
use crate::kernels::Kernels;
use crate::plan::Adapters;
use crate::recurrent::{describe_rows, max_state_pages};
use crate::staging::{Staging, UploadWriter, words_in};

const SMALLEST_BUCKET: usize = 8;
/// The most rows between two buckets. Only large steps have gaps this wide, and their matmuls work in tiles of at
/// least 64 rows, so finer buckets would save nothing.
const LARGEST_GAP: usize = 64;
/// A list's start and length.
type List = [u32; 2];

/// The *bucket* for `rows`: the size to which they are padded. Matmuls are tuned, and graphs recorded, only at
/// these sizes. Padding adds fewer than 64 rows, and above 32 rows at most a quarter. The smallest bucket keeps
/// cuBLASLt from using its matrix-vector kernels, which add in a different order.
pub(crate) fn bucket(rows: usize) -> usize {
    rows.next_multiple_of((rows.next_power_of_two() / 8).clamp(SMALLEST_BUCKET, LARGEST_GAP))
}

/// The sizes to which steps are padded, up to the one that holds `rows`.
pub fn buckets(rows: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(SMALLEST_BUCKET), move |&last| (last < rows).then(|| bucket(last + 1)))
}

/// Everything about a step that its launches depend on.
#[derive(Debug, Default)]
pub(crate) struct StepShape {
    /// The number of tokens, padded to a bucket.
    pub(crate) tokens: usize,
    /// The number of rows of logits, padded to a bucket. It may be 0.
    pub(crate) outputs: usize,
    /// The number of rows that a scan is launched for: at least the step's own, and at most `tokens`.
    pub(crate) rows: usize,
    /// For each kind of attention layer, the blocks that each attention kernel is launched with.
    pub(crate) attention_blocks: Vec<PerKernel<usize>>,
    /// Whether any row has an adapter.
    pub(crate) adapters: Adapters,
    /// The length of a row of features. 0 if no token has any.
    pub(crate) feature_width: usize,
}

impl StepShape {
    /// Whether any layer launches `kernel`.
    pub(crate) fn launches(&self, kernel: AttentionKernel) -> bool {
        self.attention_blocks.iter().any(|blocks| blocks[kernel as usize] > 0)
    }
}

/// Where a step's tables of adapters lie on the card. [`TableSizes`] explains them.
pub(crate) struct AdapterTables {
    pub(crate) sizes: TableSizes,
    pub(crate) tokens: Address,
    pub(crate) tiles: Address,
    pub(crate) runs: Address,
}

pub(crate) struct StepUpload {
    staging: Staging,
    features: Staging,
    /// One for each kind of attention layer.
    planners: Vec<Planner>,
    has_state: bool,
    adapter_slots: usize,
    adapted_rows: RowSorter,
}

impl StepUpload {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        kernels: &Kernels,
        program: &Program,
        kinds: &[AttentionKind],
        capacity: Capacity,
    ) -> Result<Self> {
        let planner = |&kind: &AttentionKind| {
            Planner::new(kind, gpu.card.multiprocessors, kernels.for_attention(kind.head).occupancy)
        };
        let planners: Vec<Planner> = kinds.iter().map(planner).collect();
        let tokens = bucket(capacity.step_tokens as usize);
        let page_tables = capacity.slots as usize * program.cache.groups.len();
        let tasks: usize = planners.iter().map(|planner| planner.max_tasks(tokens)).sum();
        let has_state = program.cache.state.pages() > 0;
        let adapter_slots = program.adapter_slots.count;
        let words = planners.len() * words_in::<PerKernel<List>>()
            + tokens * words_in::<Token>()
            + usize::from(has_state) * tokens * words_in::<StateRow>()
            + usize::from(adapter_slots > 0) * TableSizes::new(tokens, adapter_slots).words()
            + max_state_pages(program, capacity.slots as usize)
            + page_tables * program.context.div_ceil(PAGE_TOKENS)
            + tasks * words_in::<Task>();
        let staging = Staging::new(gpu, words)?;
        let features = Staging::new(gpu, tokens * program.feature_width(&program.ops))?;
        Ok(Self { staging, features, planners, has_state, adapter_slots, adapted_rows: RowSorter::default() })
    }

    /// The number of f32 that the partial attention results of any one layer may need.
    pub(crate) fn partial_floats(&self) -> usize {
        self.planners.iter().map(Planner::partial_floats).max().unwrap_or(0)
    }

    /// The shape at which to record a graph. It must suit any step of `tokens` that only decodes.
    pub(crate) fn graph_shape(&self, tokens: usize, has_merges: bool, adapters: Adapters) -> StepShape {
        let blocks = self.planners.iter().map(|planner| planner.graph_blocks(tokens, has_merges));
        StepShape {
            tokens,
            outputs: tokens,
            rows: tokens,
            attention_blocks: blocks.collect(),
            adapters,
            feature_width: 0,
        }
    }

    pub(crate) fn start(&self) -> Address {
        self.staging.at(0)
    }

    pub(crate) fn tokens(&self) -> Address {
        self.staging.at(self.first_token_word())
    }

    pub(crate) fn features(&self) -> Address {
        self.features.at(0)
    }

    pub(crate) fn state_rows(&self, shape: &StepShape) -> Address {
        self.staging.at(self.first_token_word() + shape.tokens * words_in::<Token>())
    }

    /// The addresses of the adapter tables, in a step that has adapters.
    pub(crate) fn adapter_tables(&self, shape: &StepShape) -> AdapterTables {
        let words_per_token = words_in::<Token>() + usize::from(self.has_state) * words_in::<StateRow>();
        let start = self.first_token_word() + shape.tokens * words_per_token;
        let sizes = TableSizes::new(shape.tokens, self.adapter_slots);
        AdapterTables {
            sizes,
            tokens: self.staging.at(start),
            tiles: self.staging.at(start + sizes.first_tile_word()),
            runs: self.staging.at(start + sizes.first_run_word()),
        }
    }

    fn first_token_word(&self) -> usize {
        self.planners.len() * words_in::<PerKernel<List>>()
    }

    pub(crate) fn list(&self, kind: usize, kernel: AttentionKernel) -> Address {
        self.staging.at(kind * words_in::<PerKernel<List>>() + kernel as usize * words_in::<List>())
    }

    /// Queues the upload of `step`, and overwrites `shape` with its shape.
    pub(crate) fn send(&mut self, step: &Step, policy: AttentionPolicy, shape: &mut StepShape) -> Result<()> {
        let Self { staging, features, planners, has_state, adapter_slots, adapted_rows } = self;
        shape.tokens = bucket(step.inputs.len());
        shape.outputs = bucket(step.outputs.len());
        shape.rows = step.rows.len();
        let has_adapters = step.adapters.iter().any(Option::is_some);
        shape.adapters = if has_adapters { Adapters::With } else { Adapters::Without };
        shape.feature_width = step.feature_width();
        if shape.feature_width > 0 {
            features.send(|words| words.extend(step.features.len()).copy_from_slice(&step.features))?;
        }
        shape.attention_blocks.clear();
        staging.send(|words| {
            let kinds = planners.len();
            words.extend::<PerKernel<List>>(kinds);
            let token_words = shape.tokens * words_in::<Token>();
            let row_words = usize::from(*has_state) * shape.tokens * words_in::<StateRow>();
            let first_token_word = words.len();
            words.extend::<u32>(token_words + row_words);
            if has_adapters {
                let sizes = TableSizes::new(shape.tokens, *adapter_slots);
                adapted_rows.describe(step, sizes, words.extend(sizes.words()));
            }
            let state_pages = append_pages(words, &step.state_pages);
            let pages = append_pages(words, &step.pages);
            let (tokens, rows) =
                words.get::<u32>(first_token_word, token_words + row_words).split_at_mut(token_words);
            let rows = bytemuck::cast_slice_mut(rows);
            describe_rows(step, state_pages, rows);
            describe_tokens(step, pages, rows, bytemuck::cast_slice_mut(tokens));

            for (kind, planner) in planners.iter_mut().enumerate() {
                let lists = planner.plan(step, policy, pages as u32);
                for (kernel, tasks) in lists.iter().enumerate() {
                    let list = [words.len() as u32, tasks.len() as u32];
                    words.get::<PerKernel<List>>(0, kinds)[kind][kernel] = list;
                    words.extend(tasks.len()).copy_from_slice(tasks);
                }
                shape.attention_blocks.push(lists.each_ref().map(Vec::len));
            }
        })
    }
}

/// Appends `pages` to the upload, and returns the word at which they start.
fn append_pages(words: &mut UploadWriter<'_>, pages: &[PageId]) -> usize {
    let start = words.len();
    for (word, page) in words.extend(pages.len()).iter_mut().zip(pages) {
        *word = page.0;
    }
    start
}

/// Fills in `tokens`, padding included. `pages` is the word of the upload at which [`Step::pages`] starts.
fn describe_tokens(step: &Step, pages: usize, state_rows: &[StateRow], tokens: &mut [Token]) {
    let padding = Token {
        id: NONE,
        slot: NONE,
        position: 0,
        page_entry: NONE,
        table_length: 0,
        output: NONE,
        hidden: NONE,
        state_row: NONE,
        feature_row: NONE,
        rotary_positions: [NONE; 3],
    };
    tokens.fill(padding);
    for row in &step.rows {
        let first_table = row.page_table(0);
        for (index, position) in row.inputs.clone().zip(row.position as usize..) {
            let token = &mut tokens[index as usize];
            match step.inputs[index as usize] {
                Input::Token(id) => token.id = id.0 as i32,
                Input::Slot(slot) => token.slot = slot.0 as i32,
            }
            token.position = position as i32;
            token.page_entry = (pages + first_table.start + position / PAGE_TOKENS) as i32;
            token.table_length = first_table.len() as i32;
        }
    }
    for (&index, output) in step.outputs.iter().zip(0..) {
        tokens[index as usize].output = output;
    }
    for (&index, hidden) in step.hidden.iter().zip(0..) {
        tokens[index as usize].hidden = hidden;
    }
    for (&index, row) in step.fed.iter().zip(0..) {
        tokens[index as usize].feature_row = row;
    }
    for (token, positions) in tokens.iter_mut().zip(&step.rotary_positions) {
        token.rotary_positions = positions.map(|position| position as i32);
    }
    for (row, number) in state_rows.iter().zip(0..) {
        for token in &mut tokens[row.first_token as usize..][..row.tokens as usize] {
            token.state_row = number;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_has_a_listed_bucket_that_wastes_little() {
        assert_eq!(bucket(0), 0);
        assert_eq!(buckets(100).collect::<Vec<_>>(), [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112]);
        for rows in 1..5000 {
            assert_eq!(buckets(rows).last(), Some(bucket(rows)));
            assert!((rows..rows + (rows / 4 + 1).clamp(8, 64)).contains(&bucket(rows)), "{rows}");
        }
    }
}
