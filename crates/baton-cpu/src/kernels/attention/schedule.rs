//! Cuts a layer's attention into tasks for the threads. Every way of cutting gives the same bits.

use std::ops::Range;

use baton_model::PAGE_TOKENS;

use super::{Attention, BLOCK_KEYS, TASK_QUERIES, pages_of, within};
use crate::batch::Token;

/// With this many tasks each, the threads finish at about the same time.
const TASKS_PER_THREAD: usize = 4;
/// Bounds the memory for the results of split tasks, at 16 MiB of sums.
const MAX_PARTIAL_WORDS: usize = 4 << 20;
/// The same bound for latent attention, at 256 MiB. With 128 heads, one token would reach the smaller bound at only
/// 16,384 keys.
const MAX_LATENT_PARTIAL_WORDS: usize = 64 << 20;

/// Consecutive tokens of one sequence, which share a pass over the keys.
pub(super) struct TokenRun {
    /// Its rows of the queries and of the output.
    pub(super) rows: Range<usize>,
    /// The position of the first token.
    pub(super) position: usize,
    /// See [`Row::block`](baton_engine::Row::block).
    pub(super) mask_block: usize,
    /// The position after the end of the tokens' [bidirectional range](baton_engine::Step::bidirectional), or 0 if they are in
    /// none. They all see every key before this position.
    pub(super) bidirectional_end: usize,
    /// Where the sequence's page table starts in [`Batch::pages`](crate::batch::Batch::pages).
    table: usize,
    /// The blocks of keys that the tokens see, as indices into [`Schedule::blocks`], in the order in which they are
    /// folded.
    blocks: Range<usize>,
}

/// The sinks are scored apart from the other keys, since a query may be rotated differently for them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keys {
    Sinks,
    Recent,
}

/// The part of one block of keys that a [`TokenRun`] sees.
pub(super) struct KeyBlock {
    pub(super) keys: Keys,
    /// The position at which the block begins.
    pub(super) start: usize,
    /// The first page that the tokens see, counted from the start of the block.
    pub(super) first_page: usize,
    /// All pages of the block that the tokens see, as indices into [`Batch::pages`](crate::batch::Batch::pages).
    pub(super) pages: Range<usize>,
}

/// Attention from a [`TokenRun`] to some blocks of one KV head, for all query heads that share that KV head.
pub(super) struct Task {
    /// An index into [`Schedule::token_runs`].
    pub(super) token_run: usize,
    pub(super) kv_head: usize,
    /// Indices into [`Schedule::blocks`].
    pub(super) blocks: Range<usize>,
    /// Set if the task is one block of a [`Split`]: the first row of the partial results that it writes.
    pub(super) first_partial: Option<usize>,
}

/// The attention of a [`TokenRun`] to one KV head, when it has been split into one task for each block. The partial
/// results of those tasks are folded afterwards.
pub(super) struct Split {
    pub(super) token_run: usize,
    pub(super) kv_head: usize,
    /// The rows of the partial results, block after block.
    pub(super) partials: Range<usize>,
}

/// The tasks of one layer's attention. Its vectors are reused from layer to layer.
#[derive(Default)]
pub(super) struct Schedule {
    pub(super) token_runs: Vec<TokenRun>,
    pub(super) blocks: Vec<KeyBlock>,
    pub(super) tasks: Vec<Task>,
    pub(super) splits: Vec<Split>,
    /// How many partial results the splits have in all.
    pub(super) partial_rows: usize,
}

impl Schedule {
    pub(super) fn cut(&mut self, attention: &Attention<'_>, threads: usize) {
        self.cut_token_runs(attention, threads);
        self.list_blocks(attention);
        self.list_tasks(attention, threads);
    }

    /// How many splits a thread folds at once. A job of no more than that runs on the calling thread alone, so a
    /// few small splits wake no other thread.
    pub(super) fn fold_grain(&self) -> usize {
        const ROWS: usize = 128;
        (ROWS * self.splits.len() / self.partial_rows.max(1)).max(1)
    }

    /// The block that a thread will probably read after `block` of `task`, with its KV head. It is used for
    /// prefetching.
    #[inline(always)]
    pub(super) fn block_after(&self, task: usize, block: usize) -> Option<(&KeyBlock, usize)> {
        if block + 1 < self.tasks[task].blocks.end {
            return Some((&self.blocks[block + 1], self.tasks[task].kv_head));
        }
        self.tasks.get(task + 1).map(|next| (&self.blocks[next.blocks.start], next.kv_head))
    }

    fn cut_token_runs(&mut self, attention: &Attention<'_>, threads: usize) {
        let Attention { batch, layer, .. } = attention;
        let longest = (TASK_QUERIES / attention.queries_per_kv_head()).max(1);
        // Every run reads its keys once, so long runs are cheaper. They are cut shorter only to give each thread
        // enough tasks.
        let even_share = (batch.live.len() * layer.kv_heads).div_ceil(TASKS_PER_THREAD * threads);
        let length = even_share.next_multiple_of(8).min(longest);

        self.token_runs.clear();
        let mut previous: Option<&Token> = None;
        for (row, &index) in batch.live.iter().enumerate() {
            let token = &batch.tokens[index as usize];
            let follows = previous.is_some_and(|last| {
                last.row == token.row
                    && last.position + 1 == token.position
                    && last.bidirectional_end == token.bidirectional_end
            });
            match self.token_runs.last_mut() {
                Some(token_run) if follows && token_run.rows.len() < length => token_run.rows.end += 1,
                _ => self.token_runs.push(TokenRun {
                    rows: row..row + 1,
                    position: token.position,
                    mask_block: batch.rows[token.row].block as usize,
                    bidirectional_end: token.bidirectional_end,
                    table: batch.rows[token.row].page_table(layer.group).start,
                    blocks: 0..0,
                }),
            }
            previous = Some(token);
        }
    }

    fn list_blocks(&mut self, attention: &Attention<'_>) {
        self.blocks.clear();
        for token_run in &mut self.token_runs {
            let first_block = self.blocks.len();
            let last_position = token_run.position + token_run.rows.len() - 1;
            for keys in [Keys::Sinks, Keys::Recent] {
                let seen = attention.visible(token_run, keys, token_run.position).start
                    ..attention.visible(token_run, keys, last_position).end;
                if seen.is_empty() {
                    continue;
                }
                for start in (seen.start / BLOCK_KEYS * BLOCK_KEYS..seen.end).step_by(BLOCK_KEYS) {
                    let pages = pages_of(&within(&seen, start));
                    let table = token_run.table + start / PAGE_TOKENS;
                    let first_page = pages.start;
                    let pages = table + pages.start..table + pages.end;
                    self.blocks.push(KeyBlock { keys, start, first_page, pages });
                }
            }
            token_run.blocks = first_block..self.blocks.len();
        }
    }

    /// Makes a task for each token run and KV head. A task that would be too large a part of one thread's work is
    /// split into its blocks.
    fn list_tasks(&mut self, attention: &Attention<'_>, threads: usize) {
        let kv_heads = attention.layer.kv_heads;
        let group = attention.queries_per_kv_head();
        let cost = |token_run: &TokenRun| token_run.blocks.len() * token_run.rows.len();
        let total_cost = kv_heads * self.token_runs.iter().map(cost).sum::<usize>();
        let max_cost = if threads == 1 { total_cost } else { total_cost / (TASKS_PER_THREAD * threads) };
        let is_latent = attention.layer.rotated_size.is_some();
        let max_words = if is_latent { MAX_LATENT_PARTIAL_WORDS } else { MAX_PARTIAL_WORDS };
        let max_partials = max_words / attention.layer.head_size;

        self.tasks.clear();
        self.splits.clear();
        self.partial_rows = 0;
        let mut first_run = 0;
        // Neighbouring tasks have the same sequence and head, so that a thread finds their keys in its cache.
        for sequence in self.token_runs.chunk_by(|a, b| a.table == b.table) {
            for kv_head in 0..kv_heads {
                for (index, token_run) in (first_run..).zip(sequence) {
                    let blocks = token_run.blocks.clone();
                    let rows = token_run.rows.len() * group;
                    let partials = self.partial_rows..self.partial_rows + blocks.len() * rows;
                    let task =
                        |blocks, first_partial| Task { token_run: index, kv_head, blocks, first_partial };
                    if blocks.len() == 1 || cost(token_run) <= max_cost || partials.end > max_partials {
                        self.tasks.push(task(blocks, None));
                        continue;
                    }
                    for (block, first_partial) in blocks.zip(partials.clone().step_by(rows)) {
                        self.tasks.push(task(block..block + 1, Some(first_partial)));
                    }
                    self.partial_rows = partials.end;
                    self.splits.push(Split { token_run: index, kv_head, partials });
                }
            }
            first_run += sequence.len();
        }
    }
}
